// Taking a sequence back to a checkpoint, and making one sequence a copy of another.
#include "context.hpp"

namespace addon {

Checkpoint Context::checkpoint(llama_seq_id sequence, bool whole) {
    apply_pending_shift();
    Checkpoint made{{}, whole, first_position(sequence), last_position(sequence), ledgers[sequence], lineages_[sequence]};
    if (made.last >= 0) made.state = whole ? save(sequence) : partial_state(sequence);
    return made;
}

bool Context::rewind(llama_seq_id sequence, const Checkpoint& checkpoint, llama_pos last) {
    if (last < 0) return remove(sequence, 0, kEnd) || !memory_;
    const bool has_one_state = recurrent_ || checkpoint.whole;
    if (!checkpoint.ledger.holds(last) || (has_one_state && last != checkpoint.last)) return false;
    if (checkpoint.whole) {
        if (!restore(sequence, checkpoint.state, false).empty()) return false;
    } else {
        // The layers that are not in the checkpoint must still hold the cells that it was taken on.
        const bool is_same = lineages_[sequence].agrees_through(last, checkpoint.lineage) ||
                             ledgers[sequence].agrees_through(last, checkpoint.ledger);
        if (last_position(sequence) < last || !is_same) return false;
        if (!recurrent_ && remove(sequence, last + 1, kEnd)) return true;
        if (!load_partial(sequence, checkpoint, last)) return false;
    }
    inherit(sequence, checkpoint.ledger, checkpoint.lineage, last);
    return true;
}

// False, with the sequence as it was, if there is no room, or the window lacks what follows `last` would attend to.
bool Context::load_partial(llama_seq_id sequence, const Checkpoint& checkpoint, llama_pos last) {
    apply_pending_shift();
    const std::string before = partial_state(sequence);
    const Ledger ledger = ledgers[sequence];
    const auto load = [&](const std::string& state) {
        const bool is_loaded = write_state(sequence, true, reinterpret_cast<const uint8_t*>(state.data()), state.size());
        ledgers[sequence] = ledger;
        return is_loaded;
    };
    if (load(checkpoint.state) && (last == checkpoint.last || !has_forgotten_window(sequence, last + 1))) return true;
    if (!load(before)) erase(sequence, 0, kEnd);
    return false;
}

std::string Context::partial_state(llama_seq_id sequence) {
    std::string state(state_size(sequence, true), '\0');
    read_state(sequence, true, reinterpret_cast<uint8_t*>(state.data()), state.size());
    return state;
}

// Through a state: llama.cpp's own copy is put off until the next batch, or shares cells that a shift would then move for both.
bool Context::copy(llama_seq_id source, llama_seq_id target) {
    if (source == target) return true;
    if (last_position(source) < 0) return remove(target, 0, kEnd) || !memory_;
    if (!restore(target, save(source), false).empty()) return false;
    inherit(target, ledgers[source], lineages_[source], last_position(source));
    return true;
}

// The sequence now has these cells up to `last`, and goes its own way from there.
void Context::inherit(llama_seq_id sequence, const Ledger& ledger, const Lineage& lineage, llama_pos last) {
    ledgers[sequence] = ledger;
    lineages_[sequence] = lineage;
    if (!erase(sequence, last + 1, kEnd)) throw std::runtime_error("llama.cpp could not trim the sequence");
}

}  // namespace addon

// Saving a sequence, and restoring it from a state that may be hostile.
#include "context.hpp"

namespace addon {

// Evaluates one more token, if there is room, and takes it back. That empties a recurrent sequence.
void Context::try_token(llama_seq_id sequence) {
    Batch batch;
    batch.entries.push_back({0, last_position(sequence) + 1, sequence, true});
    const Mark undoable = undoable_[sequence];
    trying_ = true;
    const std::shared_ptr<void> finally(nullptr, [this](void*) { trying_ = false; });
    if (process(batch, false) == 0) undo(version);
    if (last_position(sequence) >= 0) undoable_[sequence] = undoable;
}

// Cells saved before their keys are rotated would be wrong, and only a batch starts the rotation.
void Context::apply_pending_shift() {
    if (shift_pending_) try_token(0);
    if (shift_pending_) throw std::runtime_error("llama.cpp could not apply the pending shift");
}

std::string Context::save(llama_seq_id sequence) {
    apply_pending_shift();
    std::string state(llama_state_seq_get_size(context, sequence), '\0');
    const size_t size = llama_state_seq_get_data(context, reinterpret_cast<uint8_t*>(state.data()), state.size(), sequence);
    model->check_workers();
    if (size == 0) throw std::runtime_error("llama.cpp could not read the sequence's state");
    state.resize(size);
    return state;
}

std::string Context::restore(llama_seq_id sequence, std::string_view state, bool suspect) {
    const std::string snapshot = save(sequence);
    const Ledger ledger = ledgers[sequence];
    const Lineage lineage = lineages_[sequence];
    erase(sequence, 0, kEnd);  // llama.cpp leaves the old cells when the new state has none
    if (spoiled) rebuild_without(sequence);
    const size_t empty_size = llama_state_seq_get_size(context, sequence);
    const char* refusal = load_and_inspect(sequence, state, suspect);
    // Cells at impossible positions show themselves by surviving a removal. Beside a window or a recurrent
    // state, that is the only way, since the other layers report no positions.
    suspect |= recurrent_ || llama_model_n_swa(model->model) > 0;
    if (refusal || suspect) erase(sequence, 0, kEnd);
    const bool stuck = first_position(sequence) != -1 || llama_state_seq_get_size(context, sequence) != empty_size;
    if (suspect && !refusal && stuck) refusal = "its positions are out of range";
    if (suspect && !refusal && !load(sequence, state)) refusal = "llama.cpp refused it";
    if (!refusal) {
        ledgers[sequence].restart_at(last_position(sequence));
        return "";
    }
    if (suspect || stuck) rebuild_without(sequence);
    const bool is_back = load(sequence, snapshot);
    ledgers[sequence] = is_back ? ledger : Ledger{};
    if (is_back) lineages_[sequence] = lineage;
    return refusal;
}

// Returns what is wrong with the state, or null. Some of it may have been loaded either way.
const char* Context::load_and_inspect(llama_seq_id sequence, std::string_view state, bool suspect) {
    size_t used;
    {
        AssertionsThrow guard;
        used = llama_state_seq_set_data(context, reinterpret_cast<const uint8_t*>(state.data()), state.size(), sequence);
    }
    if (used == 0) return "llama.cpp refused it";
    if (used != state.size()) return "unexpected bytes follow the cells";

    const llama_pos first = first_position(sequence), last = last_position(sequence);
    bool sane = first >= -1 && (first < 0) == (last < 0) && last < kPositionLimit;
    // A cell at position -1 is not saved again, and layers that report no positions may have cells past the last.
    if (sane && suspect) erase(sequence, last + 1, kEnd);
    if (!sane || llama_state_seq_get_size(context, sequence) != used) return "its positions are out of range";

    const llama_model* weights = model->model;
    const bool has_next_position = recurrent_ || rotates_keys() || last + 1 < llama_model_n_ctx_train(weights);
    if (!suspect || last < 0 || !has_next_position || llama_model_has_encoder(weights)) return nullptr;
    ledgers[sequence].restart_at(last);
    try_token(sequence);
    return spoiled ? "its cells hold values that are not finite" : nullptr;
}

bool Context::load(llama_seq_id sequence, std::string_view state) {
    return llama_state_seq_set_data(context, reinterpret_cast<const uint8_t*>(state.data()), state.size(), sequence) > 0;
}

// Cells at impossible positions cannot be removed one by one, and removing a cell leaves its values behind.
void Context::rebuild_without(llama_seq_id damaged) {
    if (!memory_) return;
    std::vector<std::pair<llama_seq_id, std::string>> others;
    for (llama_seq_id sequence = 0; size_t(sequence) < ledgers.size(); ++sequence) {
        if (sequence != damaged) others.emplace_back(sequence, save(sequence));
    }
    llama_memory_clear(memory_, true);
    spoiled = false;
    for (const auto& [sequence, state] : others) {
        if (!load(sequence, state)) erase(sequence, 0, kEnd);
    }
}

}  // namespace addon

// Removing and shifting cells, and taking back a batch that failed or was cancelled.
#include "context.hpp"

namespace addon {

void Context::undo(uint64_t batch) {
    if (batch == version) outputs.clear();
    for (const Mark& mark : undoable_) {
        if (batch != 0 && mark.version == batch) take_back(mark);
    }
}

// After a batch that stopped half way.
void Context::roll_back() {
    if (!rolls_back) return;
    // A recurrent graph also moves the states of sequences that are not in the batch.
    for (size_t sequence = 0; recurrent_ && sequence < ledgers.size(); ++sequence) erase(llama_seq_id(sequence), 0, kEnd);
    for (const Mark& mark : marks_) take_back(mark);
}

void Context::take_back(Mark mark) {
    const bool trimmed = !recurrent_ && erase(mark.sequence, mark.last + 1, kEnd);
    // A sliding window may have dropped old cells to make room, and they cannot be brought back.
    // One token drops only what no later token would see.
    const bool restored = trimmed && (trying_ || first_position(mark.sequence) == mark.first);
    if (!restored) erase(mark.sequence, 0, kEnd);
}

llama_pos Context::first_position(llama_seq_id sequence) const {
    return memory_ ? llama_memory_seq_pos_min(memory_, sequence) : -1;
}

llama_pos Context::last_position(llama_seq_id sequence) const {
    return memory_ ? llama_memory_seq_pos_max(memory_, sequence) : -1;
}

bool Context::remove(llama_seq_id sequence, llama_pos start, llama_pos end) {
    const llama_pos last = last_position(sequence);
    if (start >= end || start > last) return true;
    // llama.cpp would report success for the middle of a recurrent state, and remove nothing.
    if (recurrent_ && (start > 0 || end <= last)) return false;
    if (start > 0 && end > last && has_forgotten_window(sequence, start)) return false;
    if (!erase(sequence, start, end)) return false;
    if (spoiled && last_position(sequence) < 0) rebuild_without(sequence);
    return true;
}

// Whether a sliding window has dropped cells that a token at this position would attend to.
bool Context::has_forgotten_window(llama_seq_id sequence, llama_pos position) const {
    const llama_pos window = llama_model_n_swa(model->model), first = first_position(sequence);
    const Ledger& ledger = ledgers[sequence];
    const llama_pos oldest = ledger.counted && !ledger.cells.empty() ? ledger.cells.front().position : 0;
    return window > 0 && first > std::max(oldest, position - window + 1);
}

bool Context::erase(llama_seq_id sequence, llama_pos start, llama_pos end) {
    if (!memory_ || !llama_memory_seq_rm(memory_, sequence, start, end == kEnd ? -1 : end)) return false;
    if (ledgers[sequence].counted) ledgers[sequence].remove(start, end);
    lineages_[sequence].branch(start);
    note_change(sequence);
    return true;
}

void Context::note_change(llama_seq_id sequence) {
    const llama_pos last = last_position(sequence);
    // Positions are those of the sliding window, so the layers without one may still hold older cells.
    if (last < 0) llama_memory_seq_rm(memory_, sequence, -1, -1);
    lineages_[sequence].branch(std::clamp(last, -1, kPositionLimit) + 1);
    if (last < 0 || !ledgers[sequence].counted) ledgers[sequence].restart_at(last);
    undoable_[sequence] = {};
}

bool Context::can_shift() const { return memory_ && !recurrent_ && llama_memory_can_shift(memory_); }

void Context::shift(llama_seq_id sequence, llama_pos start, llama_pos end, llama_pos delta) {
    if (delta == 0 || start >= end || start > last_position(sequence)) return;
    llama_memory_seq_add(memory_, sequence, start, end, delta);
    if (ledgers[sequence].counted) ledgers[sequence].shift(start, end, delta);
    lineages_[sequence].branch(std::max(start + std::min(delta, 0), 0));
    note_change(sequence);
    shift_pending_ = rotates_keys();
}

}  // namespace addon

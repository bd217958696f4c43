// Moving cells and states about, for the Engine's cache.
#include "context.hpp"

namespace addon {
namespace {

llama_state_seq_flags flags_for(bool partial) { return partial ? LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY : 0; }

}  // namespace

size_t Context::state_size(llama_seq_id sequence, bool partial) {
    const size_t heads = head ? head->state_size(sequence, partial) : 0;
    return heads + llama_state_seq_get_size_ext(context, sequence, flags_for(partial));
}

void Context::read_state(llama_seq_id sequence, bool partial, uint8_t* data, size_t size) {
    size_t written = head ? head->state_size(sequence, partial) : 0;
    if (head) head->read_state(sequence, partial, data, written);
    written += llama_state_seq_get_data_ext(context, data + written, size - written, sequence, flags_for(partial));
    model->check_workers();
    if (written != size) throw std::runtime_error("llama.cpp could not read the sequence's state");
}

bool Context::write_state(llama_seq_id sequence, bool partial, const uint8_t* data, size_t size) {
    const AssertionsThrow guard;
    const std::string_view heads = Head::part_of({reinterpret_cast<const char*>(data), size});
    size_t used = heads.size();
    used += llama_state_seq_set_data_ext(context, data + used, size - used, sequence, flags_for(partial));
    if (head && used == size) head->write_state(sequence, partial, heads);
    model->check_workers();
    ledgers[sequence].restart_at(last_position(sequence));
    return used == size;
}

void Context::share(llama_seq_id source, llama_seq_id target, llama_pos start, llama_pos end) {
    if (head) head->share(source, target, start, end);
    const AssertionsThrow guard;
    llama_memory_seq_cp(memory_, source, target, start, end);
    ledgers[target].restart_at(last_position(target));
}

bool Context::trim(llama_seq_id sequence, llama_pos start) {
    const bool is_done = llama_memory_seq_rm(memory_, sequence, start, -1);
    if (head && is_done) head->trim(sequence, start);
    ledgers[sequence].restart_at(last_position(sequence));
    return is_done;
}

void Context::wipe() {
    llama_memory_clear(memory_, true);
    if (head) head->wipe();
    ledgers.assign(ledgers.size(), {});
    spoiled = false;
}

}  // namespace addon

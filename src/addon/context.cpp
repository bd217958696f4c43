#include "context.hpp"

#include <limits>

#include "log.hpp"

namespace addon {
namespace {

constexpr llama_pos kEnd = std::numeric_limits<llama_pos>::max();
constexpr int kAborted = 2, kOutOfMemory = -2;

}  // namespace

std::unique_ptr<Context> Context::create(std::shared_ptr<Model> model, llama_context_params params,
                                         const std::atomic<bool>* abort) {
    auto self = std::make_unique<Context>();
    self->model = model;
    self->abort_ = abort;
    {
        std::shared_lock lock(model->adapter_list);
        AssertionsThrow guard;
        self->context = llama_init_from_model(model->model, params);
    }
    if (!self->context) return nullptr;
    llama_set_abort_callback(self->context, should_abort, self.get());
    self->memory_ = llama_get_memory(self->context);
    self->batch_ = llama_batch_ext_init(self->context);
    self->ledgers.resize(params.n_seq_max);
    self->last_rows.resize(params.n_seq_max, -1);
    self->embeddings = params.embeddings;
    self->recurrent_ = llama_model_is_recurrent(model->model) || llama_model_is_hybrid(model->model);
    return self;
}

Context::~Context() {
    if (process_ != current_process()) return;
    if (batch_) llama_batch_ext_free(batch_);
    if (context) llama_free(context);
}

// Runs after every node of a graph, on the thread that called `process`.
bool Context::should_abort(void* pointer) {
    const Context& self = *static_cast<Context*>(pointer);
    if (!self.abort_->load(std::memory_order_relaxed) && !self.flushing_) return false;
    // Stopping half way through a rotation of keys would corrupt them. It is over once the batch is in memory.
    const auto entered = [&](const Mark& mark) { return self.last_position(mark.sequence) != mark.last; };
    return !self.shift_pending_ || std::any_of(self.marks_.begin(), self.marks_.end(), entered);
}

int Context::process(const Batch& batch, bool encode) {
    if (*abort_ && !flushing_) return kAborted;
    drop_disposed_adapters();
    const bool remembers = memory_ && !encode;
    const bool output_all = embeddings || !remembers;
    fill(batch, output_all);
    outputs.clear();
    ++version;

    marks_.clear();
    for (const Batch::Entry& entry : batch.entries) {
        const auto marked = [&](const Mark& mark) { return mark.sequence == entry.sequence; };
        if (remembers && std::none_of(marks_.rbegin(), marks_.rend(), marked)) {
            marks_.push_back({entry.sequence, first_position(entry.sequence), last_position(entry.sequence)});
        }
    }

    int code;
    try {
        std::shared_lock lock(model->adapter_list, std::defer_lock);
        if (replans_) lock.lock();
        code = llama_process(context, remembers ? LLAMA_PROCESS_TYPE_DECODE : LLAMA_PROCESS_TYPE_ENCODE, batch_);
        llama_synchronize(context);
    } catch (const std::bad_alloc&) {
        code = kOutOfMemory;
    } catch (...) {
        roll_back(false);
        throw;
    }
    if (code >= 0) {
        replans_ = false;
        if (remembers) shift_pending_ = false;
    }
    if (code == kAborted || code < -1) roll_back(false);
    if (code != 0) return code;

    const bool plain = !has_adapters() && !llama_model_has_encoder(model->model);
    last_rows.assign(ledgers.size(), -1);
    for (const Batch::Entry& entry : batch.entries) {
        last_rows[entry.sequence] = int(outputs.size());
        outputs.push_back(entry.output || output_all);
        if (remembers) ledgers[entry.sequence].append({entry.position, entry.token}, plain);
    }
    return 0;
}

void Context::fill(const Batch& batch, bool output_all) {
    llama_batch_ext_clear(batch_);
    const size_t width = batch.embeddings.size() / batch.entries.size();
    const float* row = batch.embeddings.data();
    for (const Batch::Entry& entry : batch.entries) {
        const int index = width ? llama_batch_ext_add_embd(batch_, entry.sequence, {row, 1, width})
                                : llama_batch_ext_add_token(batch_, entry.sequence, entry.token);
        if (index < 0) throw std::invalid_argument("llama.cpp refused an entry of the batch");
        const llama_pos position[4] = {entry.position, entry.position, entry.position, 0};  // M-RoPE reads four
        llama_batch_ext_set_pos(batch_, index, position);
        llama_batch_ext_set_output_logits(batch_, index, entry.output || output_all);
        row += width;
    }
}

void Context::undo(uint64_t since) {
    if (since != version) return;
    outputs.clear();
    roll_back(true);
}

void Context::roll_back(bool finished) {
    if (recurrent_ && !finished) {
        // The graph also moves the states of sequences that are not in the batch, and it stopped half way.
        for (size_t sequence = 0; sequence < ledgers.size(); ++sequence) remove(llama_seq_id(sequence), 0, kEnd);
    }
    for (const Mark& mark : marks_) {
        // A sliding window may have dropped old cells to make room, and they cannot be brought back.
        const bool restored =
            !recurrent_ && remove(mark.sequence, mark.last + 1, kEnd) && first_position(mark.sequence) == mark.first;
        if (!restored) remove(mark.sequence, 0, kEnd);
    }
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
    if (!llama_memory_seq_rm(memory_, sequence, start, end > last ? -1 : end)) return false;
    if (last_position(sequence) < 0) {
        ledgers[sequence] = {};
    } else if (ledgers[sequence].counted) {
        ledgers[sequence].remove(start, end);
    } else {
        ledgers[sequence].restart_at(last_position(sequence));
    }
    ++version;
    return true;
}

bool Context::can_shift() const { return memory_ && !recurrent_ && llama_memory_can_shift(memory_); }

void Context::shift(llama_seq_id sequence, llama_pos start, llama_pos end, llama_pos delta) {
    if (delta == 0 || start >= end || start > last_position(sequence)) return;
    llama_memory_seq_add(memory_, sequence, start, end, delta);
    if (ledgers[sequence].counted) {
        ledgers[sequence].shift(start, end, delta);
    } else {
        ledgers[sequence].restart_at(last_position(sequence));
    }
    shift_pending_ = true;
    ++version;
}

// Cells saved before their keys are rotated would be wrong, and only a batch starts the rotation.
// So begin one, and abort it as soon as the rotation is over.
void Context::apply_pending_shift() {
    if (!shift_pending_) return;
    Batch batch;
    batch.entries.push_back({0, last_position(0) + 1, 0, false});
    flushing_ = true;
    const int code = process(batch, false);
    flushing_ = false;
    if (code == 0) undo(version);  // a GPU does not abort
    if (shift_pending_) throw std::runtime_error("llama.cpp could not apply the pending shift");
}

std::string Context::save(llama_seq_id sequence) {
    apply_pending_shift();
    std::string state(llama_state_seq_get_size(context, sequence), '\0');
    const size_t size = llama_state_seq_get_data(context, reinterpret_cast<uint8_t*>(state.data()), state.size(), sequence);
    if (size == 0) throw std::runtime_error("llama.cpp could not read the sequence's state");
    state.resize(size);
    return state;
}

std::string Context::restore(llama_seq_id sequence, const uint8_t* state, size_t size) {
    const Ledger ledger = ledgers[sequence];
    const std::string snapshot = save(sequence);
    remove(sequence, 0, kEnd);  // llama.cpp leaves the old cells when the new state has none
    ++version;

    size_t used;
    bool asserted;
    {
        AssertionsThrow guard;
        used = llama_state_seq_set_data(context, state, size, sequence);
        asserted = guard.fired();
    }
    const llama_pos first = first_position(sequence), last = last_position(sequence);
    const bool sane = first >= -1 && (first < 0) == (last < 0) && last < kPositionLimit;
    if (used == size && used > 0 && sane) {
        ledgers[sequence].restart_at(last);
        return "";
    }

    if (memory_) llama_memory_seq_rm(memory_, sequence, -1, -1);
    if (asserted || !sane) rebuild_without(sequence);
    ledgers[sequence] = load(sequence, snapshot) ? ledger : Ledger{};
    if (!sane) return "its positions are out of range";
    return used == 0 ? "llama.cpp refused it" : std::to_string(size - used) + " unexpected bytes follow the cells";
}

bool Context::load(llama_seq_id sequence, const std::string& state) {
    return llama_state_seq_set_data(context, reinterpret_cast<const uint8_t*>(state.data()), state.size(), sequence) > 0;
}

// Cells at impossible positions cannot be removed one by one.
void Context::rebuild_without(llama_seq_id damaged) {
    std::vector<std::pair<llama_seq_id, std::string>> others;
    for (llama_seq_id sequence = 0; size_t(sequence) < ledgers.size(); ++sequence) {
        if (sequence != damaged) others.emplace_back(sequence, save(sequence));
    }
    llama_memory_clear(memory_, true);
    for (const auto& [sequence, state] : others) {
        if (!load(sequence, state)) ledgers[sequence] = {};
    }
}

// Not llama_memory_seq_cp: that copies a whole split cache, and only at the next batch.
void Context::copy(llama_seq_id source, llama_seq_id target) {
    if (source == target) return;
    const std::string state = save(source);
    remove(target, 0, kEnd);
    ++version;
    if (!load(target, state)) throw std::runtime_error("the context has no room for a copy of the sequence");
    ledgers[target] = ledgers[source];
}

void Context::set_embeddings(bool enabled) {
    if (enabled == embeddings) return;
    llama_set_embeddings(context, embeddings = enabled);
    outputs.clear();
    replans_ = true;
}

void Context::set_adapters(std::vector<std::shared_ptr<Adapter>> adapters, std::vector<float> scales) {
    std::vector<llama_adapter_lora*> handles;
    for (const auto& adapter : adapters) handles.push_back(adapter->adapter);
    llama_set_adapters_lora(context, handles.data(), handles.size(), scales.data());
    adapters_.swap(adapters);
    scales_.swap(scales);
    replans_ = true;
}

void Context::drop_disposed_adapters() {
    std::vector<std::shared_ptr<Adapter>> adapters;
    std::vector<float> scales;
    for (size_t i = 0; i < adapters_.size(); ++i) {
        if (adapters_[i]->disposed) continue;
        adapters.push_back(adapters_[i]);
        scales.push_back(scales_[i]);
    }
    if (adapters.size() < adapters_.size()) set_adapters(std::move(adapters), std::move(scales));
}

bool Context::has_adapters() const {
    return std::any_of(scales_.begin(), scales_.end(), [](float scale) { return scale != 0; });
}

}  // namespace addon

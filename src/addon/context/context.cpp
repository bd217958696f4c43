#include "context.hpp"

#include <chrono>
#include <cmath>
#include <limits>

namespace addon {
namespace {

constexpr llama_pos kEnd = std::numeric_limits<llama_pos>::max();
constexpr int kAborted = 2, kOutOfMemory = -2;

bool rotates_keys(const llama_model* model) { return llama_model_rope_type(model) != LLAMA_ROPE_TYPE_NONE; }

}  // namespace

std::unique_ptr<Context> Context::create(std::shared_ptr<Model> model, llama_context_params params,
                                         const std::atomic<bool>* abort) {
    auto self = std::make_unique<Context>();
    self->model = model;
    self->abort_ = abort;
    {
        std::shared_lock lock(model->adapter_list);
        self->context = model->new_context(params);
    }
    model->check_workers();
    if (!self->context) return nullptr;
    llama_set_abort_callback(self->context, should_abort, self.get());
    self->memory_ = llama_get_memory(self->context);
    self->batch_ = llama_batch_ext_init(self->context);
    self->ledgers.resize(params.n_seq_max);
    self->undoable_.resize(params.n_seq_max);
    self->last_rows.resize(params.n_seq_max, -1);
    self->embeddings = params.embeddings;
    self->threads = params.n_threads;
    self->batch_threads = params.n_threads_batch;
    self->recurrent_ = llama_model_is_recurrent(model->model) || llama_model_is_hybrid(model->model);
    // llama.cpp copies a split cache whole, and only at the next batch. A window never reuses a shared cell.
    self->shares_cells_ = params.kv_unified && !self->recurrent_ && llama_model_n_swa(model->model) == 0;
    return self;
}

Context::~Context() {
    if (process_ != current_process()) return;
    if (batch_) llama_batch_ext_free(batch_);
    model->free_context(context);
}

// Runs after every node of a graph, on the thread that called `process`.
bool Context::should_abort(void* pointer) {
    Context& self = *static_cast<Context*>(pointer);
    self.planning_.reset();
    if (!self.abort_->load(std::memory_order_relaxed) || self.trying_) return false;
    // Stopping half way through a rotation of keys would corrupt them. It is over once the batch is in memory.
    const auto entered = [&](const Mark& mark) { return self.last_position(mark.sequence) != mark.last; };
    return !self.shift_pending_ || std::any_of(self.marks_.begin(), self.marks_.end(), entered);
}

int Context::process(const Batch& batch, bool encode) {
    if (*abort_ && !trying_) return kAborted;
    if (exhausted) return kOutOfMemory;
    model->check_workers();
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
            marks_.push_back({entry.sequence, first_position(entry.sequence), last_position(entry.sequence), version});
        }
    }

    int code;
    try {
        std::shared_lock lock(model->adapter_list, std::defer_lock);
        if (replans_) lock.lock();
        const ExhaustionThrows guard;
        const bool is_causal = llama_get_causal_attn(context);
        const auto restore = [&](llama_context* changed) { llama_set_causal_attn(changed, is_causal); };
        const std::unique_ptr<llama_context, decltype(restore)> whole(batch.is_whole ? context : nullptr, restore);
        if (whole) llama_set_causal_attn(context, false);
        planning_.emplace();  // an adapter of an odd shape fails an assertion only when a graph is built
        code = evaluate(remembers ? LLAMA_PROCESS_TYPE_DECODE : LLAMA_PROCESS_TYPE_ENCODE, batch.entries.size());
        model->check_workers();
    } catch (const DeviceExhausted&) {
        exhausted = true;
        code = kOutOfMemory;
    } catch (const std::bad_alloc&) {
        code = kOutOfMemory;
    } catch (...) {
        planning_.reset();
        roll_back();
        throw;
    }
    planning_.reset();
    if (code >= 0) {
        replans_ = false;
        if (remembers) shift_pending_ = false;
    }
    if (code == kAborted || code < -1) roll_back();
    if (code != 0) return code;

    const bool plain = !has_adapters() && !llama_model_has_encoder(model->model);
    last_rows.assign(ledgers.size(), -1);
    for (const Batch::Entry& entry : batch.entries) {
        last_rows[entry.sequence] = int(outputs.size());
        outputs.push_back(entry.output || output_all);
        if (remembers) ledgers[entry.sequence].append({entry.position, entry.token}, plain);
    }
    for (const Mark& mark : marks_) {
        undoable_[mark.sequence] = mark;
        const int row = last_rows[mark.sequence];
        const float* logits = outputs[row] && !embeddings ? llama_get_logits_ith(context, row) : nullptr;
        if (logits && std::isnan(*logits)) spoiled_ = true;
    }
    return 0;
}

int Context::evaluate(llama_process_type type, size_t tokens) {
    const int wanted = tokens > 1 ? batch_threads : threads;
    // A thread that waits for a device is idle without being short of a core.
    const bool yields = !threads_are_fixed && model->is_on_the_cpu();
    const auto start = yields ? Governor::Clocks::now() : Governor::Clocks{};
    const int allowed = yields ? governor_.allow(wanted, start.wall) : wanted;
    const int most = allowed < wanted ? allowed : GGML_MAX_N_THREADS;
    const int single = std::min(threads, most), several = std::min(batch_threads, most);
    if (single != llama_n_threads(context) || several != llama_n_threads_batch(context)) {
        llama_set_n_threads(context, single, several);
    }
    last_threads = allowed;
    const auto entered = std::chrono::steady_clock::now();
    const int code = llama_process(context, type, batch_);
    llama_synchronize(context);
    seconds_evaluating += std::chrono::duration<double>(std::chrono::steady_clock::now() - entered).count();
    if (yields) governor_.observe(allowed, start, Governor::Clocks::now());
    return code;
}

void Context::fill(const Batch& batch, bool output_all) {
    llama_batch_ext_clear(batch_);
    const size_t width = batch.embeddings.size() / batch.entries.size();
    const float* row = batch.embeddings.data();
    for (const Batch::Entry& entry : batch.entries) {
        const int index = width ? llama_batch_ext_add_embd(batch_, entry.sequence, {row, 1, width})
                                : llama_batch_ext_add_token(batch_, entry.sequence, entry.token);
        if (index < 0) throw std::invalid_argument("llama.cpp refused an entry of the batch");
        const llama_pos at = entry.position;
        const llama_pos position[4] = {at, at + std::max(entry.row, 0), at + std::max(entry.column, 0), 0};  // for M-RoPE
        llama_batch_ext_set_pos(batch_, index, position);
        llama_batch_ext_set_output_logits(batch_, index, entry.output || output_all);
        row += width;
    }
}

void Context::undo(uint64_t batch) {
    if (batch == version) outputs.clear();
    for (const Mark& mark : undoable_) {
        if (batch != 0 && mark.version == batch) take_back(mark);
    }
}

// After a batch that stopped half way.
void Context::roll_back() {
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

bool Context::has_grids() const {
    const llama_rope_type type = llama_model_rope_type(model->model);
    return type == LLAMA_ROPE_TYPE_MROPE || type == LLAMA_ROPE_TYPE_IMROPE;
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
    if (spoiled_ && last_position(sequence) < 0) rebuild_without(sequence);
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
    note_change(sequence);
    return true;
}

void Context::note_change(llama_seq_id sequence) {
    const llama_pos last = last_position(sequence);
    // Positions are those of the sliding window, so the layers without one may still hold older cells.
    if (last < 0) llama_memory_seq_rm(memory_, sequence, -1, -1);
    if (last < 0 || !ledgers[sequence].counted) ledgers[sequence].restart_at(last);
    undoable_[sequence] = {};
}

bool Context::can_shift() const { return memory_ && !recurrent_ && llama_memory_can_shift(memory_); }

void Context::shift(llama_seq_id sequence, llama_pos start, llama_pos end, llama_pos delta) {
    if (delta == 0 || start >= end || start > last_position(sequence)) return;
    llama_memory_seq_add(memory_, sequence, start, end, delta);
    if (ledgers[sequence].counted) ledgers[sequence].shift(start, end, delta);
    note_change(sequence);
    shift_pending_ = rotates_keys(model->model);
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
    erase(sequence, 0, kEnd);  // llama.cpp leaves the old cells when the new state has none
    if (spoiled_) rebuild_without(sequence);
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
    ledgers[sequence] = load(sequence, snapshot) ? ledger : Ledger{};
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
    const bool has_next_position = recurrent_ || rotates_keys(weights) || last + 1 < llama_model_n_ctx_train(weights);
    if (!suspect || last < 0 || !has_next_position || llama_model_has_encoder(weights)) return nullptr;
    ledgers[sequence].restart_at(last);
    try_token(sequence);
    return spoiled_ ? "its cells hold values that are not finite" : nullptr;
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
    spoiled_ = false;
    for (const auto& [sequence, state] : others) {
        if (!load(sequence, state)) ledgers[sequence] = {};
    }
}

void Context::copy(llama_seq_id source, llama_seq_id target) {
    if (source == target) return;
    erase(target, 0, kEnd);
    if (shares_cells_) {
        llama_memory_seq_cp(memory_, source, target, -1, -1);
    } else if (!load(target, save(source))) {
        throw std::runtime_error("the context has no room for a copy of the sequence");
    }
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

// Creating a context, and evaluating its batches.
#include "context.hpp"

#include <cmath>

namespace addon {
namespace {

constexpr int kAborted = 2, kOutOfMemory = -2;

}  // namespace

std::unique_ptr<Context> Context::create(std::shared_ptr<Model> model, llama_context_params params,
                                         const std::atomic<bool>* abort) {
    auto self = std::make_unique<Context>();
    self->model = model;
    self->abort_ = abort;
    self->params_ = params;
    {
        std::shared_lock lock(model->adapter_list);
        self->context = model->new_context(params, &self->shortlist);
    }
    model->check_workers();
    if (!self->context) return nullptr;
    llama_set_abort_callback(self->context, should_abort, self.get());
    self->memory_ = llama_get_memory(self->context);
    self->batch_ = llama_batch_ext_init(self->context);
    self->ledgers.resize(params.n_seq_max);
    self->lineages_.resize(params.n_seq_max);
    self->undoable_.resize(params.n_seq_max);
    self->last_rows.resize(params.n_seq_max, -1);
    self->embeddings = params.embeddings;
    self->threads = params.n_threads;
    self->batch_threads = params.n_threads_batch;
    self->recurrent_ = llama_model_is_recurrent(model->model) || llama_model_is_hybrid(model->model);
    return self;
}

Context::~Context() {
    if (process_ != current_process()) return;
    head.reset();
    if (batch_) llama_batch_ext_free(batch_);
    model->free_context(context);
}

bool Context::add_head(std::shared_ptr<Model> weights) {
    std::shared_lock lock(weights->adapter_list);
    head = Head::create(weights, context, params_);
    replans_ = true;
    return head != nullptr;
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
        if (head) head->catch_up_if_behind();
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

    if (head) head->observe(batch);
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
        if (logits && std::isnan(*logits)) spoiled = true;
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
    const int code = llama_process(context, type, batch_);
    llama_synchronize(context);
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

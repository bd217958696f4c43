#include "network.hpp"

#include <stdexcept>

#include "runtime/log.hpp"

namespace addon::rwkv {

std::unique_ptr<Network> Network::load(const std::string& path, const char* mapping, size_t size, Version version,
                                       kernels::Choice kernels, const std::atomic<bool>& aborted) {
    AssertionsThrow guard;
    const kernels::Scope scope(kernels);
    try {
        return std::unique_ptr<Network>(new Network(Weights(path, mapping, size, aborted), version, aborted));
    } catch (const Aborted&) {
        return nullptr;
    }
}

Network::Network(Weights weights, Version version, const std::atomic<bool>& aborted)
    : weights_(std::move(weights)), shape_(weights_, version) {
    for (ggml_tensor** state : {&before_, &after_})
        *state = ggml_new_tensor_2d(states_.get(), GGML_TYPE_F32, shape_.width, shape_.state_size() / shape_.width);
    // Building a graph asks for every weight, so all are checked before the sizes that they claim take memory.
    Graph(shape_, weights_, before_, after_, 1, 1);
    weights_.refuse_unused();

    state_buffer_.reset(ggml_backend_alloc_ctx_tensors_from_buft(states_.get(), ggml_backend_cpu_buffer_type()));
    backend_.reset(ggml_backend_dev_init(cpu_device(), nullptr));
    if (!state_buffer_ || !backend_) throw std::bad_alloc();
    ggml_backend_t backend = backend_.get();
    ggml_backend_set_abort_callback_t(cpu_function("ggml_backend_set_abort_callback"))(
        backend, [](void* flag) { return static_cast<std::atomic<bool>*>(flag)->load(); },
        const_cast<std::atomic<bool>*>(&aborted));
    scheduler_.reset(ggml_backend_sched_new(&backend, nullptr, 1, shape_.most_nodes(), false, false));
}

bool Network::evaluate(const std::vector<int32_t>& tokens, float* state, float* logits, int rows) {
    if (!graph_ || graph_->count != int(tokens.size()) || graph_->rows != rows) plan(int(tokens.size()), rows);
    ggml_backend_tensor_set(graph_->tokens, tokens.data(), 0, ggml_nbytes(graph_->tokens));
    ggml_backend_tensor_set(before_, state, 0, ggml_nbytes(before_));
    const ggml_status status = compute();
    if (status == GGML_STATUS_ABORTED) return false;
    if (status == GGML_STATUS_ALLOC_FAILED) throw std::bad_alloc();
    if (status != GGML_STATUS_SUCCESS) throw std::runtime_error(ggml_status_to_string(status));
    ggml_backend_tensor_get(after_, state, 0, ggml_nbytes(after_));
    if (rows) ggml_backend_tensor_get(graph_->logits, logits, 0, ggml_nbytes(graph_->logits));
    return true;
}

void Network::plan(int count, int rows) {
    AssertionsThrow guard;
    graph_.reset();
    ggml_backend_sched_reset(scheduler_.get());
    Graph graph(shape_, weights_, before_, after_, count, rows);
    if (!ggml_backend_sched_alloc_graph(scheduler_.get(), graph.nodes)) throw std::bad_alloc();
    graph_ = std::move(graph);
}

ggml_status Network::compute() {
    const auto start = Governor::Clocks::now();
    const int allowed = threads_are_fixed ? threads : governor_.allow(threads, start.wall);
    ggml_backend_set_n_threads_t(cpu_function("ggml_backend_set_n_threads"))(backend_.get(), allowed);
    const ggml_status status = ggml_backend_sched_graph_compute(scheduler_.get(), graph_->nodes);
    if (!threads_are_fixed) governor_.observe(allowed, start, Governor::Clocks::now());
    return status;
}

}  // namespace addon::rwkv

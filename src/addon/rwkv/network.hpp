// Loads and runs an RWKV model of graph.hpp on the CPU. It keeps no state of its own between calls.
#pragma once

#include <memory>
#include <optional>

#include "context/governor.hpp"
#include "graph.hpp"
#include "kernels/kernels.hpp"

namespace addon::rwkv {

class Network {
public:
    // Null if it was aborted. A file that is not such a model throws `std::runtime_error`. See `Weights`.
    static std::unique_ptr<Network> load(const std::string& path, const char* mapping, size_t size, Version version,
                                         kernels::Choice kernels, const std::atomic<bool>& aborted);

    // Advances `state` over valid token ids, and writes the logits of the last `rows` of them. If it is aborted, it
    // changes neither and returns false.
    bool evaluate(const std::vector<int32_t>& tokens, float* state, float* logits, int rows);

    const Shape& shape() const { return shape_; }

    int threads = 1;
    bool threads_are_fixed = false;

private:
    Network(Weights weights, Version version, const std::atomic<bool>& aborted);
    void plan(int count, int rows);
    ggml_status compute();

    Weights weights_;
    const Shape shape_;
    const ggml_context_ptr states_ = new_context(2);
    ggml_tensor *before_, *after_;
    ggml_backend_buffer_ptr state_buffer_;
    ggml_backend_ptr backend_;
    std::optional<Graph> graph_;  // the last one, which generation uses again and again
    ggml_backend_sched_ptr scheduler_;
    Governor governor_;
};

}  // namespace addon::rwkv

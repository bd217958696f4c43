// The arithmetic of the RWKV versions that llama.cpp has no architecture for, as ggml graphs.
//
// A state is one run of floats. For each layer it has the attention's last input, the layer's memory, and the
// feed-forward's last input. The memory is a matrix for each head, or in version 4 three vectors.
#pragma once

#include "weights.hpp"

namespace addon::rwkv {

enum class Version { k4, k5, k7a };

struct Shape {
    // Reads the sizes from the tensors. Throws `std::runtime_error` for those that cannot be computed with.
    Shape(const Weights& weights, Version version);

    int64_t memory_rows() const { return version == Version::k4 ? 3 : head_size; }
    int64_t state_size() const { return layers * (memory_rows() + 2) * width; }
    size_t most_nodes() const { return 64 + 192 * layers; }

    Version version;
    int64_t vocabulary, width, layers = 0, head_size = 1;
};

struct Graph {
    // Reads `count` tokens after the state `before` into `after`, and has logits for the last `rows` of them.
    Graph(const Shape& shape, Weights& weights, ggml_tensor* before, ggml_tensor* after, int count, int rows);

    ggml_context_ptr context;
    ggml_cgraph* nodes;
    ggml_tensor *tokens, *logits = nullptr;
    int count, rows;
};

}  // namespace addon::rwkv

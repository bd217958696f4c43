#include "graph.hpp"

#include <algorithm>
#include <string_view>

namespace kernels {

bool computes(const ggml_tensor& node) {
    return !ggml_op_is_empty(node.op) && !ggml_is_empty(&node) && node.flags & GGML_TENSOR_FLAG_COMPUTE;
}

bool are_logits(const ggml_tensor& node) { return std::string_view(node.name) == "result_output"; }

bool overlap(const ggml_tensor& a, const ggml_tensor& b) {
    const uintptr_t first = uintptr_t(a.data), second = uintptr_t(b.data);
    return first < second + ggml_nbytes(&b) && second < first + ggml_nbytes(&a);
}

bool coincide(const ggml_tensor& a, const ggml_tensor& b) {
    return a.data == b.data && ggml_nelements(&a) == ggml_nelements(&b) && is_plain(a) && is_plain(b);
}

std::optional<size_t> row_stride(const ggml_tensor& tensor) {
    if (!has_float_rows(tensor)) return {};
    const int axis = tensor.ne[1] > 1 ? 1 : tensor.ne[2] > 1 ? 2 : 3;
    for (int next = axis + 1, rows = int(tensor.ne[axis]); next < GGML_MAX_DIMS; rows *= int(tensor.ne[next++])) {
        if (tensor.ne[next] > 1 && tensor.nb[next] != rows * tensor.nb[axis]) return {};
    }
    return tensor.nb[axis] / sizeof(float);
}

std::vector<Reader> readers_of(const ggml_cgraph& graph, int index) {
    constexpr int kFarthest = 96;  // nodes; the parts that we match are shorter
    const ggml_tensor& owner = *graph.nodes[index];
    if (owner.view_src || owner.flags & GGML_TENSOR_FLAG_OUTPUT) return {};
    const auto is_alias = [&](const ggml_tensor* tensor) {
        while (tensor && tensor != &owner && tensor->view_src == &owner && ggml_op_is_empty(tensor->op))
            tensor = tensor->src[0];
        return tensor == &owner;
    };
    std::vector<Reader> readers;
    int uses = ggml_node_get_use_count(&graph, index);
    for (int at = index + 1; uses > 0 && at < std::min(graph.n_nodes, index + kFarthest); ++at) {
        const ggml_tensor* node = graph.nodes[at];
        for (const ggml_tensor* source : node->src) {
            if (!source || !is_alias(source)) continue;
            --uses;
            if (!is_alias(node)) {
                readers.push_back({at, node, source});
            } else if (node->flags & GGML_TENSOR_FLAG_OUTPUT) {
                return {};
            } else {
                uses += ggml_node_get_use_count(&graph, at);
            }
        }
    }
    return uses == 0 ? readers : std::vector<Reader>{};
}

}  // namespace kernels

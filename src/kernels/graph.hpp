// Questions about a ggml graph and its tensors, for matching parts of it.
#pragma once

#include <optional>
#include <vector>

#include "ggml-impl.h"

namespace kernels {

constexpr size_t divide_up(size_t total, size_t part) { return (total + part - 1) / part; }

// The start of a row, counting through the three outer dimensions.
inline char* row_of(const ggml_tensor& tensor, size_t row) {
    char* data = static_cast<char*>(tensor.data);
    if (row < size_t(tensor.ne[1])) return data + row * tensor.nb[1];
    const size_t plane = row / tensor.ne[1];
    return data + row % tensor.ne[1] * tensor.nb[1] + plane % tensor.ne[2] * tensor.nb[2] +
           plane / tensor.ne[2] * tensor.nb[3];
}

inline bool has_float_rows(const ggml_tensor& tensor) {
    return tensor.type == GGML_TYPE_F32 && tensor.nb[0] == sizeof(float);
}
inline bool is_plain(const ggml_tensor& tensor) { return tensor.type == GGML_TYPE_F32 && ggml_is_contiguous(&tensor); }
// The tensor that owns its memory.
inline const ggml_tensor& base_of(const ggml_tensor& tensor) { return tensor.view_src ? *tensor.view_src : tensor; }

bool computes(const ggml_tensor& node);
bool are_logits(const ggml_tensor& node);
bool overlap(const ggml_tensor& a, const ggml_tensor& b);
// Whether the two are the same values in the same order, however they are shaped.
bool coincide(const ggml_tensor& a, const ggml_tensor& b);
// The floats from each row to the next, if that is always the same.
std::optional<size_t> row_stride(const ggml_tensor& tensor);

// A node that reads another, perhaps through views.
struct Reader {
    int index;
    const ggml_tensor *node, *source;  // the one of its sources that it reads
};

// All the readers of a node, in order. None if anything else may see its result.
std::vector<Reader> readers_of(const ggml_cgraph& graph, int index);

}  // namespace kernels

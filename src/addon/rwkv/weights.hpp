// The tensors of a mapped GGUF file, each checked and made ready when it is first asked for.
#pragma once

#include <atomic>
#include <string>
#include <unordered_map>
#include <vector>

#include "ggml-backend.h"
#include "ggml-cpp.h"

namespace addon::rwkv {

struct Aborted {};

// A tensor that is missing, or has another shape or type than its use needs, throws `std::runtime_error`.
class Weights {
public:
    // `mapping` is the whole of the file at `path`, and outlives this object, as does `aborted`.
    Weights(const std::string& path, const char* mapping, size_t size, const std::atomic<bool>& aborted);

    bool has(const std::string& name) const { return tensors_.count(name); }
    int64_t length(const std::string& name, int axis) const { return find(name)->ne[axis]; }

    ggml_tensor* floats(const std::string& name, int64_t columns, int64_t rows = 1);
    // For products. It is packed if the kernels of the current `kernels::Scope` gain by that.
    ggml_tensor* matrix(const std::string& name, int64_t columns, int64_t rows);
    // For looking up rows. It stays in the mapping, so only the rows that are used take memory.
    ggml_tensor* table(const std::string& name, int64_t columns, int64_t rows);

    void refuse_unused() const;

private:
    ggml_tensor* find(const std::string& name) const;
    ggml_tensor* checked(const std::string& name, int64_t columns, int64_t rows) const;
    char* bytes_of(const ggml_tensor& tensor) const;
    void pack(ggml_tensor* tensor);

    const char* const mapping_;
    const size_t size_;
    const std::atomic<bool>& aborted_;
    gguf_context_ptr file_;
    ggml_context_ptr headers_;
    std::unordered_map<std::string, ggml_tensor*> tensors_;
    std::vector<ggml_backend_buffer_ptr> buffers_;  // the mapping's, then one for each packed matrix
};

ggml_backend_dev_t cpu_device();
void* cpu_function(const char* name);
// Room for the headers of so many tensors, and for `extra` bytes.
ggml_context_ptr new_context(size_t tensors, size_t extra = 0);

}  // namespace addon::rwkv

#include "weights.hpp"

#include <algorithm>
#include <iterator>
#include <stdexcept>

namespace addon::rwkv {
namespace {

// What a conversion can write. The CPU both multiplies by these and looks rows up in them.
constexpr ggml_type kTypes[] = {GGML_TYPE_F32,   GGML_TYPE_F16,    GGML_TYPE_BF16, GGML_TYPE_Q8_0,   GGML_TYPE_Q5_1,
                                GGML_TYPE_Q5_0,  GGML_TYPE_Q4_1,   GGML_TYPE_Q4_0, GGML_TYPE_Q6_K,   GGML_TYPE_Q5_K,
                                GGML_TYPE_Q4_K,  GGML_TYPE_Q3_K,   GGML_TYPE_Q2_K, GGML_TYPE_IQ4_NL, GGML_TYPE_IQ4_XS,
                                GGML_TYPE_IQ3_S, GGML_TYPE_IQ3_XXS};
constexpr size_t kAlignment = 32;

[[noreturn]] void refuse(const std::string& name, const std::string& fault) {
    throw std::runtime_error("the tensor " + name + " " + fault);
}

std::string shape(int64_t columns, int64_t rows) { return std::to_string(rows) + " x " + std::to_string(columns); }

// A buffer type says whether it can hold a matrix by way of a product with it.
bool suits(ggml_backend_buffer_type_t type, ggml_tensor* matrix) {
    const ggml_context_ptr context = new_context(2);
    ggml_tensor* tokens = ggml_new_tensor_2d(context.get(), GGML_TYPE_F32, matrix->ne[0], 512);
    const ggml_tensor* product = ggml_mul_mat(context.get(), matrix, tokens);
    const ggml_backend_buffer_ptr empty(ggml_backend_buft_alloc_buffer(type, 0));
    matrix->buffer = empty.get();
    const bool supported = ggml_backend_dev_supports_op(cpu_device(), product);
    matrix->buffer = nullptr;
    return supported;
}

}  // namespace

ggml_backend_dev_t cpu_device() { return ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU); }

void* cpu_function(const char* name) {
    return ggml_backend_reg_get_proc_address(ggml_backend_dev_backend_reg(cpu_device()), name);
}

ggml_context_ptr new_context(size_t tensors, size_t extra) {
    return ggml_context_ptr(ggml_init({tensors * ggml_tensor_overhead() + extra, nullptr, true}));
}

Weights::Weights(const std::string& path, const char* mapping, size_t size, const std::atomic<bool>& aborted)
    : mapping_(mapping), size_(size), aborted_(aborted) {
    ggml_context* headers = nullptr;
    file_.reset(gguf_init_from_file(path.c_str(), {true, &headers}));
    if (!file_) throw std::runtime_error("its header cannot be read");
    headers_.reset(headers);
    for (ggml_tensor* tensor = ggml_get_first_tensor(headers); tensor; tensor = ggml_get_next_tensor(headers, tensor))
        tensors_[tensor->name] = tensor;
    buffers_.emplace_back(ggml_backend_cpu_buffer_from_ptr(const_cast<char*>(mapping), size));
    ggml_backend_buffer_set_usage(buffers_[0].get(), GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
}

ggml_tensor* Weights::floats(const std::string& name, int64_t columns, int64_t rows) {
    if (const ggml_type type = find(name)->type; type != GGML_TYPE_F32)
        refuse(name, std::string("has the type ") + ggml_type_name(type) + ", not f32");
    return table(name, columns, rows);
}

ggml_tensor* Weights::matrix(const std::string& name, int64_t columns, int64_t rows) {
    if (ggml_tensor* tensor = checked(name, columns, rows); !tensor->buffer) pack(tensor);
    return table(name, columns, rows);
}

ggml_tensor* Weights::table(const std::string& name, int64_t columns, int64_t rows) {
    ggml_tensor* tensor = checked(name, columns, rows);
    if (!tensor->buffer) ggml_backend_tensor_alloc(buffers_[0].get(), tensor, bytes_of(*tensor));
    return tensor;
}

void Weights::refuse_unused() const {
    for (const auto& [name, tensor] : tensors_) {
        if (!tensor->buffer) refuse(name, "is no part of this version");
    }
}

ggml_tensor* Weights::find(const std::string& name) const {
    const auto found = tensors_.find(name);
    if (found == tensors_.end()) refuse(name, "is missing");
    if (ggml_is_empty(found->second)) refuse(name, "is empty");
    return found->second;
}

ggml_tensor* Weights::checked(const std::string& name, int64_t columns, int64_t rows) const {
    ggml_tensor* tensor = find(name);
    if (std::find(std::begin(kTypes), std::end(kTypes), tensor->type) == std::end(kTypes))
        refuse(name, std::string("cannot have the type ") + ggml_type_name(tensor->type));
    if (!ggml_is_matrix(tensor)) refuse(name, "has more than two axes");
    if (tensor->ne[0] != columns || tensor->ne[1] != rows)
        refuse(name, "is " + shape(tensor->ne[0], tensor->ne[1]) + ", not " + shape(columns, rows));
    return tensor;
}

char* Weights::bytes_of(const ggml_tensor& tensor) const {
    const size_t start = gguf_get_data_offset(file_.get());
    const size_t offset = gguf_get_tensor_offset(file_.get(), gguf_find_tensor(file_.get(), tensor.name));
    if (start > size_ || offset > size_ - start || ggml_nbytes(&tensor) > size_ - start - offset)
        refuse(tensor.name, "is not within the file bounds");
    if ((start + offset) % kAlignment) refuse(tensor.name, "is not aligned");
    return const_cast<char*>(mapping_) + start + offset;
}

void Weights::pack(ggml_tensor* tensor) {
    if (aborted_) throw Aborted{};
    const char* bytes = bytes_of(*tensor);
    const auto list = ggml_backend_dev_get_extra_bufts_t(cpu_function("ggml_backend_dev_get_extra_bufts"));
    for (ggml_backend_buffer_type_t* type = list ? list(cpu_device()) : nullptr; type && *type; ++type) {
        if (!suits(*type, tensor)) continue;
        const size_t size = ggml_backend_buft_get_alloc_size(*type, tensor);
        ggml_backend_buffer_t buffer = buffers_.emplace_back(ggml_backend_buft_alloc_buffer(*type, size)).get();
        if (!buffer) throw std::bad_alloc();
        ggml_backend_buffer_set_usage(buffer, GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
        ggml_backend_tensor_alloc(buffer, tensor, ggml_backend_buffer_get_base(buffer));
        return ggml_backend_tensor_set(tensor, bytes, 0, ggml_nbytes(tensor));
    }
}

}  // namespace addon::rwkv

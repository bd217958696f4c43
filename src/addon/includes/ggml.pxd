# The parts of ggml's public headers that are called from Cython.
from libc.stdint cimport int64_t

from native_errors cimport raise_in_python


cdef extern from "ggml.h" nogil:
    enum:
        GGML_MAX_DIMS
        GGML_MAX_N_THREADS

    enum ggml_type:
        GGML_TYPE_F32
        GGML_TYPE_F16
        GGML_TYPE_COUNT

    struct ggml_context

    int64_t ggml_blck_size(ggml_type type)
    size_t ggml_type_size(ggml_type type)
    const char* ggml_type_name(ggml_type type)
    size_t ggml_tensor_overhead()
    size_t ggml_graph_overhead_custom(size_t size, bint grads)


cdef extern from "gguf.h" nogil:
    struct gguf_context

    struct gguf_init_params:
        bint no_alloc
        ggml_context** ctx

    gguf_context* gguf_init_from_file(const char* path, gguf_init_params params) except +
    int64_t gguf_get_n_tensors(const gguf_context* file)
    const char* gguf_get_tensor_name(const gguf_context* file, int64_t index)
    size_t gguf_get_tensor_size(const gguf_context* file, int64_t index)
    ggml_type gguf_get_tensor_type(const gguf_context* file, int64_t index)
    void gguf_free(gguf_context* file)


cdef extern from "ggml-cpu.h" nogil:
    enum ggml_numa_strategy:
        GGML_NUMA_STRATEGY_DISTRIBUTE
        GGML_NUMA_STRATEGY_ISOLATE
        GGML_NUMA_STRATEGY_NUMACTL
        GGML_NUMA_STRATEGY_MIRROR


cdef extern from "ggml-backend.h" nogil:
    struct ggml_backend_device
    struct ggml_backend_reg
    struct ggml_backend_buffer_type
    ctypedef ggml_backend_device* ggml_backend_dev_t
    ctypedef ggml_backend_reg* ggml_backend_reg_t

    enum device_type "ggml_backend_dev_type":
        GGML_BACKEND_DEVICE_TYPE_CPU
        GGML_BACKEND_DEVICE_TYPE_GPU
        GGML_BACKEND_DEVICE_TYPE_IGPU

    struct ggml_backend_dev_caps:
        bint buffer_from_host_ptr

    struct ggml_backend_dev_props:
        const char* device_id
        size_t memory_free
        size_t memory_total
        ggml_backend_dev_caps caps

    size_t ggml_backend_dev_count() except +raise_in_python
    ggml_backend_dev_t ggml_backend_dev_get(size_t index)
    const char* ggml_backend_dev_name(ggml_backend_dev_t device)
    const char* ggml_backend_dev_description(ggml_backend_dev_t device)
    int ggml_backend_dev_type(ggml_backend_dev_t device)
    ggml_backend_reg_t ggml_backend_dev_backend_reg(ggml_backend_dev_t device)
    ggml_backend_buffer_type* ggml_backend_dev_buffer_type(ggml_backend_dev_t device) except +raise_in_python
    ggml_backend_buffer_type* ggml_backend_cpu_buffer_type()
    const char* ggml_backend_buft_name(ggml_backend_buffer_type* buffer_type)

    size_t ggml_backend_reg_count() except +raise_in_python
    ggml_backend_reg_t ggml_backend_reg_get(size_t index)
    const char* ggml_backend_reg_name(ggml_backend_reg_t backend)
    size_t ggml_backend_reg_dev_count(ggml_backend_reg_t backend)
    ggml_backend_reg_t ggml_backend_load(const char* path) except +raise_in_python
    void ggml_backend_load_all_from_path(const char* folder) except +raise_in_python

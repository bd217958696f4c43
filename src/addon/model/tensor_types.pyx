# Finds a tensor whose type is damaged. llama.cpp would load it, and crash at the first batch.

cdef extern from "gguf.h" nogil:
    ggml.ggml_type gguf_get_tensor_type(const ggml.gguf_context* file, int64_t index)
    const char* ggml_type_name(ggml.ggml_type kind)


cdef _check_tensor_types(list parts):
    """For files that llama.cpp has just loaded."""
    cdef ggml.gguf_context* file
    cdef string path
    for part in parts:
        path = os.fsencode(part)
        with nogil:
            file = ggml.gguf_init_from_file(path.c_str(), ggml.gguf_init_params(no_alloc=True, ctx=NULL))
        try:
            for index in range(ggml.gguf_get_n_tensors(file) if file else 0):
                name = _decoded(ggml.gguf_get_tensor_name(file, index))
                kind = _decoded(ggml_type_name(gguf_get_tensor_type(file, index)))
                model_file.check_tensor(part, name, kind)
        finally:
            ggml.gguf_free(file)

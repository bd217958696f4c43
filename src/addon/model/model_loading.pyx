# What goes into a model's load (mode, devices, overrides) and what is read after it (metadata, kind).

ctypedef int32_t (*_MetadataGetter)(const llama.llama_model*, int32_t, char*, size_t) noexcept nogil


cdef llama.llama_load_mode _load_mode(dict options) except *:
    cdef bint mapped = _flag(options.get("useMmap", True), "useMmap")
    cdef bint direct = _flag(options.get("useDirectIo", False), "useDirectIo")
    if _flag(options.get("useMlock", False), "useMlock"):
        return llama.LLAMA_LOAD_MODE_MMAP_MLOCK if mapped and not direct else llama.LLAMA_LOAD_MODE_MLOCK
    if direct:
        return llama.LLAMA_LOAD_MODE_DIRECT_IO
    return llama.LLAMA_LOAD_MODE_MMAP if mapped else llama.LLAMA_LOAD_MODE_NONE


cdef list _names(values, str name):
    return [_c_text(value, f"each of {name}", 300).decode() for value in _items(values, name)]


cdef list _shares(values):
    shares = [_real(value, "each of tensorSplit", 0) for value in _items(values, "tensorSplit")]
    if not any(shares):
        raise ValueError(f"tensorSplit must give some device a share above 0, not {_shown(shares)}")
    return shares


cdef _load_error(str file, str reason):
    if "unable to allocate" in reason:
        reason = f"out of memory ({reason}). Offload fewer layers; `llamaaddon probe -m MODEL` says what fits"
    return model_file.load_error(file, reason)


cdef llama.llama_model_kv_override _override(list entry, dict as_text) except *:
    """Convert `[key, value]` or `[key, value, type]`, and note the value in `as_text`."""
    cdef llama.llama_model_kv_override override
    if len(entry) not in (2, 3):
        raise ValueError(f"each override must be (key, value) or (key, value, type), not {_shown(entry)}")
    key, value, kind = (entry + [None])[:3]
    encoded = _c_text(key, "an override's key", 127)
    if not key or key in as_text:
        raise ValueError(f"an override's key must be given once and not be empty: {key!r}")
    name = f"the override for {key}"
    if kind is not None:
        kind = _integer(kind, f"the type of {name}", 0, 1)

    memset(&override, 0, sizeof(override))
    strcpy(override.key, encoded)
    if _is_boolean(value):
        override.tag, override.val_bool = llama.LLAMA_KV_OVERRIDE_TYPE_BOOL, value
        as_text[key] = "true" if value else "false"
    elif isinstance(value, str):
        encoded = _c_text(value, name, 127)
        override.tag = llama.LLAMA_KV_OVERRIDE_TYPE_STR
        strcpy(override.val_str, encoded)
        as_text[key] = value
    elif kind == 0 or (kind is None and hasattr(value, "__index__")):
        override.tag = llama.LLAMA_KV_OVERRIDE_TYPE_INT
        override.val_i64 = _integer(value, name, INT64_MIN, INT64_MAX)
        as_text[key] = str(override.val_i64)
    else:
        override.tag, override.val_f64 = llama.LLAMA_KV_OVERRIDE_TYPE_FLOAT, _real(value, name)
        as_text[key] = str(override.val_f64)
    return override


cdef str _metadata_text(_MetadataGetter getter, const llama.llama_model* model, int32_t index):
    cdef string text
    text.resize(getter(model, index, NULL, 0) + 1)
    getter(model, index, &text[0], text.size())
    return _decoded(text.c_str())


cdef dict _read_metadata(const llama.llama_model* model):
    metadata = {}
    for index in range(llama.llama_model_meta_count(model)):
        key = _metadata_text(llama.llama_model_meta_key_by_index, model, index)
        metadata[key] = _metadata_text(llama.llama_model_meta_val_str_by_index, model, index)
    return metadata


cdef bint _is_classifier(_Load load, list parts) except -1:
    """llama.cpp counts one classifier output on every model, so the file has to tell."""
    architecture = load.metadata.get("general.architecture")
    if load.metadata.get(f"{architecture}.pooling_type") == str(<int>llama.LLAMA_POOLING_TYPE_RANK):
        return True
    if llama.llama_model_cls_label(load.handle.get().model, 0) != NULL:
        return True
    if load.metadata.get(f"{architecture}.attention.causal") != "false":
        return False
    return not _tensor_sizes(parts).keys().isdisjoint(["cls.weight", "cls.output.weight"])


def _tensor_sizes(parts: Sequence[str]) -> dict[str, int]:
    """The bytes of each tensor in files that llama.cpp has accepted."""
    cdef ggml.gguf_context* file
    cdef string path
    sizes = {}
    for part in parts:
        path = os.fsencode(part)
        with nogil:
            file = ggml.gguf_init_from_file(path.c_str(), ggml.gguf_init_params(no_alloc=True, ctx=NULL))
        if file == NULL:
            raise ModelLoadError(f"{part} has changed while it was being read")
        for index in range(ggml.gguf_get_n_tensors(file)):
            sizes[_decoded(ggml.gguf_get_tensor_name(file, index))] = ggml.gguf_get_tensor_size(file, index)
        ggml.gguf_free(file)
    return sizes

# What goes into a model's load (mode, devices, overrides) and what is read after it (metadata, tensors).

ctypedef int32_t (*_MetadataGetter)(const llama.llama_model*, int32_t, char*, size_t) noexcept nogil


cdef llama.llama_load_mode _load_mode(dict options) except *:
    cdef bint mapped = _flag(options.get("useMmap", True), "useMmap")
    cdef bint direct = _flag(options.get("useDirectIo", False), "useDirectIo")
    cdef bint locked = _flag(options.get("useMlock", False), "useMlock")
    if options.get("noAlloc"):
        return llama.LLAMA_LOAD_MODE_NONE  # llama.cpp aborts on a mapping that it may not use
    if locked:
        return llama.LLAMA_LOAD_MODE_MMAP_MLOCK if mapped and not direct else llama.LLAMA_LOAD_MODE_MLOCK
    if direct:
        return llama.LLAMA_LOAD_MODE_DIRECT_IO
    return llama.LLAMA_LOAD_MODE_MMAP if mapped else llama.LLAMA_LOAD_MODE_NONE


cdef llama.llama_lazy_mode _lazy_mode(dict options) except *:
    return {
        "auto": llama.LLAMA_LAZY_MODE_AUTO, True: llama.LLAMA_LAZY_MODE_ON, False: llama.LLAMA_LAZY_MODE_OFF
    }[_flag_or_auto(options, "lazyMode")]


def _experts_pattern() -> str:
    """For the names of the tensors that hold a layer's routed experts."""
    return r"\.ffn_(up|down|gate|gate_up)_(ch)?exps"


cdef bytes _first_experts(int layers):
    numbers = "|".join(map(str, range(layers))) if 0 <= layers < 512 else "[0-9]+"  # llama.cpp has no more
    return rf"blk\.({numbers}){_experts_pattern()}".encode() if layers else b""


cdef list _names(values, str name):
    return [_c_text(value, f"each of {name}", 300).decode() for value in _items(values, name)]


cdef list _shares(values):
    shares = [_real(value, "each of tensorSplit", 0) for value in _items(values, "tensorSplit")]
    if not any(shares):
        raise ValueError(f"tensorSplit must give some device a share above 0, not {_shown(shares)}")
    return shares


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


def _tensors(path: str) -> list[tuple[str, str, int]]:
    """The name, type and bytes of each tensor in a file that llama.cpp has accepted."""
    cdef ggml.gguf_context* file
    cdef string encoded = os.fsencode(path)
    with nogil:
        file = ggml.gguf_init_from_file(encoded.c_str(), ggml.gguf_init_params(no_alloc=True, ctx=NULL))
    if file == NULL:
        raise ModelLoadError(f"{path} has changed while it was being read")
    found = []
    for index in range(ggml.gguf_get_n_tensors(file)):
        name = _decoded(ggml.gguf_get_tensor_name(file, index))
        kind = _decoded(ggml.ggml_type_name(ggml.gguf_get_tensor_type(file, index)))
        found.append((name, kind, ggml.gguf_get_tensor_size(file, index)))
    ggml.gguf_free(file)
    return found


def _measure_header(source: str | memoryview) -> tuple[int, int, int, int]:
    """The bytes of a GGUF file's header and of its tensors, its index in a split model, and the count.

    Raises `RuntimeError` with llama.cpp's reason.
    """
    cdef native.Header header
    cdef const uint8_t[::1] data
    cdef string path
    with _Transcript() as transcript:
        if isinstance(source, str):
            path = os.fsencode(source)
            with nogil:
                header = native.Header.of_file(path)
        else:
            data = source
            with nogil:
                header = native.Header.of_bytes(&data[0], data.shape[0])
    if not header.size:
        raise RuntimeError(transcript.reason())
    return header.size, header.data_size, header.part, header.parts


cdef cbool _before_a_tensor(void* calls) noexcept with gil:
    try:
        (<list>calls)[0]()
    except BaseException as error:
        (<list>calls).append(error)
        return False
    return True


def _quantize(
    source: str, target: str, ftype: int, threads: int, kept: str, check: Callable[[], object]
) -> int | None:
    """None once it is done, or else the last errno. `check` runs before each tensor, and may raise.

    Tensors whose names contain the pattern `kept`, unless that is empty, are written as F16.
    """
    cdef list calls = [check]  # and then what it raised
    cdef native.Quantizing quantizing
    cdef bytes pattern = kept.encode()
    cdef llama.llama_model_tensor_override[2] overrides
    cdef llama.llama_model_quantize_params params = llama.llama_model_quantize_default_params()
    cdef string source_path = os.fsencode(source), target_path = _narrow(target)
    cdef cbool done
    params.ftype, params.nthread = ftype, threads
    if pattern:
        overrides[0].pattern, overrides[0].type = pattern, ggml.GGML_TYPE_F16
        overrides[1].pattern = NULL
        params.tt_overrides = overrides
    quantizing.proceed, quantizing.data = _before_a_tensor, <void*>calls
    with nogil:
        done = quantizing.run(source_path, target_path, params)
    if len(calls) > 1:
        raise calls.pop()
    return None if done else quantizing.error_number

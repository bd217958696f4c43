# llama.cpp's registry of back ends, and what the library knows without a model.

cdef bint _marked_loaded = False


def _linked_libraries() -> list[str]:
    return [os.fsdecode(file) for file in native.linked_libraries()]


def _tensor_overhead_address() -> int:
    return <uintptr_t>&ggml.ggml_tensor_overhead


def _load_backend(file: str) -> bool:
    cdef string path = _narrow(file)
    cdef bint loaded
    with nogil:
        loaded = ggml.ggml_backend_load(path.c_str()) != NULL
    return loaded


def _load_best_backends(folder: str) -> None:
    cdef string path = os.fsencode(folder)
    with nogil:
        ggml.ggml_backend_load_all_from_path(path.c_str())


def _init_backends() -> None:
    llama.llama_backend_init()
    kernels.install()


def _backend_names() -> list[str]:
    count = ggml.ggml_backend_reg_count()
    return [_decoded(ggml.ggml_backend_reg_name(ggml.ggml_backend_reg_get(index))) for index in range(count)]


def _abandon_backend(index: int) -> bool:
    """Take a back end out of the registry without calling its driver. False if it has no device."""
    cdef ggml.ggml_backend_reg_t backend = ggml.ggml_backend_reg_get(index)
    if not ggml.ggml_backend_reg_dev_count(backend):
        return False
    devices.abandon(backend)
    return True


def markLoaded() -> bool:
    """Set a process-wide flag and return what it was: False the first time, then True."""
    global _marked_loaded
    previous, _marked_loaded = _marked_loaded, True
    return previous


def _init_numa(numa: object) -> None:
    strategies = {
        "distribute": ggml.GGML_NUMA_STRATEGY_DISTRIBUTE,
        "isolate": ggml.GGML_NUMA_STRATEGY_ISOLATE,
        "numactl": ggml.GGML_NUMA_STRATEGY_NUMACTL,
        "mirror": ggml.GGML_NUMA_STRATEGY_MIRROR,
    }
    if not isinstance(numa, str) or numa not in strategies:
        raise ValueError(f"numa must be False or one of {', '.join(strategies)}, not {_shown(numa)}")
    llama.llama_numa_init(strategies[numa])


def _system_info() -> str:
    return _decoded(llama.llama_print_system_info())


def _llama_version() -> str:
    return _decoded(llama.llama_version())


def _state_version() -> int:
    return llama.LLAMA_STATE_SEQ_VERSION


def _supports_offloading() -> bool:
    return llama.llama_supports_gpu_offload()


def getSupportsMmap() -> bool:
    """Whether model files can be memory-mapped."""
    return llama.llama_supports_mmap()


def getSupportsMlock() -> bool:
    """Whether model memory can be locked in RAM."""
    return llama.llama_supports_mlock()


def getGgmlType(ggmlType: int | str) -> int | None:
    """The id of a type, from its id or its name in any case, such as "Q8_0". None if there is none."""
    wanted = ggmlType.lower() if isinstance(ggmlType, str) else _whole(ggmlType, "ggmlType")
    for kind in range(<int>ggml.GGML_TYPE_COUNT):
        if getTypeSizeForGgmlType(kind):
            if wanted in (kind, _decoded(ggml.ggml_type_name(<ggml.ggml_type>kind)).lower()):
                return kind
    return None


def getBlockSizeForGgmlType(ggmlType: int) -> int | None:
    """Elements in a block of that type: None for an unknown id, 0 for a retired one."""
    kind = _whole(ggmlType, "ggmlType")
    return ggml.ggml_blck_size(kind) if 0 <= kind < ggml.GGML_TYPE_COUNT else None


def getTypeSizeForGgmlType(ggmlType: int) -> int | None:
    """Bytes in a block of that type: None for an unknown id, 0 for a retired one."""
    kind = _whole(ggmlType, "ggmlType")
    return ggml.ggml_type_size(kind) if 0 <= kind < ggml.GGML_TYPE_COUNT else None


def getGgmlGraphOverheadCustom(size: int, grads: bool) -> int:
    """Bytes of bookkeeping for a compute graph of `size` nodes, with or without gradients."""
    return ggml.ggml_graph_overhead_custom(_integer(size, "size", 0, INT32_MAX), _flag(grads, "grads"))


def getConsts() -> types.Consts:
    """Sizes, in bytes or dimensions, for estimating memory."""
    return {
        "ggmlMaxDims": ggml.GGML_MAX_DIMS,
        "ggmlTypeF16Size": ggml.ggml_type_size(ggml.GGML_TYPE_F16),
        "ggmlTypeF32Size": ggml.ggml_type_size(ggml.GGML_TYPE_F32),
        "ggmlTensorOverhead": ggml.ggml_tensor_overhead(),
        "llamaPosSize": sizeof(llama.llama_pos),
        "llamaSeqIdSize": sizeof(llama.llama_seq_id),
    }

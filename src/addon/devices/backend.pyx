# The module's functions: starting llama.cpp, and what it knows about the machine.

cdef object _starting = threading.RLock()
cdef bint _started = False
cdef bint _marked_loaded = False
cdef dict _module_messages = {}  # by back end: what went wrong when its module was last tried
cdef str _cpu_module = ""
cdef str _FORKED = "its driver started before this process forked; use the 'spawn' start method"


def _start() -> None:
    """Load the bundled back ends and start llama.cpp, once. Every first use comes through here."""
    global _started, _cpu_module
    cdef _Transcript transcript
    cdef string folder
    if _started:
        return
    with _starting:
        if not _started:
            for name, file in backends.modules_in(_library_folder):
                _load_module(name, file)
            # This picks the best CPU variant. It would load the rest too, but keeps quiet about failures.
            folder, transcript = os.fsencode(_library_folder), _Transcript()
            with transcript:
                with nogil:
                    ggml.ggml_backend_load_all_from_path(folder.c_str())
            _cpu_module = llama_log.cpu_module(_logged(transcript))
            if "cpu" not in _loaded_backends():
                raise BackendError(f"no CPU back end in {_library_folder} runs on this machine")
            llama.llama_backend_init()
            kernels.install()
            _started = True
    _flush_log()


cdef list _loaded_backends():
    return [
        backends.family(_decoded(ggml.ggml_backend_reg_name(ggml.ggml_backend_reg_get(index))))
        for index in range(ggml.ggml_backend_reg_count())
    ]


cdef _load_module(str name, str file):
    """Load a back end unless it is there already; a second copy would list each device twice."""
    cdef string path = os.fsencode(file)
    cdef _Transcript transcript = _Transcript()
    cdef bint loaded
    if name in _loaded_backends() or _module_messages.get(name) == _FORKED:
        return
    with transcript:
        with nogil:
            loaded = ggml.ggml_backend_load(path.c_str()) != NULL
    problems = [_without_origin(text) for level, text in transcript.entries if level <= 3]
    _module_messages[name] = "; ".join(problems) or ("" if loaded else f"{file} does not suit this machine")


def _leave_the_parents_drivers() -> None:
    """CUDA and HIP fail in a forked child, and llama.cpp queries them even to use the CPU."""
    global _starting
    cdef ggml.ggml_backend_reg_t backend
    _starting = threading.RLock()  # the thread that held it is gone
    for index, name in reversed(list(enumerate(_loaded_backends() if _started else ()))):
        backend = ggml.ggml_backend_reg_get(index)
        if name in ("cuda", "hip") and ggml.ggml_backend_reg_dev_count(backend):
            devices.abandon(backend)
            _module_messages[name] = _FORKED


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_the_parents_drivers)


cdef str _logged(_Transcript transcript):
    return "".join([text for _, text in transcript.entries])


def loadBackends(forceLoadLibrariesSearchPath: StrPath | None = None) -> None:
    """Load the bundled back ends, as any first use does, and those in the folder that are not loaded yet.

    A module that cannot be loaded is not an error: `probe()` gives the loader's message.
    """
    _start()
    if forceLoadLibrariesSearchPath is None or forceLoadLibrariesSearchPath == "":
        return
    with _starting:
        for name, file in backends.modules_in(_path(forceLoadLibrariesSearchPath, "the folder")):
            if name in _loaded_backends():
                continue
            if libraries.shares_our_ggml(file, <uintptr_t>&ggml.ggml_tensor_overhead):
                _load_module(name, file)
            else:
                _module_messages[name] = f"{file} is linked to another llama.cpp than llamaaddon's"
    _flush_log()


def _backends() -> dict[str, types.BackendStatus]:
    local = _local_devices()
    with _starting:
        return backends.statuses(_loaded_backends(), _module_messages, local)


def _cpu_module_file() -> str:
    """The CPU variant that was chosen; empty in a build that has only one."""
    _start()
    return _cpu_module


def markLoaded() -> bool:
    """Set a process-wide flag and return what it was: False the first time, then True."""
    global _marked_loaded
    previous, _marked_loaded = _marked_loaded, True
    return previous


def setNuma(numa: types.LlamaNuma | None = None) -> None:
    """Choose how threads are placed on NUMA nodes. Call it before loading a model; False does nothing."""
    strategies = {
        "distribute": ggml.GGML_NUMA_STRATEGY_DISTRIBUTE,
        "isolate": ggml.GGML_NUMA_STRATEGY_ISOLATE,
        "numactl": ggml.GGML_NUMA_STRATEGY_NUMACTL,
        "mirror": ggml.GGML_NUMA_STRATEGY_MIRROR,
    }
    if numa is None or numa is False:
        return
    if not isinstance(numa, str) or numa not in strategies:
        raise ValueError(f"numa must be False or one of {', '.join(strategies)}, not {_shown(numa)}")
    _start()
    llama.llama_numa_init(strategies[numa])
    _flush_log()


def systemInfo() -> str:
    """The features that each loaded back end was compiled with, such as "CPU : AVX2 = 1 | ..."."""
    _start()
    return _decoded(llama.llama_print_system_info())


def _llama_version() -> str:
    return _decoded(llama.llama_version())


def _state_version() -> int:
    return llama.LLAMA_STATE_SEQ_VERSION


def getSupportsGpuOffloading() -> bool:
    """Whether layers can be offloaded: there is a GPU, or the RPC back end is built in."""
    _start()
    return llama.llama_supports_gpu_offload()


def getSupportsMmap() -> bool:
    """Whether model files can be memory-mapped."""
    return llama.llama_supports_mmap()


def getSupportsMlock() -> bool:
    """Whether model memory can be locked in RAM."""
    return llama.llama_supports_mlock()


cdef list _gpus(bint measure):
    return [device for device in _devices(measure) if device["kind"] in ("gpu", "igpu")]


cdef _gpu_type(dict device):
    families = {"cuda": "cuda", "hip": "cuda", "musa": "cuda", "metal": "metal", "vulkan": "vulkan"}
    return families.get(device["backend"])


def getGpuType() -> Literal["cuda", "vulkan", "metal", False] | None:
    """The family of the first local GPU (ROCm and MUSA count as "cuda"); False when there is none."""
    return next(filter(None, [_gpu_type(device) for device in _local_devices()]), False)


def getGpuSupportsMmap() -> bool:
    """Whether that GPU, or else the CPU, can compute straight from a memory-mapped file."""
    local = _local_devices(measure=True)
    preferred = [d for d in local if _gpu_type(d)] + [d for d in local if d["kind"] == "cpu"]
    return bool(preferred) and preferred[0]["maps_host_memory"] and getSupportsMmap()


def getGpuVramInfo() -> types.VramInfo:
    """Bytes summed over all GPUs and the RPC workers in use. `unifiedSize` is the part shared with RAM."""
    gpus = _gpus(measure=True)
    apple_silicon = platform.machine() == "arm64"
    unified = [gpu for gpu in gpus if gpu["kind"] == "igpu" or (apple_silicon and _gpu_type(gpu) == "metal")]
    return {
        "total": sum([gpu["total"] for gpu in gpus]),
        "used": sum([max(gpu["total"] - gpu["free"], 0) for gpu in gpus]),
        "unifiedSize": sum([gpu["total"] for gpu in unified]),
    }


def getGpuDeviceInfo() -> types.GpuDeviceInfo:
    """The description of each GPU, then of each device of the RPC workers in use."""
    return {"deviceNames": [gpu["description"] for gpu in _gpus(measure=False)]}


def ensureGpuDeviceIsSupported() -> None:
    """Raise `BackendError` if this is a Vulkan build and Vulkan offers no usable device."""
    vulkan = _backends()["vulkan"]
    if vulkan["status"] in ("failed to load", "no device"):
        raise BackendError(f"this build uses Vulkan, but no Vulkan 1.2 device is usable: {vulkan['detail']}")


def getMathCores() -> int:
    """The physical cores that this process may use, within its affinity and its container's CPU quota."""
    return system.math_cores()


def getMemoryInfo() -> types.MemoryInfo:
    """`total` is the virtual size of this process in bytes, not the machine's RAM."""
    return {"total": system.virtual_size()}


def getSwapInfo() -> types.SwapInfo:
    """Swap space in bytes. `maxSize` is -1 where it grows on demand."""
    return system.swap()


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


def quantize(source: StrPath, target: StrPath, ftype: int, threads: int = 0) -> None:
    """Write `source` again as `target` with llama.cpp's file type number `ftype`. Blocks."""
    _quantize(source, target, ftype, threads, "")


def _quantize(source: StrPath, target: StrPath, ftype: int, threads: int, kept: str) -> None:
    """Tensors whose names contain the pattern `kept`, unless that is empty, are written as F16."""
    cdef bytes pattern = kept.encode()
    cdef llama.llama_model_tensor_override[2] overrides
    cdef llama.llama_model_quantize_params params = llama.llama_model_quantize_default_params()
    cdef string source_path = os.fsencode(_path(source, "source"))
    cdef string target_path = os.fsencode(_path(target, "target"))
    cdef cbool done
    cdef _Transcript transcript = _Transcript()
    params.ftype = <llama.llama_ftype>_integer(ftype, "ftype", 0, llama.LLAMA_FTYPE_GUESSED - 1)
    params.nthread = _integer(threads, "threads", 0, ggml.GGML_MAX_N_THREADS) or system.math_cores()
    if pattern:
        overrides[0].pattern, overrides[0].type = pattern, ggml.GGML_TYPE_F16
        overrides[1].pattern = NULL
        params.tt_overrides = overrides
    model_file.check(_path(source, "source"))
    _start()
    with transcript:
        with nogil:
            done = native.quantize(source_path, target_path, params)
    _flush_log()
    if not done:
        raise ModelLoadError(f"cannot quantize {os.fsdecode(source)}: {transcript.reason()}")

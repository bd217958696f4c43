# The module's functions: starting llama.cpp, and what it knows about the machine.

cdef object _starting = threading.RLock()
cdef bint _started = False
cdef bint _marked_loaded = False


def _start() -> None:
    """Load the bundled back ends and start llama.cpp, once. Every first use comes through here."""
    global _started
    if _started:
        return
    with _starting:
        if not _started:
            _load_folder(_library_folder)
            # With no back end loaded, llama.cpp would search the working directory for one.
            if ggml.ggml_backend_dev_count() == 0:
                raise BackendError(f"no back end in {_library_folder} runs on this machine")
            llama.llama_backend_init()
            _started = True
    _flush_log()


cdef _load_folder(str folder):
    cdef string path = os.fsencode(folder)
    with nogil:
        ggml.ggml_backend_load_all_from_path(path.c_str())


def loadBackends(forceLoadLibrariesSearchPath: StrPath | None = None) -> None:
    """Load the bundled back ends, and any back-end modules in the given folder. Optional without one."""
    _start()
    if forceLoadLibrariesSearchPath is None or forceLoadLibrariesSearchPath == "":
        return
    folder = _path(forceLoadLibrariesSearchPath, "forceLoadLibrariesSearchPath")
    os.listdir(folder)  # raises the right error for what is not a readable folder
    with _starting:
        _load_folder(folder)
    _flush_log()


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


cdef list _devices():
    cdef ggml.ggml_backend_dev_t device
    cdef ggml.ggml_backend_dev_props props
    kinds = {
        ggml.GGML_BACKEND_DEVICE_TYPE_CPU: "cpu",
        ggml.GGML_BACKEND_DEVICE_TYPE_GPU: "gpu",
        ggml.GGML_BACKEND_DEVICE_TYPE_IGPU: "igpu",
    }
    _start()
    devices = []
    with _starting:
        for index in range(ggml.ggml_backend_dev_count()):
            device = ggml.ggml_backend_dev_get(index)
            with nogil:
                ggml.ggml_backend_dev_get_props(device, &props)
            devices.append({
                "name": _decoded(props.name),
                "description": _decoded(props.description),
                "kind": kinds.get(ggml.ggml_backend_dev_type(device), "accelerator"),
                "free": props.memory_free,
                "total": props.memory_total,
                "maps_host_memory": bool(props.caps.buffer_from_host_ptr),
            })
    return devices


cdef list _gpus():
    return [device for device in _devices() if device["kind"] in ("gpu", "igpu")]


cdef _gpu_type(dict device):
    families = {"metal": ("MTL", "Metal"), "vulkan": ("Vulkan",), "cuda": ("CUDA", "ROCm", "MUSA")}
    return next((family for family, names in families.items() if device["name"].startswith(names)), None)


def getGpuType() -> Literal["cuda", "vulkan", "metal", False] | None:
    """The family of the first local GPU (ROCm and MUSA count as "cuda"); False when there is none."""
    return next(filter(None, [_gpu_type(device) for device in _devices()]), False)


def getGpuSupportsMmap() -> bool:
    """Whether that GPU, or else the CPU, can compute straight from a memory-mapped file."""
    devices = _devices()
    preferred = [d for d in devices if _gpu_type(d)] + [d for d in devices if d["kind"] == "cpu"]
    return bool(preferred) and preferred[0]["maps_host_memory"] and getSupportsMmap()


def getGpuVramInfo() -> types.VramInfo:
    """Bytes summed over all GPUs, 0 without one. `unifiedSize` is the part that is shared with RAM."""
    gpus = _gpus()
    apple_silicon = platform.machine() == "arm64"
    unified = [gpu for gpu in gpus if gpu["kind"] == "igpu" or (apple_silicon and _gpu_type(gpu) == "metal")]
    return {
        "total": sum([gpu["total"] for gpu in gpus]),
        "used": sum([max(gpu["total"] - gpu["free"], 0) for gpu in gpus]),
        "unifiedSize": sum([gpu["total"] for gpu in unified]),
    }


def getGpuDeviceInfo() -> types.GpuDeviceInfo:
    """The description of each GPU."""
    return {"deviceNames": [gpu["description"] for gpu in _gpus()]}


def ensureGpuDeviceIsSupported() -> None:
    """Raise `BackendError` if this is a Vulkan build and Vulkan offers no usable device."""
    if any(["ggml-vulkan" in name for name in os.listdir(_library_folder)]):
        if "vulkan" not in [_gpu_type(gpu) for gpu in _gpus()]:
            raise BackendError("this build uses Vulkan, but no device with Vulkan 1.2 is usable")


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
    cdef llama.llama_model_quantize_params params = llama.llama_model_quantize_default_params()
    cdef string source_path = os.fsencode(_path(source, "source"))
    cdef string target_path = os.fsencode(_path(target, "target"))
    cdef cbool done
    cdef _Transcript transcript = _Transcript()
    params.ftype = <llama.llama_ftype>_integer(ftype, "ftype", 0, llama.LLAMA_FTYPE_GUESSED - 1)
    params.nthread = _integer(threads, "threads", 0, ggml.GGML_MAX_N_THREADS) or system.math_cores()
    model_file.check(_path(source, "source"))
    _start()
    with transcript:
        with nogil:
            done = native.quantize(source_path, target_path, params)
    _flush_log()
    if not done:
        raise ModelLoadError(f"cannot quantize {os.fsdecode(source)}: {transcript.reason()}")

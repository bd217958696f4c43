# Devices, local and on RPC workers: describing them, connecting to them, and choosing a model's.

cdef vector[weak_ptr[devices.Remote]] _remotes  # guarded by the GIL
cdef dict _device_problems = {}  # by name: what the driver said when the device was last measured


cdef dict _describe(ggml.ggml_backend_dev_t device, bint measure=True):
    """Measuring starts the driver on a CUDA device, which then takes memory there."""
    cdef ggml.ggml_backend_dev_props props
    cdef string problem
    kinds = {
        ggml.GGML_BACKEND_DEVICE_TYPE_CPU: "cpu",
        ggml.GGML_BACKEND_DEVICE_TYPE_GPU: "gpu",
        ggml.GGML_BACKEND_DEVICE_TYPE_IGPU: "igpu",
    }
    backend = _decoded(ggml.ggml_backend_reg_name(ggml.ggml_backend_dev_backend_reg(device)))
    name = _decoded(ggml.ggml_backend_dev_name(device))
    memset(&props, 0, sizeof(props))
    if measure:
        with nogil:
            problem = devices.measure(device, props)
        _device_problems.pop(name, None)
        if not problem.empty():
            _device_problems[name] = _without_origin(_decoded(problem.c_str()))
    return {
        "name": name,
        "description": _decoded(ggml.ggml_backend_dev_description(device)).strip(),
        "kind": kinds.get(ggml.ggml_backend_dev_type(device), "accelerator"),
        "backend": backends.family(backend),
        "free": props.memory_free,
        "total": props.memory_total,
        "problem": _device_problems.get(name, ""),
        "id": _decoded(props.device_id),
        "maps_host_memory": bool(props.caps.buffer_from_host_ptr),
        "handle": <uintptr_t>device,
    }


cdef ggml.ggml_backend_dev_t _handle(dict device) except NULL:
    return <ggml.ggml_backend_dev_t><uintptr_t>device["handle"]


cdef bint _can_pin_memory(dict device) except -1:
    """Weights in pinned RAM belong to the back end's first device, so a load with them fails if that does."""
    cdef ggml.ggml_backend_reg_t backend = ggml.ggml_backend_dev_backend_reg(_handle(device))
    return not _describe(ggml.ggml_backend_reg_dev_get(backend, 0))["problem"]


cdef list _local_devices(bint measure=False):
    _start()
    with _starting:
        count = ggml.ggml_backend_dev_count()
        return [_describe(ggml.ggml_backend_dev_get(index), measure) for index in range(count)]


cdef list _remote_devices(shared_ptr[devices.Remote] remote):
    """Empty if the worker is gone, which asking it for its memory reveals."""
    if not remote or not remote.get().usable():
        return []
    address, count = remote.get().address.decode(), remote.get().devices.size()
    found = [
        _describe(remote.get().devices[index])
        | {"name": address if count == 1 else f"{address}/{index}", "description": f"RPC worker {address}"}
        for index in range(count)
    ]
    return found if remote.get().usable() else []


def _devices(measure: bool = True) -> list[types._Device]:
    """This machine's devices, then those of the workers that are in use."""
    cdef vector[weak_ptr[devices.Remote]] remotes = _remotes
    found = _local_devices(measure)
    for index in range(remotes.size()):
        found += _remote_devices(remotes[index].lock())
    return found


cdef shared_ptr[devices.Remote] _connect(str address) except *:
    """A worker serves one connection at a time, so all models share it."""
    global _remotes
    cdef shared_ptr[devices.Remote] remote
    cdef vector[weak_ptr[devices.Remote]] others
    with rpc.connecting:
        for index in range(_remotes.size()):
            remote = _remotes[index].lock()
            if not remote:
                continue
            if remote.get().address.decode() == address and _remote_devices(remote):
                return remote
            others.push_back(_remotes[index])
        remote = _open_connection(address)
        others.push_back(weak_ptr[devices.Remote](remote))
        _remotes = others
    return remote


cdef shared_ptr[devices.Remote] _open_connection(str address) except *:
    cdef shared_ptr[devices.Remote] remote
    cdef unique_ptr[devices.Relay] relay
    cdef _Transcript transcript = _Transcript()
    cdef string name = address.encode(), endpoint = name
    with rpc.connect(address) as worker:
        if devices.Relay.available() and rpc.wants_relay():
            with rpc.listen() as listener:
                endpoint = "{}:{}".format(*listener.getsockname()).encode()
                relay.reset(new devices.Relay(listener.detach(), worker.detach(), rpc.TIMEOUT))
    try:
        with transcript:
            with nogil:
                remote.reset(new devices.Remote(name, endpoint, move(relay)))
    except RuntimeError as error:
        logged = [text.strip() for level, text in transcript.entries if level <= 2]
        raise rpc.unreachable(address, str(error) or (logged + ["it offers no device"])[0]) from None
    return remote


cdef class _Placement:
    """The devices that a model's layers go to, in order. It keeps their workers connected until closed."""

    cdef vector[shared_ptr[devices.Remote]] workers
    cdef vector[ggml.ggml_backend_dev_t] handles
    cdef vector[float] shares
    cdef bint avoids_pinning
    cdef readonly list chosen

    def __init__(
        self, names: Sequence[str] | None, workers: Sequence[str] = (), shares: Sequence[float] | None = None
    ) -> None:
        present = _local_devices(measure=names is None)
        local = backends.choose_devices(present, names)
        self.chosen = []
        for address in workers:
            self.workers.push_back(_connect(address))
            self.chosen += _remote_devices(self.workers.back())
        self.check()
        self.chosen += local if names is None else [_describe(_handle(device)) for device in local]
        backends.check_usable(self.chosen)
        if names is None and shares is not None and len(shares) > len(self.chosen):
            backends.check_usable(present)  # the split counts a card that was passed over
        backends.check_split(self.chosen, shares, llama.llama_max_devices())
        for device in self.chosen:
            self.handles.push_back(_handle(device))
        if shares is not None:
            self.shares = [share / max(shares) for share in shares]  # so that their sum is finite
            self.shares.resize(llama.llama_max_devices())
        self.handles.push_back(NULL)
        self.avoids_pinning = local and not _can_pin_memory(local[0])

    cdef void apply(self, llama.llama_model_params* params) noexcept:
        params.devices, params.no_host = self.handles.data(), self.avoids_pinning
        if not self.shares.empty():
            params.tensor_split = self.shares.data()

    cdef bint intact(self) noexcept nogil:
        cdef size_t index
        for index in range(self.workers.size()):
            if not self.workers[index].get().usable():
                return False
        return True

    cdef int check(self) except -1:
        for index in range(self.workers.size()):
            self.workers[index].get().check()
        return 0

    def log_names(self) -> dict[str, str]:
        """For each name by which llama.cpp's log calls a chosen device or its memory, that device's name."""
        cdef ggml.ggml_backend_dev_t handle
        names = {}
        for index, device in enumerate(self.chosen):
            handle = self.handles[index]
            memory = _decoded(ggml.ggml_backend_buft_name(ggml.ggml_backend_dev_buffer_type(handle)))
            names[memory] = names[_decoded(ggml.ggml_backend_dev_name(handle))] = device["name"]
        return names

    def close(self) -> None:
        self.chosen = []
        self.handles.assign(1, NULL)
        self.workers.clear()


def _serve_rpc(endpoint: str, names: Sequence[str], threads: int) -> None:
    """Offer the named devices at an IPv4 "address:port". Blocks for good, or raises `BackendError`."""
    cdef vector[ggml.ggml_backend_dev_t] handles
    cdef string where = _c_text(endpoint, "endpoint", 255)
    cdef int count = _integer(threads, "threads", 1, ggml.GGML_MAX_N_THREADS)
    served = [_describe(_handle(device)) for device in backends.find_devices(_local_devices(), names)]
    backends.check_usable(served)
    for device in served:
        handles.push_back(_handle(device))
    with nogil:
        devices.serve(where, handles, count)
    raise BackendError(f"llama.cpp cannot serve on {endpoint}")

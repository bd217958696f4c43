# Devices, local and on RPC workers. Python knows each by a handle, which is its address.

cdef vector[weak_ptr[devices.Remote]] _remotes  # guarded by the GIL


cdef ggml.ggml_backend_dev_t _device(uintptr_t handle) noexcept:
    return <ggml.ggml_backend_dev_t>handle


def _device_handles() -> list[int]:
    return [<uintptr_t>ggml.ggml_backend_dev_get(index) for index in range(ggml.ggml_backend_dev_count())]


def _describe_device(handle: int, measure: bool) -> types._Device:
    """Measuring starts the driver on a CUDA device, which then takes memory there."""
    cdef ggml.ggml_backend_dev_t device = _device(handle)
    cdef ggml.ggml_backend_dev_props props
    cdef string problem
    kinds = {
        ggml.GGML_BACKEND_DEVICE_TYPE_CPU: "cpu",
        ggml.GGML_BACKEND_DEVICE_TYPE_GPU: "gpu",
        ggml.GGML_BACKEND_DEVICE_TYPE_IGPU: "igpu",
    }
    memset(&props, 0, sizeof(props))
    if measure:
        with nogil:
            problem = devices.measure(device, props)
    return {
        "name": _decoded(ggml.ggml_backend_dev_name(device)),
        "description": _decoded(ggml.ggml_backend_dev_description(device)).strip(),
        "kind": kinds.get(ggml.ggml_backend_dev_type(device), "accelerator"),
        "backend": _decoded(ggml.ggml_backend_reg_name(ggml.ggml_backend_dev_backend_reg(device))),
        "free": props.memory_free,
        "total": props.memory_total,
        "problem": _without_origin(_decoded(problem.c_str())),
        "id": _decoded(props.device_id),
        "maps_host_memory": bool(props.caps.buffer_from_host_ptr),
        "handle": handle,
    }


cdef class _Remote:
    """The connection to a worker. It stays open while this object, a device set or a model holds it."""

    cdef shared_ptr[devices.Remote] handle
    cdef readonly str address

    def __init__(self, address: str, endpoint: str, relayed: tuple[int, int, int] | None) -> None:
        """`relayed` is a listening socket, one that reaches the worker, and the seconds for its greeting."""
        cdef unique_ptr[devices.Relay] relay
        cdef string name = address.encode(), target = endpoint.encode()
        if relayed is not None:
            relay.reset(new devices.Relay(relayed[0], relayed[1], relayed[2]))
        with nogil:
            self.handle.reset(new devices.Remote(name, target, move(relay)))
        self.address = address
        _remotes.push_back(weak_ptr[devices.Remote](self.handle))

    def device_handles(self) -> list[int]:
        """Empty once the worker is known to be gone."""
        cdef devices.Remote* remote = self.handle.get()
        return [<uintptr_t>device for device in remote.devices] if remote.usable() else []

    def check(self) -> None:
        self.handle.get().check()


def _can_relay() -> bool:
    return devices.Relay.available()


def _live_remotes() -> list[_Remote]:
    cdef vector[shared_ptr[devices.Remote]] live
    cdef _Remote remote
    cdef Py_ssize_t index
    for index in range(<Py_ssize_t>_remotes.size() - 1, -1, -1):  # no other thread runs meanwhile
        live.push_back(_remotes[index].lock())
        if not live.back():
            live.pop_back()
            _remotes.erase(_remotes.begin() + index)
    found = [_Remote.__new__(_Remote) for _ in range(live.size())]
    for index, remote in enumerate(reversed(found)):
        remote.handle, remote.address = live[index], live[index].get().address.decode()
    return found


cdef class _DeviceSet:
    """The devices that a model's layers go to, in order. It keeps their workers connected until closed."""

    cdef vector[shared_ptr[devices.Remote]] workers
    cdef vector[ggml.ggml_backend_dev_t] handles
    cdef vector[float] shares
    cdef bint pins
    cdef readonly list chosen

    def __init__(
        self, chosen: list[types._Device], workers: list[_Remote], shares: Sequence[float] | None, pins: bool
    ) -> None:
        self.chosen, self.pins = chosen, pins
        for worker in workers:
            self.workers.push_back((<_Remote?>worker).handle)
        for device in chosen:
            self.handles.push_back(_device(device["handle"]))
        self.handles.push_back(NULL)
        if shares is not None:
            self.shares = [share / max(shares) for share in shares]  # so that their sum is finite
            self.shares.resize(llama.llama_max_devices())

    cdef void apply(self, llama.llama_model_params* params) noexcept:
        params.devices, params.no_host = self.handles.data(), not self.pins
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
        for device in self.chosen:
            handle = _device(device["handle"])
            memory = _decoded(ggml.ggml_backend_buft_name(ggml.ggml_backend_dev_buffer_type(handle)))
            names[memory] = names[_decoded(ggml.ggml_backend_dev_name(handle))] = device["name"]
        return names

    def close(self) -> None:
        self.chosen = []
        self.handles.assign(1, NULL)
        self.workers.clear()


def _most_devices() -> int:
    return llama.llama_max_devices()


def _serve_rpc(endpoint: str, handles: Sequence[int], threads: int) -> None:
    """Offer the devices at an IPv4 "address:port". Blocks for good, or raises `BackendError`."""
    cdef vector[ggml.ggml_backend_dev_t] served
    cdef string where = _c_text(endpoint, "endpoint", 255)
    cdef int count = _integer(threads, "threads", 1, ggml.GGML_MAX_N_THREADS)
    for handle in handles:
        served.push_back(_device(handle))
    with nogil:
        devices.serve(where, served, count)
    raise BackendError(f"llama.cpp cannot serve on {endpoint}")

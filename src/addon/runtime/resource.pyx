# The life cycle that every class with native memory shares, and the one guard on its use.
# The flags change only while the GIL is held, with no Python code between a check and its update.


cdef class _Resource:
    cdef object __weakref__
    cdef object _dependants
    cdef int _process
    cdef int _reservations
    cdef bint _constructed, _ready, _busy
    cdef readonly bint _disposed
    cdef atomic[cbool] _abort_flag

    def __cinit__(self):
        self._dependants = weakref.WeakValueDictionary()
        self._process = native.current_process()

    cdef int _construct(self, _Resource parent) except -1:
        """Start `__init__`. Disposing of `parent` will dispose of this object too."""
        if self._constructed:
            raise RuntimeError(f"this {type(self).__name__} has already been constructed")
        if parent._disposed:
            raise DisposedError(f"the {type(parent).__name__} has been disposed of")
        self._constructed = True
        parent._dependants[id(self)] = self
        return 0

    cdef int _check_alive(self) except -1:
        if self._disposed:
            raise DisposedError(f"the {type(self).__name__} has been disposed of")
        return 0

    cdef int _check_ready(self) except -1:
        self._check_alive()
        if not self._ready:
            raise RuntimeError(f"the {type(self).__name__} is not initialised: its init() must succeed first")
        return 0

    cdef _Lease _use(self):
        """For a `with` block that has the object to itself. Its memory outlasts the block."""
        self._check_ready()
        return self._lease()

    cdef _Lease _lease(self):
        cdef _Lease lease = _Lease.__new__(_Lease)
        lease.resource = self
        return lease

    cdef int _free(self) except -1:
        return 0

    def _require_ready(self) -> None:
        self._check_ready()

    def _check_process(self) -> None:
        if self._is_inherited():
            raise BackendError(
                f"this {type(self).__name__} was created before the process forked, and a forked child "
                "cannot use it: create it in the child, or use the 'spawn' start method"
            )

    def _is_inherited(self) -> bool:
        return self._process != native.current_process()

    def _reserve(self, change: int) -> None:
        """Count queued work in or out. While there is any, only worker threads may use the object."""
        self._reservations += change

    def _set_abort(self, abort: bool) -> None:
        """Ask running work to stop, or withdraw the request. Disposal cannot be withdrawn."""
        self._abort_flag.store(bool(abort) or self._disposed)

    def _live_dependants(self) -> list[_Resource]:
        found = [reference() for reference in self._dependants.valuerefs()]
        return [dependant for dependant in found if dependant is not None]

    def _dispose(self) -> None:
        """Refuse new work and abort running work, here and in every dependant."""
        self._disposed = True
        self._abort_flag.store(True)
        for dependant in self._live_dependants():
            dependant._dispose()

    def _collect(self) -> None:
        """Free a disposed object's memory: now, or else when the call that is using it returns."""
        if self._disposed and not self._busy:
            self._free()


cdef class _Lease:
    cdef _Resource resource

    def __enter__(self):
        self.begin()

    def __exit__(self, kind, error, traceback):
        self.end()

    cdef _Lease begin(self):
        cdef _Resource resource = self.resource
        if resource._process != native.current_process():
            resource._check_process()
        resource._check_alive()
        if resource._busy or (resource._reservations and not native.on_worker_thread):
            raise ContextBusyError(
                f"the {type(resource).__name__} is busy: await the call that is using it first"
            )
        resource._busy = True
        return self

    cdef end(self):
        self.resource._busy = False
        if self.resource._disposed:
            self.resource._free()


cdef _Resource _root = _Resource()  # never disposed of: its dependants are the live models


def _live_models() -> list[_Resource]:
    return _root._live_dependants()


def _mark_worker_thread() -> None:
    native.on_worker_thread = True

# A LoRA adapter of one model.


cdef class AddonModelLora(_Resource):
    """A GGUF adapter. `AddonModel.loadLora` reads it, and `AddonContext.setLoras` applies it."""

    cdef shared_ptr[native.Adapter] _handle
    cdef readonly AddonModel _model
    cdef readonly str _file
    cdef str _given_path
    cdef uint32_t _usages

    def __init__(self, model: AddonModel, filePath: StrPath) -> None:
        _check_instance(model, AddonModel, "model")
        self._construct(model)
        self._file = _path(filePath, "filePath")
        self._given_path = os.fsdecode(filePath)
        self._model = model

    @property
    def filePath(self) -> str:
        """The path as it was given."""
        return self._given_path

    @property
    def usages(self) -> int:
        """A counter for the caller's own bookkeeping. Nothing here reads or changes it."""
        return self._usages

    @usages.setter
    def usages(self, value: int) -> None:
        self._usages = _integer(value, "usages", 0, UINT32_MAX)

    @property
    def disposed(self) -> bool:
        """True whenever no adapter is held: before it is loaded, and after it or its model is disposed of."""
        return self._disposed or not self._ready

    def _has_invocation_tokens(self) -> bool:
        """Whether it is an activated LoRA."""
        self._check_ready()
        return llama.llama_adapter_get_alora_n_invocation_tokens(self._handle.get().adapter) > 0

    def _needs_reading(self, model: AddonModel) -> bool:
        self._model._check_ready()
        if model is not self._model:
            raise ValueError(f"the adapter {self._given_path} was created for another model")
        if self._model._is_outline or not self._model._has_weights:
            raise ValueError("a model loaded with noAlloc or vocabOnly has no weights to adapt")
        with self._lease():
            return not self._ready

    def _read(self) -> bool:
        """False if llama.cpp refuses the file. Otherwise `_adopt` must follow."""
        cdef shared_ptr[native.Model] held = self._model._hold()
        cdef string path = os.fsencode(self._file)
        with self._lease():
            with nogil:
                self._handle = native.Adapter.load(held, path)
            self._check_alive()
            return self._handle.get() != NULL

    def _adopt(self, keep: bool) -> None:
        with self._lease():
            self._ready = keep and self._handle.get() != NULL
            if not keep:
                self._free()

    def _dispose(self) -> None:
        if self._ready and self._handle:
            self._handle.get().disposed.store(True)
        _Resource._dispose(self)

    cdef int _free(self) except -1:
        cdef shared_ptr[native.Adapter] handle = move(self._handle)
        if self._model is not None:
            for dependant in self._model._live_dependants():
                if isinstance(dependant, AddonContext):
                    (<AddonContext>dependant)._drop_disposed_adapters()
        with nogil:
            handle.reset()
        return 0

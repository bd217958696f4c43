# The RWKV versions that run on graphs of our own.

cdef int _MOST_RWKV_TOKENS = 512
cdef dict _RWKV_VERSIONS = {"4": rwkv.Version.k4, "5.0": rwkv.Version.k5, "7a": rwkv.Version.k7a}


cdef class _RwkvNetwork(_Resource):
    """The weights of a model whose vocabulary alone llama.cpp has loaded. It is disposed of with that."""

    cdef unique_ptr[rwkv.Network] _handle
    cdef const unsigned char[::1] _mapping
    cdef readonly int vocabulary, width, layers, head_size

    def __init__(self, model: AddonModel) -> None:
        self._construct(model)

    cdef int _free(self) except -1:
        self._handle.reset()
        self._mapping = None
        return 0

    def _read(self, model: AddonModel, mapping: object, version: str, threads: int, fixed: bool) -> str:
        """Load from a read-only `mmap` of the model's file. Returns why that failed, or nothing."""
        cdef rwkv.Version which = _RWKV_VERSIONS[version]
        cdef int count = _integer(threads, "threads", 1, ggml.GGML_MAX_N_THREADS)
        cdef string path = os.fsencode(model._file)
        cdef kernels.Choice choice
        choice.set = <const kernels.InstructionSet*>(<AddonModel?>model)._kernels_handle
        choice.weights = kernels.kPackMapped
        with self._lease():
            if self._ready:
                raise RuntimeError("the network has been loaded already")
            self._mapping = mapping
            start = <const char*>&self._mapping[0]
            try:
                with nogil:
                    self._handle = rwkv.Network.load(
                        path, start, self._mapping.shape[0], which, choice, self._abort_flag
                    )
            except RuntimeError as error:
                self._mapping = None  # or the caller's traceback would keep it
                return str(error)
            self._check_alive()
            network = self._handle.get()
            network.threads, network.threads_are_fixed = count, fixed
            self.vocabulary, self.width = network.shape().vocabulary, network.shape().width
            self.layers, self.head_size = network.shape().layers, network.shape().head_size
            self._ready = True
        return ""

    def advance(self, tokens: Integers, state: NDArray[np.float32], logits: NDArray[np.float32]) -> None:
        """Advance the flat `state` in place, and fill `logits` with a row for each of the last tokens."""
        cdef float[::1] values = state
        cdef float[:, ::1] rows = logits
        cdef cbool done
        cdef vector[int32_t] ids
        with self._use():
            ids = _tokens(tokens, "tokens", self.vocabulary)
            _integer(ids.size(), "the number of tokens", 1, _MOST_RWKV_TOKENS)
            _integer(rows.shape[0], "the number of rows", 0, ids.size())
            if values.shape[0] != self._handle.get().shape().state_size() or rows.shape[1] != self.vocabulary:
                raise ValueError("the state or the logits have another model's size")
            first, into = &values[0], &rows[0, 0] if rows.shape[0] else NULL
            with nogil:
                done = self._handle.get().evaluate(ids, first, into, rows.shape[0])
            if not done:
                raise DisposedError("the model has been disposed of")

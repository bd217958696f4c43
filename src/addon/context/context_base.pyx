# Creating a context, and its settings.

# These look a position up in a table of the training length, and abort past its end.
cdef tuple _LEARNED_POSITIONS = ("bert", "gpt2", "starcoder", "mpt")
cdef tuple _CACHE_TYPES = ("f32", "f16", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl")
cdef int _LARGEST_BATCH = 1 << 20
# llama.cpp fills tables for every cell before it finds out whether the cells themselves fit in memory.
cdef int _LARGEST_CONTEXT = 1 << 24


cdef int _thread_count(value, str name) except -1:
    return _integer(value, name, 0, ggml.GGML_MAX_N_THREADS)


cdef ggml.ggml_type _cache_type(dict given, str key) except *:
    key = key if key in given else "kvCacheType"
    value = given.get(key, "f16")
    kind = getGgmlType(value if isinstance(value, str) else _whole(value, key))
    if kind is None or _decoded(ggml.ggml_type_name(kind)) not in _CACHE_TYPES:
        raise ValueError(f"{key} must be one of {', '.join(_CACHE_TYPES)}, or its id, not {_shown(value)}")
    return kind


cdef llama.llama_context_params _context_params(dict given) except *:
    cdef llama.llama_context_params params = llama.llama_context_default_params()
    params.n_ctx = _integer(given.get("contextSize", 4096), "contextSize", 0, _LARGEST_CONTEXT)
    most_sequences = llama.llama_max_parallel_sequences()
    params.n_seq_max = _integer(given.get("sequences", 1), "sequences", 1, most_sequences)
    if "batchSize" in given:
        params.n_batch = params.n_ubatch = _integer(given["batchSize"], "batchSize", 1, _LARGEST_BATCH)
    if "maxOutputs" in given:
        params.n_outputs_max = _integer(given["maxOutputs"], "maxOutputs", params.n_seq_max, _LARGEST_BATCH)
    if min(params.n_batch, params.n_ctx or params.n_batch) < params.n_seq_max:
        raise ValueError(
            f"batchSize ({params.n_batch}) and contextSize ({params.n_ctx}) must each be at least "
            f"the number of sequences ({params.n_seq_max})"
        )
    params.n_threads = params.n_threads_batch = -1  # until the context is created
    if "threads" in given:
        params.n_threads = params.n_threads_batch = _thread_count(given["threads"], "threads")
    if "batchThreads" in given:
        params.n_threads_batch = _thread_count(given["batchThreads"], "batchThreads")
    params.flash_attn_type = {
        "auto": llama.LLAMA_FLASH_ATTN_TYPE_AUTO,
        True: llama.LLAMA_FLASH_ATTN_TYPE_ENABLED,
        False: llama.LLAMA_FLASH_ATTN_TYPE_DISABLED,
    }[_flag_or_auto(given, "flashAttention")]
    if _flag(given.get("ranking", False), "ranking"):
        params.pooling_type = llama.LLAMA_POOLING_TYPE_RANK
    params.type_k = _cache_type(given, "kvCacheKeyType")
    params.type_v = _cache_type(given, "kvCacheValueType")
    params.embeddings = _flag(given.get("embeddings", False), "embeddings")
    params.no_perf = not _flag(given.get("performanceTracking", False), "performanceTracking")
    params.swa_full = _flag(given.get("swaFullCache", False), "swaFullCache")
    params.kv_unified = _flag(given.get("unifiedCache", False), "unifiedCache")
    params.n_rs_seq = given.get("_snapshots", 0)
    _flag(given.get("logitsAll", False), "logitsAll")  # accepted, and as in the addon without effect
    return params


cdef _suit_model(llama.llama_context_params* params, llama.llama_model* model):
    """Change the settings that llama.cpp would fail on with this model."""
    ranks = params.pooling_type == llama.LLAMA_POOLING_TYPE_RANK
    if llama.llama_model_has_encoder(model):
        if ranks and llama.llama_model_has_decoder(model):
            raise ValueError("ranking needs a reranker, and this model is an encoder-decoder")
        # llama.cpp aborts on cross-attention over split caches, and on a position bias
        # (which flash attention cannot apply) over a unified one that is laid out for it.
        params.kv_unified = True
        params.flash_attn_type = llama.LLAMA_FLASH_ATTN_TYPE_DISABLED
    metadata = _read_metadata(model)
    if ranks or metadata.get(f"{metadata.get('general.architecture')}.pooling_type", "0") != "0":
        # It plans pooling for a micro-batch that every sequence has an equal share of.
        size = params.n_ctx or llama.llama_model_n_ctx_train(model)
        tokens = min(params.n_ubatch, size)
        if tokens % params.n_seq_max:
            params.n_ubatch = tokens - tokens % params.n_seq_max + params.n_seq_max
            params.n_batch, params.n_ctx = max(params.n_batch, params.n_ubatch), max(size, params.n_ubatch)
        elif tokens < params.n_ubatch:
            params.n_ubatch = tokens


cdef class _ContextBase(_Resource):
    cdef unique_ptr[native.Context] _handle
    cdef llama.llama_context_params _params
    cdef readonly AddonModel _model
    cdef readonly str _log
    cdef int _vocabulary_size, _position_limit, _physical_cores, _logical_cores

    def __init__(
        self,
        model: AddonModel,
        params: types.ContextOptions | None = None,
        **options: Unpack[types.ContextOptions],
    ) -> None:
        _check_instance(model, AddonModel, "model")
        self._construct(model)
        self._params = _context_params(_merge_options(params, options, types.ContextOptions))
        if (<AddonModel>model)._params.vocab_only:
            raise ValueError("a model loaded with vocabOnly has no weights, so it cannot have a context")
        self._model = model

    cdef _Lease _use(self):
        self._check_ready()
        if self._model._params.no_alloc:
            raise RuntimeError("a context of a noAlloc model has no memory: it can only report its sizes")
        return self._lease()

    cdef int _threads(self, int count) noexcept:
        """-1 is the default, and 0 is every CPU."""
        count = self._physical_cores if count < 0 else count or self._logical_cores
        return min(count, ggml.GGML_MAX_N_THREADS)

    def _create(self, physical_cores: int, logical_cores: int) -> None:
        cdef llama.llama_context_params params = self._params
        cdef shared_ptr[native.Model] model
        with self._lease():
            if self._ready:
                return
            self._model._check_process()
            model = self._model._hold()
            if model.get().is_on_stuck_device():
                raise ModelLoadError(f"cannot create a context: {_decoded(devices.kStuck)}")
            self._physical_cores, self._logical_cores = physical_cores, logical_cores
            params.n_threads = self._threads(params.n_threads)
            params.n_threads_batch = self._threads(params.n_threads_batch)
            if params.n_ctx == 0:
                trained = llama.llama_model_n_ctx_train(model.get().model)
                _integer(trained, "the training size, which contextSize 0 asks for,", 1, _LARGEST_CONTEXT)
            _suit_model(&params, model.get().model)
            with _Transcript() as transcript:
                with nogil:
                    self._handle = move(native.Context.create(model, params, &self._abort_flag))
            self._check_alive()
            if not self._handle:
                raise ModelLoadError(f"cannot create a context of size {params.n_ctx}: {transcript.reason()}")
            self._log = transcript.text()
            self._handle.get().threads_are_fixed = self._params.n_threads_batch >= 0
            self._vocabulary_size = model.get().vocabulary_size
            self._position_limit = native.kPositionLimit
            if self._model._metadata.get("general.architecture") in _LEARNED_POSITIONS:
                self._position_limit = llama.llama_model_n_ctx_train(model.get().model)
            self._ready = True

    cdef int _free(self) except -1:
        cdef unique_ptr[native.Context] handle = move(self._handle)
        with nogil:
            handle.reset()
        return 0

    cdef llama.llama_context* _settings(self) except NULL:
        """The context, for reading at once a value that no running call changes."""
        self._check_ready()
        return self._handle.get().context

    def getContextSize(self) -> int:
        """The number of tokens that all sequences together can hold, after rounding."""
        return llama.llama_n_ctx(self._settings())

    def getSequenceContextSize(self) -> int:
        """The number of tokens that one sequence can hold."""
        return llama.llama_n_ctx_seq(self._settings())

    def getBatchSize(self) -> int:
        """The largest size that `initBatch` takes."""
        return llama.llama_n_batch(self._settings())

    def getThreads(self) -> int:
        """The number of threads that evaluate a single token, when the machine is not busy."""
        self._check_ready()
        return self._handle.get().threads

    def getBatchThreads(self) -> int:
        """The number of threads that evaluate a batch of several tokens."""
        self._check_ready()
        return self._handle.get().batch_threads

    def _last_threads(self) -> int:
        self._check_ready()
        return self._handle.get().last_threads

    def setThreads(self, threads: int, batchThreads: int | None = None) -> None:
        """Fix both thread counts, to the same number unless `batchThreads` is given. 0 means every CPU."""
        with self._use():
            count = _thread_count(threads, "threads")
            batch_count = count if batchThreads is None else _thread_count(batchThreads, "batchThreads")
            self._handle.get().threads = self._threads(count)
            self._handle.get().batch_threads = self._threads(batch_count)
            self._handle.get().threads_are_fixed = True

    def setEmbeddings(self, embeddings: bool) -> None:
        """Choose whether batches also compute embeddings. A change discards the last batch's results."""
        with self._use():
            self._handle.get().set_embeddings(_flag(embeddings, "embeddings"))

    def setLoras(self, loras: Sequence[AddonModelLora], scales: Numbers) -> None:
        """Replace the adapters in use; two empty lists clear them. Cached tokens are not evaluated again."""
        cdef vector[shared_ptr[native.Adapter]] adapters
        cdef vector[float] weights
        cdef AddonModelLora lora
        with self._use():
            given = _items(loras, "loras")
            weights = [_real(scale, "each of scales") for scale in _items(scales, "scales")]
            if len(given) != <Py_ssize_t>weights.size() or len({id(item) for item in given}) != len(given):
                raise ValueError(
                    f"give each adapter once, with one scale: got {len(given)} adapters "
                    f"and {weights.size()} scales"
                )
            for item in given:
                _check_instance(item, AddonModelLora, "each of loras")
                lora = item
                lora._check_alive()
                if lora._model is not self._model:
                    raise ValueError(f"the adapter {lora._given_path} belongs to another model")
                if not lora._ready:
                    raise ValueError(f"the adapter {lora._given_path} is not loaded: await loadLora first")
                adapters.push_back(lora._handle)
            self._handle.get().set_adapters(adapters, weights)

    cdef _drop_disposed_adapters(self):
        """Let their memory go now if the context is idle. Its next batch would do the same."""
        if self._ready and not (self._busy or self._disposed or self._is_inherited()):
            self._handle.get().drop_disposed_adapters()

    def printTimings(self) -> None:
        """Log the timings at level 4 and reset them. They are 0 without `performanceTracking`."""
        with self._use():
            llama.llama_perf_context_print(self._handle.get().context)
            llama.llama_perf_context_reset(self._handle.get().context)
        _flush_log()

    def ensureDraftContextIsCompatibleForSpeculative(self, draftContext: AddonContext) -> None:
        """Raise `ValueError`, naming the difference, unless the draft's model has the same tokens."""
        _check_instance(draftContext, AddonContext, "draftContext")
        self._check_ready()
        (<AddonContext>draftContext)._check_ready()
        _require_same_tokens(self._model, (<AddonContext>draftContext)._model)


def _require_same_tokens(target: AddonModel, draft: AddonModel) -> None:
    if draft is target:
        return
    for getter in (
        "getVocabularyType", "shouldPrependBosToken", "shouldAppendEosToken", "tokenBos", "tokenEos"
    ):
        _require_same(f"{getter}()", getattr(target, getter)(), getattr(draft, getter)())
    sizes = target.getVocabularySize(), draft.getVocabularySize()
    if abs(sizes[0] - sizes[1]) > 128:  # padding may differ
        _require_same("the vocabulary size", sizes[0], sizes[1])
    for token in range(5, min(sizes)):  # so may the first few control tokens
        if target.getTokenString(token) != draft.getTokenString(token):
            _require_same(f"token {token}", target.getTokenString(token), draft.getTokenString(token))


cdef _require_same(str what, target, draft):
    if target != draft:
        raise ValueError(f"the draft model does not match: {what} is {draft!r} there and {target!r} here")

# A model file: loading it, its tokenizer, and what it says about itself.

ctypedef llama.llama_token (*_TokenGetter)(const llama.llama_vocab*) noexcept nogil

cdef Py_ssize_t _BYTES_WORTH_RELEASING_THE_GIL = 2048


cdef class AddonModel(_Resource):
    """A GGUF model. The constructor only records its arguments."""

    cdef shared_ptr[native.Model] _handle
    cdef llama.llama_model_params _params
    cdef vector[llama.llama_model_kv_override] _overrides
    cdef bytes _cpu_experts  # a pattern for their tensors
    cdef atomic[cbool] _load_aborted
    cdef public _Load _staged
    cdef readonly dict _overridden, _log_names
    cdef dict _metadata
    cdef bint _classifies, _asked_to_map
    cdef str _kernels
    cdef uintptr_t _kernels_handle
    cdef int _offloaded
    cdef readonly list _device_names, _worker_addresses, _shares, _weights
    cdef readonly bint _expects_gpu, _has_weights, _offloads, _is_outline, _with_head
    cdef readonly str _file, _fingerprint
    cdef readonly object _on_progress

    def __init__(
        self,
        modelPath: StrPath,
        params: types.ModelOptions | None = None,
        **options: Unpack[types.ModelOptions],
    ) -> None:
        self._construct(_root)
        given = _merge_options(params, options, types.ModelOptions)
        self._params = llama.llama_model_default_params()
        self._is_outline = self._params.no_alloc = _flag(given.get("noAlloc", False), "noAlloc")
        has_no_file = self._is_outline and isinstance(modelPath, str) and not modelPath
        self._file = "" if has_no_file else _path(modelPath, "modelPath")
        self._params.n_gpu_layers = _integer(given.get("gpuLayers", -1), "gpuLayers", INT32_MIN, INT32_MAX)
        self._cpu_experts = _first_experts(_integer(given.get("cpuExperts", 0), "cpuExperts", -1, INT32_MAX))
        self._params.vocab_only = _flag(given.get("vocabOnly", False), "vocabOnly")
        self._params.check_tensors = _flag(given.get("checkTensors", False), "checkTensors")
        self._with_head = self._params.load_mtp = given.get("_withHead", False)
        self._has_weights, self._offloads = not self._params.vocab_only, self._params.n_gpu_layers != 0
        self._expects_gpu = "gpuLayers" in given and self._offloads and self._has_weights
        self._device_names = _names(given["devices"], "devices") if "devices" in given else None
        self._worker_addresses = _names(given.get("rpc", ()), "rpc")
        self._shares = _shares(given["tensorSplit"]) if "tensorSplit" in given else None
        self._params.load_mode, self._params.lazy_mode = _load_mode(given), _lazy_mode(given)
        self._asked_to_map = "useMmap" in given and given["useMmap"]
        self._kernels, self._kernels_handle = _choose_kernels(given.get("kernels"))
        _flag(given.get("hasLoadAbortSignal", False), "hasLoadAbortSignal")  # aborting always works
        self._on_progress = given.get("onLoadProgress")
        if self._on_progress is not None and not callable(self._on_progress):
            raise _wrong_type("onLoadProgress", "callable", self._on_progress)
        self._overridden = {}
        for entry in _items(given.get("overridesList", ()), "overridesList"):
            self._overrides.push_back(_override(_items(entry, "each override"), self._overridden))
        self._overrides.resize(self._overrides.size() + 1)  # an empty key ends the list

    def abortActiveModelLoad(self) -> None:
        """Make the running or the next `init()` return False, for good. A loaded model is unaffected."""
        self._load_aborted.store(True)

    def _correct(self, corrections: dict[str, bool | str]) -> None:
        """Set our own overrides, which yield to the caller's and show in no metadata or fingerprint."""
        cdef size_t earlier = self._overrides.size() - len(self._overridden) - 1
        with self._lease():
            self._overrides.erase(self._overrides.begin(), self._overrides.begin() + earlier)
            for key in corrections.keys() - self._overridden.keys():
                self._overrides.insert(self._overrides.begin(), _override([key, corrections[key]], {}))

    def _needs_reading(self) -> bool:
        with self._lease():
            return not (self._ready or self._staged is not None or self._load_aborted.load())

    def _read(
        self, path: str, device_set: _DeviceSet, has_room: bool, report: Callable[[float], object] | None
    ) -> _Load | None:
        """Read the file, and pack its weights if there is room. None if that was aborted."""
        cdef _Load load = _Load()
        cdef llama.llama_model_params params = self._params
        with self._lease():
            load.cancelled, load.aborted = &self._abort_flag, &self._load_aborted
            load.report, load.reports, load.reported = report, report is not None, -1
            params.progress_callback, params.progress_callback_user_data = _on_load_progress, <void*>load
            self._fill(load, path, params, device_set, has_room, False)
            if self._abort_flag.load() or self._load_aborted.load():
                return None
            if load.handle:
                if load.reports and load.reported < 1:
                    report(1.0)
                load.metadata = _read_metadata(load.handle.get().model) | self._overridden
            load.report = load.device_set = None
            return load

    cdef _fill(
        self, _Load load, str file, llama.llama_model_params params, _DeviceSet device_set, bint has_room,
        bint is_silent,
    ):
        cdef string path = os.fsencode(file)
        cdef kernels.Choice choice
        choice.set = <const kernels.InstructionSet*>self._kernels_handle
        choice.weights = _packing(params.load_mode, self._asked_to_map, has_room)
        params.kv_overrides, load.device_set = self._overrides.data(), device_set
        device_set.apply(&params)
        cdef llama.llama_model_tensor_buft_override[2] kept
        if self._cpu_experts and device_set.chosen:
            kept[0].pattern, kept[0].buft = self._cpu_experts, ggml.ggml_backend_cpu_buffer_type()
            kept[1].pattern = NULL
            params.tensor_buft_overrides = kept
        try:
            with _Transcript(is_silent) as transcript:
                with nogil:
                    load.handle = native.Model.load(path, params, choice)
            load.log, load.refusal = transcript.text(), "" if load.handle else transcript.reason()
        except RuntimeError as error:
            load.refusal = str(error)
        if load.handle:
            devices.keep_workers(dereference(load.handle), device_set.workers)
        device_set.check()

    def _outline(self, device_set: _DeviceSet, layers: int) -> _Load:
        """Plan this model with `layers` offloaded, for the log of that. Reads no weights."""
        cdef _Load load = _Load()
        cdef llama.llama_model_params params = self._params
        params.no_alloc, params.load_mode, params.n_gpu_layers = True, llama.LLAMA_LOAD_MODE_NONE, layers
        self._fill(load, self._file, params, device_set, True, True)
        if load.handle:
            load.metadata = _read_metadata(load.handle.get().model) | self._overridden
        return load

    def _adopt(self, loaded: _Load | None) -> bool:
        """Finish loading with what `_read` returned, or drop it if given None. True if the model is ready."""
        cdef _Load load = loaded
        self._staged = None
        self._check_alive()
        if load is not None and not self._ready and not self._load_aborted.load():
            self._handle = move(load.handle)
            self._metadata, self._fingerprint = load.metadata, load.fingerprint
            self._classifies, self._offloaded = load.classifies, load.offloaded
            self._log_names, self._weights = load.log_names, load.weights
            self._ready = self._handle.get() != NULL
        return self._ready

    cdef int _free(self) except -1:
        cdef shared_ptr[native.Model] handle = move(self._handle)
        self._staged = None
        with nogil:
            handle.reset()
        return 0

    cdef shared_ptr[native.Model] _hold(self) except *:
        """The model, kept alive for as long as the result is, whoever disposes of it meanwhile."""
        self._check_ready()
        return self._handle

    cdef shared_ptr[native.Model] _hold_tokenizer(self) except *:
        self._check_ready()
        if llama.llama_vocab_type(self._handle.get().vocab) == llama.LLAMA_VOCAB_TYPE_NONE:
            raise RuntimeError("the model has no tokenizer")
        return self._handle

    def tokenize(self, text: str, specialTokens: bool = False) -> NDArray[np.uint32]:
        """The tokens of `text`, with no BOS or EOS added.

        With `specialTokens`, the spelling of a control token becomes that token; otherwise it stays text.
        """
        cdef shared_ptr[native.Model] model = self._hold_tokenizer()
        cdef vector[int32_t] tokens = _tokenize(
            model.get().vocab, _text(text, "text"), _flag(specialTokens, "specialTokens")
        )
        return _array(tokens.data(), tokens.size(), "uint32")

    def detokenize(self, tokens: Integers, specialTokens: bool = False) -> str:
        """The text of `tokens`; broken UTF-8 becomes U+FFFD. Control tokens show with `specialTokens`."""
        return self.detokenizeBytes(tokens, specialTokens).decode("utf-8", "replace")

    def detokenizeBytes(self, tokens: Integers, specialTokens: bool = False) -> bytes:
        """Like `detokenize`, but exact when the tokens end inside a character."""
        cdef shared_ptr[native.Model] model = self._hold_tokenizer()
        cdef vector[int32_t] ids = _tokens(tokens, "tokens", model.get().vocabulary_size)
        return model.get().text(ids, _flag(specialTokens, "specialTokens"))

    def getTokenBytes(self, token: int, specialTokens: bool = False) -> bytes:
        """What one token adds to a text, with its leading space. Use it to decode a stream."""
        cdef shared_ptr[native.Model] model = self._hold_tokenizer()
        return model.get().piece(_token(token, model), _flag(specialTokens, "specialTokens"))

    def getTokenString(self, token: int) -> str:
        """The vocabulary's raw entry, such as "Ġcapital"."""
        cdef shared_ptr[native.Model] model = self._hold_tokenizer()
        return _decoded(llama.llama_vocab_get_text(model.get().vocab, _token(token, model)))

    def getTokenAttributes(self, token: int) -> int:
        """Bits: 1 unknown, 2 unused, 4 normal, 8 control, 16 user-defined, 32 byte, 64 normalized,
        128 strips on the left, 256 strips on the right, 512 single word."""
        cdef shared_ptr[native.Model] model = self._hold_tokenizer()
        return llama.llama_vocab_get_attr(model.get().vocab, _token(token, model))

    def isEogToken(self, token: int) -> bool:
        """Whether the token ends generation. Several may; an id outside the vocabulary does not."""
        cdef shared_ptr[native.Model] model = self._hold()
        token = _whole(token, "token")
        return 0 <= token < model.get().vocabulary_size and llama.llama_vocab_is_eog(model.get().vocab, token)

    def _tokens_with(self, attributes: int) -> list[int]:
        cdef shared_ptr[native.Model] model = self._hold_tokenizer()
        cdef int token, wanted = attributes
        vocab, size = model.get().vocab, model.get().vocabulary_size
        return [token for token in range(size) if llama.llama_vocab_get_attr(vocab, token) & wanted]

    def _end_tokens(self) -> list[int]:
        cdef shared_ptr[native.Model] model = self._hold()
        cdef int token
        size = model.get().vocabulary_size
        return [token for token in range(size) if llama.llama_vocab_is_eog(model.get().vocab, token)]

    cdef int _special(self, _TokenGetter getter, int required=0) except -2:
        cdef shared_ptr[native.Model] model = self._hold()
        if llama.llama_vocab_type(model.get().vocab) == llama.LLAMA_VOCAB_TYPE_NONE:
            return -1
        cdef int token = getter(model.get().vocab)
        if not 0 <= token < model.get().vocabulary_size:
            return -1
        cdef int attributes = llama.llama_vocab_get_attr(model.get().vocab, token)
        return token if attributes & (llama.LLAMA_TOKEN_ATTR_UNKNOWN | required) == required else -1

    def tokenBos(self) -> int:
        """The control token that begins a text, or -1."""
        return self._special(llama.llama_vocab_bos, llama.LLAMA_TOKEN_ATTR_CONTROL)

    def tokenEos(self) -> int:
        """The control token that ends a text, or -1."""
        return self._special(llama.llama_vocab_eos, llama.LLAMA_TOKEN_ATTR_CONTROL)

    def tokenNl(self) -> int:
        """The newline token, or -1."""
        return self._special(llama.llama_vocab_nl)

    def prefixToken(self) -> int:
        """The fill-in-the-middle prefix token, or -1."""
        return self._special(llama.llama_vocab_fim_pre)

    def middleToken(self) -> int:
        """The fill-in-the-middle middle token, or -1."""
        return self._special(llama.llama_vocab_fim_mid)

    def suffixToken(self) -> int:
        """The fill-in-the-middle suffix token, or -1."""
        return self._special(llama.llama_vocab_fim_suf)

    def eotToken(self) -> int:
        """The end-of-turn token, or -1."""
        return self._special(llama.llama_vocab_eot)

    def sepToken(self) -> int:
        """The separator token, or -1."""
        return self._special(llama.llama_vocab_sep)

    def decoderStartToken(self) -> int:
        """The token that an encoder-decoder's output starts from, or -1."""
        return llama.llama_model_decoder_start_token(self._hold().get().model)

    def shouldPrependBosToken(self) -> bool:
        """Whether a text should start with BOS. Adding it is up to the caller."""
        return llama.llama_vocab_get_add_bos(self._hold().get().vocab)

    def shouldAppendEosToken(self) -> bool:
        """Whether a text should end with EOS. Adding it is up to the caller."""
        return llama.llama_vocab_get_add_eos(self._hold().get().vocab)

    def _adds_separator(self) -> bool:
        return llama.llama_vocab_get_add_sep(self._hold().get().vocab)

    def getVocabularyType(self) -> int:
        """0 none, 1 SentencePiece, 2 BPE, 3 WordPiece, 4 Unigram, 5 RWKV, 6 PLaMo-2."""
        return llama.llama_vocab_type(self._hold().get().vocab)

    def getVocabularySize(self) -> int:
        """The number of tokens; ids run from 0."""
        return self._hold().get().vocabulary_size

    def getTrainContextSize(self) -> int:
        """The context length that the model was trained with; 0 with `vocabOnly`."""
        return llama.llama_model_n_ctx_train(self._hold().get().model)

    def getEmbeddingVectorSize(self) -> int:
        """The length of an embedding; 0 with `vocabOnly`."""
        return llama.llama_model_n_embd_out(self._hold().get().model)

    def getTotalSize(self) -> int:
        """The size of the tensors in bytes."""
        return llama.llama_model_size(self._hold().get().model)

    def getModelSize(self) -> int:
        """The same as `getTotalSize`."""
        return self.getTotalSize()

    def getTotalParameters(self) -> int:
        """The number of weights."""
        return llama.llama_model_n_params(self._hold().get().model)

    def getModelDescription(self) -> str:
        """Architecture, size class and file type, such as "llama 256M Q8_0"; empty with `vocabOnly`."""
        cdef char[256] text
        llama.llama_model_desc(self._hold().get().model, text, sizeof(text))
        return "" if self._params.vocab_only else _decoded(text)

    def getOffloadedLayers(self) -> int:
        """How many layers are on GPUs or RPC workers. The output layer counts as one."""
        self._check_ready()
        return self._offloaded

    def getKernels(self) -> str:
        """The CPU kernels that this model computes with: an instruction set, or "llama.cpp"."""
        self._check_ready()
        return self._kernels

    def getFileType(self) -> int:
        """llama.cpp's number for the quantization, such as 7 for Q8_0. 1024 is added if it is a guess."""
        return llama.llama_model_ftype(self._hold().get().model)

    def getFileTypeName(self) -> str:
        """The name of the quantization, such as "Q8_0" or "Q4_K - Medium"."""
        return _decoded(llama.llama_ftype_name(self.getFileType()))

    def getMetadata(self) -> dict[str, str]:
        """The file's metadata as text, with overrides applied. Arrays are left out."""
        self._check_ready()
        return dict(self._metadata)

    def getSamplingDefaults(self) -> types.SamplerConfig:
        """The `applyConfig` keys that the file's `general.sampling.*` metadata gives a value for."""
        self._check_ready()
        defaults = {}
        for key, name, kind in (
            (llama.LLAMA_MODEL_META_KEY_SAMPLING_TEMP, "temperature", float),
            (llama.LLAMA_MODEL_META_KEY_SAMPLING_TOP_K, "topK", int),
            (llama.LLAMA_MODEL_META_KEY_SAMPLING_TOP_P, "topP", float),
            (llama.LLAMA_MODEL_META_KEY_SAMPLING_MIN_P, "minP", float),
            (llama.LLAMA_MODEL_META_KEY_SAMPLING_XTC_PROBABILITY, "xtcProbability", float),
            (llama.LLAMA_MODEL_META_KEY_SAMPLING_XTC_THRESHOLD, "xtcThreshold", float),
            (llama.LLAMA_MODEL_META_KEY_SAMPLING_PENALTY_REPEAT, "repeatPenalty", float),
            (llama.LLAMA_MODEL_META_KEY_SAMPLING_PENALTY_LAST_N, "repeatPenaltyMaxTokens", int),
        ):
            with contextlib.suppress(KeyError, ValueError):  # absent, or not a finite number
                value = float(self._metadata[_decoded(llama.llama_model_meta_key_str(key))])
                defaults[name] = kind(_real(value, name))
        return defaults

    def getClassifierOutputCount(self) -> int:
        """How many scores a classifier or reranker gives; 0 for any other model."""
        cdef shared_ptr[native.Model] model = self._hold()
        return llama.llama_model_n_cls_out(model.get().model) if self._classifies else 0

    def getClassifierLabels(self) -> list[str]:
        """The names of those scores; empty when the file has none."""
        cdef shared_ptr[native.Model] model = self._hold()
        count = self.getClassifierOutputCount()
        labels = [_decoded(llama.llama_model_cls_label(model.get().model, index)) for index in range(count)]
        return labels if any(labels) else []

    def _memory_kind(self) -> types._MemoryKind:
        return _memory_kind(self._hold().get().model, self._metadata)


cdef int32_t _token(value, shared_ptr[native.Model] model) except -1:
    return _integer(value, "token", 0, model.get().vocabulary_size - 1)


cdef vector[int32_t] _tokenize(const llama.llama_vocab* vocab, bytes text, bint special) except *:
    cdef size_t size = _integer(len(text), "the size of the text in bytes", 0, INT32_MAX // 2)
    cdef string_view view = string_view(<const char*>text, size)
    if len(text) < _BYTES_WORTH_RELEASING_THE_GIL:
        return native.tokenize(vocab, view, special)
    with nogil:
        return native.tokenize(vocab, view, special)

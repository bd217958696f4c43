# A sampler's configuration, and choosing a token with it.

cdef int _LONGEST_HISTORY = 1 << 20


cdef class AddonSampler(_Resource):
    """Chooses tokens for the contexts of one loaded model. It is greedy until `applyConfig` is called."""

    cdef unique_ptr[native.Sampler] _handle
    cdef AddonModel _model
    cdef readonly AddonGrammarEvaluationState _grammar_state
    cdef vector[string] _breakers
    cdef object _seed

    def __init__(self, model: AddonModel) -> None:
        _check_instance(model, AddonModel, "model")
        cdef shared_ptr[native.Model] held = (<AddonModel>model)._hold_tokenizer()
        self._construct(model)
        self._model = model
        self._handle.reset(new native.Sampler(held))
        self._handle.get().seed(_random_seed())
        self._ready = True

    def dispose(self) -> None:
        """Free the sampler; later use raises `DisposedError`. Calling it again does nothing."""
        self._dispose()
        self._collect()

    cdef int _free(self) except -1:
        self._handle.reset()
        self._grammar_state = None
        return 0

    def applyConfig(
        self, config: types.SamplerConfig | None = None, **options: Unpack[types.SamplerConfig]
    ) -> None:
        """Replace the whole configuration: a key left out turns its stage off, except `seed`.

        The same seed, or none, continues the random stream; another restarts it. DRY keeps its history if
        its values are unchanged and its sequence breakers are given. After an error the previous
        configuration still holds.
        """
        cdef native.SamplerConfig parsed, nothing
        with self._use():
            given = _merge_options(config, options, types.SamplerConfig)
            size = self._model.getVocabularySize()
            _parse_selection(given, parsed)
            _parse_biases(given, parsed, size)
            _parse_penalties(given, parsed, size)
            _parse_dry(given, parsed.dry, self._breakers, self._model.getTrainContextSize())
            seed = _integer(given["seed"], "seed", 0, UINT32_MAX) if "seed" in given else self._seed
            state = given.get("grammarEvaluationState")
            self._check_state(state)

            if parsed.dry.strength != 0 and "dryRepeatPenaltySequenceBreakers" not in given:
                self._handle.get().configure(nothing)
            if parsed.dry.strength == 0:
                self._handle.get().configure(parsed)
            else:
                with nogil:  # new sequence breakers cost a pass over the vocabulary
                    self._handle.get().configure(parsed)
            self._breakers = parsed.dry.breakers
            self._grammar_state = state
            if seed != self._seed:
                self._seed = seed
                self._handle.get().seed(_random_seed() if seed == UINT32_MAX else seed)

    @staticmethod
    def canBeNextTokenForGrammarEvaluationState(
        grammarEvaluationState: AddonGrammarEvaluationState, token: int
    ) -> bool:
        """Whether the grammar allows the token next. An end token is allowed once the grammar can end."""
        _check_instance(grammarEvaluationState, AddonGrammarEvaluationState, "grammarEvaluationState")
        cdef AddonGrammarEvaluationState state = grammarEvaluationState
        with state._use():
            return state._allows(_token(token, state._model._hold()))

    @staticmethod
    def acceptGrammarEvaluationStateToken(
        grammarEvaluationState: AddonGrammarEvaluationState, token: int
    ) -> None:
        """Advance the state by a token that was not sampled. If refused: `GrammarError`, state unchanged."""
        _check_instance(grammarEvaluationState, AddonGrammarEvaluationState, "grammarEvaluationState")
        cdef AddonGrammarEvaluationState state = grammarEvaluationState
        with state._use():
            state._accept(_token(token, state._model._hold()))

    cdef _sample(self, const float* logits, _Report report):
        cdef native.Distribution distribution
        cdef native.Constraint constraint
        cdef native.Distribution* wanted = &distribution if report.needs_candidates() else NULL
        cdef int32_t token
        with self._use():
            state = self._grammar_state
            with _NOTHING if state is None else state._use():
                if state is not None:
                    state._before_sampling()
                    constraint = state._constraint
                with nogil:
                    token = self._handle.get().sample(logits, constraint, wanted, report.probabilities)
                if state is not None:
                    state._after_sampling(token)
        return report.result(token, distribution)

    def _sample_row(self, row: NDArray[np.float32], probabilities: bool | None = None) -> Any:
        """Like `AddonContext.sampleToken`, from logits that the caller holds."""
        return self._sample(self._row(row), _Report(len(row), probabilities))

    cdef const float* _row(self, row) except NULL:
        """Valid while the caller holds `row`."""
        cdef const float[::1] logits = row
        size = self._model.getVocabularySize()
        _integer(logits.shape[0], "the number of logits", size, size)
        return &logits[0]

    cdef _check_state(self, state):
        if state is not None:
            _check_instance(state, AddonGrammarEvaluationState, "grammarEvaluationState")
            (<AddonGrammarEvaluationState>state)._check_ready()
            if (<AddonGrammarEvaluationState>state)._model is not self._model:
                raise ValueError("grammarEvaluationState was created for another model")

    def _undo_sample(self) -> None:
        cdef native.Constraint constraint
        with self._use():
            state = self._grammar_state
            with _NOTHING if state is None else state._use():
                if state is not None:
                    constraint = state._constraint
                    if state._matcher is not None:
                        state._matcher.undo()
                self._handle.get().undo(constraint)


cdef object _NOTHING = contextlib.nullcontext()
_random_bytes = os.urandom  # the tests put a seeded source here


cdef uint64_t _random_seed() except? 0:
    return int.from_bytes(_random_bytes(8), "little")


cdef _parse_selection(dict given, native.SamplerConfig& config):
    config.temperature = _real(given.get("temperature", 0), "temperature")
    config.top_k = _integer(given.get("topK", 0), "topK", INT32_MIN, INT32_MAX)
    config.top_p = _real(given.get("topP", 1), "topP", 0, 1)
    config.min_p = _real(given.get("minP", 0), "minP", 0, 1)
    config.xtc_probability = _real(given.get("xtcProbability", 0), "xtcProbability", 0, 1)
    config.xtc_threshold = _real(given.get("xtcThreshold", 1), "xtcThreshold", 0, 1)


cdef _parse_biases(dict given, native.SamplerConfig& config, int vocabulary_size):
    config.bias_tokens = _tokens(given.get("tokenBiasKeys", ()), "tokenBiasKeys", vocabulary_size)
    for value in _items(given.get("tokenBiasValues", ()), "tokenBiasValues"):
        config.bias_values.push_back(_real(value, "each of tokenBiasValues", -INFINITY, FLT_MAX))
    if config.bias_tokens.size() != config.bias_values.size():
        raise ValueError(
            "tokenBiasKeys and tokenBiasValues must be equally long, "
            f"not {config.bias_tokens.size()} and {config.bias_values.size()}"
        )


cdef _parse_penalties(dict given, native.SamplerConfig& config, int vocabulary_size):
    config.repeat_penalty = _real(given.get("repeatPenalty", 1), "repeatPenalty", FLT_MIN, FLT_MAX)
    key = "repeatPenaltyPresencePenalty"
    config.presence_penalty = _real(given.get(key, 0), key)
    key = "repeatPenaltyFrequencyPenalty"
    config.frequency_penalty = _real(given.get(key, 0), key)
    key = "repeatPenaltyMaxTokens"
    window = _integer(given.get(key, 64), key, INT32_MIN, INT32_MAX)
    key = "repeatPenaltyTokens"
    if key in given:
        config.penalty_tokens = _tokens(given[key], key, vocabulary_size)
        config.penalty_window = max(window, 0)


cdef _parse_dry(dict given, native.DryConfig& dry, vector[string]& previous_breakers, int trained_size):
    key = "dryRepeatPenaltyStrength"
    dry.strength = _real(given.get(key, 0), key, 0, FLT_MAX)
    key = "dryRepeatPenaltyBase"
    dry.base = _real(given.get(key, 1.75), key, 1, FLT_MAX)
    key = "dryRepeatPenaltyAllowedLength"
    dry.allowed_length = _integer(given.get(key, 2), key, 0, _LONGEST_HISTORY)
    key = "dryRepeatPenaltyLastTokens"
    window = _integer(given.get(key, -1), key, -1, _LONGEST_HISTORY)
    dry.window = min(trained_size or _LONGEST_HISTORY, _LONGEST_HISTORY) if window == -1 else window
    key = "dryRepeatPenaltySequenceBreakers"
    if given.get(key) is False:
        dry.breakers = previous_breakers
        return
    breakers = _items(given.get(key, ()), key)
    _integer(len(breakers), f"the number of {key}", 0, llama.LLAMA_DRY_MAX_SEQ_BREAKERS)
    for breaker in breakers:
        dry.breakers.push_back(_c_text(breaker, f"each of {key}", 40))

# What the Engine needs of a sampler, beyond node-llama-cpp's.


cdef class Sampler(AddonSampler):
    def sample(self, row: NDArray[np.float32]) -> int:
        """From logits that the caller holds. -1 if every token is ruled out."""
        return self._sample(self._row(row), _TOKEN_ONLY)

    def best(self, row: NDArray[np.float32], count: int) -> list[tuple[int, float]]:
        """The tokens that it would choose first, with their logits after biases and penalties."""
        cdef native.Constraint constraint
        cdef native.Candidates best
        cdef size_t wanted = _integer(count, "count", 1, _LONGEST_HISTORY)
        with self._use():
            state = self._grammar_state
            with _NOTHING if state is None else state._use():
                if state is not None:
                    state._before_sampling()
                    constraint = state._constraint
                best = self._handle.get().best(self._row(row), constraint, wanted)
        return list(zip(best.ids, best.logits))

    def propose(self, row: NDArray[np.float32], at_random: bool) -> tuple[int, float]:
        """The next token of a draft, or -1, from a drafter's logits; and the drafter's confidence.

        One that is drawn `at_random` is verified by rejection sampling.
        """
        cdef const float[::1] logits = row
        with self._use():
            return self._handle.get().propose(&logits[0], logits.shape[0], at_random)

    def forget_proposals(self) -> None:
        with self._use():
            self._handle.get().forget_proposals()

    def log_total(self, row: NDArray[np.float32]) -> float:
        """What to subtract from a logit for its log-probability."""
        return native.log_total(self._row(row), len(row))

    def penalise_answer(self, presence: float, frequency: float) -> None:
        """OpenAI's penalties, which count every token from now on."""
        with self._use():
            self._handle.get().answer_presence_penalty = _real(presence, "repeatPenaltyPresencePenalty")
            self._handle.get().answer_frequency_penalty = _real(frequency, "repeatPenaltyFrequencyPenalty")

    def keep_logprobs(self, top: int) -> None:
        """From now on, record each token's log-probability, and those of the `top` likeliest in its place."""
        with self._use():
            self._handle.get().top_logprobs = _integer(top, "top", 0, _LONGEST_HISTORY)

    def record_logprobs(self, row: NDArray[np.float32], token: int) -> None:
        with self._use():
            self._handle.get().record_logprobs(self._row(row), _token(token, self._model._hold()))

    def take_logprobs(self) -> list[tuple[float, dict[int, float]]]:
        cdef vector[native.Logprobs] recorded
        with self._use():
            recorded.swap(self._handle.get().logprobs)
        return [(one.logprob, dict(zip(one.top.ids, one.top.logits))) for one in recorded]

    def fork(self, state: AddonGrammarEvaluationState | None, seed: int | None) -> Sampler:
        """One with the same configuration and histories, and a random stream of its own."""
        cdef Sampler other = Sampler(self._model)
        with self._use():
            other._handle = move(self._handle.get().fork())
        other._handle.get().seed(_random_seed() if seed is None else _integer(seed, "seed", 0, INT64_MAX))
        other.constrain(state)
        return other

    def constrain(self, state: AddonGrammarEvaluationState | None) -> None:
        """Replace the grammar state alone."""
        with self._use():
            self._check_state(state)
            self._grammar_state = state

    def forbid(self, tokens: Integers) -> None:
        """Rule these out until the next call, whatever the configuration."""
        with self._use():
            self._handle.get().forbidden = _tokens(tokens, "tokens", self._model.getVocabularySize())

    def suppressed_tokens(self) -> list[int]:
        """Those that the model's file says are never to be generated."""
        cdef shared_ptr[native.Model] model = self._model._hold()
        cdef int32_t count = 0
        cdef const int32_t* tokens = llama.llama_vocab_get_suppress_tokens(model.get().vocab, &count)
        return [tokens[index] for index in range(count) if 0 <= tokens[index] < model.get().vocabulary_size]

    def remember(self, token: int) -> None:
        """Treat a token that was chosen elsewhere as if it had been sampled."""
        with self._use():
            token = _token(token, self._model._hold())
            if self._grammar_state is not None:
                with self._grammar_state._use():
                    self._grammar_state._accept(token)
            self._handle.get().remember(token)

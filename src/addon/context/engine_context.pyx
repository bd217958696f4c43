# What the Engine needs of a context, beyond node-llama-cpp's: whole steps, and moving sequences about.


cdef class _EngineContext(AddonContext):
    @property
    def model(self) -> AddonModel:
        return self._model

    @property
    def pass_size(self) -> int:
        """The most tokens that llama.cpp evaluates in one pass over the weights."""
        return llama.llama_n_ubatch(self._settings())

    @property
    def position_limit(self) -> int:
        return self._position_limit

    @property
    def pools(self) -> bool:
        return llama.llama_pooling_type(self._settings()) != llama.LLAMA_POOLING_TYPE_NONE

    @property
    def disposed(self) -> bool:
        return self._disposed

    def set_aborted(self, aborted: bool) -> None:
        """While this is set, `evaluate` stops where it is and fails. Any thread may call it."""
        self._abort_flag.store(bool(aborted) or self._disposed)

    def set_interrupted(self, interrupted: bool) -> None:
        """While this is set, `evaluate` begins no further step. Any thread may call it."""
        self._interrupted.store(interrupted)

    def evaluate(
        self, parts: Sequence[types._Part], encode: bool = False, steps: int = 1
    ) -> list[list[int] | Exception]:
        """Evaluate the parts as one batch and sample for each, releasing the GIL once.

        Each result is the tokens up to the first that differs from the draft, or that part's own error.
        Parts of one token may go on from what they sample, for up to `steps` in all. The batch of
        `addToBatch` is left alone.
        """
        cdef vector[native.Draw] draws
        cdef native.Batch batch
        cdef AddonSampler sampler
        cdef _Lease lease
        cdef list leases = [self._use().begin()], drawing = [], results = []
        try:
            batch.room = llama.llama_n_batch(self._handle.get().context)
            batch.may_skip = self._handle.get().model.get().has_grids()
            for sequence, position, inputs, rows, sampler, halts, layout in parts:
                outputs = list(range(len(inputs) - rows, len(inputs)))
                indexes = self._append(batch, sequence, position, inputs, type(inputs) is not list, outputs)
                if layout is not None:
                    _lay_out(batch, len(inputs), layout)
                results.append([])
                if sampler is not None and rows:
                    try:
                        draws.push_back(self._prepare_draw(sampler, batch, indexes, leases))
                        draws.back().halts = halts
                        drawing.append((len(results) - 1, sampler._grammar_state))
                    except GrammarError as error:
                        results[-1] = error
            self._evaluate(batch, encode, draws, steps)
            for draw, (part, state) in enumerate(drawing):
                results[part] = _drawn(draws[draw], state)
            return results
        finally:
            for lease in leases:
                lease.end()

    cdef native.Draw _prepare_draw(
        self, AddonSampler sampler, native.Batch& batch, vector[uint32_t]& rows, list leases
    ) except *:
        """The sampler and its grammar state join `leases`."""
        cdef native.Draw draw
        self._check_sampler(sampler)
        leases.append(sampler._use().begin())
        draw.sampler, draw.index = sampler._handle.get(), rows[0]
        for row in range(1, rows.size()):
            draw.draft.push_back(batch.entries[rows[row]].token)
        if sampler._grammar_state is not None:
            leases.append(sampler._grammar_state._use().begin())
            sampler._grammar_state._before_sampling()
            draw.constraint = sampler._grammar_state._constraint
        return draw

    def last_logits(self, sequenceId: int, back: int = 0) -> NDArray[np.float32]:
        with self._use():
            index = self._handle.get().last_rows[self._sequence(sequenceId)] - back
            _integer(index, "the sequence's last row", 0, INT32_MAX, IndexError)
            return _array(self._logits(index), self._vocabulary_size, "float32")

    def score(self, sequenceId: int, rows: int, tokens: Integers) -> list[tuple[float, bool]]:
        """From the sequence's last `rows` rows: each token's log-probability, and if it is the likeliest."""
        cdef const float* row
        scores = []
        with self._use():
            index = self._handle.get().last_rows[self._sequence(sequenceId)] + 1 - rows
            for token in _tokens(tokens, "tokens", self._vocabulary_size):
                row = self._logits(index + len(scores))
                best = native.highest(row, self._vocabulary_size)
                logprob = <float>(row[token] - native.log_total(row, self._vocabulary_size))
                scores.append((logprob, row[token] == best))
        return scores

    def add_head(self, weights: AddonModel) -> None:
        """Have a draft head follow every sequence. Raises `ModelLoadError` with the bare reason."""
        with self._use():
            _add_head(self._handle.get(), (<AddonModel?>weights)._hold(), False)

    def remove_head(self) -> None:
        with self._use():
            self._handle.get().head.reset()

    def draft(self, tokens: Sequence[tuple[int, int]]) -> list[NDArray[np.float32] | None]:
        """The head's logits after a token of each sequence: first its next one, then each of a draft."""
        cdef vector[pair[int32_t, int32_t]] asked
        cdef vector[const float*] rows
        with self._use():
            head = self._head()
            size = head.model.get().vocabulary_size
            asked = [(self._sequence(sequence), token if token < size else 0) for sequence, token in tokens]
            with nogil:
                rows = head.draft(asked)
            return [_array(rows[at], size, "float32") if rows[at] else None for at in range(rows.size())]

    def shortlist(self, groups: NDArray[np.bool_]) -> None:
        """Which runs of 32 tokens get logits on our kernels: the head's, or without one its own."""
        with self._use():
            context = self._handle.get()
            (&context.head.get().shortlist if context.head else &context.shortlist).groups = groups.tobytes()

    cdef native.Head* _head(self) except NULL:
        if not self._handle.get().head:
            raise ValueError("the context has no draft head")
        return self._handle.get().head.get()

    @property
    def snapshots(self) -> int:
        """The most tokens that `trim` takes from a recurrent state, after a pass with one more of each."""
        return llama.llama_n_rs_seq(self._settings())

    @property
    def is_spoiled(self) -> bool:
        """Whether a batch has given NaN since the last `wipe`. Even a freed cell passes that on."""
        self._check_ready()
        return self._handle.get().spoiled

    def disable_rollback(self) -> None:
        """A failed batch then leaves its sequences as they are, with some of its cells."""
        with self._use():
            self._handle.get().rolls_back = False

    def state_size(self, sequenceId: int, partial: bool) -> int:
        cdef int32_t sequence = self._sequence(sequenceId)
        cdef bint only_part = partial
        with self._use():
            with nogil:  # a head may first have a batch to read
                size = self._handle.get().state_size(sequence, only_part)
        return size

    def save(
        self, sequenceId: int, partial: bool, into: NDArray[np.uint8] | None = None
    ) -> NDArray[np.uint8]:
        """A `partial` state is what cannot be rewound: the recurrent state, and a sliding window's cells."""
        import numpy

        cdef int32_t sequence = self._sequence(sequenceId)
        cdef bint only_part = partial
        size = self.state_size(sequence, partial)
        if into is None or len(into) != size:
            into = numpy.empty(size, numpy.uint8)
        cdef uint8_t[::1] data = into
        with self._use():
            with nogil:
                self._handle.get().read_state(sequence, only_part, &data[0], data.shape[0])
        return data.base

    def load(self, sequenceId: int, state: bytes | NDArray[np.uint8], partial: bool) -> bool:
        """Of a state that is trusted. After a refusal, the sequence must be emptied."""
        cdef int32_t sequence = self._sequence(sequenceId)
        cdef bint only_part = partial, is_loaded
        cdef const uint8_t[::1] data = state
        with self._use():
            with nogil:
                is_loaded = self._handle.get().write_state(sequence, only_part, &data[0], data.shape[0])
        return is_loaded

    def share(self, sourceId: int, targetId: int, start: int, end: int) -> None:
        """Give the target the source's cells from `start` up to `end`, with no copy; and its state."""
        cdef int32_t source = self._sequence(sourceId), target = self._sequence(targetId), first, after
        with self._use():
            first, after = self._range(start, end)
            with nogil:  # as in `state_size`
                self._handle.get().share(source, target, first, after)

    def trim(self, sequenceId: int, start: int) -> bool:
        """Remove the cells from a position on. False, with none removed, if a recurrent state is past it."""
        with self._use():
            return self._handle.get().trim(self._sequence(sequenceId), self._range(start, -1)[0])

    def wipe(self) -> None:
        """Empty every sequence, and zero the memory."""
        with self._use():
            self._handle.get().wipe()


cdef _lay_out(native.Batch& batch, size_t count, layout):
    """Make the batch's `count` entries the cells of a picture."""
    cdef int columns = _integer(layout.columns, "columns", 0, 1 << 24)
    cdef int first = _integer(layout.first, "first", 0, 1 << 24)
    cdef size_t index
    if count != batch.entries.size() or batch.embeddings.empty():
        raise ValueError("a picture's embeddings need a batch to themselves")
    if columns and not batch.may_skip:
        raise ValueError("only a model with M-RoPE lays embeddings on a grid")
    batch.is_whole = layout.is_whole
    for index in range(count if columns else 0):
        batch.entries[index].position = batch.entries[0].position
        batch.entries[index].row = (first + index) // columns
        batch.entries[index].column = (first + index) % columns


cdef _drawn(native.Draw& draw, AddonGrammarEvaluationState state):
    if not draw.failure.empty():
        return GrammarError(draw.failure.decode())
    try:
        if state is not None:
            state._after_sampling(draw.tokens[0])
    except GrammarError as error:
        return error
    return draw.tokens

# A context's memory, one sequence at a time: positions, removal, shifting and state.


cdef class _Sequences(_ContextBase):
    cdef int32_t _sequence(self, value, str name="sequenceId") except -1:
        return _integer(value, name, 0, self._params.n_seq_max - 1)

    cdef (int32_t, int32_t) _range(self, start, end) except *:
        cdef int32_t first = _integer(start, "startPos", INT32_MIN, INT32_MAX)
        cdef int32_t after = _integer(end, "endPos", INT32_MIN, INT32_MAX)
        if 0 <= after < first:
            raise ValueError(f"endPos ({after}) must not be below startPos ({first}), unless it is negative")
        return max(first, 0), INT32_MAX if after < 0 else after

    def getSequenceKvCacheMinPosition(self, sequenceId: int) -> int:
        """The lowest position that the sequence holds; -1 when it is empty."""
        with self._use():
            return self._handle.get().first_position(self._sequence(sequenceId))

    def getSequenceKvCacheMaxPosition(self, sequenceId: int) -> int:
        """The highest position that the sequence holds; -1 when it is empty."""
        with self._use():
            return self._handle.get().last_position(self._sequence(sequenceId))

    def disposeSequence(self, sequenceId: int) -> None:
        """Empty the sequence. Its id can be used again."""
        self.removeTokenCellsFromSequence(sequenceId, -1, -1)

    def removeTokenCellsFromSequence(self, sequenceId: int, startPos: int, endPos: int) -> bool:
        """Remove positions `[startPos, endPos)`; a negative bound is open. Later cells keep their positions.

        Returns False, with nothing removed, when the rest could not be continued: the model is recurrent,
        or its sliding window has dropped cells that the next token would need. Empty the sequence then.
        """
        with self._use():
            sequence = self._sequence(sequenceId)
            start, end = self._range(startPos, endPos)
            return self._handle.get().remove(sequence, start, end)

    def canShift(self) -> bool:
        """Whether `shiftSequenceTokenCells` works with this model."""
        self._check_ready()
        return self._handle.get().can_shift()

    def shiftSequenceTokenCells(self, sequenceId: int, startPos: int, endPos: int, shiftDelta: int) -> None:
        """Add `shiftDelta` to positions `[startPos, endPos)`, to close the gap that a removal left.

        Cells pushed below 0 are dropped. Moving a cell onto another raises `ValueError`.
        """
        cdef native.Context* context
        cdef int32_t sequence, start, end, delta, highest, taken
        with self._use():
            context = self._handle.get()
            sequence = self._sequence(sequenceId)
            start, end = self._range(startPos, endPos)
            highest = max(min(context.last_position(sequence), end - 1), 0)
            delta = _integer(
                shiftDelta, "shiftDelta", -native.kPositionLimit, self._position_limit - 1 - highest
            )
            if not context.can_shift():
                raise RuntimeError("this model's memory cannot be shifted: clear it and evaluate it again")
            taken = context.ledgers[sequence].collision(start, end, delta)
            if taken >= 0:
                raise ValueError(
                    f"a shift by {delta} would move a cell onto position {taken}, which is occupied: "
                    "remove the cells there first"
                )
            context.shift(sequence, start, end, delta)

    def getStateSize(self) -> int:
        """The bytes that saving the context's present contents would take. It says nothing about loading."""
        with self._use():
            return llama.llama_state_get_size(self._handle.get().context)

    def _get_state(self, sequenceId: int) -> bytes:
        cdef string state
        cdef int32_t sequence
        with self._use():
            sequence = self._sequence(sequenceId)
            with nogil:
                state = self._handle.get().save(sequence)
            return state

    def _get_source(self, sequenceId: int) -> list[int] | None:
        """The tokens that alone reproduce the sequence, if they are known."""
        cdef native.Ledger* ledger
        cdef vector[int32_t] tokens
        with self._use():
            ledger = &self._handle.get().ledgers[self._sequence(sequenceId)]
            for cell in ledger.cells:
                tokens.push_back(cell.token)
            return <list>tokens if ledger.is_reproduced_by(tokens) else None

    def _set_state(self, sequenceId: int, state: bytes, source: Integers | None, suspect: bool) -> str:
        """Replace the sequence. Returns why the state was refused, or else an empty text."""
        cdef bint tried = suspect
        cdef bytes held = state
        cdef string_view data = string_view(<const char*>held, len(held))
        cdef vector[int32_t] tokens
        cdef string refusal
        cdef int32_t sequence
        with self._use():
            sequence = self._sequence(sequenceId)
            if source is not None:
                tokens = _tokens(source, "tokens", self._vocabulary_size)
            with _Transcript() as transcript:
                with nogil:
                    refusal = self._handle.get().restore(sequence, data, tried)
            if not refusal.empty():
                return transcript.problems() or refusal.decode()
            if source is not None and self._handle.get().last_position(sequence) + 1 == <int>tokens.size():
                self._handle.get().ledgers[sequence].assume(tokens)
            return ""

    def _describe_tokens(self, sequenceId: int, tokens: Integers) -> tuple[list[int], bool]:
        """Check that the tokens can be the sequence's. Returns them, and whether they alone reproduce it."""
        cdef native.Ledger* ledger
        cdef vector[int32_t] ids
        with self._use():
            sequence = self._sequence(sequenceId)
            ids = _tokens(tokens, "tokens", self._vocabulary_size)
            ledger = &self._handle.get().ledgers[sequence]
            held = ledger.cells.size() if ledger.counted else self._handle.get().last_position(sequence) + 1
            if ids.size() > held or (ledger.counted and ids.size() < held):
                raise ValueError(
                    f"sequence {sequence} holds {held} tokens, but {ids.size()} were given: "
                    "pass exactly the tokens that were decoded"
                )
            return ids, ledger.is_reproduced_by(ids)

    def _has_adapters(self) -> bool:
        with self._use():
            self._handle.get().drop_disposed_adapters()
            return self._handle.get().has_adapters()

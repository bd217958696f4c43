# A context's memory, one sequence at a time: positions, removal, shifting and state.


cdef class _Sequences(_ContextBase):
    # Each disposal that had to wait is put off with the count of the calls that had been queued by then.
    cdef list _put_off
    cdef public int64_t _calls

    def __cinit__(self):
        self._put_off = []

    cdef _Lease _use(self):
        cdef _Lease lease = _ContextBase._use(self)
        if self._put_off and not self._reservations:
            self._catch_up(self._calls + 1)
        return lease

    def _catch_up(self, call: int) -> None:
        """Carry out the disposals that were asked for before this call was queued."""
        while self._put_off and self._put_off[0][0] < call:
            with self._lease():
                self._handle.get().remove(self._put_off.pop(0)[1], 0, INT32_MAX)

    cdef int64_t _length(self, int32_t sequence) noexcept:
        """In tokens; too high only for a restored sequence that has gaps."""
        cdef native.Ledger* ledger = &self._handle.get().ledgers[sequence]
        return ledger.cells.size() if ledger.counted else self._handle.get().last_position(sequence) + 1

    cdef _full(self, dict added):
        """The error for when these numbers of tokens, by sequence, have found no room."""
        rivals = range(self._params.n_seq_max) if self._params.kv_unified else added
        lengths = {each: self._length(each) + added.get(each, 0) for each in rivals}
        longest, available = max(lengths, key=lengths.get), self.getSequenceContextSize()
        if self._params.kv_unified:
            needed, message = sum(lengths.values()), (
                f"the context is full: no room for {sum(added.values())} more tokens, with at most "
                f"{available} in all sequences; the longest is sequence {longest}"
            )
        else:
            needed, message = lengths[longest], (
                f"sequence {longest} is full: no room for {added[longest]} more tokens, "
                f"with at most {available} in a sequence"
            )
        return ContextFullError(message, needed=needed, available=available, sequence=longest)

    cdef int32_t _sequence(self, value, str name="sequenceId") except -1:
        return _integer(value, name, 0, self._params.n_seq_max - 1)

    def _checked_sequence(self, value: object, name: str) -> int:
        self._check_ready()
        return self._sequence(value, name)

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
        """Empty the sequence. Its id can be used again.

        This works while the context is busy: calls that are queued already see the sequence as it was,
        and all later ones see it empty.
        """
        sequence = self._checked_sequence(sequenceId, "sequenceId")
        try:
            self.removeTokenCellsFromSequence(sequence, -1, -1)
        except ContextBusyError:
            self._put_off.append((self._calls, sequence))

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
            held = self._length(sequence)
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

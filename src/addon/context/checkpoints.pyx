# What a sequence cannot get back by trimming: its recurrent state, and the cells of a sliding window.


cdef class _Checkpoint:
    """It never changes, and owns no memory of llama.cpp's, so it needs no lease."""

    cdef native.Checkpoint handle
    cdef object context  # a weak reference
    cdef readonly int first, last

    def __init__(self, context: AddonContext, sequenceId: int) -> None:
        cdef AddonContext owner = context
        cdef native.Checkpoint taken
        cdef int32_t sequence
        cdef bint whole
        with owner._use():
            sequence, kind = owner._sequence(sequenceId), owner._model._memory_kind()
            whole = kind.recurrent and not kind.shares_cells
            with nogil:
                taken = owner._handle.get().checkpoint(sequence, whole)
        self.context, self.first, self.last = weakref.ref(owner), taken.first, taken.last
        self.handle = move(taken)

    @property
    def size(self) -> int:
        return self.handle.state.size()

    def restore(self, context: AddonContext, maxPosIndex: int, sequenceId: int) -> bool:
        cdef AddonContext owner = context
        cdef int32_t sequence, last
        cdef bint is_restored
        with owner._use():
            sequence = owner._sequence(sequenceId)
            last = _integer(maxPosIndex, "maxPosIndex", -1, native.kPositionLimit)
            if self.context() is not owner:
                raise ValueError("the checkpoint is of another context: getSequenceState moves a sequence")
            with nogil:
                is_restored = owner._handle.get().rewind(sequence, self.handle, last)
        return is_restored

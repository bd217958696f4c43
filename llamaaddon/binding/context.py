"""The awaitable members of a context."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, overload

from llamaaddon import _addon
from llamaaddon._addon import AddonSampler
from llamaaddon._core import footprint, state_file
from llamaaddon._core.context import create
from llamaaddon._core.worker import worker_of
from llamaaddon.binding.holder import _Holder
from llamaaddon.binding.lifetime import dispose_of
from llamaaddon.binding.worker import run
from llamaaddon.errors import ContextBusyError
from llamaaddon.types import Integer, Integers, MemoryBreakdown, StrPath

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from typing_extensions import Self

T = TypeVar("T")
Sample: TypeAlias = tuple[int, list[Any] | None, float | None]
LongSample: TypeAlias = tuple[int, list[Any] | None, float | None, list[Any] | None, float | None]
LogitsFilter: TypeAlias = tuple[Integers, bool, bool, bool, Integer]


class AddonContext(_addon.AddonContext):
    """Working memory for one or more sequences of a model; `await init()` or `async with` creates it.

    Awaited calls queue in order. While any is queued or running, a synchronous call that would touch
    the context raises `ContextBusyError`, except `disposeSequence`.
    """

    async def _run(
        self, function: Callable[[], T], undo: Callable[[T], object] | None = None, *also: _addon._Resource
    ) -> T:
        number = self._calls = self._calls + 1

        def call() -> T:
            self._catch_up(number)
            return function()

        return await run(worker_of(self, persistent=not self._disposed), call, (self, *also), undo)

    async def init(self) -> bool:
        """Allocate the context; the model must be loaded. Raises `ModelLoadError` with the reason."""
        await self._run(lambda: create(self))
        return True

    async def dispose(self) -> None:
        """Fail queued calls, abort the running one, then free the context. Idempotent."""
        await dispose_of([self])

    async def __aenter__(self) -> Self:
        await self.init()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.dispose()

    def getMemoryBreakdown(self) -> MemoryBreakdown:
        """What the cache takes once it is full, and the buffers for a batch. The weights are not counted."""
        return footprint.of_context(self)

    async def decodeBatch(self) -> None:
        """Evaluate the batch, replacing the previous logits and embeddings.

        Each sequence must continue from its highest position. Raises `ContextFullError` or another
        `DecodeError`; after that, or a cancel, each sequence is unchanged or empty.
        """
        await self._run(self._decode, self._undo_decode)

    async def encodeBatch(self) -> None:
        """Run the batch through the model's encoder. An encoder-decoder then attends to this batch only."""
        await self._run(lambda: self._decode(True))

    @overload
    async def sampleToken(self, batchLogitIndex: Integer, sampler: AddonSampler) -> int: ...

    @overload
    async def sampleToken(
        self, batchLogitIndex: Integer, sampler: AddonSampler, probabilities: bool, confidence: bool = ...
    ) -> Sample: ...

    @overload
    async def sampleToken(
        self, batchLogitIndex: Integer, sampler: AddonSampler, *, confidence: bool
    ) -> Sample: ...

    @overload
    async def sampleToken(
        self,
        batchLogitIndex: Integer,
        sampler: AddonSampler,
        probabilities: bool = ...,
        confidence: bool = ...,
        logits: bool | LogitsFilter = ...,
        totalLogitWeight: bool = ...,
    ) -> LongSample: ...

    async def sampleToken(
        self,
        batchLogitIndex: Integer,
        sampler: AddonSampler,
        probabilities: bool | None = None,
        confidence: bool | None = None,
        logits: bool | LogitsFilter | None = None,
        totalLogitWeight: bool | None = None,
    ) -> int | Sample | LongSample:
        """Choose a token from the logits at a batch index (-1 for the last); -1 if all are ruled out.

        The token joins the sampler's histories and advances its grammar. With either of the first two flags
        given, returns `(token, probabilities, confidence)`: a flat `[id, p, id, p, ...]` list, most likely
        first, of what the whole chain left, and the chosen token's `p`. With either of the last two, the
        tuple goes on with the same tokens' logits after the chain, listed alike, and the sum of
        `exp(logit - highest)`. `logits=(tokens, includeMax, includeMin, includeSelected, includeTop)` lists
        only some of them, where `includeTop` is a count. What was not asked for is None.
        """

        def sample() -> int | Sample | LongSample:
            asked = probabilities, confidence, logits, totalLogitWeight
            result: int | Sample | LongSample = self._sample(batchLogitIndex, sampler, *asked)
            return result

        def undo(result: int | Sample | LongSample) -> None:
            if (result if isinstance(result, int) else result[0]) >= 0:
                sampler._undo_sample()

        if not isinstance(sampler, AddonSampler):
            raise TypeError(f"sampler must be an AddonSampler, not {type(sampler).__name__}")
        state = sampler._grammar_state
        if state is None and probabilities is None and logits is None:
            try:
                return sample()  # takes less time than a trip to the worker would
            except ContextBusyError:
                pass
        return await self._run(sample, undo, *filter(None, (sampler, state)))

    async def getSequenceState(self, sequenceId: Integer) -> bytes:
        """The sequence in the format of a state file, for `setSequenceState` with the same model."""
        return await self._run(lambda: state_file.to_bytes(self, sequenceId))

    async def setSequenceState(self, sequenceId: Integer, state: bytes) -> None:
        """Replace a sequence with a saved state. No logits come with it: decode a token before sampling.

        Raises `StateFileError`, leaving the sequence as it was, if the state does not fit this context.
        """
        await self._replace(sequenceId, lambda target: state_file.from_bytes(target, state))

    async def saveSequenceStateToFile(self, filePath: StrPath, sequenceId: Integer, tokens: Integers) -> int:
        """Write the sequence and the tokens that it holds, atomically. Returns the file's size."""
        path = _addon._path(filePath, "filePath")
        return await self._run(lambda: state_file.save(self, path, sequenceId, tokens))

    async def loadSequenceStateFromFile(
        self, filePath: StrPath, sequenceId: Integer, maxContextSize: Integer
    ) -> NDArray[np.uint32]:
        """Replace a sequence with a saved one of at most `maxContextSize` tokens, and return the tokens.

        Raises `StateFileError`, leaving the sequence as it was. Decode a token before sampling.
        """
        path = _addon._path(filePath, "filePath")
        return await self._replace(sequenceId, lambda target: state_file.load(target, path, maxContextSize))

    async def copySequenceStateFromOtherSequence(
        self, targetSequenceId: Integer, sourceSequenceId: Integer
    ) -> int:
        """Replace the target with a copy of the source. Returns its highest position, or 0 if it is empty.

        The source's checkpoints serve the copy too. Raises `ContextFullError` if a unified cache has no room.
        """
        target = self._checked_sequence(targetSequenceId, "targetSequenceId")
        return await self._replace(target, lambda _: self._copy_sequence(target, sourceSequenceId))

    async def restoreCheckpoint(
        self, checkpoint: AddonContextSequenceCheckpoint, maxPosIndex: Integer, sequenceId: Integer
    ) -> bool:
        """Take a sequence back to the checkpoint, with nothing after `maxPosIndex`; -1 empties it.

        Returns False, with nothing changed, if the sequence no longer begins as it did at the checkpoint, or
        could not be continued from there. A recurrent or hybrid model can go back only to `maxPos`, and so
        can a sliding window that has moved on.
        """
        if not isinstance(checkpoint, AddonContextSequenceCheckpoint):
            kind = type(checkpoint).__name__
            raise TypeError(f"checkpoint must be an AddonContextSequenceCheckpoint, not {kind}")
        taken = checkpoint._held()
        return await self._run(lambda: taken.restore(self, maxPosIndex, sequenceId))

    async def _replace(self, sequence: Integer, function: Callable[[state_file.Snapshot], T]) -> T:
        """Run what replaces a sequence. A cancel that comes too late to stop it puts the old one back."""

        def replace() -> tuple[state_file.Snapshot, T]:
            snapshot = state_file.Snapshot.take(self, sequence)
            return snapshot, function(snapshot)

        _, result = await self._run(replace, lambda done: done[0].put_back())
        return result


class AddonContextSequenceCheckpoint(_Holder[_addon._Checkpoint]):
    """What trimming cannot bring back of a sequence: its recurrent state, or its sliding window."""

    async def init(self, context: AddonContext, sequenceId: Integer) -> None:
        """Record the sequence as it is now, for `restoreCheckpoint` in the same context."""
        self._refuse_if_disposed()
        if not isinstance(context, AddonContext):
            raise TypeError(f"context must be an AddonContext, not {type(context).__name__}")
        self._hold(await context._run(lambda: _addon._Checkpoint(context, sequenceId)))

    def dispose(self) -> None:
        """Free its memory. A restore that is queued already still happens. Idempotent."""
        self._drop()

    @property
    def size(self) -> int:
        """In bytes; 0 while it holds nothing."""
        return self._value.size if self._value else 0

    @property
    def minPos(self) -> int:
        """The sequence's lowest position then; -1 while it holds nothing."""
        return self._value.first if self._value else -1

    @property
    def maxPos(self) -> int:
        """The sequence's highest position then; -1 while it holds nothing."""
        return self._value.last if self._value else -1

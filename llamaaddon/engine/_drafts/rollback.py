"""Takes a rejected draft back, out of a recurrent state too."""

from __future__ import annotations

from collections.abc import Iterable
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from llamaaddon._core.context import Context
from llamaaddon.engine._cache.headroom import Headroom
from llamaaddon.engine._drafts.drafter import Stream
from llamaaddon.errors import DecodeError


class Rollback:
    """Cells are just removed, and a recurrent state goes back by the context's snapshots.

    Where those do not reach, the state is saved before the step. After a miss it is restored, and the next
    step reads the accepted tokens again. Snapshots are sound only if every stream has equally many tokens.
    """

    def __init__(self, context: Context, is_recurrent: bool) -> None:
        self._context, self.is_recurrent, self.snapshots = context, is_recurrent, context.snapshots
        self._saved: WeakKeyDictionary[Stream, NDArray[np.uint8]] = WeakKeyDictionary()
        self._headroom = Headroom()

    def resends(self, tokens: int) -> bool:
        """Whether it does after a step with this many tokens of each stream."""
        return self.is_recurrent and tokens > self.snapshots + 1

    def save(self, streams: Iterable[Stream]) -> bool:
        """False if memory is short."""
        context = self._context
        for stream in streams:
            if stream not in self._saved and not self._headroom.take(
                context.state_size(stream.sequence, True)
            ):
                return False
            self._saved[stream] = context.save(stream.sequence, True, self._saved.get(stream))
        return True

    def rewind(self, stream: Stream, position: int, start: int) -> bool:
        """Go back to a position. If that cannot be done, go back to the step's `start` and return False."""
        context, sequence = self._context, stream.sequence
        if context.trim(sequence, position):
            return True
        if not (context.load(sequence, self._saved[stream], True) and context.trim(sequence, start)):
            raise DecodeError("llama.cpp could not take a draft back", -3)
        return False

"""Which tokens a draft is chosen from. Most of a drafter's time would go into the logits of the rest."""

from __future__ import annotations

import heapq
from collections import deque
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from llamaaddon.engine._requests import Item, Span

_GROUP = 32  # tokens that our kernels compute together
_RECENT, _FOR_A_MISS = 128, 40  # of the recent tokens, it may have missed one in so many


class Shortlist:
    """The tokens of a text, and as much of the vocabulary's common beginning as its new ones have needed."""

    def __init__(self, vocabulary: int) -> None:
        self._seen = np.zeros(-(-vocabulary // _GROUP), np.bool_)
        self._needed: deque[int] = deque(maxlen=_RECENT)
        self._wanted = self._seen

    def lacked(self, item: Item) -> bool:
        """When it was last used."""
        return isinstance(item, Span) or not self._wanted[item // _GROUP]

    def add(self, items: Sequence[Item]) -> None:
        groups = [item // _GROUP for item in items if not isinstance(item, Span)]
        if older := groups[:-_RECENT]:
            self._seen[older] = True
        for group in groups[-_RECENT:]:
            self._needed.append(0 if self._seen[group] else group + 1)
            self._seen[group] = True

    def groups(self) -> NDArray[np.bool_]:
        common = min(heapq.nlargest(len(self._needed) // _FOR_A_MISS + 1, self._needed), default=0)
        wanted = self._wanted = self._seen.copy()
        wanted[: max(common, len(wanted) // 8, 64)] = True
        return wanted

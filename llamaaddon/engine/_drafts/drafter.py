"""What every source of drafts has in common."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from llamaaddon._core.context import Sampler
from llamaaddon.engine._cache.index import Query
from llamaaddon.engine._requests import Item


@dataclass(eq=False)
class Stream:
    """An answer that is being written. What a drafter knows of it goes when it does."""

    query: Query
    sampler: Sampler
    must_repeat: bool = False  # then neither a clock nor another request has a say in its drafts
    sequence: int = 0
    unread: int = 1  # its own tokens in this step
    room: int = 0  # for a draft
    patience: int = 0  # steps for which it still gets a look at each, since a draft was worth a try


class Bar(NamedTuple):
    """The tokens that it takes, on average, for more of a draft to pay."""

    token: float  # to verify one
    round: float  # to draft one more for every stream


class Drafter(ABC):
    @abstractmethod
    def chances(self, stream: Stream, most: int) -> list[float]:
        """For each token that it could draft now, the chance that it and all before it are accepted."""

    @abstractmethod
    def propose(self, limits: Mapping[Stream, int], bar: Bar | None) -> dict[Stream, list[int]]:
        """A draft for each, within its limit. It may stop at the `bar`."""


class Acceptance:
    """Of recent drafted tokens. Until there have been a few, it stays near what was expected."""

    def __init__(self, expected: float) -> None:
        self.value = self._expected = expected
        self._hits = self._tries = 0.0

    def note(self, hits: int, tries: int = 1, kept: float = 0.96) -> None:
        self._hits, self._tries = kept * self._hits + hits, kept * self._tries + tries
        self.value = (self._hits + 3 * self._expected) / (self._tries + 3)


def outcomes(drafted: Sequence[int], written: Sequence[Item]) -> list[bool]:
    """Whether each drafted token was right, up to the first that was not."""
    found = [one == other for one, other in zip(drafted, written, strict=False)]
    return found[: found.index(False) + 1] if False in found else found

"""Which tokens each sequence holds, and where a new prompt should start from. No I/O."""

from __future__ import annotations

import sys
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from llamaaddon._core.model import MemoryKind
from llamaaddon.engine._requests import Item, starts_of

# Copying a sequence costs up to this fraction of evaluating it, so a tiny match is not worth a copy.
_COPY_COST = 1 / 100
_CHECKPOINTS_PER_SEQUENCE = 4
_CHECKPOINT_BYTES = 1 << 30


@dataclass(eq=False)
class Slot:
    """One sequence of the context."""

    id: int
    tokens: list[Item] = field(default_factory=list)
    adapter: Hashable = None
    prompt_length: int = 0  # of the request that filled it
    last_used: int = 0
    busy: bool = False
    floor: int = 0  # the shortest beginning that can be continued, besides the whole
    family: int | None = None  # of the request that filled it


@dataclass(eq=False)
class Checkpoint:
    """A saved state: from the disk, or of a model whose sequences cannot always be rewound."""

    tokens: list[Item]
    adapter: Hashable
    state: bytes
    floor: int


class Match(NamedTuple):
    source: Slot | Checkpoint | None
    length: int


def common_length(a: Sequence[object], b: Sequence[object]) -> int:
    """How many tokens the two begin with. Compares by halves, since slices compare at the speed of C."""
    low, high = 0, min(len(a), len(b))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if a[low:middle] == b[low:middle] else (low, middle - 1)
    return low


class PrefixCache:
    def __init__(self, sequences: int, kind: MemoryKind) -> None:
        self.slots = [Slot(number, floor=sys.maxsize * kind.recurrent) for number in range(sequences)]
        self.checkpoints: list[Checkpoint] = []  # least recently used first
        self.kind = kind
        self.window = 0 if kind.recurrent else kind.window
        self._clock = 0

    def match(self, prefix: list[Item], adapter: Hashable) -> Match:
        """The longest usable start of `prefix`; on a tie, from an idle slot."""
        return self.longest(prefix, self._sources(adapter), Match(None, 0))

    @staticmethod
    def longest(prefix: list[Item], sources: Sequence[Slot | Checkpoint], best: Match) -> Match:
        for source in sources:
            length = common_length(source.tokens, prefix)
            if length > best.length and length >= min(source.floor, len(source.tokens)):
                best = Match(source, length)
        return best

    def seen_length(self, prefix: list[Item], adapter: Hashable) -> int:
        """The longest start of `prefix` that has been evaluated before, usable or not."""
        return max((common_length(source.tokens, prefix) for source in self._sources(adapter)), default=0)

    def claim(self, match: Match, family: int | None = None) -> tuple[Slot, Match]:
        """Take an idle slot for a prompt. Returns it, and the match if that is worth using."""
        source, length = match
        # A next turn or a retry takes over its own slot. Anything else spares the source's history.
        if isinstance(source, Slot) and not source.busy and length >= source.prompt_length - 1:
            slot = source
        else:
            idle = (slot for slot in self.slots if not slot.busy)
            is_own = family is not None  # a sibling's slot goes first, so that a search evicts no more
            slot = min(
                idle, key=lambda it: (not (is_own and it.family == family), bool(it.tokens), it.last_used)
            )
        if isinstance(source, Checkpoint) and source in self.checkpoints:
            self.checkpoints.remove(source)
            self.checkpoints.append(source)
        elif isinstance(source, Slot) and source is not slot and length < _COPY_COST * len(source.tokens):
            match = Match(None, 0)
        slot.busy, slot.family = True, family
        return slot, match

    def release(self, slot: Slot) -> None:
        self._clock += 1
        slot.busy, slot.last_used = False, self._clock

    def add_checkpoint(self, slot: Slot, state: bytes) -> Checkpoint:
        kept, length = self.checkpoints, len(slot.tokens)
        floor = 0 if self.kind.rewinds(starts_of(slot.tokens)[-1]) else length
        kept.append(Checkpoint(list(slot.tokens), slot.adapter, state, floor))
        del kept[: -_CHECKPOINTS_PER_SEQUENCE * len(self.slots)]
        while len(kept) > 1 and sum(len(checkpoint.state) for checkpoint in kept) > _CHECKPOINT_BYTES:
            del kept[0]
        return kept[-1]

    def _sources(self, adapter: Hashable) -> list[Slot | Checkpoint]:
        sources: list[Slot | Checkpoint] = [
            *sorted(self.slots, key=lambda slot: slot.busy),
            *self.checkpoints,
        ]
        return [source for source in sources if source.adapter == adapter]

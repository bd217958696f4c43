"""Keeps the context's sequences as the prefix cache says they are: restoring, trimming and saving."""

from __future__ import annotations

import bisect
import math
from concurrent import futures
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import cast

from llamaaddon._core.context import Context
from llamaaddon._core.model import memory_kind
from llamaaddon.engine._loop.prefix_cache import Checkpoint, Match, PrefixCache, Slot
from llamaaddon.engine._loop.scheduler import Task
from llamaaddon.engine._loop.stored import WORTH_STORING, Found, Store
from llamaaddon.engine._requests import starts_of
from llamaaddon.errors import StateFileError

_STORED_AGAIN_AFTER = 1 / 16  # of a prompt being new: each time, the whole of it is written
_STRIDE = 256  # a state that cannot be rewound is also stored well before the prompt's end, at a multiple


@dataclass
class _Lookup:
    future: Future[Found] | None
    stored: int = 0  # how much of the prompt the disk has
    checkpoints: list[Checkpoint] = field(default_factory=list)


class Memory:
    def __init__(self, context: Context, sequences: int, store: Store | None) -> None:
        self._context, self._store = context, store
        self.cache = PrefixCache(sequences, memory_kind(context.model))
        self._lookups: dict[Task, _Lookup] = {}

    def look_on_disk(self, task: Task, match: Match) -> Match | None:
        """The match, or a longer one from the disk; None while that is being read."""
        if self._store is None or not task.may_be_stored or len(task.reusable) < WORTH_STORING:
            return match
        if (lookup := self._lookups.get(task)) is None:
            reading = self._store.find(cast("list[int]", task.reusable), task.adapter, match.length)
            lookup = self._lookups[task] = _Lookup(reading)
        if lookup.future is None or not lookup.future.done():
            return None if lookup.future else match
        is_found = not lookup.future.cancelled() and lookup.future.exception() is None
        found, lookup.future = lookup.future.result() if is_found else Found(), None
        lookup.stored = found.usable
        task.marks = [
            *task.marks,
            found.seen,
            len(task.reusable),
            (len(task.reusable) - 64) // _STRIDE * _STRIDE,
        ]
        return self.cache.longest(task.reusable, [found.checkpoint] if found.checkpoint else [], match)

    def wait_for_the_disk(self) -> None:
        """Briefly, so that new requests and cancels are noticed."""
        reading = [lookup.future for lookup in self._lookups.values() if lookup.future]
        futures.wait(reading, 0.005, futures.FIRST_COMPLETED)

    def forget(self, task: Task) -> None:
        if (lookup := self._lookups.pop(task, None)) and lookup.future:
            lookup.future.cancel()

    def restore(self, task: Task, match: Match) -> None:
        """Make the task's slot hold the cached beginning of its prompt, and nothing else."""
        context, slot, (source, length) = self._context, task.slot, match
        slot.tokens, slot.adapter, slot.prompt_length = [], task.adapter, task.prompt_length
        if isinstance(source, Checkpoint):
            context.disposeSequence(slot.id)
            try:
                context.set_state(slot.id, source.state)
            except StateFileError:
                length = 0
                self._lookups.get(task, _Lookup(None)).stored = 0
        elif isinstance(source, Slot) and source is not slot:
            context.copy_sequence(source.id, slot.id)
            if self.cache.window:  # a copy has the last window alone, which is all that the source needs
                source.id, slot.id = slot.id, source.id
        # Cells are trimmed by position, and the spans of one grid all have the same.
        while length - 1 in task.spans and not task.spans[length - 1].positions:
            length -= 1
        slot.tokens = task.tokens[:length]
        self.trim(task)

    def trim(self, task: Task) -> None:
        """Drop the cells past the slot's tokens; or all, if a sliding window has lost some that they need."""
        slot = task.slot
        if not self._context.removeTokenCellsFromSequence(slot.id, task.position(len(slot.tokens)), -1):
            self._context.disposeSequence(slot.id)
            slot.tokens = []

    def measure_windows(self) -> None:
        """Any sequence's growth may have overwritten the cells that another's window has passed."""
        for slot in self.cache.slots if self.cache.window else ():
            oldest = self._context.getSequenceKvCacheMinPosition(slot.id)
            floor = oldest + self.cache.window - 1
            slot.floor = bisect.bisect_left(starts_of(slot.tokens), floor) if oldest > 0 else 0

    def checkpoint(self, task: Task) -> None:
        checkpoint = self.cache.add_checkpoint(task.slot, self._context.get_state(task.slot.id))
        if lookup := self._lookups.get(task):
            lookup.checkpoints.append(checkpoint)

    def store(self, task: Task) -> None:
        """At the end of its prompt. Cells that have overflowed are never stored."""
        if self._store is None or (lookup := self._lookups.pop(task, None)) is None:
            return
        slot, checkpoints = task.slot, lookup.checkpoints
        if not self._store.has_room() or math.isnan(self._context.last_logits(slot.id)[0]):
            return
        if self.cache.kind.rewinds(len(slot.tokens)):
            if task.prompt_length - lookup.stored >= max(
                WORTH_STORING, _STORED_AGAIN_AFTER * task.prompt_length
            ):
                self._store.add(
                    Checkpoint(list(slot.tokens), slot.adapter, self._context.get_state(slot.id), 0)
                )
            return
        for checkpoint in checkpoints:
            if len(checkpoint.tokens) > max(lookup.stored, WORTH_STORING - 1):
                self._store.add(checkpoint)

    def forget_emptied(self) -> None:
        """After a failed batch, each sequence is unchanged or empty. A running one then starts over."""
        for slot in self.cache.slots:
            if self._context.getSequenceKvCacheMaxPosition(slot.id) < 0:
                slot.tokens = []

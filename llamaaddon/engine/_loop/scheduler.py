"""Decides which requests run, and which of their tokens go into the next batch. No I/O."""

from __future__ import annotations

from bisect import bisect_left
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from itertools import accumulate, takewhile
from typing import Generic, NamedTuple, TypeVar

from llamaaddon.engine._cache.cache import Cache
from llamaaddon.engine._cache.index import Match, Query, Slot
from llamaaddon.engine._requests import Adapter, Prompt, Text, cells_of

_STEPS_PER_TURN = 8  # changing adapters makes llama.cpp plan its graph again
_WORTH_WAITING_FOR = 32  # tokens of a shared prefix that another request is about to evaluate
_SLOWDOWN = 5  # how many ordinary steps a step may last when it also reads a prompt
_ROOM_TO_GROW = 32  # cells for each running request, without which no other starts


class Task(Query):
    """A request, as the scheduler sees it. Its slot holds a beginning of its tokens."""

    slot: Slot  # while it is running

    def __init__(self, prompt: Prompt, adapter: Adapter | None = None) -> None:
        super().__init__(prompt.tokens, adapter, None if prompt.source else prompt.scope)
        self.spans = prompt.spans
        for index, span in self.spans.items():
            self.tokens[index] = span.bare()
        self.source = prompt.source  # an encoder-decoder's input
        self.arrival = 0  # its place in the queue, however long it then took to prepare
        self.prefill_length = len(self.tokens)  # with what is known to follow the prompt
        self.family: int | None = None  # the same for the branches of one call
        self.checkpoint_at: set[int] = set()  # lengths at which a batch must end

    def cells(self, count: int) -> int:
        """What the first `count` items take."""
        return count + sum(span.cells - 1 for at, span in self.spans.items() if at < count)

    def position(self, index: int) -> int:
        """Where the item at this index begins."""
        return index + sum(span.positions - 1 for at, span in self.spans.items() if at < index)


T = TypeVar("T", bound=Task)
K = TypeVar("K", bound=Hashable)


class Limits(NamedTuple):
    sequences: int  # requests that run at once
    batch: int  # tokens in a step; at least the number of sequences
    scored_rows: int  # logit rows in a step, beyond one for each sequence
    least_chunk: int = 8  # tokens of prompts that a step reads beside streams, however long that takes
    # Or else streams and prompts take turns, and a batch has as few prompts as fill it. On a GPU, each token
    # of a batch with unequal runs is compared with the cells of all its sequences.
    mixes: bool = True


@dataclass
class Chunk(Generic[T]):
    """`task.tokens[start:end]`, with logits for the last `rows` of them."""

    task: T
    start: int
    end: int
    rows: int


class Scheduler(Generic[T]):
    def __init__(self, cache: Cache, limits: Limits) -> None:
        self.cache = cache
        self.limits = limits
        self.waiting: OrderedDict[T, None] = OrderedDict()
        self.running: list[T] = []  # in order of admission
        self.preemptions = 0
        self._turn: Hashable = None
        self._steps_left = 0
        self._at_span = False
        self._owed = 0  # steps of the streams, before the prompts have their next turn
        self._ordinary_step = 0.0  # seconds
        self._chunk = 2 * limits.least_chunk

    def add(self, task: T) -> None:
        later = list(takewhile(lambda other: other.arrival > task.arrival, reversed(self.waiting)))
        self.waiting[task] = None
        for other in reversed(later):
            self.waiting.move_to_end(other)

    def remove(self, task: T) -> None:
        self.waiting.pop(task, None)
        if task in self.running:
            self.running.remove(task)
            self.cache.release(task.slot)

    def preempt(self) -> T:
        """Have the newest request wait again. The cache keeps what it can of it."""
        task = max(reversed(self.running), key=lambda task: task.arrival)
        self.suspend(task)
        self.preemptions += 1
        return task

    def suspend(self, task: T) -> None:
        self.remove(task)
        self.add(task)

    def admit(
        self, look_on_disk: Callable[[T, Match], Match | None] = lambda task, match: match
    ) -> Iterator[tuple[T, Match]]:
        """Start waiting tasks, in order, while there are slots and cells for them.

        `look_on_disk` may replace a task's match, or make the task wait.
        """
        room, cache = self.limits.batch, self.cache
        wave = not self.running
        passed_over: list[T] = []  # each keeps a slot free for itself
        while len(self.running) + len(passed_over) < self.limits.sequences:
            task = next((task for task in self.waiting if task not in passed_over), None)
            if task is None:
                return
            if task.source:  # a context holds one encoder output, so these run in waves
                room -= len(task.source)
                if not wave or room < 0 or any(other.adapter != task.adapter for other in self.running):
                    return
            known = cache.match(task)
            waits = any(self._waits_for(other, task, known.length) for other in self.running)
            waits = waits or any(_are_siblings(other, task) for other in passed_over)
            if waits or (match := look_on_disk(task, known)) is None:
                passed_over.append(task)
                continue
            if not cache.fits(task, match, _ROOM_TO_GROW * (len(self.running) + 1)):
                return
            task.slot = cache.acquire(task, match)
            del self.waiting[task]
            self.running.append(task)
            yield task, match

    def _waits_for(self, other: Task, task: Task, cached: int) -> bool:
        """Whether `other` is about to evaluate much more of this task than is cached. It then stops there."""
        if other.slot.length >= other.prefill_length:
            return False
        shared = task.shares_with(other)
        if not (
            shared == len(task.tokens) == other.prefill_length and task.takes_logits and other.takes_logits
        ):
            shared = min(shared, task.first_row)
        worth = 1 if _are_siblings(other, task) else _WORTH_WAITING_FOR
        if task.cells(shared) < task.cells(max(cached, other.slot.length)) + worth:
            return False
        if self.cache.kind.needs_checkpoints:
            other.checkpoint_at.add(shared)
        return True

    def plan(self, is_ready: Callable[[T], bool] | None = None) -> list[Chunk[T]]:
        """The next batch, all with one adapter. Streams come first, and prompts share what is left.

        It is empty if no task `is_ready`.
        """
        chunks, prefills, spans = list[Chunk[T]](), list[T](), list[Chunk[T]]()
        for task in self._take_turn([*filter(is_ready, self.running)] if is_ready else self.running):
            start = task.slot.length
            if start in task.spans or start + 1 == len(task.tokens):
                chunk = Chunk(task, start, start + 1, int(start >= task.first_row))
                (spans if start in task.spans else chunks).append(chunk)
            else:
                prefills.append(task)
        # A batch holds tokens or embeddings, so a span has one to itself, and every other goes to the rest.
        self._at_span = bool(spans) and not (self._at_span and (chunks or prefills))
        if self._at_span:
            return spans[:1]
        if not prefills or (chunks and self._owed):
            self._owed = max(self._owed - 1, 0)
            return chunks
        if not self.limits.mixes:
            chunks, self._owed = [], 1

        room, spare_rows = self.limits.batch - len(chunks), self.limits.scored_rows
        if len(self.running) > 1 and any(task.slot.length >= task.prefill_length for task in self.running):
            room = min(room, self._chunk)
        # Shortest first, so that what one does not need of its share goes to the others.
        oldest = prefills[0]
        prefills.sort(key=lambda task: len(task.tokens) - task.slot.length)
        if not self.limits.mixes:
            reaches = (_reach(task, spare_rows) - task.slot.length for task in prefills)
            count = 1 + bisect_left([*accumulate(reaches)], room)
            prefills = prefills[:count] + [oldest] * (oldest in prefills[count:])
        for number, task in enumerate(prefills):
            start = task.slot.length
            end = min(_reach(task, spare_rows), start + max(room // (len(prefills) - number), 1))
            rows = max(end - max(start, task.first_row), 0)
            spare_rows -= max(rows - 1, 0)
            room -= end - start
            chunks.append(Chunk(task, start, end, rows))
        return chunks

    def _take_turn(self, tasks: list[T]) -> list[T]:
        """Those whose adapter has its turn."""
        if len(tasks) < 2:
            return tasks
        adapters = list(dict.fromkeys(task.adapter for task in tasks))
        if self._steps_left <= 0 or self._turn not in adapters:
            following = adapters.index(self._turn) + 1 if self._turn in adapters else 0
            self._turn, self._steps_left = adapters[following % len(adapters)], _STEPS_PER_TURN
        self._steps_left -= 1
        return [task for task in tasks if task.adapter == self._turn]

    def observe(self, chunks: list[Chunk[T]], seconds: float) -> None:
        """Learn from a step's duration how much of a prompt fits beside the streams on this machine."""
        read = 0
        for chunk in chunks:
            read += chunk.end - chunk.start if chunk.end - chunk.start > 1 else 0
        if read == 0 and not self._at_span:
            self._ordinary_step = min(seconds, 1.1 * self._ordinary_step or seconds)  # ignores stalls
        elif read >= self._chunk // 2 and self._ordinary_step:
            fits = int(read * _SLOWDOWN * self._ordinary_step / max(seconds, 1e-9))
            self._chunk = max(min(fits, 2 * self._chunk, self.limits.batch) // 4 * 4, self.limits.least_chunk)
            self._owed *= max(read // max(fits, 1), 1)  # for a chunk that had to be longer than fits


class Packer(Generic[K]):
    """Schedules texts that are read in one pass. Tasks take turns, one text each, until a batch is full."""

    def __init__(self, cells: int, sequences: int) -> None:
        self.waiting: OrderedDict[K, deque[Text]] = OrderedDict()
        self._cells, self._sequences = cells, sequences

    def plan(self) -> list[tuple[K, Text]]:
        batch: list[tuple[K, Text]] = []
        room = self._cells
        while self.waiting and len(batch) < self._sequences:
            task, texts = next(iter(self.waiting.items()))
            if not texts:
                del self.waiting[task]
            elif (room := room - cells_of(texts[0])) < 0 and batch:
                break
            else:
                batch.append((task, texts.popleft()))
                self.waiting.move_to_end(task)
        return batch


def _reach(task: Task, spare_rows: int) -> int:
    """Where its next chunk has to end, however much room the batch has."""
    start = task.slot.length
    pauses = (at for at in (*task.checkpoint_at, *task.spans) if at > start)
    return min([len(task.tokens), max(start, task.first_row) + 1 + spare_rows, *pauses])


def _are_siblings(one: Task, other: Task) -> bool:
    return one.family is not None and one.family == other.family

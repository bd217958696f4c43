"""Carries out the scheduler's plans on the context's worker, while the event loop handles the output."""

from __future__ import annotations

import asyncio
import threading
import time
from collections import defaultdict, deque
from collections.abc import Hashable
from operator import attrgetter
from typing import Any, NamedTuple

from llamaaddon import _addon
from llamaaddon.binding.worker import Job, worker_of
from llamaaddon.engine._loop.prefix_cache import Checkpoint, Match, PrefixCache, Slot
from llamaaddon.engine._loop.scheduler import Chunk, Limits, Scheduler
from llamaaddon.engine._loop.speculation import Speculator
from llamaaddon.engine.requests import Generating, Request, Scoring
from llamaaddon.errors import DisposedError
from llamaaddon.types import _StepPart

SCORED_ROWS = 32  # a row takes four bytes for each token of the vocabulary

_TASK, _SEQUENCE, _CANCELLED = attrgetter("task"), attrgetter("task.slot.id"), attrgetter("cancelled")


class Adapter(NamedTuple):
    lora: _addon.AddonModelLora
    scale: float


class Runner:
    """`submit`, `start` and `cancel` may be called from any thread. All else belongs to the worker."""

    def __init__(self, context: _addon.AddonContext, sequences: int, speculator: Speculator | None) -> None:
        self._context = context
        self._cache = PrefixCache(sequences, rewinds=not context._model._traits()["recurrent"])
        self._scheduler = Scheduler[Request[Any]](self._cache, Limits(context.getBatchSize(), SCORED_ROWS))
        self._speculator = speculator
        self._adapter: Hashable = None
        self._inbox: deque[Request[Any]] = deque()  # new requests, and cancelled ones once more
        self._changed: list[Request[Any]] = []
        self._lock = threading.RLock()  # re-entrant: a collected stream cancels from any point
        self._in_batch: list[Request[Any]] = []
        self._queued = False

    def submit(self, request: Request[Any]) -> None:
        self._inbox.append(request)

    def start(self) -> None:
        """Make sure that the worker will see what has been submitted."""
        with self._lock:
            if self._inbox and not self._queued:
                worker_of(self._context).submit(Job(self._run, [self._context]))
                self._queued = True

    def cancel(self, request: Request[Any]) -> None:
        if request.outcome is not None or self._context._is_inherited():
            return
        with self._lock:
            request.cancelled = True
            self._inbox.append(request)
            if self._in_batch and all(other.cancelled for other in self._in_batch):
                self._context._set_abort(True)

    def _run(self) -> None:
        scheduler = self._scheduler
        with self._lock:
            self._queued = False
        while self._inbox or scheduler.running or scheduler.waiting:
            while self._inbox:
                request = self._inbox.popleft()
                if request.cancelled:
                    self._fail(request, RuntimeError("the request was cancelled"))
                else:
                    scheduler.add(request)
            try:
                if scheduler.waiting:
                    self._admit()
                if scheduler.running:
                    self._step(scheduler.plan())
            except Exception as error:  # not one request's fault, so none can go on
                for request in [*scheduler.running, *scheduler.waiting]:
                    self._fail(request, error)
            self._notify()

    def _admit(self) -> None:
        wave = []
        for request, match in self._scheduler.admit():
            try:
                self._restore(request, match)
                if isinstance(request, Generating):
                    request.take([])
            except Exception as error:
                self._fail(request, error)
            self._report(request)
            if request.source and request.outcome is None:
                wave.append(request)
        if wave:
            self._encode(wave)

    def _encode(self, wave: list[Request[Any]]) -> None:
        try:
            self._begin_batch(wave)
            self._context.initBatch(sum(len(request.source) for request in wave))
            for request in wave:
                self._context.addToBatch(request.slot.id, 0, request.source, ())
            self._context._decode(True)
        except Exception as error:
            for request in wave:
                self._fail(request, error)
        finally:
            self._end_batch()

    def _restore(self, request: Request[Any], match: Match) -> None:
        """Make the request's slot hold the cached beginning of its prompt, and nothing else."""
        context, slot, (source, length) = self._context, request.slot, match
        slot.tokens, slot.adapter, slot.prompt_length = [], request.adapter, request.prompt_length
        if isinstance(source, Checkpoint):
            context._set_state(slot.id, source.state)
        elif source is not None and source is not slot:
            context._copy_sequence(source.id, slot.id)
        slot.tokens = request.tokens[:length]
        self._trim(slot)
        request.cached = len(slot.tokens)

    def _trim(self, slot: Slot) -> None:
        """Drop the cells past `slot.tokens`; or all, if a sliding window has lost some that the rest need."""
        if not self._context.removeTokenCellsFromSequence(slot.id, len(slot.tokens), -1):
            self._context.disposeSequence(slot.id)
            slot.tokens = []

    def _step(self, chunks: list[Chunk[Request[Any]]]) -> None:
        """Runs once for each token, on caches that the weights have just flushed: every call here counts."""
        chunks.sort(key=_SEQUENCE)  # llama.cpp evaluates runs of ascending ids together
        requests = list(map(_TASK, chunks))
        try:
            self._begin_batch(requests)
            draft = self._draft(chunks[0]) if self._speculator and len(self._scheduler.running) == 1 else []
            parts: list[_StepPart] = []
            for chunk in chunks:
                request = chunk.task
                tokens = request.tokens[chunk.start : chunk.end] + draft
                sampler = request.sampler if chunk.rows else None
                parts.append((request.slot.id, chunk.start, tokens, chunk.rows + len(draft), sampler))
            started = time.perf_counter()
            results = self._context._step(parts)
        except Exception as error:
            for request in requests:
                self._fail(request, error)
            self._forget_emptied()
            return
        finally:
            self._end_batch()
        if not draft:
            self._scheduler.observe(chunks, time.perf_counter() - started)
        for chunk, sampled in zip(chunks, results, strict=True):
            try:
                self._advance(chunk, sampled, draft)
            except Exception as error:
                self._fail(chunk.task, error)
            self._report(chunk.task)

    def _advance(self, chunk: Chunk[Request[Any]], sampled: list[int] | Exception, draft: list[int]) -> None:
        request, slot, start, end, rows = chunk.task, chunk.task.slot, chunk.start, chunk.end, chunk.rows
        slot.tokens += request.tokens[start:end]
        if draft and self._speculator:
            accepted = 0 if isinstance(sampled, Exception) else len(sampled) - 1
            slot.tokens += draft[:accepted]
            self._trim(slot)
            self._speculator.observe(len(draft), accepted)
        if isinstance(sampled, Exception):
            raise sampled
        if end in request.pauses:
            self._cache.add_checkpoint(slot, self._context._get_state(slot.id))
        if isinstance(request, Generating) and sampled:
            if request.logprobs is not None:
                chosen = [token for token in sampled if token >= 0]
                scores = self._context._score(slot.id, rows + len(draft), chosen)
                request.logprobs += [score for score, _ in scores]
            request.take(sampled)
        elif isinstance(request, Scoring) and rows:
            targets = request.continuation[end - rows + 1 - request.prompt_length :][:rows]
            request.take(end - rows, self._context._score(slot.id, rows, targets))

    def _draft(self, chunk: Chunk[Request[Any]]) -> list[int]:
        request = chunk.task
        # A matcher's mask is computed in Python, one token at a time.
        if not isinstance(request, Generating) or request.matcher or chunk.start + 1 != len(request.tokens):
            return []
        return self._speculator.draft(request.tokens, request.room - 1) if self._speculator else []

    def _begin_batch(self, requests: list[Request[Any]]) -> None:
        """Until `_end_batch`, evaluation stops as soon as all of these have been cancelled."""
        with self._lock:
            self._in_batch = requests
            self._context._set_abort(all(map(_CANCELLED, requests)))
        adapter = requests[0].adapter
        if isinstance(adapter, Adapter) and adapter.lora.disposed:
            raise DisposedError(f"the adapter {adapter.lora.filePath} has been disposed of")
        if adapter != self._adapter:
            chosen = [adapter] if isinstance(adapter, Adapter) else []
            self._context.setLoras([one.lora for one in chosen], [one.scale for one in chosen])
            self._adapter = adapter

    def _end_batch(self) -> None:
        with self._lock:
            self._in_batch = []
            self._context._set_abort(False)

    def _forget_emptied(self) -> None:
        """After a failed batch, each sequence is unchanged or empty. A running one then starts over."""
        for slot in self._cache.slots:
            if self._context.getSequenceKvCacheMaxPosition(slot.id) < 0:
                slot.tokens = []

    def _fail(self, request: Request[Any], error: Exception) -> None:
        if request.outcome is None:
            if self._context._disposed:
                error = DisposedError("the Engine has been closed")
            request.outcome = error.with_traceback(None) if request.cancelled else error
        self._report(request)

    def _report(self, request: Request[Any]) -> None:
        if request.outcome is not None:
            self._scheduler.remove(request)
        if request.outcome is not None or request.streams:
            self._changed.append(request)

    def _notify(self) -> None:
        """Wake each event loop once for the whole step."""
        futures = defaultdict(list)
        while self._changed:
            waiters = self._changed.pop().waiters
            while waiters:
                future = waiters.popleft()
                futures[future.get_loop()].append(future)
        for loop, waiting in futures.items():
            try:
                loop.call_soon_threadsafe(_resolve, waiting[::-1])
            except RuntimeError:  # the loop has closed
                continue


def _resolve(futures: list[asyncio.Future[None]]) -> None:
    for future in futures:
        if not future.done():
            future.set_result(None)

"""The steps of a generative model: the scheduler's plans, carried out on the context."""

from __future__ import annotations

import time
from collections.abc import Hashable
from operator import attrgetter
from typing import Any, cast

from llamaaddon._core.context import Context, Part
from llamaaddon._core.model import traits
from llamaaddon.engine._input.requests import Adapter, Generate, Rate
from llamaaddon.engine._loop.prefix_cache import Checkpoint, Match, PrefixCache
from llamaaddon.engine._loop.runner import Call, Listener, Runner
from llamaaddon.engine._loop.scheduler import Chunk, Limits, Scheduler, Task
from llamaaddon.engine._loop.speculation import Speculator
from llamaaddon.engine._output.outputs import Answer, Scores
from llamaaddon.errors import DisposedError

SCORED_ROWS = 32  # a row takes four bytes for each token of the vocabulary
_MOST_STEPS_AT_ONCE = 16

_TASK, _SEQUENCE = attrgetter("task"), attrgetter("task.slot.id")


class _Call(Task, Call):
    output: Answer | Scores

    def __init__(self, request: Generate | Rate, arrival: int, listener: Listener) -> None:
        super().__init__(request.prompt.tokens, request.adapter, request.prompt.source)
        self.arrival, self.listener, self.spans = arrival, listener, request.prompt.spans
        self.sampler, self.halts = None, b""
        if isinstance(request, Generate):
            self.output, self.sampler = Answer(request), request.sampler
            self.halts = b"".join(stop.encode(errors="replace")[-1:] for stop in request.stops)
        else:
            self.output, self.scores = Scores(request), True
            self.tokens += request.continuation[:-1]


class Decoding(Runner[_Call]):
    def __init__(self, context: Context, sequences: int, speculator: Speculator | None) -> None:
        super().__init__(context)
        self._cache = PrefixCache(sequences, rewinds=not traits(context.model)["recurrent"])
        self._scheduler = Scheduler[_Call](self._cache, Limits(context.getBatchSize(), SCORED_ROWS))
        self._speculator = speculator
        self._adapter: Hashable = None

    def call_for(self, request: Generate | Rate, arrival: int, listener: Listener) -> _Call:
        return _Call(request, arrival, listener)

    def _add(self, call: _Call) -> None:
        self._scheduler.add(call)

    def _remove(self, call: _Call) -> None:
        self._scheduler.remove(call)

    def _calls(self) -> list[_Call]:
        return [*self._scheduler.running, *self._scheduler.waiting]

    def _turn(self) -> bool:
        scheduler = self._scheduler
        if scheduler.waiting:
            self._admit()
        if scheduler.running:
            self._step(scheduler.plan())
        return bool(scheduler.running or scheduler.waiting)

    def _admit(self) -> None:
        wave = []
        for call, match in self._scheduler.admit():
            try:
                self._restore(call, match)
                if isinstance(call.output, Answer):
                    call.tokens += call.output.take([])
            except Exception as error:
                self._fail([call], error)
            self._report(call)
            if call.source and call.output.outcome is None:
                wave.append(call)
        self._deliver()
        if wave:
            try:
                self._evaluate(wave, [Part(call.slot.id, 0, call.source) for call in wave], encode=True)
                for call in wave:
                    call.output.progress(len(call.source))
            except Exception as error:
                self._fail(wave, error)

    def _restore(self, call: _Call, match: Match) -> None:
        """Make the call's slot hold the cached beginning of its prompt, and nothing else."""
        context, slot, (source, length) = self._context, call.slot, match
        slot.tokens, slot.adapter, slot.prompt_length = [], call.adapter, call.prompt_length
        if isinstance(source, Checkpoint):
            context.set_state(slot.id, source.state)
        elif source is not None and source is not slot:
            context.copy_sequence(source.id, slot.id)
        slot.tokens = call.tokens[:length]
        self._trim(call)
        call.output.cached = call.cells(len(slot.tokens))
        call.output.progress(call.output.cached)

    def _trim(self, call: _Call) -> None:
        """Drop the cells past the slot's tokens; or all, if a sliding window has lost some that they need."""
        slot = call.slot
        if not self._context.removeTokenCellsFromSequence(slot.id, call.position(len(slot.tokens)), -1):
            self._context.disposeSequence(slot.id)
            slot.tokens = []

    def _step(self, chunks: list[Chunk[_Call]]) -> None:
        """Runs on caches that the weights have just flushed, so every call here counts."""
        chunks.sort(key=_SEQUENCE)  # llama.cpp evaluates runs of ascending ids together
        calls = list(map(_TASK, chunks))
        try:
            speculator = self._speculator if len(self._scheduler.running) == 1 else None
            draft = _draft(speculator, chunks[0]) if speculator else []
            is_everyone = not speculator and len(chunks) == len(self._scheduler.running)
            steps = min(map(_steps_unattended, chunks)) if is_everyone else 1
            parts = []
            for chunk in chunks:
                call, start = chunk.task, chunk.start
                span = call.spans.get(start)
                inputs: Any = span.rows() if span else call.tokens[start : chunk.end] + draft
                position = call.position(start) if call.spans else start
                parts.append(
                    Part(call.slot.id, position, inputs, chunk.rows + len(draft), call.sampler, call.halts)
                )
            started = time.perf_counter()
            results = self._evaluate(calls, parts, steps=steps)
        except Exception as error:
            self._fail(calls, error)
            self._forget_emptied()
            return
        if not draft:
            taken = len(results[0]) if steps > 1 and isinstance(results[0], list) else 1
            self._scheduler.observe(chunks, (time.perf_counter() - started) / taken)
        for chunk, sampled in zip(chunks, results, strict=True):
            try:
                self._advance(chunk, sampled, draft)
            except Exception as error:
                self._fail([chunk.task], error)
            self._report(chunk.task)

    def _evaluate(
        self, calls: list[_Call], parts: list[Part], encode: bool = False, steps: int = 1
    ) -> list[list[int] | Exception]:
        self._begin_batch(calls)
        adapter = calls[0].adapter
        if adapter != self._adapter:
            chosen = [adapter] if isinstance(adapter, Adapter) else []
            self._context.setLoras([one.lora for one in chosen], [one.scale for one in chosen])
            self._adapter = adapter
        results = self._context.evaluate(parts, encode, steps)
        if isinstance(adapter, Adapter) and adapter.lora.disposed:  # some steps may have gone without it
            raise DisposedError(f"the adapter {adapter.lora.filePath} has been disposed of")
        return results

    def _advance(self, chunk: Chunk[_Call], sampled: list[int] | Exception, draft: list[int]) -> None:
        call, start, end, rows = chunk.task, chunk.start, chunk.end, chunk.rows
        slot, output = call.slot, call.output
        followed = [] if isinstance(sampled, Exception) else sampled[:-1]  # guessed right, or stepped on from
        slot.tokens += call.tokens[start:end] + followed
        if draft and self._speculator:
            self._trim(call)
            self._speculator.observe(len(draft), len(followed))
        if isinstance(sampled, Exception):
            raise sampled
        if start < call.prompt_length:
            output.progress(call.cells(min(end, call.prompt_length)))
        if end in call.pauses:
            self._cache.add_checkpoint(slot, self._context.get_state(slot.id))
        if isinstance(output, Answer) and sampled and not call.cancelled:
            if output.logprobs is not None:
                chosen = [token for token in sampled if token >= 0]
                output.logprobs += [
                    score for score, _ in self._context.score(slot.id, rows + len(draft), chosen)
                ]
            call.tokens += output.take(sampled)
        elif isinstance(output, Scores) and rows:
            first = end - rows + 1 - call.prompt_length
            output.take(first, self._context.score(slot.id, rows, output.continuation[first : first + rows]))

    def _forget_emptied(self) -> None:
        """After a failed batch, each sequence is unchanged or empty. A running one then starts over."""
        for slot in self._cache.slots:
            if self._context.getSequenceKvCacheMaxPosition(slot.id) < 0:
                slot.tokens = []


def _draft(speculator: Speculator, chunk: Chunk[_Call]) -> list[int]:
    call, output = chunk.task, chunk.task.output
    # A matcher's mask is computed in Python, one token at a time.
    if not isinstance(output, Answer) or output.matcher or call.spans or chunk.start + 1 != len(call.tokens):
        return []
    return speculator.draft(cast("list[int]", call.tokens), output.room - 1)


def _steps_unattended(chunk: Chunk[_Call]) -> int:
    """How many steps a call can take in one native call. Its first token is never kept waiting."""
    call, output = chunk.task, chunk.task.output
    is_streaming = call.prompt_length <= chunk.start == len(call.tokens) - 1
    if is_streaming and isinstance(output, Answer) and output.logprobs is None:
        return min(output.room, _MOST_STEPS_AT_ONCE)
    return 1

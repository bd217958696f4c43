"""The steps of a generative model: the scheduler's plans, carried out on the context."""

from __future__ import annotations

import functools
import time
import weakref
from collections.abc import Hashable, Sequence
from concurrent import futures
from operator import attrgetter
from typing import Any, cast

from llamaaddon._core.context import Context, Part
from llamaaddon.engine._cache import policy
from llamaaddon.engine._cache.cache import Cache, Layout
from llamaaddon.engine._cache.files import Store
from llamaaddon.engine._cache.index import Match
from llamaaddon.engine._drafts.drafter import Stream
from llamaaddon.engine._drafts.lookup import Lookup
from llamaaddon.engine._drafts.rollback import Rollback
from llamaaddon.engine._drafts.speculator import FULL_STEP, Speculation, Speculator
from llamaaddon.engine._loop.branches import Branch, Branching
from llamaaddon.engine._loop.encoding import Encoding
from llamaaddon.engine._loop.keeper import Keeper
from llamaaddon.engine._loop.read_ahead import ReadAhead
from llamaaddon.engine._loop.runner import Listener, Runner
from llamaaddon.engine._loop.scheduler import Chunk, Limits, Scheduler
from llamaaddon.engine._output.answers import Answer
from llamaaddon.engine._output.beams import Beams
from llamaaddon.engine._output.groups import Group, Labels
from llamaaddon.engine._output.outputs import Decoded, Prefilled, Row, Scores
from llamaaddon.engine._output.replies import answer_to
from llamaaddon.engine._output.samples import Samples
from llamaaddon.engine._requests import (
    Adapter,
    Classify,
    Generate,
    Prefill,
    Sample,
    ScoreTokens,
    Search,
    common_length,
)
from llamaaddon.engine.results import Result
from llamaaddon.errors import DecodeError, DisposedError

SCORED_ROWS = FULL_STEP  # a row takes four bytes for each token of the vocabulary
_MOST_STEPS_AT_ONCE = 16
_OUT_OF_MEMORY = "the machine has no memory left for this request's cache"

_OUTPUTS: dict[type, Any] = {
    Generate: answer_to,
    ScoreTokens: Scores,
    Sample: Samples,
    Search: Beams,
    Classify: Labels,
    Prefill: Prefilled,
}
_TASK, _SEQUENCE, _CALL = attrgetter("task"), attrgetter("task.slot.id"), attrgetter("call")
_RUNNERS: weakref.WeakValueDictionary[int, Decoding] = weakref.WeakValueDictionary()  # which share the memory


class Decoding(Runner[Branching]):
    def __init__(
        self,
        context: Context,
        layout: Layout,
        limits: Limits,
        speculation: Speculation | None,
        store: Store | None,
    ) -> None:
        super().__init__(context)
        self._cache = Cache(context, layout)
        self._keeper = Keeper(context, self._cache, store)
        self._sequences = limits.sequences
        self._scheduler = Scheduler[Branch](self._cache, limits._replace(batch=context.getBatchSize()))
        self._encoding, self.read_ahead = Encoding(), ReadAhead()
        self._speculator = speculation and Speculator(
            speculation, Lookup(self._cache.other_texts), Rollback(context, layout.kind.recurrent)
        )
        self._adapter: Hashable = None
        self._drafted = self._accepted = 0
        _RUNNERS[id(self)] = self

    def arrive(self) -> int:
        arrival = super().arrive()
        self.read_ahead.interrupt(self)
        return arrival

    def counts(self) -> dict[str, int]:
        return {
            "cells_used": self._cache.cells_used,
            "cells_total": self._cache.layout.cells,
            "parked_bytes": self._cache.parked_bytes,
            "preemptions": self._scheduler.preemptions,
            "drafted_tokens": self._drafted,
            "accepted_tokens": self._accepted,
        }

    def call_for(self, request: Any, arrival: int, listener: Listener) -> Branching:
        return Branching(_OUTPUTS[type(request)](request), arrival, listener)

    def _has_work(self) -> bool:
        return super()._has_work() or not self.read_ahead.is_idle

    def _add(self, call: Branching) -> None:
        try:
            if isinstance(call.output, Group):
                self._branch_out(call, call.output)
            else:
                self._schedule(call, call.output)
        except Exception as error:
            self._fail([call], error)
        self._report(call)

    def _schedule(self, call: Branching, output: Decoded) -> None:
        branch = Branch(call, output)
        if isinstance(output, Prefilled):
            match = self._cache.match(branch)
            if match.seen == len(branch.tokens) or len(branch.tokens) - match.length < policy.WORTH_KEEPING:
                output.outcome = True
        if output.outcome is None:
            call.branches.append(branch)
            self._scheduler.add(branch)

    def _branch_out(self, call: Branching, group: Group[Any]) -> None:
        while group.outcome is None and len(call.branches) < self._sequences and (output := group.branch()):
            group.first = group.first or output
            if output.outcome is None:
                self._schedule(call, output)
            if output.outcome is not None:
                group.relay(output)
                group.take(output)

    def _remove(self, call: Branching) -> None:
        while call.branches:
            self._drop(call.branches[-1])

    def _drop(self, branch: Branch) -> None:
        branch.call.branches.remove(branch)
        self._scheduler.remove(branch)
        if branch.lookup:
            branch.lookup.future.cancel()
        self._encoding.forget(branch)
        branch.stream = None

    def _calls(self) -> list[Branching]:
        return list(map(_CALL, [*self._scheduler.running, *self._scheduler.waiting]))

    def _pass_on(self, branch: Branch) -> None:
        """Have the call report what came of its branch."""
        call, group = branch.call, branch.call.output
        if isinstance(group, Group) and group.outcome is None:
            group.relay(branch.output)
            if branch.output.outcome is not None:
                self._drop(branch)
                group.take(branch.output)
                self._branch_out(call, group)
        elif isinstance(group, Answer) and isinstance(group.outcome, Result) and group.request.sequel:
            self.read_ahead.expect(functools.partial(group.request.sequel, group.outcome), group.adapter)
        self._report(call)

    def _turn(self) -> bool:
        scheduler = self._scheduler
        if scheduler.waiting:
            self._admit()
        if chunks := self._plan():
            self._step(chunks)
        elif scheduler.running:
            self._encoding.wait()
        elif reading := [each.lookup.future for each in scheduler.waiting if each.lookup]:
            # Briefly, so that new requests and cancels are noticed.
            futures.wait([each for each in reading if not each.done()], 0.005, futures.FIRST_COMPLETED)
        if scheduler.running or scheduler.waiting:
            return True
        self._deliver()
        if not (self.expected or self._inbox):
            self.read_ahead.start(self)
        return False

    def _begin(self, branch: Branch, match: Match) -> None:
        """It has been given a slot, perhaps again."""
        cache, slot, output = self._cache, branch.slot, branch.output
        self._keeper.begin(branch, match)
        if not output.has_begun:
            output.cached = branch.cells(min(slot.length, branch.prompt_length))
            output.progress(output.cached)
        if slot.length == len(branch.tokens):
            output.progress(output.prompt_size)
            if isinstance(output, Answer):
                branch.tokens += output.take(output.sample(cache.logits(slot)))
            else:
                output.outcome = cache.logits(slot) if isinstance(output, Row) else True

    def _admit(self) -> None:
        wave = []
        for branch, match in self._scheduler.admit(self._keeper.look_on_disk):
            try:
                self._begin(branch, match)
                self._pass_on(branch)
            except Exception as error:
                self._fail([branch.call], error)
            wave += [branch] if branch.source else []
        self._deliver()
        if wave := [branch for branch in wave if branch in self._scheduler.running]:
            try:
                self._evaluate(wave, [Part(each.slot.id, 0, each.source) for each in wave], encode=True)
                for branch in wave:
                    branch.output.progress(len(branch.source))
            except Exception as error:
                self._fail(map(_CALL, wave), error)

    def _plan(self) -> list[Chunk[Branch]]:
        """A batch that there are cells for."""
        scheduler = self._scheduler
        while chunks := scheduler.plan(self._encoding.is_ready):
            is_alone, cells = len(scheduler.running) == 1, sum(map(_cells, chunks))
            is_vital = is_alone and not isinstance(chunks[0].task.output, Prefilled)
            if self._cache.make_room(cells, is_vital) or (is_vital and self._take_from_idle_engines(cells)):
                break
            if is_alone:
                self._fail([chunks[0].task.call], DecodeError(_OUT_OF_MEMORY, -2))
            else:
                self._encoding.forget(scheduler.preempt())
        return chunks

    def _take_from_idle_engines(self, cells: int) -> bool:
        for reference in _RUNNERS.valuerefs():
            if (other := reference()) is not None:
                other._do_if_idle(other._cache.clear)
            if self._cache.make_room(cells, is_vital=True):
                return True
        return False

    def _step(self, chunks: list[Chunk[Branch]]) -> None:
        """Runs on caches that the weights have just flushed, so every call here counts."""
        chunks.sort(key=_SEQUENCE)  # llama.cpp evaluates runs of ascending ids together
        branches = list(map(_TASK, chunks))
        speculator = self._speculator if self._speculator and _have_room_for_drafts(chunks) else None
        try:
            drafts, steps = self._look_ahead(chunks, speculator)
            started, parts = time.perf_counter(), list(map(self._part, chunks, drafts))
            results = self._evaluate(branches, parts, steps=steps)
        except Exception as error:
            self._repair(branches, error)
            return
        taken = len(results[0]) if steps > 1 and isinstance(results[0], list) else 1
        seconds, drafted = (time.perf_counter() - started) / taken, sum(map(len, drafts))
        if not drafted:
            self._scheduler.observe(chunks, seconds)
        if speculator and all(chunk.end - chunk.start == 1 for chunk in chunks):
            speculator.costs.observe(len(chunks), drafted, seconds)
        failures = []
        for chunk, sampled, draft in zip(chunks, results, drafts, strict=True):
            try:
                self._advance(chunk, sampled, draft)
            except Exception as error:
                failures.append((chunk.task, error))
        for branch, failure in failures:
            self._repair([branch], failure)
        for branch in branches:
            try:
                if branch in branch.call.branches:
                    self._pass_on(branch)
            except Exception as error:
                self._fail([branch.call], error)
        if self._context.is_spoiled:
            for branch in self._scheduler.running[:]:
                self._scheduler.suspend(branch)
            self._cache.wipe([branch.slot for branch in branches])

    def _repair(self, branches: list[Branch], error: Exception) -> None:
        """They fail, and the context may hold more of them than the cache knows."""
        try:
            lost = self._cache.repair([branch.slot for branch in branches if branch.slot.query is branch])
        finally:
            self._fail(map(_CALL, branches), error)
        for branch in [branch for branch in self._scheduler.running if branch.slot in lost]:
            self._scheduler.suspend(branch)

    def _look_ahead(
        self, chunks: list[Chunk[Branch]], speculator: Speculator | None
    ) -> tuple[Sequence[list[int]], int]:
        """The drafts that follow each chunk, and how many steps the native call may take."""
        running, most = len(self._scheduler.running), _MOST_STEPS_AT_ONCE
        drafts: list[list[int]] = [[]] * len(chunks)
        cells = sum(map(_cells, chunks))
        if speculator:
            streams = [_stream(chunk, running == 1 and not speculator.is_exact) for chunk in chunks]
            length = chunks[0].task.output.count() if any(each.must_repeat for each in streams) else None
            drafts, most = speculator.plan(streams, length, lambda more: self._cache.make_room(cells + more))
        is_awaited = self._scheduler.waiting and len(chunks) < self._sequences  # by one that is passed over
        if len(chunks) < running or is_awaited:
            most = 1
        steps = min(most, _MOST_STEPS_AT_ONCE, *map(_steps_unattended, chunks))
        return drafts, steps if steps == 1 or self._cache.make_room(cells + (steps - 1) * len(chunks)) else 1

    def _part(self, chunk: Chunk[Branch], draft: list[int]) -> Part:
        branch, output, start = chunk.task, chunk.task.output, chunk.start
        inputs: Any = branch.tokens[start : chunk.end] + draft
        layout, span = None, branch.spans.get(start)
        if span and span.tile:
            inputs, layout = self._encoding.rows(branch, span, span.tile), span.tile.layout
        elif span:
            inputs = span.rows()
        position = branch.position(start) if branch.spans else start
        sampler = None if draft and len(draft) >= output.unattended else output.sampler
        return Part(branch.slot.id, position, inputs, chunk.rows + len(draft), sampler, output.halts, layout)

    def _evaluate(
        self, branches: list[Branch], parts: list[Part], encode: bool = False, steps: int = 1
    ) -> list[list[int] | Exception]:
        # Stopping half way loses the states in the batch, and a recurrent pass moves those of others too.
        is_long = len(parts) == 1 and len(parts[0].inputs) > FULL_STEP
        self._begin_batch(
            list(map(_CALL, branches)) if is_long or not self._cache.kind.needs_checkpoints else ()
        )
        adapter = branches[0].adapter
        if adapter != self._adapter:
            chosen = [adapter] if isinstance(adapter, Adapter) else []
            self._context.setLoras([one.lora for one in chosen], [one.scale for one in chosen])
            self._adapter = adapter
        results = self._context.evaluate(parts, encode, steps)
        if isinstance(adapter, Adapter) and adapter.lora.disposed:  # some steps may have gone without it
            raise DisposedError(f"the adapter {adapter.lora.filePath} has been disposed of")
        return results

    def _advance(self, chunk: Chunk[Branch], sampled: list[int] | Exception, draft: list[int]) -> None:
        branch, start, end, rows = chunk.task, chunk.start, chunk.end, chunk.rows
        slot, output = branch.slot, branch.output
        if isinstance(sampled, Exception):
            raise sampled
        if draft:
            self._verify(chunk, cast("Answer", output), sampled, draft)
            return
        self._cache.advance(slot, end)
        if start < branch.prefill_length:
            output.progress(branch.cells(min(end, branch.prompt_length)))
            self._keeper.remember(branch, end)
        if isinstance(output, Answer) and rows:
            self._cache.advance(slot, end + self._answer(branch, output, end, sampled, []))
        elif isinstance(output, Row) and rows:
            output.outcome = self._context.last_logits(slot.id)
        elif isinstance(output, Scores) and rows:
            first = end - rows + 1 - branch.prompt_length
            if output.keeps_row:
                output.last_row = self._context.last_logits(slot.id)
            scores = self._context.score(slot.id, rows, output.continuation[first : first + rows])
            output.take(first, scores, (self._context.last_logits(slot.id, n) for n in reversed(range(rows))))
        elif isinstance(output, Prefilled) and end == branch.prefill_length:
            output.outcome = True

    def _verify(self, chunk: Chunk[Branch], answer: Answer, sampled: list[int], draft: list[int]) -> None:
        branch = chunk.task
        assert self._speculator and branch.stream
        accepted = self._answer(branch, answer, chunk.end, sampled, draft)
        self._drafted, self._accepted = self._drafted + len(draft), self._accepted + accepted
        length, rollback = chunk.end + accepted, self._speculator.rollback
        if rollback.rewind(branch.stream, branch.position(length), branch.position(chunk.start)):
            self._cache.advance(branch.slot, length)

    def _answer(self, branch: Branch, answer: Answer, end: int, sampled: list[int], draft: list[int]) -> int:
        """Sample each row that is valid, because the draft before it was accepted, and not yet sampled.

        The context leaves those to Python where a matcher, a processor or a change of course needs it.
        Returns how many of the tokens after `end` have been evaluated.
        """
        evaluated, followed = draft or sampled[:-1], max(len(sampled) - 1, 0)  # accepted, or stepped on from
        while not branch.call.cancelled:
            sampled = sampled or answer.sample(
                self._context.last_logits(branch.slot.id, len(draft) - followed)
            )
            branch.tokens += answer.take(sampled)
            if not draft:
                break
            followed, sampled = common_length(draft, branch.tokens[end:]), []
            if answer.outcome is not None or end + followed < len(branch.tokens):
                break
        branch.tokens += evaluated[len(branch.tokens) - end : followed]  # if the request ended among them
        return followed


def _stream(chunk: Chunk[Branch], guards_greedy: bool) -> Stream:
    """A greedy answer repeats only if it is alone, and does so anyway if drafts change no logit."""
    branch, answer = chunk.task, cast("Answer", chunk.task.output)
    stream = branch.stream = branch.stream or Stream(branch, answer.request.sampler)
    stream.must_repeat = answer.request.is_seeded or (guards_greedy and answer.request.is_greedy)
    stream.sequence, stream.unread, stream.room = branch.slot.id, chunk.end - chunk.start, answer.room - 1
    return stream


def _cells(chunk: Chunk[Branch]) -> int:
    span = chunk.task.spans.get(chunk.start)
    return span.cells if span else chunk.end - chunk.start


def _have_room_for_drafts(chunks: list[Chunk[Branch]]) -> bool:
    """Whether a few streams are all that there is. A prompt would leave no arithmetic to spare."""
    return len(chunks) < FULL_STEP and all(
        isinstance(chunk.task.output, Answer) and chunk.rows and chunk.start >= chunk.task.prefill_length
        for chunk in chunks
    )


def _steps_unattended(chunk: Chunk[Branch]) -> int:
    """How many steps a branch can take in one native call. Its first token is never kept waiting."""
    branch = chunk.task
    is_streaming = branch.prefill_length <= chunk.start == len(branch.tokens) - 1
    return branch.output.unattended if is_streaming else 1

"""The steps of a generative model: the scheduler's plans, carried out on the context."""

from __future__ import annotations

import time
from collections.abc import Hashable, Sequence
from operator import attrgetter
from typing import Any, cast

from llamaaddon._core.context import Context, Part
from llamaaddon.engine._loop.drafters import Drafter
from llamaaddon.engine._loop.encoding import Encoding
from llamaaddon.engine._loop.memory import Memory
from llamaaddon.engine._loop.prefix_cache import common_length
from llamaaddon.engine._loop.runner import Call, Listener, Runner
from llamaaddon.engine._loop.scheduler import Chunk, Limits, Scheduler, Task
from llamaaddon.engine._loop.speculation import FULL_STEP, Speculator, Stream
from llamaaddon.engine._loop.stored import Store
from llamaaddon.engine._output.answers import Answer
from llamaaddon.engine._output.beams import Beams
from llamaaddon.engine._output.groups import Group, Labels, Samples
from llamaaddon.engine._output.outputs import Decoded, Row, Scores
from llamaaddon.engine._output.replies import answer_to
from llamaaddon.engine._requests import Adapter, Classify, Generate, Sample, ScoreTokens, Search
from llamaaddon.errors import DisposedError

SCORED_ROWS = FULL_STEP  # a row takes four bytes for each token of the vocabulary
_MOST_STEPS_AT_ONCE = 16

_OUTPUTS: dict[type, Any] = {
    Generate: answer_to,
    ScoreTokens: Scores,
    Sample: Samples,
    Search: Beams,
    Classify: Labels,
}
_TASK, _SEQUENCE, _CALL = attrgetter("task"), attrgetter("task.slot.id"), attrgetter("call")


class _Call(Call):
    output: Decoded | Group[Any]

    def __init__(self, output: Decoded | Group[Any], arrival: int, listener: Listener) -> None:
        self.output, self.arrival, self.listener = output, arrival, listener
        self.branches: list[_Branch] = []  # those that the scheduler has


class _Branch(Task):
    """The work of one sequence. Most calls have a single one, whose output is the call's."""

    def __init__(self, call: _Call, output: Decoded) -> None:
        prompt = output.prompt
        super().__init__(prompt.tokens, output.adapter, prompt.source)
        self.call, self.output = call, output
        self.arrival, self.spans, self.marks = call.arrival, prompt.spans, prompt.marks
        self.may_be_stored = not self.spans
        self.drafter: Drafter | None = None
        for index, span in self.spans.items():
            self.tokens[index] = span.bare()
        if isinstance(call.output, Group):
            self.family = call.arrival
            self.may_be_stored &= output is call.output.first
        if isinstance(output, Scores):
            self.scores = True
            self.tokens += output.continuation[:-1]


class Decoding(Runner[_Call]):
    def __init__(
        self, context: Context, sequences: int, speculator: Speculator | None, store: Store | None = None
    ) -> None:
        super().__init__(context)
        self._memory = Memory(context, sequences, store)
        self._scheduler = Scheduler[_Branch](self._memory.cache, Limits(context.getBatchSize(), SCORED_ROWS))
        self._encoding = Encoding()
        self._sequences = sequences
        self._speculator = speculator
        self._adapter: Hashable = None

    def call_for(self, request: Any, arrival: int, listener: Listener) -> _Call:
        return _Call(_OUTPUTS[type(request)](request), arrival, listener)

    def _add(self, call: _Call) -> None:
        if isinstance(call.output, Group):
            try:
                self._branch_out(call, call.output)
            except Exception as error:
                self._fail([call], error)
            self._report(call)
        else:
            self._schedule(call, call.output)

    def _schedule(self, call: _Call, output: Decoded) -> None:
        call.branches.append(branch := _Branch(call, output))
        self._scheduler.add(branch)

    def _branch_out(self, call: _Call, group: Group[Any]) -> None:
        while group.outcome is None and len(call.branches) < self._sequences and (output := group.branch()):
            group.first = group.first or output
            if output.outcome is None:
                self._schedule(call, output)
            else:
                group.take(output)

    def _remove(self, call: _Call) -> None:
        while call.branches:
            self._drop(call.branches[-1])

    def _drop(self, branch: _Branch) -> None:
        branch.call.branches.remove(branch)
        self._scheduler.remove(branch)
        self._memory.forget(branch)
        self._encoding.forget(branch)

    def _calls(self) -> list[_Call]:
        return list(map(_CALL, [*self._scheduler.running, *self._scheduler.waiting]))

    def _pass_on(self, branch: _Branch) -> None:
        """Have the call report what came of its branch."""
        call, group = branch.call, branch.call.output
        if isinstance(group, Group) and group.outcome is None:
            group.relay(branch.output)
            if branch.output.outcome is not None:
                self._drop(branch)
                group.take(branch.output)
                self._branch_out(call, group)
        self._report(call)

    def _turn(self) -> bool:
        scheduler = self._scheduler
        if scheduler.waiting:
            self._admit()
        if chunks := scheduler.plan(self._encoding.is_ready):
            self._step(chunks)
        elif scheduler.running:
            self._encoding.wait()
        elif scheduler.waiting:
            self._memory.wait_for_the_disk()
        return bool(scheduler.running or scheduler.waiting)

    def _admit(self) -> None:
        memory, wave = self._memory, []
        memory.measure_windows()
        for branch, match in self._scheduler.admit(memory.look_on_disk):
            output = branch.output
            try:
                memory.restore(branch, match)
                memory.measure_windows()
                output.cached = branch.cells(len(branch.slot.tokens))
                output.progress(output.cached)
                if isinstance(output, Answer):
                    branch.tokens += output.take([])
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

    def _step(self, chunks: list[Chunk[_Branch]]) -> None:
        """Runs on caches that the weights have just flushed, so every call here counts."""
        chunks.sort(key=_SEQUENCE)  # llama.cpp evaluates runs of ascending ids together
        branches, started = list(map(_TASK, chunks)), time.perf_counter()
        speculator = self._speculator if self._speculator and _have_room_for_drafts(chunks) else None
        try:
            drafts, steps = self._look_ahead(chunks, speculator)
            parts = list(map(self._part, chunks, drafts))
            results = self._evaluate(branches, parts, steps=steps)
        except Exception as error:
            self._fail(map(_CALL, branches), error)
            self._memory.forget_emptied()
            return
        taken = len(results[0]) if steps > 1 and isinstance(results[0], list) else 1
        seconds, drafted = (time.perf_counter() - started) / taken, sum(map(len, drafts))
        if not drafted:
            self._scheduler.observe(chunks, seconds)
        if speculator and all(chunk.end - chunk.start == 1 for chunk in chunks):
            speculator.observe(len(chunks), drafted, seconds)
        for chunk, sampled, draft in zip(chunks, results, drafts, strict=True):
            try:
                try:
                    self._advance(chunk, sampled, draft)
                finally:
                    if draft:
                        self._memory.trim(chunk.task)
                self._pass_on(chunk.task)
            except Exception as error:
                self._fail([chunk.task.call], error)

    def _look_ahead(
        self, chunks: list[Chunk[_Branch]], speculator: Speculator | None
    ) -> tuple[Sequence[list[int]], int]:
        """The drafts that follow each chunk, and how many steps the native call may take."""
        running, most = len(self._scheduler.running), _MOST_STEPS_AT_ONCE
        drafts: list[list[int]] = [[]] * len(chunks)
        if speculator:
            answers, streams = [cast("Answer", chunk.task.output) for chunk in chunks], []
            for chunk, answer in zip(chunks, answers, strict=True):
                branch = chunk.task
                branch.drafter = speculator.drafter(branch.tokens, running == 1, branch.drafter)
                streams.append(Stream(branch.drafter, chunk.end - chunk.start, answer.room - 1))
            is_seeded = any(answer.request.is_seeded for answer in answers)
            drafts, most = speculator.plan(streams, answers[0].count() if is_seeded else None)
        is_awaited = self._scheduler.waiting and len(chunks) < self._sequences  # by one that is passed over
        if len(chunks) < running or is_awaited:
            most = 1
        return drafts, min(most, _MOST_STEPS_AT_ONCE, *map(_steps_unattended, chunks))

    def _part(self, chunk: Chunk[_Branch], draft: list[int]) -> Part:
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
        self, branches: list[_Branch], parts: list[Part], encode: bool = False, steps: int = 1
    ) -> list[list[int] | Exception]:
        self._begin_batch(list(map(_CALL, branches)))
        adapter = branches[0].adapter
        if adapter != self._adapter:
            chosen = [adapter] if isinstance(adapter, Adapter) else []
            self._context.setLoras([one.lora for one in chosen], [one.scale for one in chosen])
            self._adapter = adapter
        results = self._context.evaluate(parts, encode, steps)
        if isinstance(adapter, Adapter) and adapter.lora.disposed:  # some steps may have gone without it
            raise DisposedError(f"the adapter {adapter.lora.filePath} has been disposed of")
        return results

    def _advance(self, chunk: Chunk[_Branch], sampled: list[int] | Exception, draft: list[int]) -> None:
        branch, start, end, rows = chunk.task, chunk.start, chunk.end, chunk.rows
        slot, output = branch.slot, branch.output
        followed = [] if isinstance(sampled, Exception) else sampled[:-1]  # accepted, or stepped on from
        slot.tokens += branch.tokens[start:end] + followed
        if isinstance(sampled, Exception):
            raise sampled
        if start < branch.prompt_length:
            output.progress(branch.cells(min(end, branch.prompt_length)))
            if end in branch.checkpoint_at:
                self._memory.checkpoint(branch)
        if not rows or branch.call.cancelled or branch.call.output.outcome is not None:
            return
        if branch.may_be_stored:
            self._memory.store(branch)
            branch.may_be_stored = False
        if isinstance(output, Answer):
            self._answer(branch, output, sampled, draft, end)
        elif isinstance(output, Row):
            output.outcome = self._context.last_logits(slot.id)
        elif isinstance(output, Scores):
            first = end - rows + 1 - branch.prompt_length
            if output.keeps_row:
                output.last_row = self._context.last_logits(slot.id)
            output.take(first, self._context.score(slot.id, rows, output.continuation[first : first + rows]))

    def _answer(
        self, branch: _Branch, answer: Answer, sampled: list[int], draft: list[int], end: int
    ) -> None:
        """Sample each row that is valid, because the draft before it was accepted, and not yet sampled.

        The context leaves those to Python where a matcher, a processor or a change of course needs it.
        """
        slot = branch.slot
        while True:
            used = len(slot.tokens) - end
            sampled = sampled or answer.sample(self._context.last_logits(slot.id, len(draft) - used))
            branch.tokens += answer.take(sampled)
            if not draft:
                return
            slot.tokens += draft[used : common_length(draft, branch.tokens[end:])]
            if answer.outcome is not None or len(slot.tokens) < len(branch.tokens):
                return
            sampled = []


def _have_room_for_drafts(chunks: list[Chunk[_Branch]]) -> bool:
    """Whether a few streams are all that there is. A prompt would leave no arithmetic to spare."""
    return len(chunks) < FULL_STEP and all(
        isinstance(chunk.task.output, Answer) and chunk.rows and chunk.start >= chunk.task.prompt_length
        for chunk in chunks
    )


def _steps_unattended(chunk: Chunk[_Branch]) -> int:
    """How many steps a branch can take in one native call. Its first token is never kept waiting."""
    branch = chunk.task
    is_streaming = branch.prompt_length <= chunk.start == len(branch.tokens) - 1
    return branch.output.unattended if is_streaming else 1

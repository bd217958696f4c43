"""Beam search. In each round, every beam is a branch that evaluates its last token."""

from __future__ import annotations

import dataclasses
import math
from collections import deque
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from llamaaddon.engine._output.answers import Answer
from llamaaddon.engine._output.groups import Group
from llamaaddon.engine._output.outputs import Row
from llamaaddon.engine._requests import Search
from llamaaddon.errors import GrammarError


class _Beam(NamedTuple):
    score: float  # the sum of its tokens' log-probabilities
    answer: Answer


class _Step(NamedTuple):
    score: float
    parent: Answer
    token: int
    row: NDArray[np.float32] | None  # kept only for its log-probabilities


class Beams(Group[Row]):
    def __init__(self, request: Search) -> None:
        super().__init__(request.each.prompt.size)
        self._each, self._width, self._wanted = request
        self._unevaluated = deque([_Beam(0.0, Answer(self._each, forces=False))])
        self._running: dict[Row, _Beam] = {}
        self._steps: list[_Step] = []
        self._finished: dict[bytes | str, _Beam] = {}  # by spelling: two sets of tokens may give one text
        self._count = 0
        if self._each.limit == 0:
            self._finish([self._unevaluated.pop().answer.outcome])

    def count(self) -> int:
        return self._count

    def branch(self) -> Row | None:
        if not self._unevaluated:
            return None
        beam, prompt = self._unevaluated.popleft(), self._each.prompt
        longer = dataclasses.replace(prompt, tokens=[*prompt.tokens, *beam.answer.tokens])
        self._running[row := Row(longer, self._each.adapter)] = beam
        return row

    def take(self, branch: Row) -> None:
        (score, answer), row, ends = (
            self._running.pop(branch),
            branch.outcome,
            self._each.vocabulary.end_tokens,
        )
        sampler, kept = answer.request.sampler, row if self._each.logprobs else None
        best = sampler.best(answer.processed(row), 2 * self._width + len(ends))
        if not best or (self._each.constraint and answer.ends_itself and {*dict(best)} <= ends):
            self._steps.append(_Step(score, answer, best[0][0] if best else -1, kept))  # it has no choice
        else:
            total = sampler.log_total(row)
            self._steps += [_Step(score + logit - total, answer, token, kept) for token, logit in best]
        if not self._running and not self._unevaluated:
            self._choose()

    def _choose(self) -> None:
        """Keep the best steps of the round, and end once no beam can overtake the finished texts."""
        steps, self._steps = sorted(self._steps, key=lambda step: -step.score), []
        live: list[tuple[_Beam, Answer]] = []
        cut, dead_end = 0, None
        for step in steps:
            if len(live) + cut == self._width:
                break
            try:
                answer = _take(step)
            except GrammarError as error:
                dead_end = error
                continue
            if answer.outcome is None:
                live.append((_Beam(step.score, answer), step.parent))
            else:
                cut += self._keep(_Beam(step.score, answer)) and answer.outcome.finish_reason == "length"
        ranked = sorted(self._finished.values(), key=self._rank)[: self._wanted]
        bar = ranked[-1].score if len(ranked) == self._wanted and not self._rank(ranked[-1])[0] else -math.inf
        if live := [(beam, parent) for beam, parent in live if beam.score > bar]:
            self._count = max(self._count, sum(beam.answer.count() for beam, _ in live))
            # A parent's first child takes over its sequence, so those go before any that need a copy.
            heirs = {parent: beam for beam, parent in reversed(live)}
            self._unevaluated += [
                *heirs.values(),
                *(beam for beam, parent in live if heirs[parent] is not beam),
            ]
            return
        if not ranked:
            assert dead_end is not None
            raise dead_end
        self.events += ranked[0].answer.events
        self._count = sum(answer.count() for _, answer in ranked)
        self._finish([answer.outcome for _, answer in ranked])

    def _keep(self, beam: _Beam) -> bool:
        """Whether its text is new."""
        spelling = beam.answer.outcome.text
        if beam.answer.outcome.finish_reason == "length" or "\ufffd" in spelling:  # some bytes do not show
            spelling = self._each.vocabulary.model.detokenizeBytes(beam.answer.tokens, True)
        known = self._finished.get(spelling)
        self._finished[spelling] = min(known or beam, beam, key=self._rank)
        return known is None

    def _rank(self, beam: _Beam) -> tuple[bool, float]:
        """Under a constraint, a text that was cut short is no answer, and comes last."""
        return bool(self._each.constraint) and beam.answer.outcome.finish_reason == "length", -beam.score


def _take(step: _Step) -> Answer:
    answer = step.parent.fork()
    if step.token >= 0:
        answer.request.sampler.remember(step.token)
        if step.row is not None:
            answer.request.sampler.record_logprobs(step.row, step.token)
    answer.take([step.token])
    return answer

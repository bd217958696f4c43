"""Requests that take several sequences. Each branch runs as a request of its own, and shares the prompt's
cells through the prefix cache, so there may be more branches than sequences."""

from __future__ import annotations

import dataclasses
import math
from abc import ABC, abstractmethod
from typing import Generic, TypeVar

import numpy as np

from llamaaddon.engine._output.answers import NOT_NUMBERS, Answer
from llamaaddon.engine._output.outputs import Decoded, Output, Scores
from llamaaddon.engine._output.replies import answer_to
from llamaaddon.engine._requests import Classify, Generate, Sample, ScoreTokens
from llamaaddon.engine.results import Event, PromptProgress, Result
from llamaaddon.errors import DecodeError

B = TypeVar("B", bound=Decoded)

_SEED_STRIDE = 0x9E3779B97F4A7C1  # so that the second sample of one seed is not the first of the next


class Group(Output, ABC, Generic[B]):
    first: B | None = None  # the branch that reads the prompt

    @abstractmethod
    def branch(self) -> B | None:
        """The next to run; None if there is none until some have ended."""

    @abstractmethod
    def take(self, branch: B) -> None:
        """A branch has its outcome."""

    def relay(self, branch: B) -> None:
        """Pass on what a branch has to report."""
        if branch is self.first:
            self.has_begun, self.cached = branch.has_begun, branch.cached
            self.events += [event for event in branch.events if isinstance(event, PromptProgress)]
        branch.events = []

    def _finish(self, results: list[Result]) -> None:
        self.outcome = dataclasses.replace(results[0], usage=self.usage, _candidates=results)


class Samples(Group[Answer]):
    """With `otherwise`, a sample shows nothing until it calls a tool, and is replaced if it never does."""

    def __init__(self, request: Sample) -> None:
        super().__init__(request.each.prompt.size)
        self._request = request
        self._answers: list[Answer] = []  # for each sample that has begun
        self._indexes: dict[Answer, int] = {}
        self._undecided: dict[Answer, list[Event]] = {}  # with the pieces that are held back
        self._replacements: list[Answer] = []
        self._ended = self._repeated = 0

    def count(self) -> int:
        return sum(answer.count() for answer in list(self._indexes)) - self._repeated

    def branch(self) -> Answer | None:
        if self._replacements:
            return self._replacements.pop()
        if (index := len(self._answers)) == self._request.size:
            return None
        self._answers.append(answer := self._begin(self._request.each, index))
        self._indexes[answer] = index
        if self._request.otherwise:
            self._undecided[answer] = []
        return answer

    def _begin(self, request: Generate, index: int) -> Answer:
        seed = self._request.seed
        return answer_to(request.fork(None if seed is None else (seed + index * _SEED_STRIDE) % 2**63))

    def relay(self, branch: Answer) -> None:
        pieces: list[Event] = [
            dataclasses.replace(event, candidate=self._indexes[branch])
            for event in branch.events
            if not isinstance(event, PromptProgress)
        ]
        super().relay(branch)
        self._undecided.get(branch, self.events).extend(pieces)
        if branch.is_calling:
            self.events += self._undecided.pop(branch, ())

    def take(self, branch: Answer) -> None:
        if self._request.otherwise and self._undecided.pop(branch, None) is not None:
            index = self._indexes[branch]
            self._answers[index] = answer = self._begin(self._request.otherwise, index)
            self._repeated += answer.reason_as(branch)
            self._indexes[answer] = index
            self._replacements.append(answer)
            return
        self._ended += 1
        if self._ended == self._request.size:
            self._finish([answer.outcome for answer in self._answers])


class Labels(Group[Scores]):
    def __init__(self, request: Classify) -> None:
        super().__init__(request.prompt.size)
        self._request = request
        self._unscored = iter(request.labels)
        self._running: dict[Scores, str] = {}
        self._logprobs: dict[str, float] = {}
        self._count = 0

    def count(self) -> int:
        return self._count

    def branch(self) -> Scores | None:
        prompt, adapter, labels, ends = self._request
        if (label := next(self._unscored, None)) is None:
            return None
        scores = Scores(ScoreTokens(prompt, adapter, [*labels[label], ends[0]]))
        scores.keeps_row = len(ends) > 1
        self._running[scores] = label
        return scores

    def take(self, branch: Scores) -> None:
        logprob = math.fsum(branch.outcome.logprobs)
        if branch.keeps_row:  # the answer ends with any of them
            logits = branch.last_row[self._request.ends].astype(float)
            logprob += float(np.logaddexp.reduce(logits) - logits[0])
        if math.isnan(logprob):
            raise DecodeError(NOT_NUMBERS, -3)
        self._logprobs[self._running.pop(branch)] = logprob
        self._count += branch.count()
        if len(self._logprobs) == len(self._request.labels):
            total = float(np.logaddexp.reduce(list(self._logprobs.values())))
            ranked = sorted(self._request.labels, key=self._logprobs.__getitem__, reverse=True)
            self.outcome = {label: math.exp(self._logprobs[label] - total) for label in ranked}

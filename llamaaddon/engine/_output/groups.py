"""Requests that take several sequences. Each branch runs as a request of its own, and shares the prompt's
cells through the prefix cache, so there may be more branches than sequences."""

from __future__ import annotations

import dataclasses
import math
from abc import ABC, abstractmethod
from typing import Generic, TypeVar

import numpy as np

from llamaaddon.engine._output.answers import NOT_NUMBERS
from llamaaddon.engine._output.outputs import Decoded, Output, Scores
from llamaaddon.engine._requests import Classify, ScoreTokens
from llamaaddon.engine.results import PromptProgress, Result
from llamaaddon.errors import DecodeError

B = TypeVar("B", bound=Decoded)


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
        scores = Scores(ScoreTokens(prompt, adapter, labels[label] + ends[:1]))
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

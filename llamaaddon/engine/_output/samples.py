"""One or several sampled answers, each of which may take more than one branch."""

from __future__ import annotations

import dataclasses

from llamaaddon.engine._output.answers import UNDECIDED, Answer
from llamaaddon.engine._output.groups import Group, Labels
from llamaaddon.engine._output.outputs import Scores
from llamaaddon.engine._output.replies import answer_to
from llamaaddon.engine._requests import Classify, Generate, Sample
from llamaaddon.engine.results import Event, PromptProgress

_SEED_STRIDE = 0x9E3779B97F4A7C1  # so that the second sample of one seed is not the first of the next


class Samples(Group[Answer | Scores]):
    """With `otherwise`, a sample shows nothing until it calls a tool, and is replaced if it never does.

    A sample that has come to its choices waits until they have been weighed.
    """

    def __init__(self, request: Sample) -> None:
        super().__init__(request.each.prompt.size)
        self._request = request
        self._answers: list[Answer] = []  # for each sample that has begun
        self._indexes: dict[Answer, int] = {}
        self._held: dict[Answer, list[Event]] = {}  # the pieces of those that may yet be replaced
        self._weighings: dict[tuple[int, ...], Labels] = {}  # by the tokens that come before the choices
        self._scoring: dict[Scores, Labels] = {}
        self._waiting: dict[Answer, Labels] = {}
        self._ready: list[Answer] = []
        self._ended = self._repeated = 0

    def count(self) -> int:
        return sum(answer.count() for answer in list(self._indexes)) - self._repeated

    def branch(self) -> Answer | Scores | None:
        if self._ready:
            return self._ready.pop()
        for labels in self._waiting.values():
            if scores := labels.branch():
                self._scoring[scores] = labels
                return scores
        if (index := len(self._answers)) == self._request.size:
            return None
        self._answers.append(answer := self._begin(self._request.each, index))
        self._indexes[answer] = index
        if self._request.otherwise:
            self._held[answer] = []
        return answer

    def relay(self, branch: Answer | Scores) -> None:
        pieces = [event for event in branch.events if not isinstance(event, PromptProgress)]
        super().relay(branch)
        if isinstance(branch, Answer):
            numbered = (dataclasses.replace(piece, candidate=self._indexes[branch]) for piece in pieces)
            self._held.get(branch, self.events).extend(numbered)
            self.events += self._held.pop(branch, ()) if branch.is_calling else ()

    def take(self, branch: Answer | Scores) -> None:
        if isinstance(branch, Scores):
            self._scoring.pop(branch).take(branch)
        elif branch.outcome is UNDECIDED:
            self._weigh(branch)
        elif self._request.otherwise and self._held.pop(branch, None) is not None:
            self._replace(branch, self._request.otherwise)
        else:
            self._ended += 1
        for answer in [answer for answer, labels in self._waiting.items() if labels.outcome]:
            answer.choose(self._waiting.pop(answer).outcome)
            self._ready.append(answer)
        if self._ended == self._request.size:
            self._finish([answer.outcome for answer in self._answers])

    def _begin(self, request: Generate, index: int) -> Answer:
        seed = self._request.seed
        return answer_to(request.fork(None if seed is None else (seed + index * _SEED_STRIDE) % 2**63))

    def _replace(self, free: Answer, bound: Generate) -> None:
        index = self._indexes[free]
        self._answers[index] = answer = self._begin(bound, index)
        self._repeated += answer.reason_as(free)
        self._indexes[answer] = index
        self._ready.append(answer)

    def _weigh(self, answer: Answer) -> None:
        if answer is self.first and not answer.has_begun:  # so the prompt is yet to be read
            self.first = None
        if (before := tuple(answer.tokens)) not in self._weighings:
            assert answer.request.choosing
            labels, ends, *_ = answer.request.choosing
            prompt = dataclasses.replace(answer.prompt, tokens=[*answer.prompt.tokens, *before])
            self._weighings[before] = Labels(Classify(prompt, answer.adapter, labels, ends))
        self._waiting[answer] = self._weighings[before]

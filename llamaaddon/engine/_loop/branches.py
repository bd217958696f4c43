"""A generative request in the loop, and the sequences that it takes."""

from __future__ import annotations

from typing import Any

from llamaaddon.engine._cache.disk import Lookup
from llamaaddon.engine._drafts.drafter import Stream
from llamaaddon.engine._loop.runner import Call, Listener
from llamaaddon.engine._loop.scheduler import Task
from llamaaddon.engine._output.answers import Answer
from llamaaddon.engine._output.groups import Group
from llamaaddon.engine._output.outputs import Decoded, Row, Scores


class Branching(Call):
    output: Decoded | Group[Any]

    def __init__(self, output: Decoded | Group[Any], arrival: int, listener: Listener) -> None:
        self.output, self.arrival, self.listener = output, arrival, listener
        self.branches: list[Branch] = []  # those that the scheduler has


class Branch(Task):
    """The work of one sequence. Most calls have a single one, whose output is the call's."""

    def __init__(self, call: Branching, output: Decoded) -> None:
        super().__init__(output.prompt, output.adapter)
        self.call, self.output, self.arrival = call, output, call.arrival
        self.stream: Stream | None = None
        self.lookup: Lookup | None = None
        self.stored_at: set[int] = set()  # lengths at which its state goes to disk
        self.is_first = not isinstance(call.output, Group) or output is call.output.first
        self.family = call.arrival if isinstance(call.output, Group) else None
        self.takes_logits = isinstance(output, (Answer, Row))
        if isinstance(output, Scores):
            self.tokens += output.continuation[:-1]
        elif isinstance(output, Answer):
            output.take([])  # what a constraint forces
            self.tokens += output.tokens
        self.prefill_length = len(self.tokens)

    @property
    def first_row(self) -> int:
        if self.takes_logits:
            return len(self.tokens) - 1
        return (
            self.prompt_length - 1 + self.output.count()
            if isinstance(self.output, Scores)
            else len(self.tokens)
        )

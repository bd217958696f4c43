"""What each kind of request makes of the model's work. The worker's thread calls these."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from llamaaddon._core.context import Sampler
from llamaaddon.engine._requests import Adapter, Pool, Prefill, Prompt, ScoreTokens
from llamaaddon.engine.results import Event, PromptProgress, Score, Usage


class Output:
    def __init__(self, prompt_size: int = 0) -> None:
        self.events: list[Event] = []  # until they are delivered
        self.outcome: Any = None  # the result or the exception, once there is one
        self.has_begun = False  # it has had a turn
        self.prompt_size, self.cached = prompt_size, 0

    @property
    def usage(self) -> Usage:
        """So far. Any thread may read it."""
        return Usage(self.prompt_size, self.cached, self.count())

    def count(self) -> int:
        """The tokens that have been generated or scored."""
        return 0


class Vectors(Output):
    def __init__(self, request: Pool) -> None:
        super().__init__()
        self._is_one, self._weights = request.is_one, np.array(request.weights, np.float32)
        self._rows = np.empty((request.size, request.width) if request.width else request.size, np.float32)
        self._filled = 0
        self.outcome = None if request.size else self._rows

    def take(self, row: NDArray[np.float32]) -> None:
        value = row @ self._weights if self._weights.size else row / max(float(np.linalg.norm(row)), 1e-12)
        self._rows[self._filled] = value
        self._filled += 1
        if self._filled == len(self._rows):
            self.outcome = self._rows[0] if self._is_one else self._rows


class Decoded(Output):
    """The output of one sequence, which begins with a prompt."""

    def __init__(self, prompt: Prompt, adapter: Adapter | None) -> None:
        super().__init__(prompt.size)
        self.prompt, self.adapter = prompt, adapter
        self.read = -1

    @property
    def sampler(self) -> Sampler | None:
        """For the context to choose the next tokens with."""
        return None

    @property
    def unattended(self) -> int:
        """How many tokens it may choose in a row, without Python."""
        return 1

    @property
    def halts(self) -> bytes:
        """A token that has one of these bytes is the last in that row."""
        return b""

    def progress(self, done: int) -> None:
        """This many of the prompt's cells are filled."""
        if done > self.read:
            self.read, self.has_begun = done, True
            self.events.append(PromptProgress(done, self.prompt_size, self.cached))


class Row(Decoded):
    """Its outcome is the logits after the prompt."""


class Prefilled(Decoded):
    """Its outcome only says that the prompt has been read."""

    def __init__(self, request: Prefill) -> None:
        super().__init__(*request)


class Scores(Decoded):
    def __init__(self, request: ScoreTokens) -> None:
        super().__init__(request.prompt, request.adapter)
        self.continuation = request.continuation
        self.keeps_row = False
        self.last_row: NDArray[np.float32]  # the logits that the last token was scored by, if `keeps_row`
        self._found: list[tuple[float, bool]] = []

    def count(self) -> int:
        return len(self._found)

    def take(self, first: int, scores: list[tuple[float, bool]]) -> None:
        """Record the scores of the continuation's tokens from `first` on."""
        self._found[first:] = scores
        if len(self._found) == len(self.continuation):
            logprobs, greedy = [score for score, _ in self._found], all(best for _, best in self._found)
            self.outcome = Score(self.continuation, logprobs, greedy, self.usage)

"""Has a picture's tiles encoded on the projector's thread, each when its task has come to it."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING

from llamaaddon._core.worker import Job, worker_of
from llamaaddon.engine._loop.scheduler import Task
from llamaaddon.engine._requests import Picture, Span, Tile

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from llamaaddon._core.projector import Tiles


class _Reading:
    """One task's way through one picture."""

    def __init__(self, picture: Picture) -> None:
        self.picture, self.worker = picture, worker_of(picture.projector, persistent=True)
        self.piece = -1
        self.job: Job[NDArray[np.float32]] | None = None
        self._tiles: Tiles | None = None

    def start(self, piece: int, done: threading.Event) -> None:
        self.stop()
        self.piece, self.job = piece, Job(lambda: self._encode(piece), [self.picture.projector])
        self.job.notify = done.set
        self.worker.submit(self.job)

    def stop(self) -> None:
        if self.job is not None:
            self.worker.cancel(self.job)

    def _encode(self, piece: int) -> NDArray[np.float32]:
        self._tiles = self._tiles or self.picture.cut()
        return self.picture.projector.encode(self._tiles, piece)


class Encoding:
    """Holds the pixels of one picture, and the embeddings of one tile, for each task that is reading one."""

    def __init__(self) -> None:
        self._readings: dict[Task, _Reading] = {}
        self._done = threading.Event()

    def is_ready(self, task: Task) -> bool:
        """Whether the task's next item can be evaluated. If not, it is being encoded."""
        if not task.spans:
            return True
        span = task.spans.get(start := task.slot.length)
        if span is None or (tile := span.tile) is None:
            if task in self._readings and start > max(task.spans):
                self.forget(task)
            return True
        if (reading := self._readings.get(task)) is None or reading.picture is not tile.picture:
            self.forget(task)
            reading = self._readings[task] = _Reading(tile.picture)
        if reading.piece != tile.piece:
            reading.start(tile.piece, self._done)
        return reading.job is not None and reading.job.finished

    def rows(self, task: Task, span: Span, tile: Tile) -> NDArray[np.float32]:
        """Once it `is_ready`. Raises what encoding raised."""
        job, first = self._readings[task].job, tile.layout.first
        assert job is not None
        return job.outcome()[first : first + span.cells]

    def wait(self) -> None:
        """Briefly, so that new requests and cancels are noticed."""
        self._done.wait(0.005)
        self._done.clear()

    def forget(self, task: Task) -> None:
        if reading := self._readings.pop(task, None):
            reading.stop()

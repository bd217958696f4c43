"""Turns an image into its part of a prompt: tokens, and spans whose embeddings are yet to be made."""

from __future__ import annotations

import hashlib
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from llamaaddon._core.projector import Projector, Tiles
from llamaaddon._host.cancellation import stop_if_cancelled
from llamaaddon.engine._input import pixels
from llamaaddon.engine._input.chat.images import Image
from llamaaddon.engine._input.requests import Item, Span, Tile
from llamaaddon.types import _Layout, _Piece

_SPAN = 256  # cells in a step, where a tile may be split; streams wait for each
_REMEMBERED = 1024
_SHRINKING = 0.95


class _Plan(NamedTuple):
    digest: bytes  # of the pixels
    size: tuple[int, int]  # at which the projector gets them
    pieces: list[_Piece]


@dataclass(eq=False)
class Picture:
    """It holds the image as it was given, so a request that waits holds no pixels of its own."""

    projector: Projector
    image: Image
    size: tuple[int, int]

    def cut(self) -> Tiles:
        """Blocks."""
        return self.projector.cut(*self.size, pixels.decoded(self.image).resize(self.size).tobytes())


class Pictures:
    """Any thread may call it."""

    def __init__(self, load: Callable[[], Projector | str], most_tokens: int | None, batch: int) -> None:
        """`load` gives the projector, or the reason why there is none."""
        self._load, self._most_tokens, self._batch = load, most_tokens, batch
        self._lock = threading.Lock()
        self._projector: Projector | str | None = None
        self._plans: dict[
            bytes, _Plan
        ] = {}  # by the digest of a file, which each turn of a chat brings again

    def projector(self) -> Projector:
        """Finds and loads it, the first time."""
        while not self._lock.acquire(timeout=0.02):
            stop_if_cancelled()
        try:
            if self._projector is None:
                self._projector = self._load()
        finally:
            self._lock.release()
        if isinstance(self._projector, str):
            raise ValueError(self._projector)
        return self._projector

    def items(self, given: Image) -> list[Item]:
        stop_if_cancelled()
        image, projector = pixels.read(given), self.projector()
        digest, size, pieces = self._remembered(projector, image)
        picture, items = Picture(projector, image, size), list[Item]()
        for index, piece in enumerate(pieces):
            items += piece.tokens
            step = piece.cells if piece.is_whole else _SPAN
            for first in range(0, piece.cells, step):
                cells = min(step, piece.cells - first)
                # On a grid, the position moves on only after the last cell.
                positions = piece.positions * (first + cells == piece.cells) if piece.columns else cells
                tile = Tile(picture, index, _Layout(piece.columns, first, piece.is_whole))
                items.append(Span((digest, index, first), cells, positions, tile=tile))
        return items

    def _remembered(self, projector: Projector, image: Image) -> _Plan:
        if not isinstance(image.source, bytes):
            return self._plan(projector, image)
        if (plan := self._plans.get(key := hashlib.sha256(image.source).digest())) is None:
            if len(self._plans) >= _REMEMBERED:
                self._plans.clear()
            plan = self._plans[key] = self._plan(projector, image)
        return plan

    def _plan(self, projector: Projector, image: Image) -> _Plan:
        pixels.require_pillow()
        decoded = pixels.decoded(image)
        digest = hashlib.sha256(repr(decoded.size).encode())
        digest.update(decoded.tobytes())
        size, pieces = self._fitted(projector, decoded.width, decoded.height, image.name)
        if (cells := max(piece.cells * piece.is_whole for piece in pieces)) > self._batch:
            raise ValueError(
                f"this model reads the {cells} tokens of {image.name} in one pass, and a pass takes "
                f"{self._batch}: lower image_tokens"
            )
        return _Plan(digest.digest(), size, pieces)

    def _fitted(
        self, projector: Projector, width: int, height: int, name: str
    ) -> tuple[tuple[int, int], list[_Piece]]:
        """mtmd's own cap is rough, so the picture shrinks until its tiles are within ours."""
        scale, counts = 1.0, list[int]()
        while max(size := (max(round(width * scale), 1), max(round(height * scale), 1))) > 8 or not counts:
            stop_if_cancelled()
            pieces = projector.cut(*size).pieces()
            counts.append(sum(piece.cells for piece in pieces))
            if self._most_tokens is None or counts[-1] <= self._most_tokens:
                return size, pieces
            scale *= _SHRINKING
        raise ValueError(
            f"image_tokens is {self._most_tokens}, but this model needs at least {min(counts)} for {name}"
        )

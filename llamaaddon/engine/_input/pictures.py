"""Turns an image into its part of a prompt: tokens, and spans whose embeddings are yet to be made."""

from __future__ import annotations

import hashlib
import itertools
import math
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

from llamaaddon._chat import Image
from llamaaddon._core.projector import Projector, Tiling
from llamaaddon._host.cancellation import stop_if_cancelled
from llamaaddon.engine._input import pixels
from llamaaddon.engine._requests import Item, Picture, Span, Tile
from llamaaddon.types import _Layout, _Piece

_SPAN = 256  # cells in a step, where a tile may be split; streams wait for each
_REMEMBERED = 1024
_SHRINKING = 0.95
_SMALLEST = 16  # pixels along the longer side

_Fit: TypeAlias = tuple[tuple[int, int], list[_Piece]]  # a size, and what the projector makes of it


class _Plan(NamedTuple):
    digest: bytes  # of the pixels
    size: tuple[int, int]  # at which the projector gets them
    pieces: list[_Piece]


class Pictures:
    """Any thread may call it."""

    def __init__(self, load: Callable[[], Projector | str], most_tokens: int | None, batch: int) -> None:
        """`load` gives the projector, or the reason why there is none."""
        self._load, self._most_tokens, self._batch = load, most_tokens, batch
        self._lock = threading.Lock()
        self._projector: Projector | str | None = None
        self._plans: dict[bytes, _Plan] = {}  # by the digest of a file, which each turn brings again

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

    def size(self, given: Image) -> int:
        """About how much of the context it takes. No pixel is decoded."""
        image = pixels.read(given)
        _, pieces = self._fitted(self.projector(), *pixels.size_of(image), image.name)
        return sum(piece.cells + len(piece.tokens) for piece in pieces)

    def items(self, given: Image, number: int) -> list[Item]:
        """`number` is how many pictures come before it in the prompt."""
        stop_if_cancelled()
        image, projector = pixels.read(given), self.projector()
        digest, size, pieces = self._remembered(projector, image)
        picture = Picture(projector, lambda: projector.cut(*size, pixels.resized(image, size)))
        items: list[Item] = []
        for index, piece in enumerate(pieces):
            items += piece.tokens if index else projector.numbered(piece.tokens, number)
            step = piece.cells if piece.is_whole and piece.cells else _SPAN
            for first in range(0, piece.cells, step):
                cells = min(step, piece.cells - first)
                # On a grid, the position moves on only after the last cell.
                positions = piece.positions * (first + cells == piece.cells) if piece.columns else cells
                tile = Tile(picture, index, _Layout(piece.columns, first, piece.is_whole))
                items.append(
                    Span((digest, size, self._most_tokens, index, first), cells, positions, tile=tile)
                )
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
        decoded = pixels.decoded(image)
        digest = hashlib.sha256(repr(decoded.size).encode())
        digest.update(decoded.tobytes())
        return _Plan(digest.digest(), *self._fitted(projector, decoded.width, decoded.height, image.name))

    def _fitted(self, projector: Projector, width: int, height: int, name: str) -> _Fit:
        """Ever smaller ways to read it are tried, until it is within the cap, and each tile fits a pass."""
        if projector.tiling and self._most_tokens:
            fits = _on_grids(projector, projector.tiling, width, height, self._most_tokens)
        else:
            fits = _shrunk(projector, width, height)
        counts = []
        for size, pieces in fits:
            stop_if_cancelled()
            if max(piece.cells * piece.is_whole for piece in pieces) <= self._batch:
                counts.append(sum(piece.cells for piece in pieces))
                if self._most_tokens is None or counts[-1] <= self._most_tokens:
                    return size, pieces
        if not counts:
            raise ValueError(f"this model reads {name} in one pass, which takes at most {self._batch} tokens")
        raise ValueError(
            f"image_tokens is {self._most_tokens}, but this model needs at least {min(counts)} for {name}"
        )


def _shrunk(projector: Projector, width: int, height: int) -> Iterator[_Fit]:
    """In its own shape. Then along its longer side alone, since mtmd enlarges a strip that is too thin."""
    longer = max(width, height)
    steps = int(math.log(min(_SMALLEST / longer, 1), _SHRINKING)) + 1
    for keeps_shape, step in itertools.product((True, False), range(steps)):
        along = round(longer * _SHRINKING**step)
        columns, rows = (
            max(round(side * along / longer), 1) if keeps_shape else min(side, along)
            for side in (width, height)
        )
        yield (columns, rows), projector.cut(columns, rows).pieces()


def _on_grids(projector: Projector, tiling: Tiling, width: int, height: int, most: int) -> Iterator[_Fit]:
    """As transformers reads it with ever smaller values of `longest_edge`. Only its shape decides a grid."""
    side, longer = tiling.side, max(width, height)
    for along in range(min(math.ceil((tiling.longest or longer) / side), most // tiling.cells), 1, -1):
        columns, rows = (math.ceil(along * each / longer) for each in (width, height))
        if (columns * rows + 1) * tiling.cells <= most:
            yield (size := (columns * side, rows * side)), projector.cut(*size).pieces()
    # The overview alone, without the line break that parts it from the tiles. The pieces keep their indexes.
    *tiles, opening, overview, closing = projector.cut(side, side).pieces()
    skipped = [piece._replace(tokens=[], cells=0, positions=0) for piece in tiles]
    yield (side, side), [*skipped, opening._replace(tokens=opening.tokens[-2:]), overview, closing]

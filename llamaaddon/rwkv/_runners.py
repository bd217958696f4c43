"""The two ways to evaluate a model: in a context of llama.cpp's, or on a graph of our own."""

from __future__ import annotations

import itertools
import math
import operator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llamaaddon._core.context import Context, Part
from llamaaddon._core.model import Model
from llamaaddon._core.rwkv_network import RwkvNetwork
from llamaaddon.rwkv.state import CellFormat, copy_into

Floats = NDArray[np.float32]

_BATCH_SIZE = 512
_GRAPH_BATCH_SIZE = 128
# Positions mean nothing to RWKV, but llama.cpp counts them. Restoring a state starts the count again.
_LAST_POSITION = 1 << 20
_NO_EXPONENT = -1e30  # of version 4's empty sums


class ContextRunner:
    def __init__(self, model: Model, layers: int, head_size: int, threads: int | None) -> None:
        self.layers, self.width, self.head_size = layers, model.getEmbeddingVectorSize(), head_size
        self.vocabulary = model.getVocabularySize()
        self._context = Context(model, contextSize=_BATCH_SIZE, batchSize=_BATCH_SIZE, threads=threads)
        self._context.create()
        self.resource = self._context
        self._evaluate([0], every_row=False)
        self._format = CellFormat(self._context.get_state(0), layers, self.width, head_size)
        self._held: list[Floats] = []  # read-only arrays that equal what the context holds

    def run(self, tokens: list[int], state: list[Any] | None, every_row: bool) -> tuple[Floats, list[Floats]]:
        """The logits, and the next state as read-only arrays. None is the empty state."""
        held, self._held = self._held, []
        if state is None:
            self._context.disposeSequence(0)
        elif not _same_objects(state, held) or self.position() > _LAST_POSITION:
            self._context.set_state(0, self._format.pack(state))
        logits = self._evaluate(tokens, every_row)
        self._held = self._format.unpack(self._context.get_state(0))
        return logits, self._held

    def position(self) -> int:
        return self._context.getSequenceKvCacheMaxPosition(0) + 1

    def _evaluate(self, tokens: list[int], every_row: bool) -> Floats:
        rows = np.empty((len(tokens) if every_row else 0, self.vocabulary), np.float32)
        for start in range(0, len(tokens), _BATCH_SIZE):
            chunk = tokens[start : start + _BATCH_SIZE]
            self._context.evaluate([Part(0, self.position(), chunk, len(chunk) if every_row else 1)])
            for index in range(len(chunk)) if every_row else ():
                rows[start + index] = self._context.getLogits(index)
        return rows if every_row else self._context.getLogits()


class GraphRunner:
    def __init__(self, model: Model, version: str, threads: int | None) -> None:
        self._network = network = RwkvNetwork(model, version, threads)
        self.layers, self.width, self.head_size = network.layers, network.width, network.head_size
        self.vocabulary = network.vocabulary
        self.resource = network
        self._has_sums = version == "4"
        vector, matrices = (self.width,), (self.width // self.head_size, self.head_size, self.head_size)
        self._shapes = ([vector] * 5 if self._has_sums else [vector, matrices, vector]) * self.layers
        self._bounds = [0, *itertools.accumulate(map(math.prod, self._shapes))]

    def run(self, tokens: list[int], state: list[Any] | None, every_row: bool) -> tuple[Floats, list[Floats]]:
        """As `ContextRunner.run`."""
        values = np.zeros(self._bounds[-1], np.float32)
        if state is not None:
            copy_into(self._split(values), state)
        elif self._has_sums:
            values.reshape(self.layers, 5, self.width)[:, 3] = _NO_EXPONENT
        logits = np.empty((len(tokens) if every_row else 1, self.vocabulary), np.float32)
        for start in range(0, len(tokens), _GRAPH_BATCH_SIZE):
            end = start + _GRAPH_BATCH_SIZE
            rows = logits[start:end] if every_row else logits[: int(end >= len(tokens))]
            self._network.advance(tokens[start:end], values, rows)
        values.flags.writeable = False
        return logits if every_row else logits[0], self._split(values)

    def _split(self, values: Floats) -> list[Floats]:
        spans = zip(itertools.pairwise(self._bounds), self._shapes, strict=True)
        return [values[start:end].reshape(shape) for (start, end), shape in spans]


def _same_objects(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) > 0 and all(map(operator.is_, first, second))

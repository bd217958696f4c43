"""Fits a sequence's cells to a context that has another number of sequences.

llama.cpp writes each attention cache as the number of its streams, which is one for each sequence unless the
cache is unified, and then a count of cells for each. Only one count is not 0, and the cells follow that one:

    each cell      position, 1, perhaps three more words, sequence
    four words     whether the values are transposed, layers, and two for the rotation
    each layer     type, bytes in a row (64 bits), and a row of keys for each cell
    each layer     the same for values, if there are any; or transposed: type, bytes in a value, values in a row

A recurrent state has no streams. Only the empty streams are changed here, and llama.cpp checks the rest.
"""

from __future__ import annotations

import contextlib
import struct
from typing import NamedTuple

_MOST_STREAMS = 256
_PREAMBLE = 12  # bytes before the first cache of DeepSeek 4, which start with a magic number
_CELL_WORDS = (3, 6)


class _Cache(NamedTuple):
    cells: memoryview  # from their count on
    head: memoryview  # everything before the keys and their four words
    end: int


def fitted(cells: memoryview, ours: memoryview) -> bytes | memoryview:
    """`ours` is any state of the target context. What cannot be understood is returned as it is."""
    with contextlib.suppress(struct.error):
        at = 0 if _word(ours, 0) <= _MOST_STREAMS else _PREAMBLE
        old, new = _word(cells, at), _word(ours, at)
        if old != new and 0 < old <= _MOST_STREAMS:
            return b"".join([cells[:at], *_refitted(cells[at:], old, new)])
    return cells


def _refitted(data: memoryview, old: int, new: int) -> list[bytes | memoryview]:
    opening, empty = struct.pack(f"=I{4 * new - 4}x", new), struct.pack(f"=I{4 * old}x", old)
    parts: list[bytes | memoryview] = []
    first = _cache(data, old)
    while not first and data[: len(empty)] == empty:
        parts, data = [*parts, opening, bytes(4)], data[len(empty) :]
    while cache := _cache(data, old):
        parts, data = [*parts, opening, cache.cells], data[cache.end :]
    # After a recurrent state there may be an index, which has the same cells as the first cache.
    at = bytes(data).rfind(first.head if first else empty)
    if first and at >= 0 and (cache := _cache(data[at:], old)):
        return [*parts, data[:at], opening, cache.cells, data[at + cache.end :]]
    return [*parts, data]


def _cache(data: memoryview, streams: int) -> _Cache | None:
    """The cache that `data` starts with, unless that is empty."""
    with contextlib.suppress(struct.error):
        found, *counts = struct.unpack_from(f"={1 + streams}I", data)
        stream, count = next((pair for pair in enumerate(counts) if pair[1]), (0, 0))
        start = 4 + 4 * stream
        for words in _CELL_WORDS if count and found == streams else ():
            keys = start + 4 + 4 * words * count
            if keys < len(data) and set(data[start + 4 : keys].cast("I")[1::words]) == {1}:
                if end := _end_of_layers(data, keys, count):
                    return _Cache(data[start:end], data[:keys], end + 4 * (streams - 1 - stream))
    return None


def _end_of_layers(data: memoryview, at: int, count: int) -> int | None:
    transposed, layers = struct.unpack_from("=II", data, at)
    keys_end = _end_of_rows(data, at + 16, layers, count, False) if transposed <= 1 else None
    return keys_end and (_end_of_rows(data, keys_end, layers, count, transposed) or keys_end)


def _end_of_rows(data: memoryview, at: int, layers: int, count: int, transposed: bool) -> int | None:
    """None unless these are the keys, or the values, of that many layers."""
    kind = data[at : at + 4]
    for _ in range(layers):
        if at + 12 > len(data) or data[at : at + 4] != kind:
            return None
        size, width = struct.unpack_from("=II", data, at + 4)
        row = size * width if transposed else struct.unpack_from("=Q", data, at + 4)[0]
        at += 12 + count * row
        if not row or at > len(data):
            return None
    return at


def _word(data: memoryview, at: int) -> int:
    return int(struct.unpack_from("=I", data, at)[0])

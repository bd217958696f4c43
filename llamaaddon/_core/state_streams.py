"""Fits a sequence's cells to a context that has another number of sequences.

llama.cpp writes each attention cache as the number of its streams, which is one for each sequence unless the
cache is unified, and then a count of cells for each. Only one count is not 0, and the cells follow that one:

    each cell     position, 1, perhaps three more words, sequence
    four words    whether the values are transposed, layers, and two for the rotation
    each layer    type, bytes in a row (64 bits), and a row of keys for each cell
    each layer    the same for values, if it has any; or transposed: type, bytes in a value, values in a row

A recurrent state has no streams, and starts with 1, its position, 0, 0. Only the empty streams are changed
here, and llama.cpp checks the rest.
"""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Iterator
from typing import NamedTuple

_MOST_STREAMS, _MOST_CACHES, _MOST_LAYERS = 256, 8, 4096
_PREAMBLE = 12  # bytes before the first cache of DeepSeek 4, which start with a magic number
_CELL_WORDS = (3, 6)


class _Keys(NamedTuple):
    """A cache, as far as the end of its keys. The first three are offsets."""

    count_at: int
    cells_end: int
    end: int
    cells: int
    last_position: int
    layers: int
    is_transposed: bool
    tail: bytes  # the counts of the later streams


def fitted(cells: memoryview, ours: memoryview) -> bytes | memoryview:
    """`ours` is any state of the target context. What cannot be understood is returned as it is."""
    with contextlib.suppress(struct.error):
        at = 0 if struct.unpack_from("=I", ours)[0] <= _MOST_STREAMS else _PREAMBLE
        [old], [new] = struct.unpack_from("=I", cells, at), struct.unpack_from("=I", ours, at)
        if old != new and 0 < old <= _MOST_STREAMS:
            return b"".join([cells[:at], *_refitted(cells[at:], old, new)])
    return cells


def _refitted(data: memoryview, old: int, new: int) -> Iterator[bytes | memoryview]:
    opening, empty = struct.pack(f"=I{4 * new - 4}x", new), struct.pack(f"=I{4 * old}x", old)
    first = _keys(data, old)
    head = data[: first.cells_end] if first else empty
    for _ in range(_MOST_CACHES):
        # After a recurrent state there may be an index, which has the same cells as the first cache.
        if not (_keys(data, old) if first else data[: len(empty)] == empty):
            at = bytes(data).rfind(head)
            if at < 0 or not (first or data[at:] == empty):
                break
            yield data[:at]
            data = data[at:]
        if keys := _keys(data, old):
            end = _end_of_values(data, keys, old)
            yield from (opening, data[keys.count_at : end])
            data = data[end + len(keys.tail) :]
        else:
            yield from (opening, bytes(4))
            data = data[len(empty) :]
    yield data


def _keys(data: memoryview, streams: int) -> _Keys | None:
    """Of the cache that `data` starts with, unless that is empty."""
    with contextlib.suppress(struct.error):
        found, *counts = struct.unpack_from(f"={1 + streams}I", data)
        stream, count = next((pair for pair in enumerate(counts) if pair[1]), (0, 0))
        start, tail = 4 + 4 * stream, bytes(4 * (streams - 1 - stream))
        for size in _CELL_WORDS if count and found == streams else ():
            transposed, layers = struct.unpack_from("=II", data, at := start + 4 + 4 * size * count)
            words = data[start + 4 : at].cast("I")
            is_plausible = transposed <= 1 and set(words[1::size]) == {1}
            if is_plausible and (end := _end_of_layers(data, at + 16, layers, count, False)):
                return _Keys(start, at, end, count, max(words[::size]), layers, bool(transposed), tail)
    return None


def _end_of_values(data: memoryview, keys: _Keys, streams: int) -> int:
    """Nothing says whether there are any, so it looks at what follows the keys."""
    rest, recurrent = data[keys.end + len(keys.tail) :], struct.pack("=II8x", 1, keys.last_position)
    if data[keys.end :][: len(keys.tail)] == keys.tail and (rest[:16] == recurrent or _keys(rest, streams)):
        return keys.end
    return _end_of_layers(data, keys.end, keys.layers, keys.cells, keys.is_transposed) or keys.end


def _end_of_layers(data: memoryview, at: int, layers: int, cells: int, is_transposed: bool) -> int | None:
    """None unless these are the keys, or the values, of that many layers."""
    kind = data[at : at + 4]
    for _ in range(min(layers, _MOST_LAYERS)):
        if at + 12 > len(data) or data[at : at + 4] != kind:
            return None
        size, width = struct.unpack_from("=II", data, at + 4)
        row = size * width if is_transposed else struct.unpack_from("=Q", data, at + 4)[0]
        at += 12 + cells * row
        if not row or at > len(data):
            return None
    return at

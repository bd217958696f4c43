"""Sets of characters, as sorted runs of code points that include both ends."""

from __future__ import annotations

import ctypes
import functools
import itertools
import json
import re
import struct
import sys
from collections.abc import Iterable, Iterator
from typing import TypeAlias

from llamaaddon._grammars.guidance_library import RefusalError
from llamaaddon._grammars.guidance_vocabulary import bytes_vocabulary
from llamaaddon._host.cancellation import stop_if_cancelled

Runs: TypeAlias = list[tuple[int, int]]

SURROGATES = (0xD800, 0xDFFF)
_BLOCK = 0x8000  # code points scanned at a time, so that other threads get their turn
_LAST_CASED = 0x1FFFF


def merged(runs: Iterable[tuple[int, int]]) -> Runs:
    result: Runs = []
    for low, high in sorted(runs):
        if result and low <= result[-1][1] + 1:
            result[-1] = (result[-1][0], max(high, result[-1][1]))
        else:
            result.append((low, high))
    return result


def others(runs: Iterable[tuple[int, int]]) -> Runs:
    """Every character that UTF-8 can hold, but these."""
    taken = [(-1, -1), *merged([*runs, SURROGATES]), (sys.maxunicode + 1, 0)]
    return [(end + 1, start - 1) for (_, end), (start, _) in itertools.pairwise(taken) if end + 1 < start]


def written(runs: Iterable[tuple[int, int]]) -> str:
    """The inside of a character class, which Python and llguidance read alike."""
    return "".join(escaped(low) if low == high else f"{escaped(low)}-{escaped(high)}" for low, high in runs)


def escaped(point: int) -> str:
    character = chr(point)
    if character.isalnum():
        return character
    return rf"\x{point:02x}" if point < 0x100 else rf"\U{point:08x}"


def in_any_case(runs: Runs, flags: int) -> Runs:
    """The characters, and those that Python takes for them when it ignores case."""
    if all(low == high and not _is_cased(chr(low)) for low, high in runs):
        return runs
    found = re.findall(f"[{written(runs)}]", _cased(), flags & re.ASCII | re.IGNORECASE)
    return merged([*runs, *((ord(character), ord(character)) for character in found)])


def _is_cased(character: str) -> bool:
    return not character.lower() == character == character.upper()


@functools.cache
def _cased() -> str:
    return "".join(filter(_is_cased, map(chr, range(_LAST_CASED + 1))))


@functools.cache
def matched_by(source: str, flags: int) -> Runs:
    """What one of Python's character classes matches."""
    runs = (run for block in _blocks() for run in re.findall(f"{source}+", block, flags))
    return merged((ord(run[0]), ord(run[-1])) for run in runs)


@functools.cache
def _blocks() -> list[str]:
    edges = sorted({*range(0, sys.maxunicode + 2, _BLOCK), SURROGATES[0], SURROGATES[1] + 1})
    return [
        struct.pack(f"<{end - start}I", *range(start, end)).decode("utf-32-le")
        for start, end in itertools.pairwise(edges)
        if start != SURROGATES[0]
    ]


@functools.lru_cache(256)
def with_property(name: str) -> Runs:
    """The characters of `\\p{name}`. Python has no table of scripts, so this walks llguidance's automaton."""
    mask = ctypes.create_string_buffer(bytes_vocabulary().mask_size)

    def walk(start: bytes) -> Iterator[int]:
        stop_if_cancelled()
        parser.fill(ctypes.addressof(mask), len(mask))
        bits = int.from_bytes(mask.raw, "little")
        for byte in range(0x80, 0xC0) if start else range(0xF5):
            if bits >> byte & 1:
                data = start + bytes([byte])
                if len(data) == 1 + (data[0] >= 0xC0) + (data[0] >= 0xE0) + (data[0] >= 0xF0):
                    yield ord(data.decode())
                else:
                    parser.consume([byte])
                    yield from walk(data)
                    parser.take_back()

    try:
        grammar = {"grammars": [{"lark_grammar": rf"start: /\p{{{name}}}/"}]}
        parser = bytes_vocabulary().start(json.dumps(grammar).encode())
        return merged((point, point) for point in walk(b""))
    except RefusalError:
        raise ValueError(rf"\p{{{name}}} is not a Unicode property") from None

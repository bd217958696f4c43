"""Rewrites a Python regular expression for llguidance, whose dialect reads the same text differently.

Python's own parser reads the pattern, and every character class is written out as plain ranges.
"""

from __future__ import annotations

import functools
import importlib
import itertools
import re
import struct
import sys
from typing import Any

from llamaaddon.errors import GrammarError

_UNSUPPORTED = {
    "ASSERT": "a lookahead or lookbehind",
    "ASSERT_NOT": "a lookahead or lookbehind",
    "FAILURE": "a lookahead or lookbehind",
    "GROUPREF": "a backreference",
    "GROUPREF_EXISTS": "a conditional group",
    "ATOMIC_GROUP": "an atomic group",
    "POSSESSIVE_REPEAT": "a possessive quantifier",
}
_CATEGORIES = {
    "CATEGORY_DIGIT": r"\d",
    "CATEGORY_NOT_DIGIT": r"\D",
    "CATEGORY_SPACE": r"\s",
    "CATEGORY_NOT_SPACE": r"\S",
    "CATEGORY_WORD": r"\w",
    "CATEGORY_NOT_WORD": r"\W",
}
_ASKS_FOR_UNICODE = re.compile(r"\(\?[a-zA-Z]*u[a-zA-Z]*\)")
_SURROGATES = range(0xD800, 0xE000)
_BLOCK = 0x8000  # code points scanned at a time, so that other threads get their turn


def parse(pattern: str) -> tuple[Any, int]:
    """The nodes and the flags, from a parser that is private to Python."""
    parsed = importlib.import_module("re._parser" if sys.version_info >= (3, 11) else "sre_parse").parse(
        pattern
    )
    return parsed, parsed.state.flags


def translate(pattern: str, *, anchored: bool) -> str:
    """The pattern in llguidance's dialect. If `anchored`, it is for a whole text, and ^ and $ are dropped."""
    try:
        parsed, flags = parse(pattern)
        flags &= ~(0 if _ASKS_FOR_UNICODE.match(pattern) else re.UNICODE)
        return _sequence(parsed, flags, anchored, first=True, last=True)
    except (re.error, OverflowError, ValueError) as error:
        raise GrammarError(f"cannot use the pattern {pattern[:200]!r}: {error}") from None
    except RecursionError:
        raise GrammarError(f"cannot use the pattern {pattern[:200]!r}: it is nested too deeply") from None


def _sequence(nodes: Any, flags: int, anchored: bool, first: bool, last: bool) -> str:
    """`first` and `last` say that no text can come before, or after, these nodes."""
    readers = [index for index, (kind, _) in enumerate(nodes) if kind.name != "AT"] or [len(nodes), -1]
    return "".join(
        _node(kind.name, value, flags, anchored, first and index <= readers[0], last and index >= readers[-1])
        for index, (kind, value) in enumerate(nodes)
    )


def _node(kind: str, value: Any, flags: int, anchored: bool, first: bool, last: bool) -> str:
    if kind == "BRANCH":
        return f"(?:{'|'.join(_sequence(nodes, flags, anchored, first, last) for nodes in value[1])})"
    if kind == "SUBPATTERN":
        _, added, removed, nodes = value
        removed |= re.ASCII | re.UNICODE if added & (re.ASCII | re.UNICODE) else 0
        return f"(?:{_sequence(nodes, flags & ~removed | added, anchored, first, last)})"
    if kind in ("MAX_REPEAT", "MIN_REPEAT"):
        least, most, nodes = value
        once = _sequence(nodes, flags, anchored, first and most <= 1, last and most <= 1)
        return f"(?:{once}){{{least},{'' if repr(most) == 'MAXREPEAT' else most}}}"
    if kind == "AT":
        if "BOUNDARY" in value.name:
            raise ValueError(r"a word boundary (\b or \B) is not supported")
        begins = "BEGINNING" in value.name
        if not (first if begins else last):
            raise ValueError("an anchor (^ or $) is supported only at the start or the end")
        return "" if anchored else "^" if begins else "$"
    if kind == "ANY":
        return "(?s:.)" if flags & re.DOTALL else r"[^\n]"
    if kind in ("LITERAL", "NOT_LITERAL"):
        return _characters([("NEGATE", None)] * (kind != "LITERAL") + [("LITERAL", value)], flags)
    if kind == "IN":
        return _characters([(member.name, operand) for member, operand in value], flags)
    raise ValueError(f"{_UNSUPPORTED.get(kind, kind)} is not supported")


def _characters(members: list[tuple[str, Any]], flags: int) -> str:
    source, plain = "", not flags & re.IGNORECASE
    for kind, value in members:
        if kind == "NEGATE":
            source += "^"
        elif kind == "CATEGORY":
            source, plain = source + _CATEGORIES[value.name], False
        else:
            low, high = value if kind == "RANGE" else (value, value)
            source += _span(low, high)
            plain = plain and low not in _SURROGATES and high not in _SURROGATES
    if plain:
        return f"[{source}]"
    # What both the ASCII and the Unicode reading allow is valid under either, and is what people expect.
    narrow = not flags & re.UNICODE and any(kind == "CATEGORY" for kind, _ in members)
    return _written_out(f"[{source}]+", flags & (re.IGNORECASE | re.ASCII), narrow)


def _span(low: int, high: int) -> str:
    """Part of a character class, spelled so that both dialects read it alike."""
    return rf"\U{low:08x}" if low == high else rf"\U{low:08x}-\U{high:08x}"


@functools.lru_cache(maxsize=1024)
def _written_out(source: str, flags: int, narrow: bool) -> str:
    wide, ascii_only = re.compile(source, flags), re.compile(source, flags | re.ASCII)
    spans: list[list[int]] = []
    for block in _blocks():
        runs = wide.findall(block)
        if narrow:
            runs = [part for run in runs for part in ascii_only.findall(run)]
        for run in runs:
            low, high = ord(run[0]), ord(run[-1])
            if spans and spans[-1][1] == low - 1:
                low = spans.pop()[0]
            spans.append([low, high])
    return f"[{''.join(_span(*span) for span in spans)}]" if spans else r"[^\x00-\U0010ffff]"


@functools.cache
def _blocks() -> list[str]:
    """Every character that UTF-8 can hold, in runs of consecutive code points."""
    edges = sorted({*range(0, sys.maxunicode + 2, _BLOCK), _SURROGATES.start, _SURROGATES.stop})
    return [
        struct.pack(f"<{end - start}I", *range(start, end)).decode("utf-32-le")
        for start, end in itertools.pairwise(edges)
        if start not in _SURROGATES
    ]

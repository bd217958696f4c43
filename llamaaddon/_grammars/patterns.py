"""Rewrites a Python regular expression for llguidance, whose dialect reads the same text differently.

Python's own parser reads the pattern, and every character class is written out as plain ranges.
"""

from __future__ import annotations

import functools
import importlib
import re
import sys
from typing import Any, Literal, NamedTuple, TypeAlias

from llamaaddon._grammars import code_points, ecma
from llamaaddon._grammars.code_points import others, written
from llamaaddon._host.cancellation import stop_if_cancelled
from llamaaddon.errors import GrammarError

MAX_CHARACTERS = 250_000
MAX_NESTING = 100
MAX_OPTIONAL_RUN = 500  # optional items in a row; llguidance's time is cubic in them
MAX_SHORTEST = 100_000  # characters in the shortest match; llguidance works out forced text all at once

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
_SURROGATE = re.compile("[\ud800-\udfff]")
_PLAIN = ("LITERAL", "RANGE")
_TOO_DEEP = f"it is nested too deeply, past the limit of {MAX_NESTING} groups, alternatives and repetitions"

Dialect: TypeAlias = Literal["python", "ecma", "pydantic"]


class Translation(NamedTuple):
    text: str
    shortest: int  # characters in the shortest match


class UnsupportedError(GrammarError):
    """A valid pattern that llguidance has no way to enforce."""


def parse(pattern: str) -> tuple[Any, int]:
    """The nodes and the flags, from a parser that is private to Python."""
    parsed = importlib.import_module("re._parser" if sys.version_info >= (3, 11) else "sre_parse").parse(
        pattern
    )
    return parsed, parsed.state.flags


@functools.lru_cache(256)
def translate(pattern: str, *, anchored: bool, dialect: Dialect = "python") -> Translation:
    """The pattern in llguidance's dialect. If `anchored`, it is for a whole text, and ^ and $ are dropped.

    "pydantic" is ECMA-262, but its shorthand classes keep to what ASCII and Unicode agree on.
    """
    try:
        if len(pattern) > MAX_CHARACTERS:
            raise ValueError(f"it is longer than the limit of {MAX_CHARACTERS} characters")
        if found := _SURROGATE.search(pattern):
            raise ValueError(f"it holds a lone surrogate at position {found.start()}")
        parsed, flags = parse(pattern if dialect == "python" else ecma.to_python(pattern, dialect != "ecma"))
        flags &= ~(0 if _ASKS_FOR_UNICODE.match(pattern) else re.UNICODE)
        text = _Writer(anchored).sequence(parsed, flags, first=True, last=True, depth=0)
        return Translation(text, parsed.getwidth()[0])
    except UnsupportedError as error:
        raise UnsupportedError(f"cannot use the pattern {pattern[:200]!r}: {error}") from None
    except GrammarError:
        raise
    except (re.error, OverflowError, ValueError) as error:
        # A position in the rewritten pattern would mislead.
        reason = error.msg if isinstance(error, re.error) and dialect != "python" else error
        raise GrammarError(f"cannot use the pattern {pattern[:200]!r}: {reason}") from None
    except RecursionError:
        raise GrammarError(f"cannot use the pattern {pattern[:200]!r}: {_TOO_DEEP}") from None


class _Writer:
    def __init__(self, anchored: bool) -> None:
        self.anchored = anchored
        self.size = self.optionals = 0

    def sequence(self, nodes: Any, flags: int, first: bool, last: bool, depth: int) -> str:
        """`first` and `last` say that no text can come before, or after, these nodes."""
        if depth > MAX_NESTING:
            raise ValueError(_TOO_DEEP)
        if nodes.getwidth()[0] > MAX_SHORTEST:
            raise ValueError(f"it demands a text longer than the limit of {MAX_SHORTEST} characters")
        readers = [index for index, (kind, _) in enumerate(nodes) if kind.name != "AT"] or [len(nodes), -1]
        parts, run_start = [], self.optionals
        for at, (kind, value) in enumerate(nodes):
            edges = first and at <= readers[0], last and at >= readers[-1]
            parts.append(self.node(kind.name, value, flags, *edges, depth + 1))
            if kind.name == "LITERAL" or nodes[at : at + 1].getwidth()[0]:
                self.optionals = run_start
            elif kind.name != "SUBPATTERN":
                self.optionals += 1
            if self.optionals - run_start > MAX_OPTIONAL_RUN:
                raise ValueError(f"it has more optional items in a row than the limit of {MAX_OPTIONAL_RUN}")
        return "".join(parts)

    def node(self, kind: str, value: Any, flags: int, first: bool, last: bool, depth: int) -> str:
        if kind == "BRANCH":
            return f"(?:{'|'.join(self.sequence(nodes, flags, first, last, depth) for nodes in value[1])})"
        if kind == "SUBPATTERN":
            _, added, removed, nodes = value
            removed |= re.ASCII | re.UNICODE if added & (re.ASCII | re.UNICODE) else 0
            return f"(?:{self.sequence(nodes, flags & ~removed | added, first, last, depth)})"
        if kind in ("MAX_REPEAT", "MIN_REPEAT"):
            least, most, nodes = value
            once = self.sequence(nodes, flags, first and most <= 1, last and most <= 1, depth)
            return f"(?:{once}){{{least},{'' if repr(most) == 'MAXREPEAT' else most}}}"
        if kind == "AT":
            if "BOUNDARY" in value.name:
                raise UnsupportedError(r"a word boundary (\b or \B) is not supported")
            begins = "BEGINNING" in value.name
            if not (first if begins else last):
                raise UnsupportedError("an anchor (^ or $) is supported only at the start or the end")
            return "" if self.anchored else "^" if begins else "$"
        if kind == "ANY":
            return "(?s:.)" if flags & re.DOTALL else r"[^\n]"
        if kind in ("LITERAL", "NOT_LITERAL"):
            return self.characters((("NEGATE", None),) * (kind != "LITERAL") + (("LITERAL", value),), flags)
        if kind == "IN":
            return self.characters(tuple((member.name, operand) for member, operand in value), flags)
        raise UnsupportedError(f"{_UNSUPPORTED.get(kind, kind)} is not supported")

    def characters(self, members: tuple[tuple[str, Any], ...], flags: int) -> str:
        stop_if_cancelled()
        text = _written_out(members, flags)
        self.size += len(text)
        if self.size > ecma.MAX_WRITTEN_OUT:
            raise ValueError(ecma.TOO_LONG)
        return text


@functools.lru_cache(maxsize=1024)
def _written_out(members: tuple[tuple[str, Any], ...], flags: int) -> str:
    negated = members[0][0] == "NEGATE"
    runs = [value if kind == "RANGE" else (value, value) for kind, value in members if kind in _PLAIN]
    if flags & re.IGNORECASE:
        runs = code_points.in_any_case(runs, flags)
    if shorthands := "".join(
        sorted({_CATEGORIES[value.name] for kind, value in members if kind == "CATEGORY"})
    ):
        # What both the ASCII and the Unicode reading allow is valid under either, and is what people expect.
        source, case = f"[{'^' * negated}{shorthands}]", flags & re.IGNORECASE
        readings = [flags & (re.ASCII | re.UNICODE)] if flags & (re.ASCII | re.UNICODE) else [re.ASCII, 0]
        refused = [run for one in readings for run in others(code_points.matched_by(source, case | one))]
        runs += refused if negated else others(refused)
    runs = others(runs) if negated else others(others(runs))
    if len(runs) == 1 and runs[0][0] == runs[0][1]:
        return written(runs)
    return f"[{written(runs)}]" if runs else r"[^\x00-\U0010ffff]"

"""Rewrites a regular expression of ECMA-262, the dialect of JSON Schema, in Python's.

What only Python and Rust give a meaning, such as `(?i)`, `(?P<name>` and `\\A`, keeps that meaning.
"""

from __future__ import annotations

import re
from collections.abc import Callable

from llamaaddon._grammars import code_points
from llamaaddon._grammars.code_points import Runs, escaped, others, written
from llamaaddon._host.cancellation import stop_if_cancelled

MAX_WRITTEN_OUT = 2_000_000
TOO_LONG = f"with its classes as ranges, it is longer than the limit of {MAX_WRITTEN_OUT} characters"

_LINE_ENDS = [(0x0A, 0x0A), (0x0D, 0x0D), (0x2028, 0x2029)]
_SHORTHANDS: dict[str, Runs] = {
    "d": [(0x30, 0x39)],
    "w": [(0x30, 0x39), (0x41, 0x5A), (0x5F, 0x5F), (0x61, 0x7A)],
    "s": [(0x09, 0x0D), (0x2000, 0x200A), (0x2028, 0x2029)]
    + [(point, point) for point in (0x20, 0xA0, 0x1680, 0x202F, 0x205F, 0x3000, 0xFEFF)],
}
_CONTROLS = {"b": 8, "t": 9, "n": 10, "v": 11, "f": 12, "r": 13}
_HEX = "[0-9A-Fa-f]"
_ESCAPE = (
    rf"\\(?:[pP]\{{[\w= -]{{1,60}}\}}|[ux]\{{{_HEX}{{1,6}}\}}"
    rf"|u[Dd][89ABab]{_HEX}{{2}}\\u[Dd][C-Fc-f]{_HEX}{{2}}"
    rf"|u{_HEX}{{4}}|U000{_HEX}{{5}}|U0010{_HEX}{{4}}|x{_HEX}{{2}}|c[A-Za-z]|0[0-7]{{0,2}}|.)"
)
_IN_CLASS = re.compile(rf"{_ESCAPE}|.", re.DOTALL)
_PARTS = re.compile(
    rf"\\k<\w+>|{_ESCAPE}|\[(?:\\.|[^\]\\])*\]?|\(\?<(?![=!])|\{{(?!\d+(?:,\d*)?\}})|[.$]", re.DOTALL
)
_FLAGS = re.compile(r"\(\?([aimsux]+)[-:)]")


def to_python(pattern: str, keep_shorthands: bool = False) -> str:
    r"""With `keep_shorthands`, `\d`, `\w` and `\s` are left as they are. Raises `ValueError`."""
    flags = "".join(_FLAGS.findall(pattern))
    keep_shorthands |= "u" in flags
    size = 0

    def member(text: str) -> int | str:
        """A code point, or the inside of a class."""
        letter = text[1:2]
        if letter.lower() in _SHORTHANDS and keep_shorthands:
            return text
        if letter.lower() in _SHORTHANDS or (letter in "pP" and len(text) > 2):
            stop_if_cancelled()
            runs = _SHORTHANDS.get(letter.lower()) or code_points.with_property(text[3:-1])
            return counted(written(others(runs) if letter.isupper() else runs))
        return _code_point(text)

    def counted(text: str) -> str:
        nonlocal size
        if (size := size + len(text)) > MAX_WRITTEN_OUT:
            raise ValueError(TOO_LONG)
        return text

    def part(found: re.Match[str]) -> str:
        text = found[0]
        if text[0] == "[":
            negated = text.startswith("[^")
            if (members := _IN_CLASS.findall(text, 1 + negated))[-1:] != ["]"]:
                raise ValueError(f"the [ at position {found.start()} is never closed")
            if "[:" in text[1:] and text.endswith(":]"):
                raise ValueError("a POSIX class, such as [[:alpha:]], is not supported")
            return _class(members[:-1], member, negated)
        if text.startswith(r"\k<"):
            return f"(?P={text[3:-1]})"
        if text == ".":
            return text if "s" in flags else f"[^{written(_LINE_ENDS)}]"
        if text[0] != "\\" or text[1] in "123456789bBAZz":
            return {"(?<": "(?P<", "{": r"\{", "$": "$" if "m" in flags else r"\Z", r"\z": r"\Z"}.get(
                text, text
            )
        return _class([text], member, False)

    return _PARTS.sub(part, pattern)


def _code_point(text: str) -> int:
    if len(text) <= 2 and text != r"\0":
        if text in (r"\p", r"\P"):
            raise ValueError(r"\p needs a property, as in \p{L}")
        return _CONTROLS.get(text[1:], ord(text[-1]))
    if text[1] == "c":
        return ord(text[2]) % 32
    if text[1] == "0":
        return int(text[1:], 8)
    if len(text) == 12:
        return ord(bytes.fromhex(text.replace(r"\u", "")).decode("utf-16-be"))
    return int(text[2:].strip("{}"), 16)


def _class(texts: list[str], member: Callable[[str], int | str], negated: bool) -> str:
    members, inside, index = list(map(member, texts)), [], 0
    while index < len(members):
        first, _, last = [*members[index : index + 3], "", ""][:3]
        ends = [first, last] if texts[index + 1 : index + 2] == ["-"] and index + 2 < len(texts) else [first]
        # Beside a class, as in [\w-.], the dash is itself.
        dash = "-" if isinstance(first, int) and isinstance(last, int) else r"\-"
        inside.append(dash.join(end if isinstance(end, str) else escaped(end) for end in ends))
        index += 2 * len(ends) - 1
    if not inside:
        return r"[\s\S]" if negated else r"[^\s\S]"
    return f"[{'^' * negated}{''.join(inside)}]"

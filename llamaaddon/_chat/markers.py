"""Tells the markers that a template writes from the same spellings in users' text.

The template's own are tagged before it compiles, so all else is text, whatever carried or formed it. A
template may also put a marker together, as in `'<|' + role + '|>'`: such a one counts if it is still there
when users' text is blurred.
"""

from __future__ import annotations

import itertools
import re
import secrets
import string
from collections.abc import Callable, Iterable

from llamaaddon._chat.values import Change

# Digits pass through any filter unchanged, and users cannot guess these.
_SECRET = f"{secrets.randbelow(10**20):020}"
_TAG = re.compile(rf"{_SECRET}([01])(\d{{6}})")
_DEEPEST = 32  # of the prefix tree in a pattern


def looks_like_marker(spelling: str) -> bool:
    """Other user-defined tokens are runs of white space or punctuation, or words."""
    return bool(re.fullmatch(r"[<\[]\S.+|[^\w\s▁].*\w.*[^\w\s]", spelling, re.DOTALL))


def any_of(spellings: Iterable[str], depth: int = 0) -> str:
    """A pattern for the longest of them. As a prefix tree, it costs no more for thousands than for ten."""
    ordered = sorted(set(spellings), reverse=True)  # a spelling comes before its beginnings
    if len(ordered) < 2 or depth == _DEEPEST:
        return f"(?:{'|'.join(map(re.escape, ordered))})" if ordered else "(?!)"
    branches = [
        re.escape(first) + any_of([spelling[1:] for spelling in group], depth + 1)
        for first, group in itertools.groupby(ordered, lambda spelling: spelling[:1])
    ]
    return f"(?:{'|'.join(branches)})"


class Markers:
    def __init__(self, spellings: Iterable[str]) -> None:
        self._spellings: list[str] = []
        self.add(spellings)

    def add(self, spellings: Iterable[str]) -> None:
        self._spellings += spellings
        self._numbers = {spelling: number for number, spelling in enumerate(self._spellings)}
        self._pattern = re.compile(any_of(self._spellings))
        edges = {spelling[at] for spelling in self._spellings for at in (0, -1)} - {*string.whitespace}
        full, light = _blurring({*string.ascii_letters, *string.punctuation, *edges}), _blurring(edges)
        cores = set(map(_core, self._spellings))
        # The second is for a template that a full blur sends down another path.
        self._blurs: list[Change] = [full, lambda text: (full if _core(text) in cores else light)(text)]

    def tag(self, text: str, is_trusted: bool = True) -> str:
        return self._pattern.sub(lambda found: f"{_SECRET}{is_trusted:d}{self._numbers[found[0]]:06}", text)

    def untag(self, text: str) -> str:
        return _TAG.sub(lambda found: self._spellings[int(found[2])], text)

    def tagged_in(self, text: str) -> list[str]:
        return [self._spellings[int(found[2])] for found in _TAG.finditer(text)]

    def parts(
        self, text: str, render: Callable[[Change], str], sparing: Callable[[Change], Change]
    ) -> list[str]:
        """Text, a marker, text and so on. `render` makes `text` again, with a change to users' text."""
        if self._pattern.search(text):
            text = self._settled(text, render, sparing)
        parts, pieces, end = [], [], 0
        for found in _TAG.finditer(text):
            pieces.append(text[end : found.start()])
            spelling, end = self._spellings[int(found[2])], found.end()
            if found[1] == "1":
                parts += ["".join(pieces), spelling]
                pieces = []
            else:
                pieces.append(spelling)
        return [*parts, "".join(pieces) + text[end:]]

    def _settled(
        self, text: str, render: Callable[[Change], str], sparing: Callable[[Change], Change]
    ) -> str:
        """With tags on the markers that the template put together."""

        def hide(value: str) -> str:
            return self.tag(value, is_trusted=False)

        for blur in map(sparing, self._blurs):
            if (settled := self._vouched(text, render, blur)) is not None:
                return settled
            settled = self._vouched(render(hide), render, lambda value: blur(hide(value)))  # noqa: B023
            if settled is not None:
                return settled
        raise ValueError("this chat template joins users' text into a control token, which cannot stay text")

    def _vouched(self, text: str, render: Callable[[Change], str], blur: Change) -> str | None:
        """None if the blurred prompt is too unlike `text` to tell."""
        if not (spelled := self._pattern.findall(text)):
            return text
        try:
            own = {found.start(): found[0] for found in self._pattern.finditer(render(blur))}
        except ValueError:
            return None
        if [*own.values()] == spelled:
            return self.tag(text)
        if not all(text.startswith(spelling, start) for start, spelling in own.items()):
            return None
        return self._pattern.sub(lambda found: self.tag(found[0], own.get(found.start()) == found[0]), text)


def _core(text: str) -> str:
    return text.strip(string.punctuation + string.whitespace + "｜").lower()


def _blurring(characters: set[str]) -> Change:
    """Each becomes a Yi syllable, which has no case and is in no marker. Tags and JSON's escapes stay."""
    blurred = sorted(characters - {*"\"'\\", *string.digits})
    table = {ord(character): 0xA000 + number % 1000 for number, character in enumerate(blurred)}
    return lambda text: text.translate(table)

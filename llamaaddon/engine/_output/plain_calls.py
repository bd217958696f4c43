"""Reads the calls of a model that has no format of its own, from the JSON list that binds them."""

from __future__ import annotations

import re

from llamaaddon._formats.answer import Call, CallText, as_object, new_id

_HEAD = re.compile(r'[\[,] ?\{"name": "([^"]+)", "arguments": ')
_STEP = re.compile(r'\\.|\\\Z|[{}"]', re.DOTALL)


class PlainCalls:
    def __init__(self) -> None:
        self.calls: list[Call] = []
        self._broken: list[str] = []
        self._between = ""  # since the last call's arguments
        self._open: CallText | None = None
        self._pieces: list[str] = []  # of the open call's arguments
        self._depth, self._is_quoted, self._is_escaped = 0, False, False

    @property
    def unfinished(self) -> str | None:
        """The raw text of the calls that cannot be read, or have not ended."""
        return "\n".join(filter(None, [*self._broken, self._raw()])) or None

    def _raw(self) -> str:
        return "".join((self._between + "".join(self._pieces)).partition("{")[1:])

    def feed(self, text: str) -> list[CallText]:
        deltas = []
        while text:
            if self._open is None:
                self._between += text
                if not (head := _HEAD.search(self._between)):
                    break
                text, self._between = self._between[head.end() :], head[0]
                self._open = CallText(len(self.calls) + len(self._broken), new_id(), head[1], "")
            end = self._end_of_arguments(text)
            self._pieces.append(text[:end])
            deltas.append(self._open._replace(text=text[:end]))
            if end is None:
                break
            arguments = "".join(self._pieces)
            if (parsed := as_object(arguments)) is None:  # as with a number that JSON cannot give back
                self._broken.append(self._raw())
            else:
                self.calls.append(Call(*self._open[:3], arguments, parsed))
            self._open, self._between, self._pieces, text = None, "", [], text[end:]
        return deltas

    def _end_of_arguments(self, text: str) -> int | None:
        start, self._is_escaped = int(self._is_escaped), False
        for step in _STEP.finditer(text, start):
            self._is_escaped = step[0] == "\\"
            self._is_quoted ^= step[0] == '"'
            if not self._is_quoted and step[0] in "{}":
                self._depth += 1 if step[0] == "{" else -1
                if self._depth == 0:
                    return step.end()
        return None

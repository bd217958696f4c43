"""The calls of a model that has no format of its own: where they begin, and the JSON list that binds them."""

from __future__ import annotations

import bisect
import re
from collections.abc import Sequence

from llamaaddon._chat import CALL_TAG
from llamaaddon._formats.answer import Call, CallText, as_object, new_id
from llamaaddon._host.text_files import stream_decoder

_HEAD = re.compile(r'[\[,] ?\{"name": "([^"]+)", "arguments": ')
_STEP = re.compile(r'\\.|\\\Z|[{}"]', re.DOTALL)
_START = re.compile(r"\s*[<\[{`]|\s+\Z")
_FENCES = "", "```", "```json"
_MOST_HELD = 1024  # characters, nearly all of them white space


class Announcements:
    """Watches prose for the beginning of calls, however that is spaced or fenced."""

    def __init__(self, names: Sequence[str]) -> None:
        # Models also leave the tag out. A call is then known by a tool's name and the key after it.
        heads = {f"{CALL_TAG}{fence}{begun[-1]}": begun for fence in _FENCES for begun in ("[", "[{")}
        for head in (f'{{"name": "{name}", "arguments"' for name in names):
            heads |= dict.fromkeys([head, f"[{head}"], f"[{head}")
        # Each without white space, and as the list's grammar has it.
        self._lists = {
            fence + head.replace(" ", ""): begun for head, begun in heads.items() for fence in _FENCES
        }
        self._sorted = sorted(self._lists)
        self._decoder = stream_decoder()
        self.held = ""  # it may become an announcement

    def add(self, data: bytes) -> tuple[str, list[str]]:
        """The prose that is now certain; and after an announcement, how the list may begin, best first."""
        text, self.held = self.held + self._decoder.decode(data), ""
        for start in _START.finditer(text):
            prose, tail = text[: start.start()], text[start.start() :]
            squeezed = "".join(tail.split())
            after = bisect.bisect_right(self._sorted, squeezed)
            if after and squeezed.startswith(found := self._sorted[after - 1]):
                end = [*re.finditer(r"\S", tail)][len(found) - 1].end()
                return prose, [self._lists[found] + tail[end:], self._lists[found]]
            if len(tail) < _MOST_HELD and any(
                one.startswith(squeezed) for one in self._sorted[after : after + 1]
            ):
                self.held = tail
                return prose, []
        return text, []


class PlainCalls:
    def __init__(self) -> None:
        self._decoder = stream_decoder()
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

    def feed(self, data: bytes) -> list[CallText]:
        deltas, text = [], self._decoder.decode(data)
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

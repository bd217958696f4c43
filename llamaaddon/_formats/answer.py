"""Splits an answer into reasoning, content and tool calls while it is being generated."""

from __future__ import annotations

import bisect
import json
import re
import secrets
import string
from array import array
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeAlias

from llamaaddon._formats.description import MASK, PLAIN, ChatFormat, Delimiters, Part, Piece
from llamaaddon._host.text_files import stream_decoder

# llama.cpp parses from the start each time. So plain text bypasses it, and each byte earns this much of its
# work, which keeps the cost of a token constant: a long call is parsed at ever longer intervals.
_WORK_PER_BYTE = 128
_PARSES_SAVED_UP = 16

_CLOSERS = '"}] \t\r\n'  # the parser may supply these early, and then take them back
_STRING = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"?', re.DOTALL)
_ESCAPES = {code: json.dumps(chr(code))[1:-1] for code in range(32)}
_ID = re.compile("[A-Za-z0-9]{9}")  # the only form that Mistral's templates take

_Parsed: TypeAlias = dict[str, Any]


class Text(NamedTuple):
    part: Part
    text: str


class CallText(NamedTuple):
    """More of a call's arguments, as JSON. The first one with a `number` announces the call."""

    number: int
    id: str
    name: str
    text: str


class Call(NamedTuple):
    number: int
    id: str
    name: str
    text: str
    arguments: dict[str, Any]


class BrokenCall(NamedTuple):
    """A call that was cut short or is malformed. If it was never announced, `id` and `name` are empty."""

    number: int
    id: str
    name: str
    text: str
    raw: str  # as the model wrote it
    is_cut: bool


class Message(NamedTuple):
    reasoning: str
    content: str
    calls: list[Call]
    broken: list[BrokenCall]


Delta: TypeAlias = Text | CallText


class _Prose:
    """Reasoning or content. Trailing whitespace waits for what follows it."""

    def __init__(self, part: Part, delimiters: Delimiters) -> None:
        self.part, self.delimiters = part, delimiters
        self.passed: list[str] = []  # as the parser has it, so with what came before the answer
        self.shown: list[str] = []
        self.held = ""
        self.trims, self._trimmed = part == "reasoning", None if part == "reasoning" else "\r\n"

    def agrees_with(self, whole: str) -> bool:
        self.passed = ["".join(self.passed)]
        return whole.startswith(self.passed[0]) or self.passed[0].startswith(whole)

    def update(self, whole: str) -> None:
        self.held = whole[sum(map(len, self.passed)) :]

    def release(self, deltas: list[Delta], end: int | None = None, strips: bool = True) -> None:
        if text := self.held[:end].rstrip() if strips else self.held[:end]:
            self.held = self.held[len(text) :]
            self.passed.append(text)
            self.shown.append((text.lstrip(self._trimmed) if self.trims else text).replace(MASK, ""))
            self.trims = False
            deltas.append(Text(self.part, self.shown[-1]))


class AnswerParser:
    """Deltas are never taken back, and join to the message. How the pieces are grouped makes no difference.

    Text that the format does not explain is kept: in the call that it broke, or else as content.
    With `continues`, the prompt ended inside that part of the message; only what is new is reported.
    """

    def __init__(self, format: ChatFormat, continues: Part | None = None) -> None:
        self._format = format
        self._decoder = stream_decoder()
        self._text, self._tokens = bytearray(), array("i")
        self._reasoning = _Prose("reasoning", format.delimiters["reasoning"])
        self._content = _Prose("content", format.delimiters["content"])
        self._calls: list[CallText] = []  # each with all of its text that has been shown
        self._open: _Prose | None = None  # the part that plain text goes straight to
        self._stray: int | None = None  # where the text begins that the format does not explain
        self._deltas: list[Delta] = []
        for piece, token in format.split(format.beginning(continues)):
            self._append(piece, token)
        self._start = self._bypassed = len(self._text)
        self._ends = [self._start]  # of the pieces since the text was last known to be good
        self._parsed: _Parsed = {"reasoning": "", "content": "", "calls": [], "spans": [], "work": 0}
        self._parsed = self._parse(self._start) or self._parsed
        self._credit = _PARSES_SAVED_UP * self._parsed["work"]
        for prose in (self._reasoning, self._content):
            if self._parsed[prose.part].strip():
                prose.passed, prose.trims = [self._parsed[prose.part]], prose.trims and not continues

    def feed(self, pieces: Iterable[Piece]) -> list[Delta]:
        """Each piece is a token's bytes (see `ChatFormat.spells`) and its id. Leave out the end token."""
        for piece, token in pieces:
            if token in self._format.spellings:
                self._take(self._decoder.decode(b"", True), PLAIN)
            self._take(self._decoder.decode(piece), token)
        deltas, self._deltas = self._deltas, []
        return deltas

    def finish(self, is_cut: bool = False) -> tuple[list[Delta], Message]:
        """The last deltas, and the message. `is_cut` says that a limit ended the answer, not the model."""
        self._take(self._decoder.decode(b"", True), PLAIN)
        if self._stray is None:
            if parsed := self._parse(len(self._text), is_whole=True):
                self._apply(parsed)
            else:
                self._go_astray()
        self._show_calls(self._parsed, is_last=True)
        calls, broken = self._settle(is_cut)
        self._reasoning.release(self._deltas)
        self._content.release(self._deltas, strips=bool(calls or broken))
        reasoning, content = "".join(self._reasoning.shown), "".join(self._content.shown)
        return self.feed(()), Message(reasoning, content, calls, broken)

    def _append(self, piece: bytes, token: int) -> None:
        self._text += piece
        self._tokens.append(token)
        self._tokens.extend([-1] * (len(piece) - 1))

    def _take(self, text: str, token: int) -> None:
        if not text:
            return
        piece = text.encode()
        self._append(piece, token)
        self._credit += _WORK_PER_BYTE * len(piece)
        if prose := self._open:
            held = prose.held + text
            if self._stray is not None or not prose.delimiters.ends_in_last(held, len(text)):
                prose.held = held
                prose.release(self._deltas, prose.delimiters.begun_at(held))
                self._ends = [len(self._text)]
                return
            self._bypassed = max(self._bypassed, self._ends[0] - len(prose.held.encode()))
            self._open = None
        self._ends.append(len(self._text))
        if self._stray is None and self._credit >= self._parsed["work"] + len(self._text):
            self._reparse()

    def _reparse(self) -> None:
        size = len(self._text)
        parsed = self._parse(size)
        work = (parsed or self._parsed)["work"] + size
        self._credit = min(self._credit, _PARSES_SAVED_UP * work) - work
        if parsed:
            self._apply(parsed)
            self._ends = [size]
        elif len(self._ends) > _PARSES_SAVED_UP or not self._may_be_delimiter():
            self._go_astray()

    def _may_be_delimiter(self) -> bool:
        """The parser stops before half a delimiter, and may then fail for the time being."""
        tail = self._text[-256:].decode(errors="ignore")
        return any(delimiters.begun_at(tail) < len(tail) for delimiters in self._format.delimiters.values())

    def _parse(self, size: int, is_whole: bool = False) -> _Parsed | None:
        """None unless the parser explains that much of the text, and agrees with all that has been shown."""
        try:
            parsed = self._format.parser.parse(bytes(self._text[:size]), self._tokens, is_whole)
        except ValueError:
            return None
        if (
            parsed["failed"]
            or self._has_words(parsed["end"], size)
            or len(parsed["calls"]) < len(self._calls)
        ):
            return None
        for call in parsed["calls"]:
            if not call[2].isprintable():  # a model may break a line inside a string, which JSON forbids
                call[2] = _STRING.sub(lambda found: found[0].translate(_ESCAPES), call[2].replace(MASK, ""))
        for shown, (_, name, text) in zip(self._calls, parsed["calls"], strict=False):
            if name != shown.name or not text.startswith(shown.text):
                return None
        agrees = all(prose.agrees_with(parsed[prose.part]) for prose in (self._reasoning, self._content))
        return parsed if agrees and all(call[1] in self._format.names for call in parsed["calls"]) else None

    def _has_words(self, start: int, end: int | None = None) -> bool:
        return bool(self._format.marker.sub("", self._raw(start, end)).strip())

    def _raw(self, start: int, end: int | None = None) -> str:
        return self._text[max(start, self._start) : end].decode(errors="replace")

    def _apply(self, parsed: _Parsed) -> None:
        self._parsed, self._open = parsed, None
        tag, start, end, is_partial = parsed["spans"][-1] if parsed["spans"] else ("", 0, 0, False)
        if not self._content.passed or self._content.passed == [""]:  # the gap after the reasoning
            self._content.trims = any(span[0] == "reasoning" for span in parsed["spans"])
        for prose in (self._reasoning, self._content):
            prose.update(parsed[prose.part])
            prose.release(self._deltas)
            if tag == prose.part and is_partial and end == len(self._text) and self._raw(start).strip():
                self._open = prose
        self._show_calls(parsed, is_last=False)

    def _show_calls(self, parsed: _Parsed, is_last: bool) -> None:
        for number, (given, name, text) in enumerate(parsed["calls"]):
            is_new = number == len(self._calls)
            if not is_last and number == len(parsed["calls"]) - 1:
                text = text.rstrip(_CLOSERS)
                if is_new and len(text) < 2:  # the name may still grow, and an id may follow it
                    return
            if is_new:
                self._calls.append(CallText(number, self._id(given, name), name, ""))
            shown = self._calls[number]
            if is_new or len(text) > len(shown.text):
                self._deltas.append(shown._replace(text=text[len(shown.text) :]))
                self._calls[number] = shown._replace(text=text)

    def _id(self, given: str, name: str) -> str:
        """The model's own, unless it is a mere count. Kimi's templates read the name from it."""
        if (_ID.fullmatch(given) or name in given) and all(call.id != given for call in self._calls):
            return given
        return new_id()

    def _go_astray(self) -> None:
        """Keep the longest beginning that parses. Nothing after it is parsed."""
        if self._open:
            self._bypassed = len(self._text) - len(self._open.held.encode())
        good = bisect.bisect_left(self._ends, True, lo=1, key=lambda size: not self._parse(size)) - 1
        self._apply(self._parse(self._ends[good]) or self._parsed)
        self._stray, self._open = self._explained(), None
        if self._bypassed >= self._stray:
            self._stray, self._reasoning.held, self._content.held = self._bypassed, "", ""
        if not any(is_partial for _, _, is_partial in self._call_spans()):
            self._content.held += self._raw(self._stray)
            self._content.release(self._deltas)
            self._open = self._content

    def _call_spans(self) -> list[tuple[int, int, bool]]:
        """For each call: its start, its end, and whether it is unfinished."""
        found: list[tuple[int, int, bool]] = []
        tool, done = (0, -1, True), self._start
        for tag, start, end, is_partial in self._parsed["spans"]:
            if tag in ("reasoning", "content") or (tag == "calls" and not found):
                done = start if tag == "calls" else end
            elif tag == "tool":
                tool = (start, end, is_partial)
            elif tag == "tool-name":
                begins = max(done, found[-1][1] if found else 0)
                found.append((begins, *tool[1:]) if end <= tool[1] else (begins, end, True))
            elif tag in ("tool-args", "tool-close") and found and end > tool[1]:
                found[-1] = (found[-1][0], end, is_partial)
        return found[: len(self._parsed["calls"])]

    def _explained(self) -> int:
        """Where the last part that is whole ends."""
        ends = [self._start, *(end for _, end, is_partial in self._call_spans() if not is_partial)]
        for tag, _, end, is_partial in self._parsed["spans"]:
            if tag == "content" or (tag == "calls" and not is_partial):
                ends.append(end)
            elif tag == "reasoning":
                tags = [tag.encode() for tag in self._format.thinking.ends] if self._format.thinking else []
                closers = [tag for tag in tags if b"/" in tag or len(tags) == 1]
                ends.append(end + next((len(t) for t in closers if self._text.startswith(t, end)), 0))
        return max(ends)

    def _settle(self, is_cut: bool) -> tuple[list[Call], list[BrokenCall]]:
        calls, broken = [], []
        spans, rest = self._call_spans(), self._explained()
        is_in_calls = any(tag == "calls" and is_partial for tag, _, _, is_partial in self._parsed["spans"])
        for call in self._calls:
            start, end, is_partial = spans[call.number] if call.number < len(spans) else (rest, 0, True)
            # Some formats have no mark for the end of a call, so one that touches the cut may lack arguments.
            is_partial |= is_cut and is_in_calls and not self._raw(end).strip()
            if not is_partial and (arguments := as_object(call.text)) is not None:
                calls.append(Call(*call, arguments))
            else:
                raw = self._raw(start, None if is_partial else end).replace(MASK, "")
                broken.append(BrokenCall(*call, raw, is_cut and is_partial))
                rest = len(self._text) if is_partial else rest
        if self._stray is None and is_in_calls and self._raw(rest).strip():
            if is_cut:
                broken.append(BrokenCall(len(self._calls), "", "", "", self._raw(rest), True))
            elif not calls or self._has_words(rest):
                self._content.held += self._raw(rest)
        elif (
            self._stray is None
            and not (is_cut or self._calls or self._content.shown)
            and self._has_words(rest)
        ):
            self._content.held += self._unmarked(rest)
        return calls, broken

    def _unmarked(self, start: int) -> str:
        """An answer that ended on what might have become a marker is content, unless it is a whole header."""
        has_content = any(tag == "content" for tag, *_ in self._parsed["spans"])
        raw, thinking = self._raw(start), self._format.thinking
        headers = [self._format.direct, *((thinking.opening, thinking.closing) if thinking else ())]
        return "" if has_content or any(header.strip().endswith(raw.strip()) for header in headers) else raw


def new_id() -> str:
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


def as_object(text: str) -> dict[str, Any] | None:
    try:
        value = json.loads(text)
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()  # or it could not be sent back
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None

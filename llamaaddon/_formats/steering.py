"""Follows the tokens of an answer, and says what should bind the next ones."""

from __future__ import annotations

import re
import sys
from typing import Literal, NamedTuple

from llamaaddon._formats.description import MAX_MARKER, ChatFormat, Part, any_of

_NAMED = (
    256  # here a byte is the character with its value, and a token that the parser names is this plus its id
)
_RUN = re.compile("[\0-\xff]+|.", re.DOTALL)
_AFTER_LAST_BYTE = re.compile(r"(?:\(\?[!=][^()]*\)|(?<!\\)[$)])+\Z")


class Order(NamedTuple):
    """It replaces the last one. First append `force` to the answer, then sample under `bind`."""

    force: str = (
        ""  # the template's own text: tokenize it with control tokens, and give it only to the parser
    )
    bind: Literal["nothing", "tools", "answer"] = (
        "nothing"  # the format's grammar, or the caller's constraint
    )
    replay: tuple[bytes | int, ...] = ()  # text and tokens that it has already read; `force` is among them
    detour: int | None = None  # a token that is also allowed next, since it begins reasoning
    may_end: bool = True  # if not, the end tokens are banned


class Steering:
    """`budget` is the most tokens of reasoning; 0 turns it off. `constrained`: the content is bound."""

    def __init__(
        self,
        format: ChatFormat,
        budget: int | None = None,
        constrained: bool = False,
        continues: Part | None = None,
    ) -> None:
        if constrained and format.has_calls:
            raise ValueError("an answer cannot be constrained while the model may call tools")
        self._format, self._thinking, self._constrained = format, format.thinking, constrained
        self._budget = sys.maxsize if budget is None else budget
        self._said = [self._symbols(format.beginning(continues))]  # without the words of reasoning
        self._recent = ""
        self._overruns = 0
        self._detour: int | None = None
        self._watches = format.has_calls and format.is_lazy
        triggers = [pattern.encode().decode("latin-1") for pattern in format.trigger_patterns]
        triggers += map(re.escape, map(self._symbols, filter(None, format.trigger_words)))
        # Bare JSON may be an answer, so it begins a call only once it has the name of a tool.
        named = f'[^{{}}]{{0,40}}?"(?:{any_of(format.names)})"'
        are_json = [trigger.startswith(r"\{") for trigger in triggers]
        self._triggers = [
            re.compile(each + named * bare) for each, bare in zip(triggers, are_json, strict=True)
        ]
        self._trigger_halts = _last_bytes(format.trigger_words, format.trigger_patterns) + b'"' * any(
            are_json
        )
        self.is_reasoning = self._may_reason = self._has_channels = False
        if thinking := self._thinking:
            ends = [end for end in thinking.ends if end not in format.early_calls]
            self._end, self._end_halts = re.compile(any_of(map(self._symbols, ends))), _last_bytes(ends, [])
            self._start, self._opening = self._symbols(thinking.start), self._symbols(thinking.opening)
            self._has_channels = format.has_channels
            self.is_reasoning = continues == "reasoning" or not (continues or thinking.opening)
            self._may_reason = not (continues or self.is_reasoning)
        self.first = self._begin(continues)  # the order for the first token

    @property
    def halts(self) -> bytes:
        """Unless `room` is used up, only a token that has one of these bytes can bring an order."""
        if self.is_reasoning:
            return self._end_halts
        starts = _last_bytes([self._thinking.start], []) if self._thinking and self._may_reason else b""
        return starts + (self._trigger_halts if self._watches else b"")

    @property
    def room(self) -> int:
        """How many tokens can be sampled before an order is due, whatever they are."""
        return self._budget if self.is_reasoning else 1 if self._detour is not None else sys.maxsize

    def take(self, piece: bytes, token: int) -> Order | None:
        """Note a sampled token, given as to the parser. None leaves the last order in force."""
        if self._detour is not None:
            assert self._thinking
            detour, self._detour, self._may_reason = self._detour, None, False
            return (
                self._open(self._thinking.opening[len(piece.decode(errors="ignore")) :])
                if token == detour
                else None
            )
        if not (self.is_reasoning or self._may_reason or self._watches):
            return None
        new = chr(_NAMED + token) if token in self._format.spellings else piece.decode("latin-1")
        self._recent = self._recent[-MAX_MARKER:] + new
        if self.is_reasoning:
            self._budget -= 1
            if found := self._end.search(self._recent):
                return self._leave(found)
            return self._close() if self._budget <= 0 else None
        if self._may_reason:
            self._said.append(new)
            head = self._recent.lstrip()
            is_begun = self._opening.strip() in head or head.startswith(self._start.strip())
            if self._start in self._recent if self._has_channels else is_begun:
                return self._open("")
            self._may_reason = self._has_channels or any(
                text.lstrip().startswith(head) for text in (self._opening, self._start)
            )
            marker = self._symbols(self._format.call_marker).strip()
            is_prose = not (self._may_reason or marker.startswith(head) or head.startswith(marker))
            if is_prose and self._format.requires_call:
                return self._free("")
        return self._trigger()

    def _begin(self, continues: Part | None) -> Order:
        thinking, direct = self._thinking, self._format.direct
        if self.is_reasoning:
            return self._open("")
        if not self._constrained:
            return self._free("")
        if thinking and self._may_reason and self._budget > 0:
            if direct:  # both ways begin with a header, perhaps with the same token
                return self._open(thinking.opening)
            self._detour = thinking.token
        self._may_reason = False
        return Order("" if continues else direct, "answer", detour=self._detour)

    def _open(self, force: str) -> Order:
        self.is_reasoning, self._may_reason, self._recent = True, False, ""
        if self._budget <= 0:
            order = self._close()
            return order._replace(force=force + order.force)
        # Among tools, a model may take its thought for its reply, which would leave no text and no call.
        format = self._format
        must_close = format.has_calls and not (format.early_calls or self._has_channels)
        return Order(force, may_end=not (self._constrained or format.requires_call or must_close))

    def _close(self) -> Order:
        """End the reasoning for the model. It keeps the choice of a call, unless it only reasons again."""
        assert self._thinking
        closing = self._thinking.closing
        self._overruns += 1
        if self._format.has_calls and (self._overruns == 1 or self._format.requires_call):
            found = re.search(rf"(?:{any_of(self._thinking.ends)})\s*", closing)
            closing = closing[: found.end()] if found else closing
        self.is_reasoning, self._may_reason, self._recent = False, self._has_channels, self._symbols(closing)
        self._said.append(self._recent)
        return self._answer(closing, "") if self._constrained else self._free(closing)

    def _leave(self, end: re.Match[str]) -> Order:
        assert self._thinking
        self.is_reasoning, self._may_reason = False, self._has_channels
        self._recent, beyond = self._recent[end.start() :], self._recent[end.end() :]
        self._said.append(self._recent)
        _, is_closer, rest = self._symbols(self._thinking.closing).partition(end[0])
        if not self._constrained:
            gap = "" if beyond else rest[: len(rest) - len(rest.lstrip())]
            before_call = gap if is_closer and not beyond.strip() else None
            return self._trigger() or self._free("", before_call)
        if rest.startswith(beyond):
            return self._answer(self._text(rest[len(beyond) :]), "")
        return self._answer("" if beyond.strip() else self._text(rest.lstrip()), beyond.lstrip())

    def _answer(self, force: str, begun: str) -> Order:
        self._may_reason = False
        return Order(force, "answer", _parts(begun))

    def _free(self, force: str, before_call: str | None = "") -> Order:
        """Outside reasoning, a grammar that is not lazy binds all, and has read all but the reasoning."""
        format = self._format
        # The grammar of a required call allows any prose before it, and a model that cannot end never stops.
        may_reason = self._may_reason and (self._budget > 0 or self._has_channels)
        if format.requires_call and format.call_marker and before_call is not None and not may_reason:
            self._may_reason, force = False, force + before_call + format.call_marker
            self._said.append(self._symbols(before_call + format.call_marker))
        if format.has_calls and not format.is_lazy:
            return Order(force, "tools", _parts("".join(self._said)))
        return Order(force)

    def _trigger(self) -> Order | None:
        if not self._watches:
            return None
        matches = filter(None, (trigger.search(self._recent) for trigger in self._triggers))
        # A pattern's group says where the grammar begins. `^` means the answer's start, not the window's.
        starts = [
            m.start(m.lastindex or 0)
            for m in matches
            if m.start() or len(self._recent) <= MAX_MARKER or m.re.pattern[0] != "^"
        ]
        if not starts:
            return None
        self._watches = self._may_reason = False
        return Order("", "tools", _parts(self._recent[min(starts) :]))

    def _symbols(self, text: str) -> str:
        named = self._format.spellings
        pieces = self._format.split(text)
        return "".join(
            chr(_NAMED + token) if token in named else piece.decode("latin-1") for piece, token in pieces
        )

    def _text(self, symbols: str) -> str:
        named = self._format.spellings
        return "".join(
            named[part] if isinstance(part, int) else part.decode(errors="ignore") for part in _parts(symbols)
        )


def _parts(symbols: str) -> tuple[bytes | int, ...]:
    runs = _RUN.findall(symbols)
    return tuple(run.encode("latin-1") if ord(run[0]) < _NAMED else ord(run) - _NAMED for run in runs)


def _last_bytes(words: list[str], patterns: list[str]) -> bytes:
    """The bytes that a match can end with: all of them, for a pattern that does not end in a plain one."""
    stems = [_AFTER_LAST_BYTE.sub("", pattern) for pattern in patterns]
    if not all(re.search(r"(?<!\\)[\w>:]\Z", stem) for stem in stems):
        return bytes(range(256))
    return bytes({text.encode()[-1] for text in words + stems if text})

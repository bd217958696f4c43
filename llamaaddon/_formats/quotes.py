"""Keeps a marker that the model only mentions from being read as one."""

from __future__ import annotations

from typing import NamedTuple

from llamaaddon._formats.description import MASK, MAX_MARKER, PLAIN, ChatFormat, Piece


class _Held(NamedTuple):
    piece: Piece
    quoted: Piece  # the same, as mere text
    lead: bytes | None  # if it completes a call's marker: the part of that in earlier pieces


class Quotes:
    """Comes before the parser. A mention has `MASK` put inside it, which the parser takes out again."""

    def __init__(self, format: ChatFormat) -> None:
        self._format = format
        self._early = tuple(marker.encode() for marker in format.early_calls)
        self._last_bytes = {marker[-1] for marker in (*format.own_tokens, *self._early)}
        self._recent = b""
        self._held: list[_Held] = []
        self._closers = (
            {tag.encode() for tag in format.thinking.ends if "/" in tag} if format.thinking else set()
        )
        self._has_only_reasoned = False
        self._late: bytes | None = None  # the model's own end to a thought that was ended for it

    def note_forced(self, text: str) -> None:
        """A model whose thought is cut short may think on, and close it later as the template lays it out."""
        forced = text.encode()
        for closer in self._closers:
            before, found, _ = forced.partition(closer)
            self._late = before[-1:] + found if found else self._late

    def unquoted(self, text: bytes, token: int) -> bytes:
        """A marker that has a token of its own is text when it is spelled with others."""
        if self._late and self._format.thinking:
            if text.strip() == self._format.thinking.start.strip().encode():
                self._late = None  # the next closer belongs to this
            elif text in self._closers and (self._recent + text).endswith(self._late):
                self._late, text = None, b""
        if not self._last_bytes.isdisjoint(text):
            for marker, its_token in self._format.own_tokens.items():
                text = text if token == its_token else self._masked(text, marker)
        return text

    def sift(self, piece: Piece, was_reasoning: bool, is_reasoning: bool) -> list[Piece]:
        """What the parser can be given now. The flags are the state before and after this piece.

        Some models begin a call without closing their reasoning, and some muse about one there. So what
        reads as a call is held back until the reasoning ends, which makes it a mention, or the answer does.
        """
        text, quoted, lead = piece[0], piece, None
        if self._has_only_reasoned and not was_reasoning and text.strip() in self._closers:
            return []  # it closes its reasoning a second time
        self._has_only_reasoned = was_reasoning or (self._has_only_reasoned and not text.strip())
        for marker in self._early if was_reasoning and not self._last_bytes.isdisjoint(text) else ():
            if (masked := self._masked(text, marker)) != text:
                quoted, lead = (masked, PLAIN), self._recent[(self._recent + text).rindex(marker) :]
        self._recent = (self._recent + text)[-MAX_MARKER:]
        if not self._held and lead is None:
            return [piece]
        self._held.append(_Held(piece, quoted, lead))
        if not is_reasoning:
            return self.release(as_calls=False)
        return self._mentions() if len(self._held).bit_count() == 1 else []  # which keeps the work linear

    def release(self, as_calls: bool) -> list[Piece]:
        """All that is held. Only `as_calls` can a marker in it count."""
        mentions = self._mentions() if as_calls else []
        held, self._held = self._held, []
        return mentions + [each.piece if as_calls else each.quoted for each in held]

    def _mentions(self) -> list[Piece]:
        """Lets go of all before the first marker from which on everything reads as calls."""
        held, start = self._held, 0
        while start < len(held):
            lead = held[start].lead
            if lead is not None and self._format.calls_early(lead, [each.piece for each in held[start:]]):
                break
            start += 1
        self._held = held[start:]
        return [each.quoted for each in held[:start]]

    def _masked(self, text: bytes, marker: bytes) -> bytes:
        """With the mask before the last byte of the marker, wherever this text completes it."""
        before = self._recent[-len(marker) + 1 :]
        return (before + text).replace(marker, marker[:-1] + MASK.encode() + marker[-1:])[len(before) :]

"""Turns the bytes of tokens into whole characters, and stops at a stop string."""

from __future__ import annotations

import bisect
import copy
from collections.abc import Sequence

from llamaaddon._host.text_files import stream_decoder

_FIRST_MARK = 0xD800  # decoding never gives a surrogate, so one can stand for a token that shows no text


class TextStream:
    """What `add` and `finish` return joins to the whole text, up to its first stop string.

    `unseen` are the spellings of control tokens. They show no text, but match where a stop string has them.
    """

    def __init__(self, stops: Sequence[str] = (), unseen: Sequence[str] = ()) -> None:
        self.stopped = False
        self.rest = ""  # from the stop string on
        self._marks = {spelling: chr(_FIRST_MARK + index) for index, spelling in enumerate(unseen[:2048])}
        self._unmarked = dict.fromkeys(map(ord, self._marks.values()))
        self._spelled = {each: stop for stop in stops for each in (stop, self._marked(stop))}
        self._stops = sorted(self._spelled)
        self._decoder = stream_decoder()
        self._held = ""  # might be the beginning of a stop string

    def _marked(self, stop: str) -> str:
        for spelling in sorted(self._marks, key=len, reverse=True):
            stop = stop.replace(spelling, self._marks[spelling])
        return stop

    @property
    def stop(self) -> str | None:
        """The stop string that was met."""
        return next((self._spelled[each] for each in self._stops if self.rest.startswith(each)), None)

    def fork(self) -> TextStream:
        other = copy.copy(self)
        other._decoder = copy.copy(self._decoder)
        return other

    def add(self, data: bytes, unseen: str = "") -> str:
        """The text that is now certain, after a token's bytes or its unseen spelling."""
        text = self._decoder.decode(data)
        if not self._stops:
            return text
        text = self._held + text + self._marks.get(unseen, "")
        if found := [start for stop in self._stops if (start := text.find(stop)) >= 0]:
            certain = min(found)
            self.stopped, self.rest, self._held = True, text[certain:], ""
        else:
            certain = next(at for at in range(len(text) + 1) if self._begins_a_stop(text[at:]))
            self._held = text[certain:]
        return text[:certain].translate(self._unmarked)

    def _begins_a_stop(self, text: str) -> bool:
        index = bisect.bisect_left(self._stops, text)
        return index < len(self._stops) and self._stops[index].startswith(text)

    def finish(self) -> str:
        """What was held back for a stop string that never came. An unfinished character is left out."""
        return self._held.translate(self._unmarked)

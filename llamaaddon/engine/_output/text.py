"""Turns the bytes of tokens into whole characters, and stops at a stop string."""

from __future__ import annotations

import codecs
from collections.abc import Sequence


class TextStream:
    """What `add` and `finish` return joins to the whole text, up to its first stop string."""

    def __init__(self, stops: Sequence[str] = ()) -> None:
        self.stopped = False
        self._stops = stops
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""  # might be the beginning of a stop string

    def add(self, data: bytes) -> str:
        """The text that is now certain."""
        text = self._held + self._decoder.decode(data)
        if not self._stops:
            return text
        if found := [start for stop in self._stops if (start := text.find(stop)) >= 0]:
            self.stopped, self._held = True, ""
            return text[: min(found)]
        starts = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        certain = next(starts, len(text))
        self._held = text[certain:]
        return text[:certain]

    def finish(self) -> str:
        """What was held back for a stop string that never came. An unfinished character is left out."""
        return self._held

"""Writing what a model or a file has said, which must not be able to command a terminal."""

from __future__ import annotations

import io
import os
import sys
from typing import TextIO

_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\n\t"}


def write(text: str, stream: TextIO | None = None) -> None:
    """Write to `stream`, or to stdout, at once. On a terminal, control characters are spelt out."""
    stream = stream or sys.stdout
    print(text.translate(_CONTROLS) if stream.isatty() else text, end="", file=stream, flush=True)


def notice(text: str) -> None:
    write(f"[{text}]\n", sys.stderr)


def write_aside(text: str) -> bool:
    """Write it dimmed if stdout is a terminal, and otherwise not at all. Returns whether it was written."""
    if is_shown := sys.stdout.isatty():
        is_plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
        print(
            ("{}" if is_plain else "\x1b[2m{}\x1b[22m").format(text.translate(_CONTROLS)), end="", flush=True
        )
    return is_shown


def prepare_streams() -> None:
    """Make a closed stdout a pipe that nobody reads, and a closed stderr the null device.

    Left free, either descriptor would go to the next file that is opened, and our messages into that.
    """
    if sys.stdout is None:
        reading, writing = os.pipe()
        os.close(reading)
        sys.stdout = _moved(writing, 1)
    if sys.stderr is None:
        sys.stderr = _moved(os.open(os.devnull, os.O_WRONLY), 2)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a model writes characters that a locale may lack
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="replace")


def _moved(descriptor: int, place: int) -> TextIO:
    if descriptor != place:
        os.dup2(descriptor, place)
        os.close(descriptor)
    return open(place, "w", encoding="utf-8", errors="replace", closefd=False)

"""`llamaaddon chat` on a terminal: the line editor, its commands, and the turns so far."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from prompt_toolkit import PromptSession
from prompt_toolkit.output import create_output

from llamaaddon.cli import common, terminal
from llamaaddon.engine import Stream
from llamaaddon.errors import ContextFullError, GrammarError

_HELP = """/help         show this
/clear        forget the conversation, apart from the system prompt
/system TEXT  set the system prompt; with no text, remove it
/image FILE   send a picture with the next message
A paste is one message, and Alt-Enter begins a new line. A space before a slash makes it text.
Ctrl-C stops an answer; Ctrl-D quits.
"""
_COMMAND = re.compile(r"/([a-z?]+)(?:\s+(.*))?", re.DOTALL)


class Conversation:
    """`ask` starts an answer to the messages. `show` prints it, and adds each piece to the list."""

    def __init__(
        self,
        ask: Callable[[list[dict[str, Any]]], Stream],
        show: Callable[[Stream, list[str]], None],
        system: str | None,
        images: list[Path | bytes],
    ) -> None:
        self._ask, self._show, self._system, self._images = ask, show, system, images
        self._turns: list[dict[str, Any]] = []
        self._dropped = 0  # messages that the model no longer sees

    def hold(self) -> None:
        session = PromptSession[str](output=None if sys.stdout.isatty() else create_output(sys.stderr))
        terminal.notice("/help lists the commands; Ctrl-C stops an answer; Ctrl-D quits")
        while True:
            try:
                line = session.prompt("> ")
                if command := _COMMAND.fullmatch(line):
                    self._obey(command[1], (command[2] or "").strip())
                elif line.strip():
                    self._take_turn(line)
            except KeyboardInterrupt:
                print()
            except (ContextFullError, GrammarError, ValueError, TypeError) as error:
                terminal.notice(str(error))
            except EOFError:
                return

    def _obey(self, command: str, argument: str) -> None:
        if command in ("help", "?"):
            terminal.write(_HELP, sys.stderr)
        elif command == "clear":
            self._turns, self._images, self._dropped = [], [], 0
            terminal.notice("the conversation is forgotten")
        elif command == "system":
            self._system = argument or None
            terminal.notice(f"the system prompt is {'set' if argument else 'removed'}")
        elif command == "image":
            self._images.append(_picture(argument))
            terminal.notice("the picture goes with the next message")
        else:
            raise ValueError(f"there is no /{command}; see /help")

    def _take_turn(self, line: str) -> None:
        """What was shown of an interrupted answer stays. A refused turn is dropped, with its pictures."""
        asked = [*self._turns, {"role": "user", "content": [*self._images, line]}]
        system = [] if self._system is None else [{"role": "system", "content": self._system}]
        self._images, shown = [], list[str]()
        stream = self._ask([*system, *asked])
        try:
            self._show(stream, shown)
        finally:
            if shown:
                self._turns = [*asked, {"role": "assistant", "content": "".join(shown)}]
        self._turns = [*asked, stream.result.message]
        before, self._dropped = self._dropped, len(stream.result.dropped)
        if self._dropped > before:
            terminal.notice(f"the context is full: dropped the oldest {self._dropped} messages")


def _picture(typed: str) -> bytes:
    """It is read now, so that the file may change. A terminal quotes or escapes a file dragged into it."""
    for name in (typed, typed.strip("'\""), re.sub(r"\\(.)", r"\1", typed)):
        try:
            if (path := Path(name).expanduser()).is_file():
                return common.image_bytes(path)
        except (OSError, RuntimeError) as error:
            raise ValueError(str(error)) from None
    raise ValueError(f"/image takes a file, and there is none at {typed!r}")

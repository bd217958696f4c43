"""Evaluates the beginning of a chat's next turn while the Engine is idle.

Many templates spell a past answer otherwise than the model wrote it, as when they drop its thinking.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeAlias

from llamaaddon.engine._loop.runner import Call, Runner, Waiter
from llamaaddon.engine._requests import Adapter, Prefill, Prompt
from llamaaddon.engine.results import Event

_MOST_PENDING = 16
_QUIET = 0.03  # seconds without a request, so that a program that asks again at once pays nothing

_Turn: TypeAlias = Callable[[], Prefill | None]  # renders its beginning, when that is first needed


class ReadAhead:
    def __init__(self) -> None:
        self._pending: deque[_Turn] = deque(maxlen=_MOST_PENDING)  # with the one that is being read
        self._thread = ThreadPoolExecutor(1, "llamaaddon-ahead")  # rendering blocks
        self._call: Call | None = None
        self._arrived = threading.Event()

    @property
    def is_idle(self) -> bool:
        return not self._pending

    def expect(self, render: Callable[[], Prompt | None], adapter: Adapter | None) -> None:
        self._pending.append(functools.cache(lambda: _prefill(render, adapter)))

    def start(self, runner: Runner[Any]) -> None:
        """The Engine has become idle."""
        if self._pending and self._call is None:
            self._arrived.clear()
            with contextlib.suppress(RuntimeError):  # the Engine is closing, or the interpreter is ending
                self._thread.submit(self._prepare, runner)

    def interrupt(self, runner: Runner[Any]) -> None:
        """From any thread. The reading goes on when the Engine is idle again."""
        self._arrived.set()
        if call := self._call:
            runner.cancel(call)

    def close(self) -> None:
        self._arrived.set()
        self._thread.shutdown(cancel_futures=True)

    def _prepare(self, runner: Runner[Any]) -> None:
        """Submits the latest."""
        while self._call is None and self._pending and not self._arrived.wait(_QUIET):
            turn = self._pending[-1]
            if (request := turn()) is None:
                self._forget(turn)
                continue
            self._call = call = runner.call_for(request, 0, functools.partial(self._ended, turn))
            call.cancelled |= self._arrived.is_set()
            runner.submit(call)
            runner.start()

    def _ended(self, turn: _Turn, events: list[Event], outcome: object) -> list[Waiter]:
        if (call := self._call) and call.output.outcome is outcome is not None:
            if not call.cancelled:
                self._forget(turn)
            self._call = None
        return []

    def _forget(self, turn: _Turn) -> None:
        with contextlib.suppress(ValueError):  # later ones have pushed it out
            self._pending.remove(turn)


def _prefill(render: Callable[[], Prompt | None], adapter: Adapter | None) -> Prefill | None:
    with contextlib.suppress(Exception):  # the turn itself will say what is wrong
        if prompt := render():
            return Prefill(prompt, adapter)
    return None

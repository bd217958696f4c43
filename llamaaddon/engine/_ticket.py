"""One call, as every face holds it: submitting it, cancelling it, and keeping what comes back."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from llamaaddon._core.runtime import flush_log
from llamaaddon.engine._input.requests import Preparation
from llamaaddon.engine._loop.runner import Call, Runner
from llamaaddon.engine.results import Event, Result

R = TypeVar("R")


class Ticket(Generic[R]):
    """It takes no lock, since a collected stream cancels from any point. Each side writes, then looks."""

    def __init__(self, runner: Runner[Any], preparation: Preparation[R]) -> None:
        self.runner = runner
        self.is_slow = preparation.is_slow
        self.arrival: int | None = None
        self._build = preparation.build
        self._call: Call | None = None
        self._events: list[Event] = []
        self._outcome: R | BaseException | None = None
        self._waiters: deque[Callable[[], object]] = deque()
        self._streams = self._cancelled = False

    def arrive(self) -> bool:
        """True for the first caller, who must then `run` it, or `submit` it and start the runner."""
        if self.arrival is not None or self._cancelled:
            return False
        self.arrival = self.runner.arrive()
        return True

    def submit(self) -> None:
        """Blocks while the request is prepared. A failure becomes the outcome."""
        try:
            if not self._cancelled:
                call = self._call = self.runner.call_for(self._build(), self.arrival or 0, self._receive)
            if not self._cancelled:
                self.runner.submit(call)
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            self._end(error)

    def run(self) -> None:
        self.submit()
        try:
            self.runner.start()
        except RuntimeError as error:  # no thread could be started
            self._end(error)

    def cancel(self) -> None:
        if self._outcome is None:
            self._cancelled = True
            self._end(RuntimeError())

    def _end(self, error: BaseException) -> None:
        call = self._call
        self._receive([], error)
        if call is not None:
            self.runner.cancel(call)

    def _receive(self, events: list[Event], outcome: R | BaseException | None) -> None:
        if self._outcome is None:
            self._events += events
            if outcome is not None:
                self._outcome, self._call = outcome, None
        # A woken waiter may come back at once, so only those that are here now are taken.
        for _ in range(len(self._waiters) if self._streams or outcome is not None else 0):
            try:
                self._waiters.popleft()()
            except IndexError:  # another thread took the last one
                return

    def has(self, index: int | None) -> bool:
        """Whether it has ended, or has an event with this index."""
        return self._outcome is not None or (index is not None and index < len(self._events))

    def watch(self, index: int | None, wake: Callable[[], object]) -> bool:
        """Have `wake` called once, from any thread, when `has` may have changed. False if it has already."""
        if index is not None:
            self._streams = True
        self._waiters.append(wake)
        return not self.has(index)

    def event(self, index: int) -> Event | None:
        """Once `has` says so. Past the last event it raises the failure, or returns None."""
        if index < len(self._events) and not self._cancelled:
            return self._events[index]
        self.result()
        return None

    def result(self) -> R:
        flush_log()
        if self._cancelled:
            raise RuntimeError("this request was cancelled before it finished; make a new one")
        if isinstance(self._outcome, BaseException):
            raise self._outcome
        assert self._outcome is not None
        return self._outcome

    def result_of_stream(self) -> Result:
        if not isinstance(self._outcome, Result):
            raise RuntimeError("there is no result: the stream has not ended, or it failed or was cancelled")
        return self._outcome

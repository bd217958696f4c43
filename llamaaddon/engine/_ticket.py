"""One call, as every face holds it: submitting it, cancelling it, and keeping what comes back."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar, cast

from llamaaddon._core.runtime import flush_log
from llamaaddon._host.cancellation import cancellable
from llamaaddon.engine._loop.runner import Call, Listener, Runner, Waiter, wake
from llamaaddon.engine._requests import Known, Preparation, Reviewed
from llamaaddon.engine._tally import Account, Tally
from llamaaddon.engine.results import Event, Result, Usage
from llamaaddon.errors import OverloadedError

R = TypeVar("R")

QUEUED = -1


def _take(waiters: list[Waiter]) -> list[Waiter]:
    """Another thread may be adding to them, or taking them too."""
    taken = []
    try:
        while waiters:
            taken.append(waiters.pop(0))
    except IndexError:
        pass
    return taken


class Ticket(Generic[R]):
    """It takes no lock, since a collected stream cancels from any point. Each side writes, then looks."""

    def __init__(self, runner: Runner[Any], tally: Tally, preparation: Preparation[R]) -> None:
        self.runner, self._tally = runner, tally
        self._streams = preparation.streams
        self._account = Account(preparation.width)
        self.arrival: int | None = None
        self._build = preparation.build
        self._call: Call | None = None
        self._events: list[Event] = []
        self._outcome: R | BaseException | None = None
        self._readers: list[Waiter] = []  # of the next event
        self._hosts: list[Waiter] = []  # of its place in the queue
        self._waiters: list[Waiter] = []  # for the end
        self._is_queued = self._cancelled = False

    @property
    def usage(self) -> Usage:
        return self._account.read()[0]

    def refuse_unless_it_streams(self) -> None:
        if not self._streams:
            raise ValueError("beams cannot stream text, since the best one is known only at the end")

    def arrive(self) -> bool:
        """True for the first caller, who must then `submit` it."""
        if self.arrival is not None or self._outcome is not None:
            return False
        self.arrival = self.runner.arrive()
        try:
            self._tally.enter(self._account)
        except OverloadedError as error:
            self.fail(error)
            return False
        if self._outcome is not None:  # another thread has just cancelled it
            self._leave(self._outcome)
        return True

    def submit(self) -> bool:
        """Blocks while the request is prepared. A failure becomes the outcome. True asks for another call."""
        try:
            with cancellable(self._refuse_if_ended):
                self._refuse_if_ended()
                if (call := self._call) is None:
                    if isinstance(request := self._build(), Known):
                        wake(self._receive([], cast("R", request.result)))
                        self.runner.start()  # its arrival has interrupted what was done while idle
                        return False
                    listener: Listener = self._receive
                    if isinstance(request, Reviewed):
                        listener = functools.partial(self._reviewing, request.review)
                        request = request.request
                    call = self._call = self.runner.call_for(request, self.arrival or 0, listener)
                    self._account.output = call.output
                self._refuse_if_ended()
                has_more = self.runner.submit(call)
            self.runner.expected.discard(self.arrival or 0)
            self.runner.start()
            if not self._is_queued:
                self._is_queued = True
                wake(_take(self._hosts))
            return has_more
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            self.fail(error)
            self._call = self._account.output = None
            return False

    def _refuse_if_ended(self) -> None:
        self.runner.refuse_if_closed()
        if self._cancelled or self._outcome is not None:  # a cancel looks for the call in between
            raise RuntimeError("the request was cancelled")

    def cancel(self) -> None:
        if self._outcome is None:
            self._cancelled = True
            self.fail(RuntimeError())

    def fail(self, error: BaseException) -> None:
        call = self._call
        wake(self._receive([], error))
        if call is not None:
            self.runner.cancel(call)

    def _reviewing(self, review: Callable[[Any], Any], events: list[Event], outcome: Any) -> list[Waiter]:
        """A result is reviewed on a thread of its own, since the worker must not wait for that."""

        def conclude() -> None:
            try:
                with cancellable(self._refuse_if_ended):
                    wake(self._receive([], review(outcome)))
            except Exception as error:
                self.fail(error)

        if outcome is None or isinstance(outcome, BaseException):
            return self._receive(events, outcome)
        waiters = self._receive(events, None)
        threading.Thread(target=conclude, name="llamaaddon-review", daemon=True).start()
        return waiters

    def _receive(self, events: list[Event], outcome: R | BaseException | None) -> list[Waiter]:
        if self._outcome is None:
            self._events += events
            if outcome is not None:
                self._leave(outcome)  # first, so that whoever sees the outcome finds the place free
                self._outcome, self._call = outcome, None
        if outcome is None:
            return _take(self._readers)
        return _take(self._hosts) + _take(self._readers) + _take(self._waiters)

    def _leave(self, outcome: object) -> None:
        if self.arrival is not None:
            self.runner.expected.discard(self.arrival)
            how = "failed" if isinstance(outcome, BaseException) else "finished"
            self._tally.leave(self._account, "cancelled" if self._cancelled else how)

    def has(self, index: int | None) -> bool:
        """Whether it has ended, or has an event with this index; for `QUEUED`, whether it is prepared."""
        if self._outcome is not None:
            return True
        return self._is_queued if index == QUEUED else index is not None and index < len(self._events)

    def watch(self, index: int | None, waiter: Waiter) -> bool:
        """Have it woken once, from any thread, when `has` may have changed. False if it has already."""
        self.runner.refuse_if_inherited()  # in a fork, nobody would wake it
        (self._waiters if index is None else self._hosts if index == QUEUED else self._readers).append(waiter)
        return not self.has(index)

    def event(self, index: int) -> Event | None:
        """Once `has` says so. Past the last event it raises the failure, or returns None."""
        flush_log()
        if index < len(self._events) and not self._cancelled:
            return self._events[index]
        self.result()
        return None

    def raise_if_refused(self) -> None:
        """Once it `has(QUEUED)`."""
        if self._outcome is not None and not self._events:
            self.result()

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

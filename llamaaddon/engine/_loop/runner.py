"""The loop on the context's worker: it takes calls in, takes steps, and delivers what came of each."""

from __future__ import annotations

import itertools
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import Any, Generic, TypeAlias, TypeVar

from llamaaddon._core.context import Context
from llamaaddon._core.lifetime import CLOSED, is_inherited, refuse_if_inherited
from llamaaddon._core.worker import Job, worker_of
from llamaaddon.engine._output.outputs import Output
from llamaaddon.engine.results import Event
from llamaaddon.errors import DisposedError

# A function that wakes several waiters at once, and what it needs for this one. It must not raise.
Waiter: TypeAlias = tuple[Callable[[list[Any]], None], Any]
# Takes a call's new events, and its result or exception if it has ended. Returns who is to be woken.
Listener: TypeAlias = Callable[[list[Event], Any], list[Waiter]]

_GATHERING = 0.003  # seconds that an idle worker waits for requests which came together with its first
_CANCELLED = attrgetter("cancelled")


def wake(waiters: list[Waiter]) -> None:
    """Calls each function once, so that a step of many streams costs an event loop one system call."""
    groups: dict[Callable[[list[Any]], None], list[Any]] = {}
    for function, waiter in waiters:
        groups.setdefault(function, []).append(waiter)
    for function, group in groups.items():
        function(group)


class Call:
    """A request while it is in the loop."""

    output: Output
    listener: Listener
    cancelled = False


C = TypeVar("C", bound=Call)


class Runner(ABC, Generic[C]):
    """The public methods may be called from any thread. All else belongs to the worker."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._arrivals = itertools.count()
        self._inbox: deque[C] = deque()  # new calls, and cancelled ones once more
        self._changed: deque[C] = deque()
        self._lock = threading.RLock()  # re-entrant: a collected stream cancels from any point
        self._in_batch: Sequence[C] = ()
        self._queued = False
        self._thread: int | None = None
        self.expected: set[int] = set()  # the arrivals that are being prepared

    def arrive(self) -> int:
        """A place in the queue, which a request keeps however long it then takes to prepare."""
        self.refuse_if_inherited()
        self.refuse_if_closed()
        if threading.get_ident() == self._thread:
            raise RuntimeError("a logits_processor cannot wait for its own Engine, which waits for it")
        self.expected.add(arrival := next(self._arrivals))
        return arrival

    def counts(self) -> dict[str, int]:
        """Fields of `Stats`."""
        return {}

    def refuse_if_inherited(self) -> None:
        refuse_if_inherited(self._context)

    def refuse_if_closed(self) -> None:
        if self._context.disposed:
            raise DisposedError(CLOSED)

    @abstractmethod
    def call_for(self, request: Any, arrival: int, listener: Listener) -> C: ...

    def submit(self, call: C) -> bool:
        """True if only a part has been submitted, so that this must be called again."""
        if call.output.outcome is None:
            self._inbox.append(call)
            self._context.set_interrupted(True)
        else:
            wake(call.listener([], call.output.outcome))
        return False

    def start(self) -> None:
        """Make sure that the worker will see what has been submitted."""
        with self._lock:
            if self._has_work() and not self._queued:
                worker_of(self._context).submit(Job(self._run, [self._context]))
                self._queued = True

    def cancel(self, call: C) -> None:
        if call.output.outcome is not None or is_inherited(self._context):
            return
        with self._lock:
            call.cancelled = True
            self._inbox.append(call)
            self._context.set_interrupted(True)
            if self._in_batch and all(map(_CANCELLED, self._in_batch)):
                self._context.set_aborted(True)

    def _has_work(self) -> bool:
        return bool(self._inbox)

    def _do_if_idle(self, function: Callable[[], None]) -> None:
        """From another runner's worker, which waits for it. The call is ahead of any request."""
        if is_inherited(self._context):
            return
        job, done = Job(function, [self._context]), threading.Event()
        job.notify = done.set
        with self._lock:
            if self._queued or self._thread is not None or self._context.disposed:
                return
            worker_of(self._context).submit(job)
        done.wait()

    def _run(self) -> None:
        with self._lock:
            self._queued, self._thread = False, threading.get_ident()
        deadline = time.monotonic() + _GATHERING
        while self.expected and time.monotonic() < deadline:
            time.sleep(_GATHERING / 30)
        busy = True
        while busy or self._inbox:
            self._context.set_interrupted(False)
            try:
                while self._inbox:
                    call = self._inbox.popleft()
                    if call.cancelled or call.output.outcome is not None:
                        self._fail([call], RuntimeError("the request was cancelled"))
                    else:
                        self._add(call)
                busy = self._turn()
            except BaseException as error:  # not one request's fault, so none can go on
                self._fail(
                    self._calls(), error if isinstance(error, Exception) else RuntimeError(repr(error))
                )
            self._deliver()
        with self._lock:
            self._in_batch, self._thread = (), None

    def _begin_batch(self, calls: Sequence[C]) -> None:
        """From now on, evaluation stops as soon as all of these have been cancelled; if there are any."""
        with self._lock:
            self._in_batch = calls
            self._context.set_aborted(bool(calls) and all(map(_CANCELLED, calls)))

    def _fail(self, calls: Iterable[C], error: Exception) -> None:
        if self._context.disposed:
            error = DisposedError(CLOSED)
        for call in calls:
            if call.output.outcome is None:
                call.output.outcome = error.with_traceback(None) if call.cancelled else error
            self._report(call)

    def _report(self, call: C) -> None:
        if call.output.outcome is not None:
            self._remove(call)
        self._changed.append(call)

    def _deliver(self) -> None:
        waiters: list[Waiter] = []
        while self._changed:
            output = (call := self._changed.popleft()).output
            if output.events or output.outcome is not None:
                events, output.events = output.events, []
                waiters += call.listener(events, output.outcome)
        if waiters:
            wake(waiters)

    @abstractmethod
    def _add(self, call: C) -> None: ...

    @abstractmethod
    def _remove(self, call: C) -> None: ...

    @abstractmethod
    def _calls(self) -> list[C]:
        """Those that have been added and not removed."""

    @abstractmethod
    def _turn(self) -> bool:
        """Evaluate a batch, if there is one. Returns whether more may follow."""

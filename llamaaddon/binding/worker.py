"""Runs blocking native calls in order on one thread, and lets a coroutine await or cancel each."""

from __future__ import annotations

import asyncio
import contextlib
import queue
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from llamaaddon import _addon
from llamaaddon._addon import _Resource

T = TypeVar("T")


class Job(Generic[T]):
    """One call. `holding` is reserved from submission until it ends; cancelling aborts the first of them."""

    result: T

    def __init__(self, function: Callable[[], T], holding: Sequence[_Resource] = ()) -> None:
        self.function = function
        self.holding = holding
        self.error: BaseException | None = None
        self.cancelled = self.succeeded = self.finished = False
        self.notify: Callable[[], object] | None = None


class Worker:
    """A queue and a daemon thread. The thread holds no reference to what it has finished with.

    OpenMP keeps a team of threads for each calling thread, so a context keeps one `persistent` worker.
    Any other worker's thread ends when its queue is empty.
    """

    exiting = False  # the interpreter is ending, and every object has been disposed of

    def __init__(self, persistent: bool = False) -> None:
        self._persistent = persistent
        self._jobs: queue.SimpleQueue[Job[Any] | None] = queue.SimpleQueue()
        self._lock = threading.RLock()  # re-entrant: a collected coroutine cancels from any point
        self._thread: threading.Thread | None = None
        self._serving = False
        self._running: Job[Any] | None = None

    def submit(self, job: Job[Any]) -> None:
        for resource in job.holding:
            resource._check_process()
        with self._lock:
            if not self._serving:
                thread = threading.Thread(target=self._serve, name="llamaaddon", daemon=True)
                thread.start()
                self._thread, self._serving = thread, True
            for resource in job.holding:
                resource._reserve(1)
            self._jobs.put(job)

    def cancel(self, job: Job[Any]) -> bool:
        """Skip or abort the job, never the one after it. Returns whether it had started."""
        with self._lock:
            job.cancelled = True
            if job is self._running:
                for resource in job.holding[:1]:
                    resource._set_abort(True)
                return True
            if not job.finished:
                _finish(job)
            return job.succeeded

    def close(self) -> None:
        """Let the thread end once its queue is empty. Takes no lock, so a finalizer may call it."""
        self._persistent = False
        self._jobs.put(None)

    def join(self) -> None:
        """Close, and wait for the queued work and the thread."""
        self.close()
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join()

    async def run(
        self,
        function: Callable[[], T],
        holding: Sequence[_Resource] = (),
        undo: Callable[[T], object] | None = None,
    ) -> T:
        """Await `function()`. A cancel is raised only once the call has stopped, and `undo` has
        been given its result if it succeeded all the same."""
        job = Job(function, holding)
        self.submit(job)
        try:
            await self._wait(job)
        except asyncio.CancelledError:
            if self.cancel(job):
                await self._outlast_cancels(job)
                if job.succeeded and undo is not None:
                    repair = Job(lambda: undo(job.result), holding)
                    self.submit(repair)
                    await self._outlast_cancels(repair)
            raise
        except BaseException:  # the coroutine is being closed, and cannot wait
            self.cancel(job)
            raise
        finally:
            _addon._flush_log()
        if self.exiting and threading.current_thread() is not threading.main_thread():
            raise asyncio.CancelledError  # a loop on a daemon thread would print any other exception
        return _outcome(job)

    async def complete(self, function: Callable[[], T]) -> T:
        """Await `function()`, which runs to its end whatever happens. A cancel is raised afterwards."""
        job = Job(function)
        self.submit(job)
        cancel = await self._outlast_cancels(job)
        self.join()
        _addon._flush_log()
        if cancel is not None:
            raise cancel
        return _outcome(job)

    async def _wait(self, job: Job[Any]) -> None:
        loop = asyncio.get_running_loop()
        future = loop.create_future()
        with self._lock:
            job.notify = lambda: loop.call_soon_threadsafe(_resolve, future)
            if job.finished:  # still yield: what the job sent to the loop must arrive first
                loop.call_soon(_resolve, future)
        await future

    async def _outlast_cancels(self, job: Job[Any]) -> asyncio.CancelledError | None:
        cancel = None
        while not job.finished:
            try:
                await self._wait(job)
            except asyncio.CancelledError as error:
                cancel = error
        return cancel

    def _serve(self) -> None:
        _addon._mark_worker_thread()
        while True:
            self._execute(self._jobs.get())
            with self._lock:
                if not self._persistent and self._jobs.empty():
                    self._serving = False
                    return

    def _execute(self, job: Job[Any] | None) -> None:
        with self._lock:
            if job is None or job.cancelled:
                return
            self._running = job
        try:
            job.result = job.function()
            job.succeeded = True
        except BaseException as error:
            job.error = error
        with self._lock:
            self._running = None
            for resource in job.holding[:1]:
                resource._set_abort(False)
            _finish(job)
            notify, job.notify = job.notify, None
        del job  # so that a traceback in its error is not part of a cycle through this frame
        if notify is not None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                notify()


def _finish(job: Job[Any]) -> None:
    job.finished = True
    for resource in job.holding:
        resource._reserve(-1)
    job.holding = ()
    del job.function


def _resolve(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)


def _outcome(job: Job[T]) -> T:
    if job.error is None:
        return job.result
    try:
        raise job.error
    finally:
        job.error = None


def worker_of(owner: _Resource, persistent: bool = False) -> Worker:
    """The owner's worker, which ends when the owner is collected."""
    worker: Worker | None = vars(owner).get("_worker")
    if worker is None:
        worker = vars(owner).setdefault("_worker", Worker(persistent))
        weakref.finalize(owner, worker.close).atexit = False
    return worker

"""Runs blocking native calls in order on one thread. Each can be waited for, or cancelled."""

from __future__ import annotations

import contextlib
import queue
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from llamaaddon import _addon
from llamaaddon._addon import _Resource as Resource
from llamaaddon._host.cancellation import CTRL_C_SECONDS

T = TypeVar("T")


class Job(Generic[T]):
    """One call. `holding` is reserved from submission until it ends; cancelling aborts the first of them."""

    result: T

    def __init__(self, function: Callable[[], T], holding: Sequence[Resource] = ()) -> None:
        self.function = function
        self.holding = holding
        self.error: BaseException | None = None
        self.cancelled = self.succeeded = self.finished = False
        self.notify: Callable[[], object] | None = None

    def outcome(self) -> T:
        if self.error is None:
            return self.result
        try:
            raise self.error
        finally:
            self.error = None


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

    def watch(self, job: Job[Any], notify: Callable[[], object]) -> None:
        """Have `notify` called when a job has run: on the worker's thread, or at once if it has."""
        with self._lock:
            job.notify = None if job.finished else notify
            if job.finished:
                notify()

    def call(self, function: Callable[[], T], holding: Sequence[Resource]) -> T:
        """Block for `function()`. Ctrl-C cancels it."""
        job, done = Job(function, holding), threading.Event()
        job.notify = done.set
        self.submit(job)
        try:
            while not done.wait(CTRL_C_SECONDS):
                pass
        except BaseException:
            self.cancel(job)
            raise
        return job.outcome()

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


def worker_of(owner: Resource, persistent: bool = False) -> Worker:
    """The owner's worker, which ends when the owner is collected."""
    worker: Worker | None = vars(owner).get("_worker")
    if worker is None:
        worker = vars(owner).setdefault("_worker", Worker(persistent))
        weakref.finalize(owner, worker.close).atexit = False
    return worker

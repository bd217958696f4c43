"""Lets a coroutine await, or cancel, a call on a worker's thread."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

from llamaaddon._addon import _Resource
from llamaaddon._core.runtime import flush_log
from llamaaddon._core.worker import Job, Worker

T = TypeVar("T")


async def run(
    worker: Worker,
    function: Callable[[], T],
    holding: Sequence[_Resource],
    undo: Callable[[T], object] | None = None,
) -> T:
    """Await `function()`. A cancel is raised only once the call has stopped, and `undo` has
    been given its result if it succeeded all the same."""
    job = Job(function, holding)
    worker.submit(job)
    try:
        await _wait(worker, job)
    except asyncio.CancelledError:
        if worker.cancel(job):
            await _outlast_cancels(worker, job)
            if job.succeeded and undo is not None:
                repair = Job(lambda: undo(job.result), holding)
                worker.submit(repair)
                await _outlast_cancels(worker, repair)
        raise
    except BaseException:  # the coroutine is being closed, and cannot wait
        worker.cancel(job)
        raise
    finally:
        flush_log()
    if worker.exiting and threading.current_thread() is not threading.main_thread():
        raise asyncio.CancelledError  # a loop on a daemon thread would print any other exception
    return job.outcome()


async def complete(function: Callable[[], T]) -> T:
    """Await `function()`, which runs to its end whatever happens. A cancel is raised afterwards."""
    worker, job = Worker(), Job(function)
    worker.submit(job)
    cancel = await _outlast_cancels(worker, job)
    worker.join()
    flush_log()
    if cancel is not None:
        raise cancel
    return job.outcome()


def awaited(awaitable: Awaitable[T]) -> T:
    """Block for it. It gets a loop on another thread, since this one may have a running loop."""
    return Worker().call(lambda: asyncio.run(asyncio.wait_for(awaitable, None)), [])


async def _wait(worker: Worker, job: Job[Any]) -> None:
    """Always yields, so that what the job sent to the loop arrives first."""
    loop = asyncio.get_running_loop()
    future = loop.create_future()
    worker.watch(job, lambda: loop.call_soon_threadsafe(resolve, future))
    await future


async def _outlast_cancels(worker: Worker, job: Job[Any]) -> asyncio.CancelledError | None:
    cancel = None
    while not job.finished:
        try:
            await _wait(worker, job)
        except asyncio.CancelledError as error:
            cancel = error
    return cancel


def resolve(*futures: asyncio.Future[None]) -> None:
    for future in futures:
        if not future.done():
            future.set_result(None)

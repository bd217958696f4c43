"""Lets a download be cancelled. huggingface_hub may wait for minutes on a lock or a silent server."""

import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, wait
from typing import Any, TypeVar

from llamaaddon._host.cancellation import stop_if_cancelled

T = TypeVar("T")


def interruptibly(work: Callable[[Callable[[], None]], T]) -> T:
    """Run `work` on a thread, and wait until a cancel. It is given a function that raises after that."""
    outcome: Future[T] = Future()
    abandoned = threading.Event()

    def check() -> None:
        if abandoned.is_set():
            raise CancelledError

    def run() -> None:
        try:
            outcome.set_result(work(check))
        except BaseException as error:
            outcome.set_exception(error)

    stop_if_cancelled()
    try:
        threading.Thread(target=run, name="llamaaddon-download", daemon=True).start()
        while not wait([outcome], 0.05).done:
            stop_if_cancelled()
    finally:
        abandoned.set()
    return outcome.result()


def watched_bar(check: Callable[[], None]) -> type:
    """huggingface_hub's progress bar, which calls `check` whenever bytes arrive."""
    from huggingface_hub.utils.tqdm import tqdm

    class Bar(tqdm):  # type: ignore[misc,unused-ignore]
        def update(self, n: float | None = 1) -> Any:
            check()
            return super().update(n)

    return Bar

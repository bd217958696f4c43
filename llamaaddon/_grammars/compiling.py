"""Runs a compiler on a thread of its own, with a stack that fits its recursion and a limit on its time."""

from __future__ import annotations

import contextvars
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from llamaaddon._host.cancellation import cancellable, stop_if_cancelled
from llamaaddon.errors import GrammarError

MAX_SECONDS = 5  # of processor time; it catches what the limits on size leave
# llguidance takes 3 kB for each level, and gives up after 50,000 parts. Only the pages in use are memory.
_STACK_BYTES = 255 << 20

_T = TypeVar("_T")
_starting = threading.Lock()


class _Compiler(threading.Thread):
    pass


def run(kind: str, work: Callable[[], _T]) -> _T:
    """What `work` returns or raises. Past the time limit, its next `stop_if_cancelled` raises."""
    if isinstance(threading.current_thread(), _Compiler):
        return work()
    caller, earliest = contextvars.copy_context(), time.monotonic() + MAX_SECONDS
    results: list[_T] = []
    errors: list[BaseException] = []

    def check() -> None:
        caller.run(stop_if_cancelled)
        if time.monotonic() > earliest and time.thread_time() > MAX_SECONDS:
            raise GrammarError(f"the {kind} takes longer to compile than the limit of {MAX_SECONDS} s")

    def guarded() -> None:
        try:
            with cancellable(check):
                results.append(work())
        except RecursionError:
            errors.append(GrammarError(f"the {kind} is nested too deeply"))
        except BaseException as error:
            errors.append(error)

    thread = _Compiler(target=guarded, name="llamaaddon-compiler", daemon=True)
    with _starting:
        usual = threading.stack_size(_STACK_BYTES)
        try:
            thread.start()
        finally:
            threading.stack_size(usual)
    thread.join()
    if errors:
        raise errors.pop()
    return results[0]

"""Runs a compiler with a limit on its time, and on a stack that fits its recursion."""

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


def is_shallow(text: str) -> bool:
    """Whether our own parsers can read this on any thread's stack."""
    return len(text) <= 8000 and text.count("{") + text.count("[") <= 100 and text.count("(") <= 16


def run(kind: str, work: Callable[[], _T], shallow: bool = False) -> _T:
    """What `work` returns or raises. Past the time limit, its next `stop_if_cancelled` raises.

    A new thread would add half to the time of an everyday schema, so `shallow` work stays on the caller's.
    """
    caller = contextvars.copy_context()

    def limited() -> _T:
        earliest, limit = time.monotonic() + MAX_SECONDS, time.thread_time() + MAX_SECONDS

        def check() -> None:
            caller.run(stop_if_cancelled)
            if time.monotonic() > earliest and time.thread_time() > limit:
                raise GrammarError(f"the {kind} takes longer to compile than the limit of {MAX_SECONDS} s")

        try:
            with cancellable(check):
                return work()
        except RecursionError:
            raise GrammarError(f"the {kind} is nested too deeply") from None

    return (
        limited()
        if shallow or isinstance(threading.current_thread(), _Compiler)
        else _on_a_large_stack(limited)
    )


def _on_a_large_stack(work: Callable[[], _T]) -> _T:
    results: list[_T] = []
    errors: list[BaseException] = []

    def guarded() -> None:
        try:
            results.append(work())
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

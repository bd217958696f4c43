"""Lets long Python work on a thread notice that nobody wants its result any more."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar

CTRL_C_SECONDS = 0.2  # the longest wait on a lock: on Windows, Ctrl-C does not interrupt one

_check: ContextVar[Callable[[], None] | None] = ContextVar("check", default=None)


def stop_if_cancelled() -> None:
    """Long work calls this every few milliseconds, and lets whatever it raises pass."""
    if check := _check.get():
        check()


@contextlib.contextmanager
def cancellable(check: Callable[[], None]) -> Iterator[None]:
    """`check` raises once the work in this block is no longer wanted."""
    token = _check.set(check)
    try:
        yield
    finally:
        _check.reset(token)

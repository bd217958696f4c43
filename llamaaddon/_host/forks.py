"""Makes a fork wait for work that holds locks we cannot renew, such as those of an import."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator

_gate = threading.RLock()  # a fork holds it, so that no more work begins
_working: dict[int, threading.RLock] = {}  # by thread


@contextlib.contextmanager
def unforked() -> Iterator[None]:
    """No other thread forks during this block, or this function. The work has to be bounded."""
    if (thread := threading.get_ident()) in _working:
        yield
        return
    with (lock := threading.RLock()):
        try:
            with _gate:
                _working[thread] = lock
            yield
        finally:
            _working.pop(thread, None)


def _wait_for_work() -> None:
    _gate.acquire()
    for lock in [*_working.values()]:
        with lock:
            pass


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_wait_for_work, after_in_parent=_gate.release, after_in_child=_gate.release)

"""Runs a function in a child process, which a cancel kills at once, and which ends with its parent."""

import contextlib
import os
import pickle
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from llamaaddon._host.cancellation import stop_if_cancelled
from llamaaddon.errors import ModelLoadError

_BOOT = f"import sys; sys.path = sys.argv[1:]; from {__name__} import _serve; _serve()"
_STARTED = b"started\n"

_to_parent: IO[bytes]


class NoChildError(ModelLoadError):
    """This program is frozen or embedded, and cannot start an interpreter that has llamaaddon."""


def run_apart(
    failure: str,
    work: Callable[[], object],
    advance: Callable[[int], None] = lambda amount: None,
    avoided: Path | None = None,
) -> None:
    """`work` must be picklable. Its `OSError`, `MemoryError` or `ModelLoadError` is raised here.

    `failure` opens the message if the child dies. `advance` gets what the child gives `report`. The child
    imports nothing from the folder `avoided`.
    """
    no_child = NoChildError(f"{failure}: this program cannot start a Python interpreter")
    if getattr(sys, "frozen", False) or not Path(sys.executable or "").name.lower().startswith("python"):
        raise no_child
    folders = [
        folder for each in sys.path if (folder := Path(each).resolve()) != (avoided and avoided.resolve())
    ]
    try:
        child = subprocess.Popen(
            [sys.executable, "-c", _BOOT, *map(str, folders)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,  # the terminal's Ctrl-C is this process's to handle
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),  # the same on Windows
        )
    except OSError:
        raise no_child from None
    assert child.stdin and child.stdout
    messages: deque[Any] = deque()
    reader = threading.Thread(target=_read, args=(child.stdout, messages.append, advance), daemon=True)
    with child:
        try:
            reader.start()
            with contextlib.suppress(OSError):  # the child has ended
                pickle.dump(work, child.stdin)
            while child.returncode is None:
                stop_if_cancelled()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    child.wait(0.05)
            reader.join()
        finally:
            child.kill()
            child.wait()  # before the caller removes the file, which the child may be about to create
    if not messages:
        raise no_child
    if isinstance(messages[-1], Exception):
        raise messages[-1]
    if child.returncode:
        raise ModelLoadError(f"{failure}: its process ended with status {child.returncode}")


def _read(pipe: IO[bytes], keep: Callable[[Any], None], advance: Callable[[int], None]) -> None:
    with contextlib.suppress(EOFError, OSError, ValueError, pickle.UnpicklingError):
        if any(line.endswith(_STARTED) for line in pipe):  # after whatever a start-up script has printed
            keep(_STARTED)
            while isinstance(message := pickle.load(pipe), int):
                advance(message)
            keep(message)


def report(message: int | Exception) -> None:
    """For the child: an amount of progress."""
    pickle.dump(message, _to_parent)


def _serve() -> None:
    """The child. Its input closes when the parent dies."""
    global _to_parent

    def follow_the_parent() -> None:
        os.read(lifeline, 1)
        os._exit(1)

    _to_parent = os.fdopen(os.dup(1), "wb", 0)
    os.dup2(2, 1)
    _to_parent.write(_STARTED)
    work = pickle.load(sys.stdin.buffer)
    # On Windows, a library that looks at the standard input as it loads would wait for that read to end.
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    threading.Thread(target=follow_the_parent, daemon=True).start()
    try:
        work()
    except (ModelLoadError, OSError, MemoryError) as error:
        report(error)

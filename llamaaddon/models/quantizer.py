"""Quantizing that can be stopped at once.

llama.cpp stops only between tensors, and the largest of a large model takes many seconds. So such a model is
quantized in a child process, which can be killed.
"""

import contextlib
import json
import os
import pickle
import subprocess
import sys
import threading
from pathlib import Path

from llamaaddon._core.model import quantize as quantize_here
from llamaaddon._host.cancellation import stop_if_cancelled
from llamaaddon.errors import ModelLoadError
from llamaaddon.models.files import source_files

LARGEST_IN_PROCESS = 64 * 2**20  # bytes; below it, a tensor takes about as long as starting a process

_BOOT = f"import sys; sys.path = sys.argv[2:]; from {__name__} import _serve; _serve()"
_STARTED = b"started\n"


def quantize(source: Path, target: Path, file_type: int, kept: str) -> None:
    """Tensors whose names contain the pattern `kept`, unless that is empty, are written as F16."""
    is_large = sum(file.stat().st_size for file in source_files(source)) > LARGEST_IN_PROCESS
    if not (is_large and _quantized_apart(source, target, file_type, kept)):
        quantize_here(source, target, file_type, kept)


def _quantized_apart(source: Path, target: Path, file_type: int, kept: str) -> bool:
    """False if this program cannot start an interpreter that has llamaaddon."""
    if getattr(sys, "frozen", False) or not Path(sys.executable or "").name.lower().startswith("python"):
        return False
    job = json.dumps([str(source), str(target), file_type, kept])
    try:
        child = subprocess.Popen(
            [sys.executable, "-c", _BOOT, job, *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # the terminal's Ctrl-C is this process's to handle
        )
    except OSError:
        return False
    with child:
        try:
            while child.returncode is None:
                stop_if_cancelled()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    child.wait(0.05)
        finally:
            child.kill()
            child.wait()  # before the caller removes the file, which the child may be about to create
        _, started, outcome = child.stdout.read().partition(_STARTED) if child.stdout else (b"",) * 3
    if started and child.returncode:
        raise ModelLoadError(f"cannot quantize {source}: its process ended with status {child.returncode}")
    if outcome:
        raise pickle.loads(outcome)
    return bool(started)


def _serve() -> None:
    """The child. Its input closes when the parent dies."""

    def follow_the_parent() -> None:
        os.read(0, 1)
        os._exit(1)

    threading.Thread(target=follow_the_parent, daemon=True).start()
    os.write(1, _STARTED)
    try:
        quantize_here(*json.loads(sys.argv[1]))
    except (ModelLoadError, OSError, MemoryError) as error:
        os.write(1, pickle.dumps(error))

"""Quantizing that can be stopped at once.

llama.cpp stops only between tensors, and the largest of a large model takes many seconds. So such a model is
quantized in a child process, which can be killed.
"""

import contextlib
import functools
from pathlib import Path

from llamaaddon._core import model
from llamaaddon._core.model import quantize as quantize_here
from llamaaddon.models.child import NoChildError, run_apart
from llamaaddon.models.files import source_files

LARGEST_IN_PROCESS = 64 * 2**20  # bytes; below it, a tensor takes about as long as starting a process


def quantize(source: Path, target: Path, file_type: int, kept: str) -> None:
    """Tensors whose names contain the pattern `kept`, unless that is empty, are written as F16."""
    if sum(file.stat().st_size for file in source_files(source)) > LARGEST_IN_PROCESS:
        work = functools.partial(model.quantize, source, target, file_type, kept)
        with contextlib.suppress(NoChildError):
            return run_apart(f"cannot quantize {source}", work)
    return quantize_here(source, target, file_type, kept)

"""Tuned initial states, from a converted model or from a `.pth` file of their own."""

from __future__ import annotations

import base64
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from llamaaddon.errors import ModelLoadError, StateFileError
from llamaaddon.rwkv.state import State

Sizes = tuple[int, int, int]  # the layers, the heads and the head size


def from_metadata(text: str, sizes: Sizes, path: Path) -> State:
    try:
        return _state(np.frombuffer(base64.b64decode(text, validate=True), "<f4").reshape(*sizes, sizes[2]))
    except ValueError as error:
        raise ModelLoadError(f"{path} is damaged: its tuned state does not fit it ({error})") from None


def from_file(path: Path, sizes: Sizes, version: str) -> State:
    from llamaaddon.models.conversion.architectures.rwkv import tuned_state
    from llamaaddon.models.conversion.pth import open_checkpoint
    from llamaaddon.models.conversion.refusal import Unsupported

    try:
        with open_checkpoint(path) as weights:
            return _state(tuned_state(weights, sizes, version))
    except (ValueError, ModelLoadError, Unsupported) as error:
        reason = f"{error} is not supported" if isinstance(error, Unsupported) else error
        raise StateFileError(f"cannot load the tuned state {path}: {reason}") from None


def _state(matrices: NDArray[np.float32]) -> State:
    """Only the matrices are tuned. The shifts start at zero."""
    layers, heads, size, _ = matrices.shape
    shifts = np.zeros((layers, 2, heads * size), np.float32)
    parts = zip(shifts[:, 0], np.array(matrices, np.float32, order="C"), shifts[:, 1], strict=True)
    return State(array for layer in parts for array in layer)

"""Tensors that are read only when they are written, and the bookkeeping of a checkpoint's names."""

import fnmatch
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llamaaddon.models.conversion.refusal import Unsupported

Floats = NDArray[np.float32]

# NumPy has no bfloat16, so its bits travel as 16-bit integers.
STORAGE_TYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}


def are_sizes(values: object) -> bool:
    """Whether a file's shape, strides or offsets are a tuple that an array could have."""
    if not isinstance(values, tuple) or len(values) > 8:
        return False
    return all(type(value) is int and 0 <= value < 2**63 for value in values)


def to_floats(stored: NDArray[Any]) -> Floats:
    """Turn an array of one of `STORAGE_TYPES` into float32."""
    if stored.dtype.kind == "u":
        bits = stored.astype(np.uint32)
        bits <<= 16
        return bits.view(np.float32)
    return stored.astype(np.float32, copy=False)


@dataclass(frozen=True)
class Tensor:
    """A shape, in NumPy's order, and a way to get the values. `exact` keeps it F32 in a 16-bit file."""

    shape: tuple[int, ...]
    load: Callable[[], Floats]
    exact: bool = False

    @staticmethod
    def of(values: NDArray[Any]) -> "Tensor":
        return Tensor(values.shape, lambda: values.astype(np.float32))

    def map(self, change: Callable[[Floats], NDArray[Any]], shape: tuple[int, ...] | None = None) -> "Tensor":
        """Apply `change` on loading. `shape` is that of its result, if it differs."""
        return Tensor(shape or self.shape, lambda: change(self.load()), self.exact)

    def reshape(self, *shape: int) -> "Tensor":
        return self.map(lambda values: values.reshape(shape), shape)

    def transpose(self) -> "Tensor":
        """Swap the last two axes."""
        *rest, rows, columns = self.shape
        return self.map(lambda values: values.swapaxes(-1, -2), (*rest, columns, rows))

    def as_f32(self) -> "Tensor":
        return replace(self, exact=True)


class Weights:
    """A checkpoint's tensors. A converter takes or drops each one, so that none is lost unnoticed."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self._tensors = tensors

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def update(self, other: "Weights") -> None:
        self._tensors |= other._tensors

    def matching(self, pattern: str) -> list[str]:
        """The remaining names that fit a shell-style pattern."""
        return [name for name in self._tensors if fnmatch.fnmatchcase(name, pattern)]

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self._tensors:
            raise ValueError(f"the tensor {name} is missing")
        return self._tensors[name].shape

    def take(self, name: str, *shape: int) -> Tensor:
        """Remove and return a tensor, which must have `shape` apart from axes of length 1."""
        found = self.shape(name)
        if _squeezed(found) != _squeezed(shape):
            raise ValueError(f"the tensor {name} has shape {found}, not {shape}")
        return self._tensors.pop(name).reshape(*shape)

    def drop(self, *patterns: str) -> None:
        """Forget tensors that have no effect on the result."""
        for pattern in patterns:
            for name in self.matching(pattern):
                del self._tensors[name]

    def rename(self, change: Callable[[str], str]) -> None:
        self._tensors = {change(name): tensor for name, tensor in self._tensors.items()}

    def transpose(self, pattern: str) -> None:
        self._tensors |= {name: self._tensors[name].transpose() for name in self.matching(pattern)}

    def refuse_remaining(self) -> None:
        if names := sorted(self._tensors):
            more = f" (and {len(names) - 3} more)" if len(names) > 3 else ""
            raise Unsupported(f"the tensor {', '.join(names[:3])}{more}")


def _squeezed(shape: Iterable[int]) -> list[int]:
    return [length for length in shape if length != 1]

"""An RWKV state as plain arrays, its saved form, and its translation to and from llama.cpp's cells."""

from __future__ import annotations

import io
import math
import os
import tokenize
import zipfile
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from llamaaddon._host.archives import open_archive
from llamaaddon._host.files import replacing
from llamaaddon.errors import BackendError, StateFileError

MAX_LAYERS = 1024
MAX_VALUES = 2**26  # in each array of a file; a model of 14B parameters has 2**24

# The arrays of a layer, in each version of the saved form. The second is for RWKV-4.
_PARTS = {
    1: ("attention_shift", "wkv", "feed_forward_shift"),
    2: ("attention_shift", "numerator", "denominator", "exponent", "feed_forward_shift"),
}
_NAMES = dict.fromkeys(("version", *_PARTS[1], *_PARTS[2]))


class State(list[NDArray[np.float32]]):
    """Three float32 arrays per layer, as in ChatRWKV: attention shift, WKV matrices, feed-forward shift.

    RWKV-4 has five, with three vectors in place of the matrices.

    It is independent of the model that made it, and can be deep-copied, pickled or saved. The arrays that
    `forward` puts in it are read-only: replace an item, or edit a deep copy.
    """

    def to_arrays(self) -> dict[str, NDArray[Any]]:
        """The saved form: a version number, and each part stacked over the layers."""
        is_vectors = len(self) % 5 == 0 and {np.ndim(array) for array in self} == {1}
        version = 2 if is_vectors else 1
        names = _PARTS[version]
        parts = {name: np.array(self[index :: len(names)], "<f4") for index, name in enumerate(names)}
        return {"version": np.array(version), **parts}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, ArrayLike]) -> State:
        """The inverse of `to_arrays`. Raises `StateFileError` for anything else."""
        version = np.asarray(arrays.get("version", 1))
        if version.ndim or version.item() not in _PARTS:
            raise StateFileError(f"the state has format version {version}, and this release reads 1 and 2")
        names = _PARTS[version.item()]
        if missing := [name for name in ("version", *names) if name not in arrays]:
            raise StateFileError(f"this is not an RWKV state: it lacks {', '.join(missing)}")
        parts = [np.array(arrays[name], np.float32) for name in names]
        if len({part.shape[:1] for part in parts}) > 1 or parts[0].ndim == 0:
            raise StateFileError(f"the state's parts do not match: {[part.shape for part in parts]}")
        if len(parts[0]) > MAX_LAYERS:
            raise StateFileError(f"the state has {len(parts[0])} layers, and the limit is {MAX_LAYERS}")
        return cls(array for layer in zip(*parts, strict=True) for array in layer)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write `to_arrays()` as an `.npz` archive under exactly this name, atomically."""
        arrays: dict[str, Any] = self.to_arrays()
        with replacing(path) as partial, partial.open("wb") as file:
            np.savez(file, **arrays)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> State:
        """Read what `save` wrote, running no code from it. A damaged file raises `StateFileError`."""
        try:
            with open_archive(path) as archive:
                if any(name.endswith("/data.pkl") for name in archive.namelist()):
                    raise ValueError("it is a PyTorch file; the model's load_tuned_state reads a tuned state")
                names = [name for name in _NAMES if f"{name}.npy" in archive.namelist()]
                return cls.from_arrays({name: _read_array(archive, f"{name}.npy") for name in names})
        except (zipfile.BadZipFile, StateFileError, ValueError) as error:
            raise StateFileError(f"cannot load the state {os.fspath(path)}: {error}") from None

    def __reduce__(self) -> tuple[Any, ...]:
        return State.from_arrays, (self.to_arrays(),)


def _read_array(archive: zipfile.ZipFile, name: str) -> NDArray[Any]:
    """NumPy would allocate whatever the header claims, so that is checked first."""
    with archive.open(name) as file:
        head = io.BytesIO(file.read(4096))
    is_first = np.lib.format.read_magic(head) == (1, 0)  # type: ignore[no-untyped-call,unused-ignore]
    read_header = np.lib.format.read_array_header_1_0 if is_first else np.lib.format.read_array_header_2_0
    try:
        shape, _, dtype = read_header(head)  # type: ignore[no-untyped-call,unused-ignore]
    except (SyntaxError, TypeError, LookupError, RecursionError, MemoryError, tokenize.TokenError):
        raise ValueError(f"the header of {name} is damaged") from None
    if dtype.kind not in "fiu" or any(type(length) is not int or length < 0 for length in shape):
        raise ValueError(f"{name} is not an array of numbers")
    if math.prod(filter(None, shape)) > MAX_VALUES:
        raise ValueError(f"{name} has the shape {shape}, and the limit is {MAX_VALUES:,} values")
    if head.tell() + math.prod(shape) * dtype.itemsize != archive.getinfo(name).file_size:
        raise ValueError(f"{name} does not have the size that its header gives")
    with archive.open(name) as file:  # anew, since a seek can switch zipfile's checksum off
        array: NDArray[Any] = np.lib.format.read_array(file, allow_pickle=False)  # type: ignore[no-untyped-call,unused-ignore]
        return array


class CellFormat:
    """Where the arrays lie in llama.cpp's serialised sequence. Everything else is copied from a sample."""

    def __init__(self, sample: bytes, layers: int, width: int, head_size: int) -> None:
        def rows(*shape: int) -> np.dtype[np.void]:
            return np.dtype(([("type", "=i4"), ("size", "=u8"), ("values", "=f4", shape)], (layers,)))

        shifts, matrices = rows(2, width), rows(width // head_size, head_size, head_size)
        header = max(len(sample) - shifts.itemsize - matrices.itemsize, 0)
        self._layout = np.dtype([("header", f"V{header}"), ("shifts", shifts), ("matrices", matrices)])
        self._sample = sample
        if len(sample) != self._layout.itemsize or not self._sizes_agree():
            raise BackendError("this build of llama.cpp lays out RWKV states in an unknown way")

    def _sizes_agree(self) -> bool:
        record = np.frombuffer(self._sample, self._layout)
        parts = record["shifts"][0], record["matrices"][0]
        return all((part["size"] == part["values"][0].nbytes).all() for part in parts)

    def unpack(self, cells: bytes | bytearray) -> list[NDArray[np.float32]]:
        """Views of `cells`, in the order of a `State`."""
        record = np.frombuffer(cells, self._layout)
        shifts, matrices = record["shifts"]["values"][0], record["matrices"]["values"][0]
        return [array for layer in zip(shifts[:, 0], matrices, shifts[:, 1], strict=True) for array in layer]

    def pack(self, state: Sequence[ArrayLike]) -> bytes:
        """The inverse of `unpack`. Raises `ValueError` if the state has another model's shapes."""
        cells = bytearray(self._sample)
        copy_into(self.unpack(cells), state)
        return bytes(cells)


def copy_into(targets: Sequence[NDArray[np.float32]], state: Sequence[ArrayLike]) -> None:
    """Raises `ValueError` if the state has another model's shapes."""
    if len(state) != len(targets):
        raise ValueError(f"the state has {len(state)} arrays, but this model's has {len(targets)}")
    for index, (target, given) in enumerate(zip(targets, state, strict=True)):
        array = np.asarray(given, np.float32)
        if array.shape != target.shape:
            raise ValueError(f"state[{index}] has shape {array.shape}, but this model's is {target.shape}")
        target[...] = array

"""Reading PyTorch's `.pth` checkpoints without PyTorch, and without running code from them.

A checkpoint is a zip archive: one pickle that describes the tensors, and one member per storage.
"""

import contextlib
import math
import pickle
import zipfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from llamaaddon._host import model_file
from llamaaddon._host.archives import open_archive
from llamaaddon.models.conversion.pickles import unpickle
from llamaaddon.models.conversion.refusal import Unsupported
from llamaaddon.models.conversion.tensors import STORAGE_TYPES, Floats, Tensor, Weights, are_sizes, to_floats

MAX_DESCRIPTION_BYTES = 2 * 2**20
MAX_EXPANSION = 16  # values for each byte of the file; compression, shared storages and strides of 0 add some

_STORAGES = {"DoubleStorage": "F64", "FloatStorage": "F32", "HalfStorage": "F16", "BFloat16Storage": "BF16"}


class _View(NamedTuple):
    """Where a tensor lies in a storage. The offset and strides count elements."""

    storage_class: str
    member: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def span(self) -> int:
        """The elements from its first to its last."""
        return 1 + sum((length - 1) * step for length, step in zip(self.shape, self.strides, strict=True))


def _find(module: str, name: str) -> Any:
    """Resolves the few names that a dictionary of tensors needs, to inert stand-ins, and no others."""
    if (module, name) == ("collections", "OrderedDict"):
        return lambda arguments: {}
    if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
        return _view
    if (module, name) == ("torch._utils", "_rebuild_parameter"):
        return lambda arguments: arguments[0]
    if module == "torch" and name.endswith("Storage"):
        return name
    raise ValueError(f"it refers to {module}.{name}, and only plain tensors are read from a checkpoint")


def _view(arguments: tuple[Any, ...]) -> _View:
    view = _View(arguments[0][0], arguments[0][1], arguments[1], arguments[2], arguments[3])
    is_named = isinstance(view.storage_class, str) and isinstance(view.member, str)
    is_placed = all(map(are_sizes, [(view.offset,), view.shape, view.strides]))
    if not (is_named and is_placed and len(view.shape) == len(view.strides)):
        raise pickle.UnpicklingError("a tensor has an impossible shape or place")
    return view


@contextlib.contextmanager
def open_checkpoint(path: Path) -> Iterator[Weights]:
    """Yield a checkpoint's tensors, which can be loaded until exit. A damaged file raises `ValueError`."""
    model_file.check_download(path)
    try:
        with open_archive(path) as archive:
            pickles = [name for name in archive.namelist() if name.endswith("/data.pkl")]
            if len(pickles) != 1:
                raise zipfile.BadZipFile("no data.pkl")
            root = pickles[0].removesuffix("data.pkl")
            if f"{root}byteorder" in archive.namelist() and _small(archive, f"{root}byteorder") != b"little":
                raise Unsupported("a big-endian checkpoint")
            views = _views(_small(archive, pickles[0]), path.stat().st_size)
            yield Weights(
                {name: Tensor(view.shape, partial(_read, archive, root, name, view)) for name, view in views}
            )
    except (zipfile.BadZipFile, pickle.UnpicklingError) as error:
        raise ValueError(f"it is damaged, or not a checkpoint of PyTorch 1.6 or later ({error})") from error


def _small(archive: zipfile.ZipFile, name: str) -> bytes:
    with archive.open(name) as file:
        data = file.read(MAX_DESCRIPTION_BYTES + 1)
    if len(data) > MAX_DESCRIPTION_BYTES:
        raise ValueError(f"its {name} is larger than {MAX_DESCRIPTION_BYTES >> 20} MiB, which is the limit")
    return data


def _views(description: bytes, file_size: int) -> list[tuple[str, _View]]:
    content = unpickle(description, _find, lambda identity: (identity[1], identity[2]))
    if not isinstance(content, dict):
        raise Unsupported("a checkpoint that is not a dictionary of tensors")
    values = 0
    for name, view in content.items():
        if not isinstance(view, _View):
            raise Unsupported(f"the entry {name!r}, which a raw checkpoint does not have,")
        values += max(view.span, math.prod(filter(None, view.shape)))
    furthest = max((view.offset for view in content.values()), default=0)
    if max(values, furthest) > MAX_EXPANSION * file_size:
        raise ValueError(
            f"it is damaged: its tensors claim more than {MAX_EXPANSION} values for each byte of the file"
        )
    return list(content.items())


def _read(archive: zipfile.ZipFile, root: str, name: str, view: _View) -> Floats:
    if view.storage_class not in _STORAGES:
        raise Unsupported(f"the data type {view.storage_class} of {name}")
    dtype = np.dtype(STORAGE_TYPES[_STORAGES[view.storage_class]])
    span = max(view.span, 0)
    try:
        member = archive.getinfo(f"{root}data/{view.member}")
    except KeyError:
        raise ValueError(f"the data of {name} is missing") from None
    if (view.offset + span) * dtype.itemsize > member.file_size:
        raise ValueError(f"the tensor {name} lies outside its storage")
    # Many tensors may share one storage, so read only the span of this one.
    with archive.open(member) as file:
        file.seek(view.offset * dtype.itemsize)
        data = file.read(span * dtype.itemsize)
    strides = [stride * dtype.itemsize for stride in view.strides]
    return to_floats(np.ndarray(view.shape, dtype, data, strides=strides))

"""Reading PyTorch's `.pth` checkpoints without PyTorch, and without running code from them.

A checkpoint is a zip archive: one pickle that describes the tensors, and one member per storage.
"""

import collections
import contextlib
import pickle
import zipfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from llamaaddon._host import model_file
from llamaaddon.models.conversion.refusal import Unsupported
from llamaaddon.models.conversion.tensors import STORAGE_TYPES, Floats, Tensor, Weights, to_floats

_STORAGES = {"DoubleStorage": "F64", "FloatStorage": "F32", "HalfStorage": "F16", "BFloat16Storage": "BF16"}


class _View(NamedTuple):
    """Where a tensor lies in a storage. The offset and strides count elements."""

    storage_class: str
    member: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Unpickler(pickle.Unpickler):
    """Resolves the few names that a dictionary of tensors needs, to inert stand-ins, and no others."""

    def find_class(self, module: str, name: str) -> Any:
        # Each function is made afresh, because a pickle can set attributes on what it is given.
        if (module, name) == ("collections", "OrderedDict"):
            return lambda *items: collections.OrderedDict(*items)
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda storage, offset, shape, strides, *_: _View._make((*storage, offset, shape, strides))
        if (module, name) == ("torch._utils", "_rebuild_parameter"):
            return lambda tensor, *_: tensor
        if module == "torch" and name.endswith("Storage"):
            return name
        raise ValueError(f"it refers to {module}.{name}, and only plain tensors are read from a checkpoint")

    def persistent_load(self, identity: Any) -> tuple[str, str]:
        _, storage_class, member, *_ = identity
        return storage_class, member


@contextlib.contextmanager
def open_checkpoint(path: Path) -> Iterator[Weights]:
    """Yield a checkpoint's tensors, which can be loaded until exit. A damaged file raises `ValueError`."""
    model_file.check_download(path)
    try:
        with zipfile.ZipFile(path) as archive:
            pickles = [name for name in archive.namelist() if name.endswith("/data.pkl")]
            if len(pickles) != 1:
                raise zipfile.BadZipFile("no data.pkl")
            root = pickles[0].removesuffix("data.pkl")
            if f"{root}byteorder" in archive.namelist() and archive.read(f"{root}byteorder") != b"little":
                raise Unsupported("a big-endian checkpoint")
            with archive.open(pickles[0]) as file:
                content = _Unpickler(file).load()
            if not isinstance(content, dict):
                raise Unsupported("a checkpoint that is not a dictionary of tensors")
            tensors = {}
            for name, view in dict.items(content):
                if not isinstance(view, _View):
                    raise Unsupported(f"the entry {name!r}, which a raw checkpoint does not have,")
                tensors[name] = Tensor(view.shape, partial(_read, archive, root, name, view))
            yield Weights(tensors)
    except (zipfile.BadZipFile, pickle.UnpicklingError, EOFError) as error:
        raise ValueError(f"it is damaged, or not a checkpoint of PyTorch 1.6 or later ({error})") from error


def _read(archive: zipfile.ZipFile, root: str, name: str, view: _View) -> Floats:
    if view.storage_class not in _STORAGES:
        raise Unsupported(f"the data type {view.storage_class} of {name}")
    dtype = np.dtype(STORAGE_TYPES[_STORAGES[view.storage_class]])
    if min(view.offset, *view.strides) < 0:
        raise ValueError(f"the tensor {name} lies outside its storage")
    span = 1 + sum((length - 1) * stride for length, stride in zip(view.shape, view.strides, strict=True))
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

"""Loading, planning and quantizing models, and loading their adapters."""

from __future__ import annotations

import contextlib
import errno
import os
import warnings
from collections.abc import Callable, Collection, Sequence

from llamaaddon import _addon
from llamaaddon._addon import AddonModel as Model
from llamaaddon._addon import AddonModelLora as Lora
from llamaaddon._addon import _Load as Outline
from llamaaddon._core import devices, runtime
from llamaaddon._host import backends, digests, llama_log, model_file, system
from llamaaddon._host.cancellation import stop_if_cancelled
from llamaaddon.errors import ModelLoadError
from llamaaddon.types import StrPath
from llamaaddon.types import _MemoryKind as MemoryKind

__all__ = ["Lora", "MemoryKind", "Model", "Outline"]

_MOST_TO_PACK = 2 / 3  # of the free memory, which leaves room for a cache; a mapped file can be paged
_POOLS_TO_RANK = "4"
_FAILED_WRITES = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.EROFS)

EXPERTS = _addon._experts_pattern()
has_lazy_pages = _addon._has_lazy_pages
has_invocation_tokens = Lora._has_invocation_tokens
memory_kind = Model._memory_kind
require_same_tokens = _addon._require_same_tokens
adds_separator = Model._adds_separator
end_tokens = Model._end_tokens
tokens_with = Model._tokens_with


def load(model: Model) -> None:
    model._adopt(read(model))


def read(
    model: Model, report: Callable[[float], object] | None = None, path: str | None = None
) -> _addon._Load | None:
    """The first half of `load`, for a caller that may yet drop the result. None if there is none.

    `path` takes the place of the model's own.
    """
    from llamaaddon._core import tokenizer  # here, so that importing llamaaddon stays quick

    if not model._needs_reading():
        return model._staged
    if (path := path or model._file) == "":
        raise ValueError("a model whose path is empty needs a source")
    parts = model_file.check(path)
    digests.note(model, parts)
    model._correct(dict(tokenizer.corrections(model_file.read_head(parts[0]))))
    size = sum(map(os.path.getsize, parts))
    has_room = not model._has_weights or size <= _MOST_TO_PACK * system.memory()["free"]
    with contextlib.closing(devices_of(model)) as device_set:
        loaded = model._read(path, device_set, has_room, report)
        log_names = device_set.log_names()
    if loaded is None:
        return None
    try:
        if reason := loaded.refusal or llama_log.ignored_override(loaded.log):
            raise ModelLoadError(llama_log.explain_file(path, reason))
        loaded.log_names, loaded.weights = log_names, []
        if model._has_weights:
            loaded.fingerprint = model_file.fingerprint(parts, model._overridden)
            loaded.classifies = _classifies(loaded, sizes := tensor_sizes(parts))
            refuse_a_head(model, sizes)
            loaded.offloaded = llama_log.offloaded_layers(loaded.log)
            loaded.weights = list(llama_log.weights(loaded.log, sizes))
    except BaseException:
        loaded.drop()  # or the traceback would keep its memory
        raise
    model._staged = loaded
    return loaded


def _classifies(loaded: _addon._Load, tensors: dict[str, int]) -> bool:
    """llama.cpp counts one output on every model, and its converter gives some embedders a label."""
    architecture = loaded.metadata.get("general.architecture")
    if loaded.metadata.get(f"{architecture}.pooling_type") == _POOLS_TO_RANK:
        return True
    is_encoder: bool = loaded.metadata.get(f"{architecture}.attention.causal") == "false"
    return is_encoder and ("cls.weight" in tensors or "cls.output.weight" in tensors)


def tensor_sizes(parts: Sequence[str]) -> dict[str, int]:
    """The bytes of each tensor in files that llama.cpp has accepted. It would crash on a damaged type."""
    sizes = {}
    for part in parts:
        for name, kind, size in _addon._tensors(part):
            model_file.check_tensor(part, name, kind)
            sizes[name] = size
    return sizes


def is_head_alone(tensors: Collection[str]) -> bool:
    """Whether these are the tensors of a draft head's side file."""
    if any(name.startswith("blk.0.") for name in tensors):
        return "nextn.pre_projection.weight" in tensors  # Gemma's has layers of its own
    return any(".nextn." in name for name in tensors)


def refuse_a_head(model: Model, tensors: Collection[str]) -> None:
    """llama.cpp would load one as a model, and crash on its first context."""
    if not model._with_head and is_head_alone(tensors):
        raise ModelLoadError(f"{model._file} is a draft head, not a model: give it to an Engine as draft=")


def devices_of(model: Model) -> _addon._DeviceSet:
    """Choose the model's devices, and connect to its workers."""
    if not model._has_weights:
        return devices.choose([])
    # llama.cpp takes memory on a GPU that has no layers, to evaluate prompts there.
    wants_no_gpu = not model._offloads and model._device_names is None and model._shares is None
    return devices.choose([] if wants_no_gpu else model._device_names, model._worker_addresses, model._shares)


def outline(model: Model, device_set: _addon._DeviceSet, layers: int) -> Outline:
    """The model as llama.cpp would place it with `layers` offloaded. Reads no weights."""
    planned = model._outline(device_set, layers)
    if planned.refusal:
        raise ModelLoadError(llama_log.explain_file(model._file, planned.refusal))
    return planned


def warn_of_an_unused_gpu(model: Model) -> None:
    """For a public function to call once it has loaded a model."""
    if model._expects_gpu and not model.getOffloadedLayers():
        reason = backends.why_no_gpu(devices.statuses())
        warnings.warn(f"GPU layers were asked for, but all run on the CPU: {reason}", stacklevel=3)


def file_of(model: Model) -> str:
    return model._file


def is_read_with_its_head(model: Model) -> bool:
    return model._with_head


def belongs_to(lora: Lora, model: Model) -> bool:
    return lora._model is model


def load_lora(model: Model, lora: Lora) -> None:
    """Does nothing if it is loaded. Raises if it was created for another model."""
    if not lora._needs_reading(model):
        return
    digests.note(lora, model_file.check(lora._file, adapter=True))
    with _addon._Transcript() as transcript:
        is_read = lora._read()
    if not is_read:
        raise ModelLoadError(llama_log.explain_file(lora._file, transcript.reason()))
    try:
        tensor_sizes([lora._file])
    except BaseException:
        lora._adopt(False)
        raise
    lora._adopt(True)


def quantize(source: StrPath, target: StrPath, file_type: int, kept: str) -> None:
    """Tensors whose names contain the pattern `kept`, unless that is empty, are written as F16."""
    paths = _addon._path(source, "source"), _addon._path(target, "target")
    model_file.check(paths[0])
    runtime.start()
    with _addon._Transcript() as transcript:
        failure = _addon._quantize(*paths, file_type, system.math_cores(), kept, stop_if_cancelled)
    runtime.flush_log()
    if failure in _FAILED_WRITES:
        raise OSError(failure, os.strerror(failure), os.fspath(target))
    if failure is not None:
        raise ModelLoadError(f"cannot quantize {os.fspath(source)}: {transcript.reason()}")

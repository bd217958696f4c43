"""The RWKV versions that run on graphs of our own."""

from __future__ import annotations

import mmap

from llamaaddon import _addon
from llamaaddon._core import arguments, runtime
from llamaaddon._core.model import Model
from llamaaddon._host import llama_log, system
from llamaaddon.errors import ModelLoadError

_MOST_THREADS = 512


class RwkvNetwork(_addon._RwkvNetwork):
    """Loads the weights of `model`, which holds only the vocabulary. `threads` is as for a context."""

    def __init__(self, model: Model, version: str, threads: int | None) -> None:
        super().__init__(model)
        count = system.math_cores()
        if threads is not None:
            count = arguments.integer(threads, "threads", 0, _MOST_THREADS) or system.logical_cores()
        with open(model._file, "rb") as file:
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        refusal = self._read(model, mapping, version, min(count, _MOST_THREADS), threads is not None)
        runtime.flush_log()
        if refusal:
            raise ModelLoadError(llama_log.explain_file(model._file, refusal))

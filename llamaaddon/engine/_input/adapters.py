"""From a request's `lora` to a loaded adapter."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import Any

from llamaaddon._core import arguments
from llamaaddon._core.model import Lora, Model, belongs_to, file_of, has_invocation_tokens, load_lora
from llamaaddon._core.worker import worker_of
from llamaaddon.engine._requests import Adapter
from llamaaddon.models.resolve import resolve_adapter


class Adapters:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._by_path: dict[str, Lora] = {}
        self._resolved: dict[str, str] = {}  # the files of folders and `hf:` names

    def get(self, lora: object) -> Adapter | None:
        """Blocks while a file is downloaded, converted and loaded, which happens once."""
        if lora is None:
            return None
        source, scale = lora if isinstance(lora, tuple) else (lora, 1.0)
        if isinstance(scale, bool) or not isinstance(scale, (int, float)) or not math.isfinite(scale):
            raise ValueError(f"an adapter's scale must be a finite number, not {scale!r}")
        if not isinstance(source, Lora):
            source = self._file(source)
        loaded = self._known(source) or worker_of(self._model).call(
            lambda: self._known(source) or self._load(source), [self._model]
        )
        if has_invocation_tokens(loaded):
            raise ValueError(
                f"{loaded.filePath} is an activated LoRA, which applies only from its invocation tokens on. "
                "An Engine applies an adapter to the whole prompt, so use AddonContext.setLoras"
            )
        return Adapter(loaded, scale)

    def _file(self, given: Any) -> str:
        path = os.path.realpath(arguments.path(given, "lora"))
        if path in self._by_path or os.path.isfile(path):
            return path
        if path not in self._resolved:
            self._resolved[path] = str(resolve_adapter(os.fsdecode(given), Path(file_of(self._model))))
        return self._resolved[path]

    def _known(self, source: Lora | str) -> Lora | None:
        if isinstance(source, str):
            return self._by_path.get(source)
        return source if belongs_to(source, self._model) and not source.disposed else None

    def _load(self, source: Lora | str) -> Lora:
        if isinstance(source, str):
            self._by_path[source] = self._load(Lora(self._model, source))
            return self._by_path[source]
        load_lora(self._model, source)  # or raises why it cannot be used
        return source

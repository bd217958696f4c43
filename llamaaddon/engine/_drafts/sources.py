"""Finds the network that drafts for a model, if there is one. Reads no weights."""

from __future__ import annotations

import contextlib
import warnings
from pathlib import Path
from typing import NamedTuple

from llamaaddon._core.model import is_head_alone, tensor_sizes
from llamaaddon._host import llama_log, model_file
from llamaaddon.devices.memory import Planner
from llamaaddon.errors import ModelLoadError
from llamaaddon.models import resolve_model
from llamaaddon.models.side_files import find_draft_head
from llamaaddon.types import StrPath


class Sources(NamedTuple):
    head: Path | None = None  # the model's own file, or a side file
    model: Path | None = None
    is_named: bool = False

    def refuse_head(self, model: StrPath, reason: Exception) -> None:
        """An error if it was named, and else a warning."""
        message = f"the draft head in {self.head} is damaged, or is not for {model}: {reason}"
        if self.is_named:
            raise ModelLoadError(message) from None
        warnings.warn(f"{message}. The model runs without it", stacklevel=1)


def find(name: StrPath, path: Path, draft: StrPath | None) -> Sources:
    """For the model `name`, which has been resolved to `path`."""
    if draft is None:
        return Sources(path if _has_head(path) else find_draft_head(name, path))
    named = resolve_model(draft)
    if _names_a_head(named) and is_head_alone(_tensors(named)):
        return Sources(named, is_named=True)
    return Sources(model=named, is_named=True)


def _names_a_head(path: Path) -> bool:
    return b".nextn_predict_layers" in model_file.read_head(model_file.check(str(path))[0])


def _has_head(path: Path) -> bool:
    """A file may count a head's layers that it lacks, or that llama.cpp never loads."""
    if not _names_a_head(path) or is_head_alone(tensors := _tensors(path)):
        return False
    with contextlib.closing(Planner(path, {"gpuLayers": 0, "_withHead": True}, None)) as planner:
        try:
            outline = planner.outline(0)
        except ModelLoadError:
            return True  # planning tells whether the head is at fault
        loaded = tensors - set(llama_log.find("unused", outline.log))
        return any(".nextn." in name for name in loaded)


def _tensors(path: Path) -> set[str]:
    return set(tensor_sizes(model_file.check(str(path))))

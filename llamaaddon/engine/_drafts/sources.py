"""Finds the network that drafts for a model, if there is one. Reads no weights."""

from __future__ import annotations

import contextlib
import warnings
from pathlib import Path
from typing import NamedTuple

from llamaaddon._core.model import Outline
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
    if not _names_a_head(named):
        return Sources(model=named, is_named=True)
    with contextlib.closing(_planner(named)) as planner:
        outline = planner.outline(0)
        is_assistant = outline.metadata["general.architecture"].endswith("-assistant")
        has_trunk = not is_assistant and _has_tensor(outline, "blk.0.")
    return Sources(model=named, is_named=True) if has_trunk else Sources(named, is_named=True)


def _names_a_head(path: Path) -> bool:
    return b".nextn_predict_layers" in model_file.read_head(model_file.check(str(path))[0])


def _has_head(path: Path) -> bool:
    """A file may count a head's layers that it lacks, or that llama.cpp never loads."""
    if not _names_a_head(path):
        return False
    with contextlib.closing(_planner(path)) as planner:
        try:
            outline = planner.outline(0)
        except ModelLoadError:
            return True  # planning tells whether the head is at fault
        return outline.memory_kind().rolls_back and _has_tensor(outline, ".nextn.")


def _planner(path: Path) -> Planner:
    return Planner(path, {"gpuLayers": 0, "_withHead": True}, None)


def _has_tensor(outline: Outline, part: str) -> bool:
    return any(part in name for name in llama_log.find("tensor", outline.log))

"""The addon's questions about architectures."""

from __future__ import annotations

from llamaaddon import _addon
from llamaaddon.types import _MemoryKind


def getAllArchs() -> list[str]:
    """Every value of `general.architecture` that this llama.cpp knows."""
    return _addon._architectures()


def getIsArchSupported(architecture: str) -> bool:
    """Whether it is one of `getAllArchs()`."""
    if not isinstance(architecture, str):
        raise TypeError(f"architecture must be a str, not {type(architecture).__name__}")
    return architecture in getAllArchs()


def getIsArchRecurrent(architecture: str) -> bool | None:
    """Whether it keeps one state instead of a cell for each token, as Mamba does. None if it is unknown."""
    kind = _memory_kind(architecture)
    return None if kind is None else not kind.has_cells


def getIsArchHybrid(architecture: str) -> bool | None:
    """Whether it keeps both, as Qwen3.5 does. None if it is unknown."""
    kind = _memory_kind(architecture)
    return None if kind is None else kind.has_cells and kind.recurrent


def _memory_kind(architecture: str) -> _MemoryKind | None:
    if not getIsArchSupported(architecture):
        return None
    return _addon._memory_kind_of(architecture) or _MemoryKind()

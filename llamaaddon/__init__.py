"""Local language models for asyncio programs. This module is node-llama-cpp's addon, plus an `Engine`."""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
from typing import TYPE_CHECKING, Any

if (_extension := importlib.util.find_spec("llamaaddon._addon")) is None:
    raise ImportError(
        f"llamaaddon was imported from {__path__[0]}, a source folder without its compiled extension. "
        "Run `pip install .` in the checkout and start Python in another folder, "
        "or run `pip install -e .` to work in this one."
    )
if sys.platform == "win32":  # where a library cannot say where those that it needs are
    os.add_dll_directory(os.path.join(os.path.dirname(str(_extension.origin)), "lib"))

from llamaaddon._addon import (
    AddonGrammarEvaluationState,
    AddonSampler,
    getBlockSizeForGgmlType,
    getConsts,
    getGgmlGraphOverheadCustom,
    getGgmlType,
    getSupportsMlock,
    getSupportsMmap,
    getTypeSizeForGgmlType,
    markLoaded,
    setLogger,
    setLoggerLogLevel,
    setLoggerLogLevelOverride,
)
from llamaaddon._core.architectures import (
    getAllArchs,
    getIsArchHybrid,
    getIsArchRecurrent,
    getIsArchSupported,
)
from llamaaddon._core.grammar import AddonGrammar
from llamaaddon._core.queries import (
    ensureGpuDeviceIsSupported,
    getGpuDeviceInfo,
    getGpuSupportsMmap,
    getGpuType,
    getGpuVramInfo,
    getMathCores,
    getMemoryInfo,
    getProcessMemoryInfo,
    getSupportsGpuOffloading,
    getSwapInfo,
)
from llamaaddon._core.runtime import loadBackends, setEnv, setNuma, systemInfo
from llamaaddon._host.text_files import decode_text
from llamaaddon.binding.context import AddonContext, AddonContextSequenceCheckpoint
from llamaaddon.binding.lifetime import dispose, getSystemMemoryInfo, init
from llamaaddon.binding.metadata import AddonGgufMetadata
from llamaaddon.binding.model import AddonModel, AddonModelLora
from llamaaddon.errors import (
    BackendError,
    ContextBusyError,
    ContextFullError,
    DecodeError,
    DisposedError,
    GrammarError,
    LlamaError,
    ModelLoadError,
    OverloadedError,
    StateFileError,
    ToolError,
)

if TYPE_CHECKING:
    from llamaaddon import server as server
    from llamaaddon._chat import AddonJinjaRenderer
    from llamaaddon.devices import probe
    from llamaaddon.engine import Engine, SyncEngine
    from llamaaddon.models import resolve_model

    __version__: str

__all__ = [
    "AddonContext",
    "AddonContextSequenceCheckpoint",
    "AddonGgufMetadata",
    "AddonGrammar",
    "AddonGrammarEvaluationState",
    "AddonJinjaRenderer",
    "AddonModel",
    "AddonModelLora",
    "AddonSampler",
    "BackendError",
    "ContextBusyError",
    "ContextFullError",
    "DecodeError",
    "DisposedError",
    "Engine",
    "GrammarError",
    "LlamaError",
    "ModelLoadError",
    "OverloadedError",
    "StateFileError",
    "SyncEngine",
    "ToolError",
    "decode_text",
    "dispose",
    "ensureGpuDeviceIsSupported",
    "getAllArchs",
    "getBlockSizeForGgmlType",
    "getConsts",
    "getGgmlGraphOverheadCustom",
    "getGgmlType",
    "getGpuDeviceInfo",
    "getGpuSupportsMmap",
    "getGpuType",
    "getGpuVramInfo",
    "getIsArchHybrid",
    "getIsArchRecurrent",
    "getIsArchSupported",
    "getMathCores",
    "getMemoryInfo",
    "getProcessMemoryInfo",
    "getSupportsGpuOffloading",
    "getSupportsMlock",
    "getSupportsMmap",
    "getSwapInfo",
    "getSystemMemoryInfo",
    "getTypeSizeForGgmlType",
    "init",
    "loadBackends",
    "markLoaded",
    "probe",
    "resolve_model",
    "setEnv",
    "setLogger",
    "setLoggerLogLevel",
    "setLoggerLogLevelOverride",
    "setNuma",
    "systemInfo",
]

# Imported on first use, so that a script that only probes the machine starts quickly.
_LAZY = {
    "AddonJinjaRenderer": "llamaaddon._chat",
    "Engine": "llamaaddon.engine",
    "SyncEngine": "llamaaddon.engine",
    "probe": "llamaaddon.devices",
    "resolve_model": "llamaaddon.models",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name == "__version__":
            return importlib.import_module("importlib.metadata").version(__name__)
        if name == "server":  # not in `__all__` or `dir`, whose readers would fail without the extra
            return importlib.import_module("llamaaddon.server")
        if name not in _LAZY:
            raise AttributeError(f"module 'llamaaddon' has no attribute {name!r}")
        return getattr(importlib.import_module(_LAZY[name]), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *_LAZY})

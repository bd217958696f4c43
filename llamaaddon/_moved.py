"""Keeps the import paths of earlier releases working."""

from __future__ import annotations

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

_MOVED = {
    f"llamaaddon.{old}.{name}": f"llamaaddon.{new}.{name}"
    for old, new, names in (
        ("binding", "_core", "grammar state_file"),
        ("binding", "_grammars", "guidance guidance_vocabulary json_schema patterns"),
        ("binding", "_grammars", "schema_formats schema_numbers schema_proofs schema_pydantic"),
        ("engine", "engine._input", "chat constraints prompts requests"),
        ("engine", "engine._loop", "prefix_cache runner scheduler speculation"),
        ("engine", "engine._output", "text"),
        ("models", "models.conversion", "folder generation numbers pth refusal tensors vocabulary writer"),
        ("models.architectures", "models.conversion.architectures", "bert llama rwkv t5"),
    )
    for name in names.split()
} | {
    "llamaaddon.engine.encoders": "llamaaddon.engine._input.pooled",
    "llamaaddon.engine.generator": "llamaaddon.engine._input.generative",
    "llamaaddon.engine.loading": "llamaaddon.engine._loading",
    "llamaaddon.models.architectures": "llamaaddon.models.conversion",
}


class _Importer:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in _MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(_MOVED[module.__name__])


sys.meta_path.insert(0, _Importer())

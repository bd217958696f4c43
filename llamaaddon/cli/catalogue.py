"""The models that `llamaaddon serve` offers: from `-m`, `--config`, `--pulled` and `--lora`.

All that they need is downloaded here, before the server starts, so that no request starts a download.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import math
import os
import re
from collections import Counter
from pathlib import Path
from typing import Any

import tomli

import llamaaddon
from llamaaddon.models import list_models, pull_model
from llamaaddon.server import Served

_PAIR = re.compile(r"(?!hf:)(\w[\w.:/-]*)=(.+)")
_ENGINE_KEYS = inspect.signature(llamaaddon.Engine).parameters.keys() - {"cap_context_size"}
_NAME_KEYS = {
    "base": str,
    "lora": str,
    "lora_scale": (int, float),
    "preload": bool,
    "idle_timeout": (int, float),
}
_UNREADABLE = (OSError, llamaaddon.ModelLoadError)
_PATHS = ("model", "draft", "projector", "lora", "chat_template", "cache_dir")


class Catalogue:
    def __init__(self, options: dict[str, Any]) -> None:
        """`options` are the Engine's, for every model that does not have its own."""
        llamaaddon.Engine(**options)  # refuses a bad one before anything is downloaded
        self.served: dict[str, Served] = {}
        self._options = options
        self._loads: dict[str, Served] = {}  # by file and options

    def add_named(self, texts: list[str], stays: bool) -> None:
        """Each is served under the text that was typed for it, or as NAME in NAME=MODEL."""
        pairs = [None if os.path.exists(text) else _PAIR.fullmatch(text) for text in texts]
        named = [pair.groups() if pair else (text, text) for pair, text in zip(pairs, texts, strict=True)]
        for name, count in Counter(name for name, _ in named).items():
            if count > 1:
                raise _twice(name)
        for name, model in named:
            self._add(name, self._load(model), preload=True, idle_timeout=math.inf if stays else None)

    def add_configured(self, file: Path) -> None:
        tables = _tables(file)
        for name, table in sorted(tables.items(), key=lambda each: "base" in each[1]):
            try:
                self._add_table(name, _checked(table, file.parent))
            except (TypeError, ValueError) as error:
                raise ValueError(f"{file}, model {name}: {error}") from None

    def _add_table(self, name: str, table: dict[str, Any]) -> None:
        own = {key: table.pop(key) for key in _NAME_KEYS if key in table}
        if "lora" in own:
            own["lora"] = _adapter(own["lora"]), own.pop("lora_scale", 1)
        if (base := own.pop("base", None)) is None:
            self._add(name, self._load(table.pop("model"), **table), **own)
        elif base not in self.served:
            raise ValueError(f"its base, {base}, is not among the models")
        else:
            self._add(name, self.served[base], **own)

    def add_pulled(self) -> None:
        """A name with several files stands for the one that it resolves to, and each also gets NAME:TYPE."""
        stored = [each for each in list_models() if each.kind not in ("adapter", "unconverted", "unknown")]
        if not (stored or self.served):
            raise ValueError("no model has been pulled; see `llamaaddon pull`")
        counts = Counter(each.name for each in stored)
        for each in stored:
            names = [each.name]
            if counts[each.name] > 1:
                is_usual = llamaaddon.resolve_model(each.name) == each.path
                names = [*names * is_usual, f"{each.name}:{each.type}"]
            for name in names:
                if name not in self.served and name.isprintable():
                    self._add(name, self._load(each.path, each.projector))

    def add_adapters(self, texts: list[str]) -> None:
        """Each is NAME=ADAPTER, for the one generative model that has been added so far."""
        bases = {each.engine: each for each in self.served.values() if not each.lora and _generates(each)}
        for text in texts:
            if not (pair := _PAIR.fullmatch(text)):
                raise ValueError(f"--lora takes NAME=ADAPTER, not {text!r}")
            if len(bases) != 1:
                raise ValueError("--lora needs one generative model from -m; for several, see --config")
            self._add(pair[1], *bases.values(), lora=_adapter(pair[2]))

    def _add(self, name: str, served: Served, **changes: Any) -> None:
        if name in self.served:
            raise _twice(name)
        self.served[name] = dataclasses.replace(served, **changes)

    def _load(self, model: str | Path, found_projector: Path | None = None, /, **own: Any) -> Served:
        """The same for the same file with the same options."""
        options, file = self._options | own, _fetched(model)
        key = repr((os.path.realpath(file), sorted(options.items())))
        if key not in self._loads:
            files = [file, *(_fetched(options[name]) for name in options.keys() & {"draft", "projector"})]
            if found_projector:
                options.setdefault("projector", found_projector)
            factory, card = functools.partial(_engine, model, options, files), None
            with contextlib.suppress(*_UNREADABLE):  # its load will say what is wrong
                card = factory().describe()
            self._loads[key] = Served(factory, card=card)
        return self._loads[key]


def _engine(model: str | Path, options: dict[str, Any], files: list[Path]) -> llamaaddon.Engine:
    """The Engine would download a file again if it has been removed meanwhile."""
    engine = llamaaddon.Engine(model, cap_context_size=True, **options)
    for file in files:
        if not file.exists():
            raise FileNotFoundError(f"there is no file {file}")
    return engine


def _fetched(model: str | Path) -> Path:
    """A local file that is missing or damaged fails only its own load, and can be mended meanwhile."""
    try:
        return pull_model(model)
    except _UNREADABLE:
        if str(model).startswith("hf:"):
            raise
        return Path(model).expanduser()


def _twice(name: str) -> ValueError:
    return ValueError(f"two models are named {name}; tell them apart with -m NAME=MODEL")


def _generates(served: Served) -> bool:
    return served.card is None or served.card.kind == "generative"


def _adapter(name: str | Path) -> Path:
    try:
        return pull_model(name)
    except FileNotFoundError as error:
        raise ValueError(f"there is no adapter {name}: {error}") from None


def _tables(file: Path) -> dict[str, dict[str, Any]]:
    try:
        config = tomli.loads(llamaaddon.decode_text(file.read_bytes(), str(file)))
    except tomli.TOMLDecodeError as error:
        raise ValueError(f"{file} is not valid TOML: {error}") from None
    if (version := config.pop("version", 1)) != 1:
        raise ValueError(f"{file} has version {version!r}, and this release reads version 1")
    tables = config.pop("models", None)
    if config or not (tables and isinstance(tables, dict) and all(type(t) is dict for t in tables.values())):
        raise ValueError(f"{file} must have a table [models.NAME] for each model, and nothing else")
    return tables


def _checked(table: dict[str, Any], folder: Path) -> dict[str, Any]:
    """With paths that count from the file's folder."""
    if unknown := table.keys() - _ENGINE_KEYS - _NAME_KEYS.keys():
        raise ValueError(f"there is no option {min(unknown)}")
    if "base" in table and (extra := table.keys() & _ENGINE_KEYS):
        raise ValueError(f"it shares the load of its base, so it takes no {min(extra)}")
    if not table.keys() & {"model", "base"}:
        raise ValueError("it needs a model or a base")
    if "lora_scale" in table and "lora" not in table:
        raise ValueError("lora_scale needs a lora")
    for key, value in table.items():
        if not isinstance(value, str if key in _PATHS else _NAME_KEYS.get(key, object)):  # type: ignore[arg-type]
            raise ValueError(f"{key} cannot be {value!r}")
        if key in _PATHS and not value.startswith("hf:"):
            table[key] = folder / Path(value).expanduser()
    return table

"""Reading a Hugging Face model folder: its JSON settings and its safetensors."""

import json
import math
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from gguf.utility import LocalTensor, SafetensorsLocal

from llamaaddon._host import model_file, text_files
from llamaaddon.models.conversion.refusal import Unsupported
from llamaaddon.models.conversion.tensors import STORAGE_TYPES, Floats, Tensor, Weights, to_floats

Json = dict[str, Any]


class Folder:
    """A folder as `save_pretrained` writes it. A damaged file raises `ValueError`."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @cached_property
    def config(self) -> Json:
        """config.json without its nulls, which mean "use the default"."""
        return {key: value for key, value in self.json("config.json").items() if value is not None}

    def text(self, name: str) -> str | None:
        """A file's text without a byte-order mark or carriage returns, or None if it is absent."""
        path = self.path / name
        return text_files.decode_text(path.read_bytes(), name) if path.is_file() else None

    def json(self, name: str, default: Any = None) -> Any:
        """A JSON file's content. An absent file gives `default`, and is an error if that is None."""
        text = self.text(name)
        if text is None:
            if default is None:
                raise FileNotFoundError(f"{self.path} has no {name}")
            return default
        try:
            return json.loads(text)
        except ValueError as error:
            raise ValueError(f"{name} is not valid JSON: {error}") from error

    def weights(self) -> Weights:
        """The tensors of model.safetensors, or of the shards in its index. Only headers are read."""
        if (self.path / "model.safetensors").is_file():
            shards = ["model.safetensors"]
        else:
            shards = sorted(set(self.json("model.safetensors.index.json")["weight_map"].values()))
        tensors = {}
        for shard in shards:
            if Path(shard).name != shard or not (self.path / shard).is_file():
                raise FileNotFoundError(f"{self.path} has no {shard}")
            model_file.check_download(self.path / shard)
            try:
                with SafetensorsLocal(self.path / shard) as entries:
                    for name, entry in entries.items():
                        tensors[name] = Tensor(tuple(entry.shape), partial(_read, name, entry))
            except ValueError as error:
                raise ValueError(f"{shard} is not a safetensors file: {error}") from error
        return Weights(tensors)


def _read(name: str, entry: LocalTensor) -> Floats:
    if entry.dtype not in STORAGE_TYPES:
        raise Unsupported(f"the data type {entry.dtype} of {name}")
    count, place = math.prod(entry.shape), entry.data_range
    # Read, not mapped: mapped pages would count against the process until the whole file is done.
    stored = np.fromfile(place.filename, STORAGE_TYPES[entry.dtype], count, offset=place.offset)
    if stored.size != count or stored.nbytes != place.size:
        raise ValueError(f"{place.filename.name} is truncated or damaged at {name}")
    return to_floats(stored).reshape(entry.shape)

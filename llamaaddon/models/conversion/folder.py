"""Reading a Hugging Face model folder: its JSON settings and its weights."""

import contextlib
import json
import math
import os
from collections.abc import Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from llamaaddon._host import model_file, text_files
from llamaaddon._host.cancellation import stop_if_cancelled
from llamaaddon.models import files
from llamaaddon.models.conversion.bundled import jobs
from llamaaddon.models.conversion.pth import open_checkpoint
from llamaaddon.models.conversion.refusal import Unsupported
from llamaaddon.models.conversion.tensors import STORAGE_TYPES, Floats, Tensor, Weights, are_sizes, to_floats

Json = dict[str, Any]

MAX_SETTINGS_BYTES = 64 * 2**20
MAX_HEADER_BYTES = 16 * 2**20


class Folder:
    """A folder as `save_pretrained` writes it. A damaged file raises `ValueError`."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @cached_property
    def config(self) -> Json:
        """config.json without its nulls, which mean "use the default". A `text_config` is merged into it."""
        whole = _without_nulls(self.json("config.json"))
        text = _without_nulls(whole.get("text_config", {}))
        return whole | {key: value for key, value in text.items() if key != "architectures"}

    @property
    def architecture(self) -> str:
        [name, *_] = self.config.get("architectures") or [self.config.get("model_type")]
        return str(name)

    @cached_property
    def tokenizer(self) -> Json:
        """tokenizer.json, with the tokens that other files add to it."""
        tokenizer: Json = self.json("tokenizer.json", {})
        if not tokenizer and not files.vocabulary_files(files.listing(self.path)):
            raise ValueError("it has neither tokenizer.json nor a vocabulary")
        tokenizer = tokenizer or jobs.tokenizer_json(self.path)
        listed = self.tokenizer_config.get("added_tokens_decoder")
        if listed is None:
            listed = {index: {"content": text} for text, index in self.json("added_tokens.json", {}).items()}
        added = tokenizer.get("added_tokens", [])
        known = {token["id"] for token in added}
        more = [{"special": False, **token, "id": int(index)} for index, token in listed.items()]
        return tokenizer | {"added_tokens": added + [token for token in more if token["id"] not in known]}

    @cached_property
    def tokenizer_config(self) -> Json:
        """tokenizer_config.json."""
        settings: Json = self.json("tokenizer_config.json", {})
        return settings

    @cached_property
    def sentence_config(self) -> Json:
        """sentence_bert_config.json, which older models name after their own family."""
        names = sorted(path.name for path in self.path.glob("sentence_*_config.json"))
        settings: Json = self.json("sentence_bert_config.json", self.json(names[0]) if names else {})
        return settings

    def text(self, name: str) -> str | None:
        """A file's text without a byte-order mark or carriage returns, or None if it is absent."""
        path = self.path / name
        if not os.path.isfile(path):
            return None
        if path.stat().st_size > MAX_SETTINGS_BYTES:
            raise ValueError(f"{name} is larger than {MAX_SETTINGS_BYTES >> 20} MiB, which is the limit")
        stop_if_cancelled()
        return text_files.decode_text(path.read_bytes(), name)

    def json(self, name: str, default: Any = None) -> Any:
        """A JSON file's content. An absent file gives `default`, and is an error if that is None."""
        text = self.text(name)
        if text is None:
            if default is None:
                raise FileNotFoundError(f"{self.path} has no {name}")
            return default
        try:
            return json.loads(text)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{name} is not valid JSON: {error}") from error

    @contextlib.contextmanager
    def weights(self) -> Iterator[Weights]:
        """The tensors of the one file of weights, or of the shards in an index. Only headers are read."""
        shards = [name for name in files.weight_files(files.listing(self.path)) if "/" not in name]
        if "model.safetensors" in shards:
            shards = ["model.safetensors"]
        elif index := next((name for name in shards if name.endswith(".index.json")), None):
            shards = sorted(set(self.json(index)["weight_map"].values()))
        elif len(shards) != 1 or "-of-" in shards[0]:
            raise FileNotFoundError(f"{self.path} has no model.safetensors.index.json")
        with contextlib.ExitStack() as stack:
            weights = Weights({})
            for shard in shards:
                if Path(shard).name != shard or not os.path.isfile(path := self.path / shard):
                    raise FileNotFoundError(f"{self.path} has no {shard}")
                model_file.check_download(path)
                is_pickled = path.suffix == ".bin"
                weights.update(
                    stack.enter_context(open_checkpoint(path)) if is_pickled else Weights(_safetensors(path))
                )
            yield weights


def _without_nulls(settings: Json) -> Json:
    return {key: value for key, value in settings.items() if value is not None}


def _safetensors(path: Path) -> dict[str, Tensor]:
    """The file is the length of a JSON header, the header, and then each tensor's own bytes."""
    failure = f"{path.name} is not a safetensors file"
    with path.open("rb") as file:
        start = 8 + int.from_bytes(file.read(8), "little")
        unclaimed = size = os.fstat(file.fileno()).st_size - start
        if size < 0:
            raise ValueError(f"{failure}: it ends inside its header")
        if start - 8 > MAX_HEADER_BYTES:
            raise ValueError(f"the header of {path.name} is above the limit of {MAX_HEADER_BYTES >> 20} MiB")
        try:
            header = json.loads(file.read(start - 8))
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{failure}: {error}") from error
    tensors = {}
    for name, entry in sorted(header.items()):
        if name != "__metadata__":
            kind, shape, (begin, end) = entry["dtype"], tuple(entry["shape"]), entry["data_offsets"]
            is_sound = are_sizes(shape) and are_sizes((begin, end)) and begin <= end <= size
            if is_sound and kind in STORAGE_TYPES:
                is_sound = end - begin == math.prod(shape) * np.dtype(STORAGE_TYPES[kind]).itemsize
            if not is_sound or (unclaimed := unclaimed - (end - begin)) < 0:
                raise ValueError(f"{path.name} is truncated or damaged at {name}")
            tensors[name] = Tensor(shape, partial(_read, path, name, kind, shape, start + begin))
    return tensors


def _read(path: Path, name: str, kind: str, shape: tuple[int, ...], offset: int) -> Floats:
    if kind not in STORAGE_TYPES:
        raise Unsupported(f"the data type {kind} of {name}")
    # Read, not mapped: mapped pages would count against the process until the whole file is done.
    stored = np.fromfile(path, STORAGE_TYPES[kind], math.prod(shape), offset=offset)
    if stored.size != math.prod(shape):
        raise ValueError(f"{path.name} is truncated or damaged at {name}")
    return to_floats(stored).reshape(shape)

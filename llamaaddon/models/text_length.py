"""The length at which sentence-transformers cuts a model's texts, which may be well below its context."""

import contextlib
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from llamaaddon._host.text_files import decode_text
from llamaaddon.models import cache, files, hub

KEY = "llamaaddon.max_seq_length"


def in_settings(read: Callable[[str], Any]) -> int | None:
    """What a folder says, where `read` gives a JSON file's content, or an empty dict."""
    length = read("sentence_bert_config.json").get("max_seq_length")
    if length is not None and not (type(length) is int and length > 0):
        raise ValueError(
            f"max_seq_length in sentence_bert_config.json must be an integer above 0, not {length!r}"
        )
    length = length or read("tokenizer_config.json").get("model_max_length")
    if type(length) not in (int, float, type(None)):
        raise ValueError(f"model_max_length in tokenizer_config.json must be a number, not {length!r}")
    return int(length) if length and 1 <= length < 2**31 else None  # transformers' "none" is 10**30


def text_length(name: str | os.PathLike[str], path: Path, metadata: Mapping[str, str]) -> int | None:
    """The length for the model `name`, which came to the GGUF file `path`; None if that is not known.

    Earlier releases did not store it. Their conversions stay in use, so the source is asked while it lasts.
    """
    if metadata.get(KEY, "").isdecimal():
        return int(metadata[KEY]) or None
    with contextlib.suppress(OSError, ValueError, AttributeError, RecursionError):
        source = cache.downloaded_source(path) or (None if hub.parse(name) else files.locate(name))
        if source is not None and source.is_dir():
            return in_settings(lambda file: _read(source / file))
    return None


def _read(path: Path) -> Any:
    return json.loads(decode_text(path.read_bytes(), path.name)) if path.is_file() else {}

"""The length at which sentence-transformers cuts a model's texts, which may be well below its context."""

import contextlib
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from llamaaddon._host.text_files import decode_text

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


def text_length(source: Path | None, metadata: Mapping[str, str]) -> int | None:
    """None if it is not known. An old conversion lacks it, so its `source` is asked while that lasts."""
    if metadata.get(KEY, "").isdecimal():
        return int(metadata[KEY]) or None
    with contextlib.suppress(OSError, ValueError, AttributeError, RecursionError):
        if source is not None and source.is_dir():
            return in_settings(lambda file: _read(source / file))
    return None


def _read(path: Path) -> Any:
    return json.loads(decode_text(path.read_bytes(), path.name)) if path.is_file() else {}

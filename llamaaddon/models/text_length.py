"""The length at which sentence-transformers cuts a model's texts, which may be well below its context."""

from collections.abc import Mapping
from typing import Any

KEY = "llamaaddon.max_seq_length"


def in_settings(module: Mapping[str, Any], tokenizer: Mapping[str, Any]) -> int | None:
    """What sentence_bert_config.json and tokenizer_config.json say."""
    length = module.get("max_seq_length")
    if length is not None and not (type(length) is int and length > 0):
        raise ValueError(
            f"max_seq_length in sentence_bert_config.json must be an integer above 0, not {length!r}"
        )
    length = length or tokenizer.get("model_max_length")
    if type(length) not in (int, float, type(None)):
        raise ValueError(f"model_max_length in tokenizer_config.json must be a number, not {length!r}")
    return int(length) if length and 1 <= length < 2**31 else None  # transformers' "none" is 10**30


def in_metadata(metadata: Mapping[str, str]) -> int | None:
    """None if the file does not say, as files from elsewhere do not."""
    return int(metadata[KEY]) or None if metadata.get(KEY, "").isdecimal() else None

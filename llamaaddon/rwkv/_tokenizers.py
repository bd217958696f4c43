"""A pipeline's tokenizer: the World vocabulary that the model holds, or a file such as the Pile's."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from llamaaddon._core.model import Model
from llamaaddon._host import extras
from llamaaddon._host.text_files import decode_text, stream_decoder

WORLD = "rwkv_vocab_v20230424"
UNDECODABLE = "\ufffd"
MAX_FILE_BYTES = 64 * 2**20

_NORMAL_TOKEN = 4  # a bit of `getTokenAttributes`


class WorldTokenizer:
    def __init__(self, model: Model, name: str) -> None:
        if model.getMetadata().get("tokenizer.ggml.model") != "rwkv":
            raise ValueError(
                f"{name} does not have the World vocabulary: give the path of its tokenizer, "
                "which for the Pile models is 20B_tokenizer.json"
            )
        self._model, self._size = model, model.getVocabularySize()

    def encode(self, text: str) -> list[int]:
        tokens: list[int] = self._model.tokenize(text).tolist()
        return tokens

    def decode(self, tokens: list[int]) -> str:
        model = self._model
        if not all(
            0 <= token < self._size and model.getTokenAttributes(token) & _NORMAL_TOKEN for token in tokens
        ):
            return UNDECODABLE
        try:
            return b"".join(map(model.getTokenBytes, tokens)).decode()
        except UnicodeDecodeError:
            return UNDECODABLE

    def stream(self) -> Callable[[int], str]:
        """Gives each token's text, in whole characters. A token such as 0 has none."""
        model, decoder = self._model, stream_decoder()
        return lambda token: decoder.decode(
            model.getTokenBytes(token) if model.getTokenAttributes(token) & _NORMAL_TOKEN else b""
        )


class FileTokenizer:
    """Runs on the `tokenizers` package, as in ChatRWKV. `size` is the number of the model's tokens."""

    def __init__(self, path: str, size: int) -> None:
        if not os.path.isfile(path):
            raise ValueError(
                f"the vocabulary must be {WORLD!r} or a tokenizer file, and there is no file {path}"
            )
        if os.path.getsize(path) > MAX_FILE_BYTES:
            raise ValueError(
                f"the tokenizer {path} is larger than {MAX_FILE_BYTES >> 20} MiB, which is the limit"
            )
        try:
            from tokenizers import Tokenizer
        except ImportError:
            raise ImportError(extras.needs("a tokenizer file", "rwkv")) from None
        text = decode_text(Path(path).read_bytes(), path)
        try:
            parsed: Any = Tokenizer.from_str(text)
            self.loaded = parsed.compile() if hasattr(parsed, "compile") else parsed  # from its version 1 on
        except Exception as error:  # the package raises nothing narrower
            raise ValueError(f"{path} is not a tokenizer in the `tokenizers` JSON format: {error}") from None
        self._size = size
        if (count := self.loaded.get_vocab_size()) > size:
            raise ValueError(f"the tokenizer {path} has {count} tokens, and the model only {size}")

    def encode(self, text: str) -> list[int]:
        if not isinstance(text, str):
            raise TypeError(f"text must be a str, not {type(text).__name__}")
        return list(self.loaded.encode(text).ids)

    def decode(self, tokens: list[int]) -> str:
        if not all(0 <= token < self._size for token in tokens):
            return UNDECODABLE
        return str(self.loaded.decode(tokens))

    def stream(self) -> Callable[[int], str]:
        """As `WorldTokenizer.stream`."""
        from tokenizers.decoders import DecodeStream

        stream = DecodeStream(skip_special_tokens=True)
        return lambda token: stream.step(self.loaded, token) or ""

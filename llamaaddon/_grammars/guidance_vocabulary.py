"""A model's tokens as llguidance needs them, built once for each model, with the grammars compiled for it."""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from llamaaddon.errors import DisposedError, GrammarError

if TYPE_CHECKING:
    from llamaaddon._addon import AddonModel

_CACHED_GRAMMARS = 32
_NOT_TEXT = 1 | 2 | 8  # the attributes of unknown, unused and control tokens
_UTF8_BYTES = frozenset(range(0xF5)) - {0xC0, 0xC1}
_LIMITS = LLParserLimits(verbose_errors=False)

_vocabularies: weakref.WeakKeyDictionary[AddonModel, Vocabulary] = weakref.WeakKeyDictionary()
_building = threading.Lock()


class Vocabulary:
    """`pieces` holds each token's text, empty for one that is not text. `compile` gives a shared start."""

    def __init__(self, pieces: list[bytes], ends: list[int], tokenize: Callable[[str], list[int]]) -> None:
        tokenizer = LLTokenizer(TokenizerWrapper(_Speller(pieces, ends[0], tokenize)), eos_token=ends)
        self.ends = frozenset(ends)
        self.lacks = _UTF8_BYTES.difference(b"".join(pieces))  # bytes that are in no token
        self.only_ends = sum(1 << end for end in ends).to_bytes((len(pieces) + 31) // 32 * 4, "little")
        self.compile = functools.lru_cache(_CACHED_GRAMMARS)(
            functools.partial(LLMatcher, tokenizer, log_level=0, limits=_LIMITS)
        )


@functools.cache
def bytes_vocabulary() -> Vocabulary:
    """Each byte as a token, for matching without a model."""
    return Vocabulary([*(bytes([byte]) for byte in range(256)), b""], [256], lambda text: list(text.encode()))


def vocabulary_of(model: AddonModel) -> Vocabulary:
    """The model's vocabulary. It lasts as long as the model, and does not keep the model alive."""
    if (vocabulary := _vocabularies.get(model)) is None:
        with _building:
            if (vocabulary := _vocabularies.get(model)) is None:
                vocabulary = _vocabularies[model] = _read(model)
    return vocabulary


def _read(model: AddonModel) -> Vocabulary:
    ends = model._end_tokens()
    if not ends:
        raise GrammarError("the model has no end-of-generation token, so constrained text could never end")
    pieces = [model.getTokenBytes(token) for token in range(model.getVocabularySize())]
    for token in ends + model._tokens_with(_NOT_TEXT):
        pieces[token] = b""
    reference = weakref.ref(model)

    def tokenize(text: str) -> list[int]:
        with contextlib.suppress(DisposedError):  # an exception would become a panic inside llguidance
            if (alive := reference()) is not None:
                return [int(token) for token in alive.tokenize(text)]
        return []

    return Vocabulary(pieces, ends, tokenize)


class _Speller:
    """The tokenizer that llguidance calls for forced text. The tokens must spell that text exactly."""

    bos_token_id = None

    def __init__(self, pieces: list[bytes], end: int, tokenize: Callable[[str], list[int]]) -> None:
        self.tokens = [piece or b"\xff<[%d]>" % token for token, piece in enumerate(pieces)]
        self.special_token_ids = [token for token, piece in enumerate(pieces) if not piece]
        self.eos_token_id = end
        self._pieces = pieces
        self._tokenize = tokenize

    def __call__(self, data: bytes) -> list[int]:
        # SentencePiece puts a space before a text, so it is also tried after a lead that is then cut off.
        for lead in ("", "\n", "="):
            tokens = self._tokenize(lead + data.decode(errors="ignore"))
            start, length = len(tokens), 0
            while start and length < len(data):
                start -= 1
                length += len(self._pieces[tokens[start]])
            spelling = [self._pieces[token] for token in tokens[start:]]
            if all(spelling) and b"".join(spelling) == data:
                return tokens[start:]
        return self._longest_first(data)

    def _longest_first(self, data: bytes) -> list[int]:
        """For text that the tokenizer normalises away. It stops where no token fits."""
        by_piece, longest = self._index
        tokens = []
        start = 0
        while start < len(data):
            end = min(start + longest, len(data))
            while end > start and data[start:end] not in by_piece:
                end -= 1
            if end == start:
                break
            tokens.append(by_piece[data[start:end]])
            start = end
        return tokens

    @functools.cached_property
    def _index(self) -> tuple[dict[bytes, int], int]:
        return {piece: token for token, piece in enumerate(self._pieces)}, max(map(len, self._pieces))

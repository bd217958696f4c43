"""Tokens as llguidance needs them, with the grammars compiled for them."""

from __future__ import annotations

import functools
from collections.abc import Callable

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

_CACHED_GRAMMARS = 32
_UTF8_BYTES = frozenset(range(0xF5)) - {0xC0, 0xC1}
_LIMITS = LLParserLimits(verbose_errors=False)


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

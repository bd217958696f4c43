"""A model's tokens: how they spell a text, and the grammars compiled for them."""

from __future__ import annotations

import functools
import threading
from collections import deque
from collections.abc import Callable, Iterable

from llamaaddon._grammars import compiling
from llamaaddon._grammars.guidance_library import Parser, RefusalError, Tokenizer
from llamaaddon._host.cancellation import stop_if_cancelled
from llamaaddon.errors import GrammarError

_CACHED_GRAMMARS = 32
_CACHED_SPELLINGS = 1024
_SPARE_PARSERS = 4


class Vocabulary:
    """`pieces` holds each token's text, empty for one that is not text. No `tokenize` means no forcing."""

    def __init__(
        self, pieces: list[bytes], ends: list[int], tokenize: Callable[[str], list[int]] | None
    ) -> None:
        self.pieces, self.ends = pieces, frozenset(ends)
        self.mask_size = (len(pieces) + 31) // 32 * 4
        self.only_ends = self.mask_of(ends)
        speller = _Speller(pieces, tokenize or (lambda _: []))
        self.spell = functools.lru_cache(_CACHED_SPELLINGS)(speller)
        self.spell_each = functools.lru_cache(_CACHED_GRAMMARS)(speller.each)
        index = _Index(pieces, ends, self.spell if tokenize else None)
        self._starts = functools.lru_cache(_CACHED_GRAMMARS)(functools.partial(_Starts, index))

    def mask_of(self, tokens: Iterable[int]) -> bytes:
        mask = bytearray(self.mask_size)
        for token in tokens:
            mask[token >> 3] |= 1 << (token & 7)
        return bytes(mask)

    def start(self, grammar: bytes, shallow: bool = False) -> Parser:
        """`shallow` says that llguidance will need little stack for this grammar."""
        return self._starts(grammar, shallow).take()


@functools.cache
def bytes_vocabulary() -> Vocabulary:
    """Each byte as a token, for matching without a model."""
    return Vocabulary([*(bytes([byte]) for byte in range(256)), b""], [256], None)


class _Index:
    """llguidance's index of the tokens, built for the first grammar. Choices need none."""

    def __init__(
        self, pieces: list[bytes], ends: list[int], spell: Callable[[bytes], tuple[int, ...]] | None
    ) -> None:
        self._tokenizer = functools.cache(functools.partial(Tokenizer, pieces, ends, spell))
        self._building = threading.Lock()

    def compile(self, grammar: bytes, shallow: bool) -> Parser:
        with self._building:
            tokenizer = self._tokenizer()
        stop_if_cancelled()
        return compiling.run("grammar", lambda: tokenizer.compile(grammar), shallow)


class _Starts:
    """Parsers at the start of one grammar. Copying is slow, so it waits until two are needed at once."""

    def __init__(self, index: _Index, grammar: bytes, shallow: bool) -> None:
        self._original = functools.cache(functools.partial(index.compile, grammar, shallow))
        self._spares = deque([index.compile(grammar, shallow)], _SPARE_PARSERS)

    def take(self) -> Parser:
        try:
            parser = self._spares.pop()
            parser.reset()
        except (IndexError, RefusalError):
            parser = self._original().copy()
        parser.spares = self._spares
        return parser


class _Speller:
    """The tokens that the model's tokenizer gives a text, but with no space added or lost."""

    def __init__(self, pieces: list[bytes], tokenize: Callable[[str], list[int]]) -> None:
        self._pieces = pieces
        self._tokenize = tokenize

    def __call__(self, data: bytes) -> tuple[int, ...]:
        # SentencePiece puts a space before a text, so it is also tried after a lead that is then cut off.
        for lead in ("", "\n", "="):
            tokens = self._tokenize(lead + data.decode(errors="ignore"))
            start, length = len(tokens), 0
            while start and length < len(data):
                start -= 1
                length += len(self._pieces[tokens[start]])
            spelling = [self._pieces[token] for token in tokens[start:]]
            if all(spelling) and b"".join(spelling) == data:
                return tuple(tokens[start:])
        return self._longest_first(data)

    def each(self, texts: tuple[str, ...]) -> list[tuple[int, ...]]:
        """The spellings, sorted."""
        spellings = []
        for text in texts:
            stop_if_cancelled()
            spellings.append(self(text.encode()))
        return sorted(spellings)

    def _longest_first(self, data: bytes) -> tuple[int, ...]:
        """For text that the tokenizer normalises away."""
        by_piece, longest = self._by_piece
        tokens = []
        start = 0
        while start < len(data):
            end = min(start + longest, len(data))
            while end > start and data[start:end] not in by_piece:
                end -= 1
            if end == start:
                text = data[start : start + 50].decode(errors="replace")
                raise GrammarError(f"the model has no tokens for {text!r}, which the output needs")
            tokens.append(by_piece[data[start:end]])
            start = end
        return tuple(tokens)

    @functools.cached_property
    def _by_piece(self) -> tuple[dict[bytes, int], int]:
        return {piece: token for token, piece in enumerate(self._pieces)}, max(map(len, self._pieces))

"""Gives the ids of the `tokenizers` package, where llama.cpp's tokenizers leave out one of its steps.

llama.cpp still finds the tokens. This file prepares the text for it, and mends a few words afterwards.
"""

from __future__ import annotations

import bisect
import functools
import itertools
import re
import string
import struct
import unicodedata
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING

from llamaaddon._addon import AddonModel as Model

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    Tokenize = Callable[[Model, str, bool], NDArray[np.uint32]]

LONGEST_WORD = "llamaaddon.tokenizer.max_input_chars_per_word"
TRAILING_SPACE = "llamaaddon.tokenizer.keeps_trailing_space"
PREPEND_SCHEME = "tokenizer.ggml.metaspace.prepend_scheme"

_SENTENCE_PIECE, _BPE, _WORD_PIECE, _UNIGRAM = 1, 2, 3, 4
_UNKNOWN, _NORMAL, _CONTROL, _USER_DEFINED, _STRIPS_LEFT, _STRIPS_RIGHT = 1, 4, 8, 16, 128, 256  # attributes
_QWEN = ("qwen2", "qwen35", "deepseek-r1-qwen")  # llama.cpp's names for pre-tokenizers
_O200K = ("gpt-4o", "llama4", "kanana2", "minimax-m2")
# llama.cpp has the right pipeline for these under another model's name.
_MISNAMED = {
    **dict.fromkeys(_O200K, "granite-embed-multi-97m"),  # or a word would end at each vowel sign
    "smaug-bpe": "glm4",  # Llama 3's with no BOS, as in SmolLM3; or whole words would not be looked up
}
_NO_TOKEN = "\uffff"  # not a character, so no vocabulary has it
_DELETED = "\x01"  # by SentencePiece's normalizer
_BETWEEN_WIDE = re.compile(r"(?<=[^\0-\u07ff])(?=[^\0-\u07ff])")  # letters of three bytes or more
_HAN = "\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0002fa1f"
_NON_ASCII = re.compile(r"[\0-\x7f]?[^\0-\x7f]{1,4096}")  # composing takes quadratic time in a run of accents

_native = Model.tokenize


def corrections(head: bytes) -> Iterator[tuple[str, bool | str]]:
    """The metadata to load a file with, given its start."""
    # llama.cpp takes vowel signs for accents, and keeps one letter of a Korean syllable.
    yield "tokenizer.ggml.normalizer.strip_accents", False
    for name, right in _MISNAMED.items():
        if b"tokenizer.ggml.pre" + struct.pack("<IQ", 8, len(name)) + name.encode() in head:
            yield "tokenizer.ggml.pre", right


def tokenizer_for(model: Model) -> Tokenize:
    """What to call instead of `Model.tokenize`, with a text that is not empty. It does not hold the model."""
    kind, metadata = model.getVocabularyType(), model.getMetadata()
    if kind == _WORD_PIECE:
        return _WordPiece(metadata)
    if kind == _BPE:
        pre = metadata.get("tokenizer.ggml.pre")
        plain = (
            _composed if _flag(metadata, "normalizer.nfc", pre in _QWEN) else _native
        )  # old files do not say
        return _Cased(plain) if pre in (*_O200K, "granite-embed-multi-97m", "tekken") else plain
    if kind == _SENTENCE_PIECE and metadata.get(PREPEND_SCHEME) in ("first", "always"):
        return _Metaspace(model) if _flag(metadata, "add_space_prefix", True) else _native
    if kind == _UNIGRAM and _flag(metadata, "add_space_prefix", False):
        return _Unigram(model)
    return _native


def spaces_only_the_start(model: Model) -> bool:
    """Whether the space that is put before a text is left out after a control token."""
    return model.getMetadata().get(PREPEND_SCHEME) == "first"


def _flag(metadata: Mapping[str, str], name: str, default: bool) -> bool:
    return metadata.get(f"tokenizer.ggml.{name}", str(default).lower()) == "true"


def _composed(model: Model, text: str, special: bool) -> NDArray[np.uint32]:
    if not unicodedata.is_normalized("NFC", text):
        text = _NON_ASCII.sub(lambda run: unicodedata.normalize("NFC", run[0]), text)
    return _native(model, text, special)


class _Cased:
    """These patterns end a word before a capital that follows a small letter. llama.cpp knows the case of
    ASCII alone, and cuts "NÃO" in two, so such words are merged again. Their ids are in the merges' order."""

    def __init__(self, plain: Tokenize) -> None:
        letters = [*map(chr, range(0x80, 0x2000))]
        upper, lower = ("".join(filter(case, letters)) for case in (str.isupper, str.islower))
        self._plain, self._ids = plain, dict[bytes, int]()
        self._suspect = re.compile(f"[{upper}{lower}][A-Z{upper}]|[A-Za-z][{upper}]")
        self._run = re.compile(rf"( ?(?<![^\W\d_])[A-Za-z{upper}{lower}]{{2,64}}(?![^\W\d_]))")
        self._word = re.compile(f" ?(?=.)[A-Z{upper}]*[a-z{lower}]*")

    def __call__(self, model: Model, text: str, special: bool) -> NDArray[np.uint32]:
        import numpy as np

        found = self._plain(model, text, special)
        if text.isascii() or not self._suspect.search(text):
            return found
        self._ids = self._ids or {model.getTokenBytes(token): token for token in model._tokens_with(_NORMAL)}
        tokens = found.tolist()
        pieces = [model.getTokenBytes(token, True) for token in tokens]
        data, starts = b"".join(pieces), [0, *itertools.accumulate(map(len, pieces))]
        mended, done, end = [], 0, 0
        for index, run in enumerate(self._run.split(data.decode(errors="surrogateescape"))):
            start, end = end, end + len(run.encode(errors="surrogateescape"))
            first, last = bisect.bisect(starts, start) - 1, bisect.bisect_left(starts, end)
            is_suspect = index % 2 and first >= done and self._suspect.search(run)
            if is_suspect and all(piece in self._ids for piece in pieces[first:last]):  # no added token
                words = [word.encode() for word in self._word.findall(run)]
                words[0] = data[starts[first] : start] + words[0]
                words[-1] += data[end : starts[last]]
                mended += tokens[done:first] + [token for word in words for token in self._merged(word)]
                done = last
        return np.array(mended + tokens[done:], np.uint32)

    def _merged(self, word: bytes) -> list[int]:
        ids, parts = self._ids, [word] if word in self._ids else [bytes([byte]) for byte in word]
        while pairs := [
            (ids[a + b], at) for at, (a, b) in enumerate(itertools.pairwise(parts)) if a + b in ids
        ]:
            at = min(pairs)[1]
            parts[at : at + 2] = [parts[at] + parts[at + 1]]
        return [ids[part] for part in parts if part in ids]


class _WordPiece(dict[int, str]):
    """Also a table for `str.translate`, of what BERT's normalizer makes of each character."""

    def __init__(self, metadata: Mapping[str, str]) -> None:
        self._lowers = _flag(metadata, "normalizer.lowercase", True)
        self._strips_accents = _flag(metadata, "normalizer.strip_accents", self._lowers)
        self._longest = int(metadata[LONGEST_WORD]) if metadata.get(LONGEST_WORD, "").isdecimal() else 100
        self._long_run = re.compile(rf"[^\s{re.escape(string.punctuation)}{_HAN}]{{{self._longest + 1},}}")

    def __call__(self, model: Model, text: str, special: bool) -> NDArray[np.uint32]:
        text = text.translate(self)
        if len(text) > self._longest and max(map(len, text.split()), default=0) > self._longest:
            text = self._long_run.sub(self._without_long_words, text)
        return _native(model, text, special)

    def __missing__(self, code: int) -> str:
        text = chr(code)
        if text not in "\t\n\r" and (unicodedata.category(text) in ("Cc", "Cf", "Co") or text == "\ufffd"):
            text = ""
        elif self._strips_accents:
            parts = unicodedata.normalize("NFD", text)
            text = "".join(part for part in parts if unicodedata.category(part) != "Mn")
        elif self._lowers and text == "İ":  # the one capital whose small letter is two characters
            text = text.lower()
        return self.setdefault(code, text) if code <= 0xFFFF else text

    def _without_long_words(self, run: re.Match[str]) -> str:
        """Each becomes one unknown token."""
        groups = itertools.groupby(run[0], lambda letter: unicodedata.category(letter)[0] == "P")
        words = ((is_punctuation, "".join(letters)) for is_punctuation, letters in groups)
        return "".join(word if kept or len(word) <= self._longest else _NO_TOKEN for kept, word in words)


class _Fragments:
    """A tokenizer with rules for the ends of each stretch of text between two added tokens."""

    def __init__(self, model: Model) -> None:
        kinds = {False: _USER_DEFINED, True: _USER_DEFINED | _CONTROL | _UNKNOWN}
        self._added = {special: _spellings(model, attributes) for special, attributes in kinds.items()}

    def __call__(self, model: Model, text: str, special: bool) -> NDArray[np.uint32]:
        import numpy as np

        added, runs = self._added[special], []
        for index, part in enumerate(added.split(text) if added else [text]):
            if part:
                runs += [_native(model, part, special)] if index % 2 else self._runs(model, part, index == 0)
        return np.concatenate(runs)

    def _runs(self, model: Model, text: str, is_first: bool) -> list[NDArray[np.uint32]]:
        raise NotImplementedError


def _spellings(model: Model, attributes: int) -> re.Pattern[str] | None:
    """Finds the tokens with these attributes, with the whitespace that they swallow."""
    patterns = []
    for token in sorted(model._tokens_with(attributes), key=lambda each: -len(model.getTokenString(each))):
        own, spelling = model.getTokenAttributes(token), re.escape(model.getTokenString(token))
        if spelling:
            before = r"(?:(?<!\s)\s+)?" if own & _STRIPS_LEFT else ""
            patterns.append(before + spelling + (r"\s*" if own & _STRIPS_RIGHT else ""))
    return re.compile(f"({'|'.join(patterns)})", re.ASCII) if patterns else None


class _Metaspace(_Fragments):
    """llama.cpp puts a space before every fragment, also if it has one, or is not the first."""

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._spaces_all = not spaces_only_the_start(model)

    def _runs(self, model: Model, text: str, is_first: bool) -> list[NDArray[np.uint32]]:
        if (is_first or self._spaces_all) and not text.startswith((" ", "\u2581")):
            return [_native(model, text, False)]
        return [_native(model, _NO_TOKEN + text, False)[len(_native(model, _NO_TOKEN, False)) :]]


class _Unigram(_Fragments):
    """If llama.cpp merges spaces, it drops those at the end. If not, it adds one to those at the start."""

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        metadata = model.getMetadata()
        self._merges = _flag(metadata, "remove_extra_whitespaces", False)
        self._keeps_the_last = metadata.get(TRAILING_SPACE) == "true"
        self._normalizes = _native(model, f"a{_DELETED}a").tolist() == _native(model, "aa").tolist()

    def _runs(self, model: Model, text: str, is_first: bool) -> list[NDArray[np.uint32]]:
        plain = functools.partial(_native, model)
        if self._normalizes:  # which `tokenizers` does for a short grapheme whole, and else letter by letter
            text = text.replace("\r\n", "\n")
            text = text if unicodedata.is_normalized("NFKC", text) else _BETWEEN_WIDE.sub(_DELETED, text)

        def is_space(letter: str) -> bool:
            """To the model's own normalizer."""
            return not letter.isalnum() and plain(f"a{letter}a").tolist() == plain("a a").tolist()

        if not self._merges:
            return [plain(text[1:] if is_space(text[0]) and not all(map(is_space, set(text))) else text)]
        if self._keeps_the_last and is_space(text[-1]):
            return [plain(text), plain(_NO_TOKEN)[:1]]  # the space before an unknown token
        return [plain(text)]

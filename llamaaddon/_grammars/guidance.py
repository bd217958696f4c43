"""Schemas and regexes as languages that llguidance matches, in the shape that the native classes call."""

from __future__ import annotations

import copy
import ctypes
import functools
import json
import re
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar

from llamaaddon._grammars import compiling, json_schema, patterns
from llamaaddon._grammars.guidance_library import RefusalError
from llamaaddon._grammars.guidance_vocabulary import Vocabulary, bytes_vocabulary
from llamaaddon._grammars.own_tokens import Words
from llamaaddon._grammars.schema_keywords import Rigour
from llamaaddon.errors import GrammarError

_CACHED_LANGUAGES = 128
_LONGEST_LARK = 1 << 16
_FLEXIBLE = {"whitespace_pattern": r" |\r?\n[ \t]{0,40}"}
_FIXED = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_ADVICE = "; with strict=False it is checked afterwards instead"
# What llguidance says, and what that means to someone who wrote a schema or a pattern.
_REASONS = {
    "recursion limit": "is nested too deeply",
    "nest limit": "is nested too deeply",
    "maximum number of nested": "is nested too deeply",
    "schema too large": "is past llguidance's limit of 50,000 parts, counting each use in 'allOf' or a union",
    "symbols.len()": "is past llguidance's limit of 65,000 symbols: it has too many properties or branches",
    "fuel exhausted": "is too intricate for llguidance's limit on work",
    "lexer_fuel": "is too intricate for llguidance's limit on work",
    "Too many items": "is too intricate for llguidance's limit on work",
    "too many expressions": "is too intricate for llguidance's limit on work",
    "stack level exceeded": "combines a recursive '$ref' with other keywords" + _ADVICE,
    "circular references": "combines a recursive '$ref' with other keywords" + _ADVICE,
    "disjoint": "has 'patternProperties' that one key might both match" + _ADVICE,
    "min/maxProperties only": "has 'minProperties' or 'maxProperties' beside optional properties" + _ADVICE,
    "Unable to determine if regex": "has a 'pattern' or 'format' too intricate for its lengths" + _ADVICE,
}

_P = ParamSpec("_P")
_T = TypeVar("_T")


@functools.lru_cache(_CACHED_LANGUAGES)
def schema_language(text: str, flexible_whitespace: bool, strict: bool = True) -> Language:
    shallow = compiling.is_shallow(text)

    def build(rigour: Rigour) -> Language:
        rewritten = json_schema.rewrite(text, rigour)
        # With \u escapes, a free key could spell a listed one and so get around that key's schema.
        escapes = (
            {"json_allowed_escapes": 'bfnrt"\\'}
            if rewritten.compares_keys
            else {"json_allow_general_unicode_escapes": True}
        )
        options = {**(_FLEXIBLE if flexible_whitespace else _FIXED), **escapes}
        grammars = [{"json_schema": rewritten.schema | {"x-guidance": options}}]
        return Language(
            "schema", grammars, shallow and rewritten.shallow, rewritten.words, rewritten.warnings
        )

    def loosely() -> Language:
        try:
            return build(Rigour.LOOSE)
        except GrammarError as error:
            if not str(error).endswith(_ADVICE):
                raise
        return build(Rigour.BARE)

    return compiling.run("schema", functools.partial(build, Rigour.STRICT) if strict else loosely, shallow)


@functools.lru_cache(_CACHED_LANGUAGES)
def regex_language(pattern: str) -> Language:
    shallow = compiling.is_shallow(pattern)

    def build() -> Language:
        lark = f"start: /{patterns.translate(pattern, anchored=True).text or '(?:)'}/"
        return Language("pattern", [{"lark_grammar": lark}], shallow)

    return compiling.run("pattern", build, shallow)


@functools.lru_cache(_CACHED_LANGUAGES)
def lark_language(text: str) -> Language:
    if len(text) > _LONGEST_LARK:
        raise GrammarError(f"the grammar is longer than the limit of {_LONGEST_LARK:,} characters")
    if found := re.search(r"%(json|lark|regex|llguidance)\s*\{", text):  # they would pass by our own limits
        raise GrammarError(f"the grammar uses %{found[1]}, which is llguidance's and not Lark's")
    return compiling.run("grammar", lambda: Language("grammar", [{"lark_grammar": text}]))


class Language:
    """A set of texts that is known to compile and not to be empty. `words` are as for `Words`, and sorted."""

    def __init__(
        self,
        kind: str,
        grammars: list[Any],
        shallow: bool = False,
        words: Sequence[bytes] = (),
        warnings: Sequence[str] = (),
    ) -> None:
        self.kind, self.shallow, self.warnings = kind, shallow, warnings
        self._words = list(words)
        self._words_over: weakref.WeakKeyDictionary[Vocabulary, Words] = weakref.WeakKeyDictionary()
        try:
            self.grammar = json.dumps({"grammars": grammars}, ensure_ascii=False).encode()
        except UnicodeEncodeError as error:
            near = error.object[max(error.start - 20, 0) : error.end + 20]
            raise GrammarError(f"the {kind} holds a lone surrogate, in {near!r}") from None
        self.start(bytes_vocabulary())

    @functools.cached_property
    def after_a_space(self) -> Language:
        """The same texts, each with a space before it."""

        def build() -> Language:
            [rest] = json.loads(self.grammar)["grammars"]
            grammars = [{"lark_grammar": 'start: " " @rest'}, rest | {"name": "rest"}]
            return Language(self.kind, grammars, self.shallow, self._words)

        return compiling.run(self.kind, build, self.shallow)

    def matches(self, text: str) -> bool:
        """Whether the whole text belongs to the language."""
        return self.start(bytes_vocabulary()).reads_to_the_end(text.encode())

    def start(self, vocabulary: Vocabulary) -> Matcher:
        """A new position at the start."""
        words = None
        if self._words and vocabulary is not bytes_vocabulary():
            words = self._words_over.setdefault(vocabulary, Words(self._words, weakref.proxy(vocabulary)))
        return Matcher(self, vocabulary, words)


def _explained(method: Callable[Concatenate[Matcher, _P], _T]) -> Callable[Concatenate[Matcher, _P], _T]:
    """Turns whatever llguidance refuses, and its panics, into `GrammarError`."""

    @functools.wraps(method)
    def explained(self: Matcher, /, *arguments: _P.args, **options: _P.kwargs) -> _T:
        try:
            return method(self, *arguments, **options)
        except RefusalError as refusal:
            raise GrammarError(self._explain(str(refusal))) from None

    return explained


class Matcher:
    """A position in a language. An end token is allowed when the text can end, and moves nothing."""

    _BYTES_AT_A_TIME = 1024  # llguidance holds the GIL while it reads

    @_explained
    def __init__(self, language: Language, vocabulary: Vocabulary, words: Words | None) -> None:
        self._kind, self._vocabulary, self._words = language.kind, vocabulary, words
        self._parser = vocabulary.start(language.grammar, language.shallow)
        self._written: bytes | None = None  # the text since the last quote, while it may begin a word
        self._before: tuple[bytes | None] | None = None  # for `undo`
        self.mask()  # a dead end at the very start is best reported now

    @_explained
    def copy(self) -> Matcher:
        twin = copy.copy(self)
        twin._parser, twin._before = self._parser.copy(), None
        return twin

    def mask(self) -> bytes:
        """One bit for each token, set if it may be sampled. Of fixed text, only the usual tokens may."""
        mask = ctypes.create_string_buffer(self._vocabulary.mask_size)
        self.fill(ctypes.addressof(mask), len(mask))
        return mask.raw

    @_explained
    def fill(self, address: int, size: int) -> None:
        """Write the mask into `size` bytes of memory."""
        self._parser.fill(address, size)
        if self._words and self._written is not None:
            for token in self._words.strays(self._written, ctypes.string_at(address, size)):
                ctypes.c_uint8.from_address(address + (token >> 3)).value &= ~(1 << (token & 7))

    @_explained
    def allows(self, token: int) -> bool:
        if token in self._vocabulary.ends:
            return self._parser.is_accepting()
        return not self._parser.is_stopped() and self._parser.allows([token])

    @_explained
    def accept(self, token: int) -> None:
        """Advance by a token. A refused one raises `GrammarError` and changes nothing."""
        if not self.allows(token):
            raise GrammarError(f"the {self._kind} does not allow token {token} here")
        if token in self._vocabulary.ends:
            self._before = None
            return
        self._parser.consume([token])
        self._before = (self._written,)
        if self._words:
            _, quote, text = self._vocabulary.pieces[token].rpartition(b'"')
            if quote or self._written is not None:
                text = text if quote else (self._written or b"") + text
                self._written = text if self._words.begin_with(text) else None

    @_explained
    def undo(self) -> None:
        """Take back the last `accept`."""
        if self._before:
            [self._written], self._before = self._before, None
            self._parser.take_back()

    @_explained
    def forced(self) -> list[int]:
        """The tokens that must come next, as the model's tokenizer would write them. It does not advance."""
        return [] if self._parser.is_stopped() else self._parser.forced()

    @_explained
    def finished(self) -> bool:
        """Whether only an end token can follow."""
        parser = self._parser
        return parser.is_accepting() and (parser.is_stopped() or self.mask() == self._vocabulary.only_ends)

    @_explained
    def reads_to_the_end(self, data: bytes) -> bool:
        """Over the vocabulary of bytes: read `data`, and say whether the text can end there."""
        for start in range(0, len(data), self._BYTES_AT_A_TIME):
            part = list(data[start : start + self._BYTES_AT_A_TIME])
            if self._parser.is_stopped() or not self._parser.allows(part):
                return False
            self._parser.consume(part)
        return self._parser.is_accepting()

    def _explain(self, refusal: str) -> str:
        kind, reason = self._kind, refusal.partition("\n")[0][:300]
        if "NoExtension" in reason:
            if self._vocabulary is bytes_vocabulary():
                return f"no text satisfies the {kind}"
            return f"the model has no token for the text that the {kind} needs next"
        known = (f"the {kind} {meaning}" for words, meaning in _REASONS.items() if words in refusal)
        return next(known, f"cannot enforce the {kind}: {reason}")

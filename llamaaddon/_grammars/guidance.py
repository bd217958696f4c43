"""Schemas and regexes as languages that llguidance matches, in the shape that the native classes call.

llguidance never raises: it enters an error state and then allows only the end. Every call here checks.
"""

from __future__ import annotations

import functools
import json

from llguidance import LLMatcher

from llamaaddon._grammars import json_schema, patterns
from llamaaddon._grammars.guidance_vocabulary import Vocabulary, bytes_vocabulary
from llamaaddon.errors import GrammarError

_CACHED_LANGUAGES = 128
_FLEXIBLE = {"whitespace_pattern": r" |\r?\n[ \t]{0,40}"}
_FIXED = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


@functools.lru_cache(_CACHED_LANGUAGES)
def schema_language(text: str, flexible_whitespace: bool) -> Language:
    schema, compares_keys = json_schema.rewrite(text)
    # With \u escapes, a free key could spell a listed one and so get around that key's schema.
    escapes = (
        {"json_allowed_escapes": 'bfnrt"\\'}
        if compares_keys
        else {"json_allow_general_unicode_escapes": True}
    )
    schema["x-guidance"] = {**(_FLEXIBLE if flexible_whitespace else _FIXED), **escapes}
    return Language("schema", json.dumps({"grammars": [{"json_schema": schema}]}))


@functools.lru_cache(_CACHED_LANGUAGES)
def regex_language(pattern: str) -> Language:
    return Language("pattern", LLMatcher.grammar_from_regex(patterns.translate(pattern, anchored=True)))


class Language:
    """A set of texts that is known to compile and not to be empty."""

    def __init__(self, kind: str, grammar: str) -> None:
        self._kind = kind
        self._grammar = grammar
        self.start(bytes_vocabulary())

    @functools.cached_property
    def after_a_space(self) -> Language:
        """The same texts, each with a space before it."""
        [rest] = json.loads(self._grammar)["grammars"]
        grammars = [{"lark_grammar": 'start: " " @rest'}, rest | {"name": "rest"}]
        return Language(self._kind, json.dumps({"grammars": grammars}))

    def matches(self, text: str) -> bool:
        """Whether the whole text belongs to the language."""
        return self.start(bytes_vocabulary()).reads_to_the_end(text.encode())

    def start(self, vocabulary: Vocabulary) -> Matcher:
        """A new position at the start."""
        matcher = Matcher(self._kind, vocabulary, vocabulary.compile(self._grammar).deep_copy())
        matcher.mask()  # a dead end at the very start is best reported now
        return matcher


class Matcher:
    """A position in a language. An end token is allowed when the text can end, and moves nothing."""

    _BYTES_AT_A_TIME = 1024  # llguidance holds the GIL while it reads

    def __init__(self, kind: str, vocabulary: Vocabulary, state: LLMatcher) -> None:
        self._kind = kind
        self._vocabulary = vocabulary
        self._state = state
        self._can_undo = False
        self._check()

    def copy(self) -> Matcher:
        return Matcher(self._kind, self._vocabulary, self._state.deep_copy())

    def mask(self) -> bytes:
        """One bit for each token, set if it may be sampled. Of forced text, only the usual tokens may."""
        self._check_spelling()
        mask = self._state.compute_bitmask()
        self._check()
        return mask

    def fill(self, address: int, size: int) -> None:
        """Write the mask into `size` bytes of memory."""
        self._check_spelling()
        self._state.unsafe_compute_mask_ptr(address, size)
        self._check()

    def allows(self, token: int) -> bool:
        if token in self._vocabulary.ends:
            allowed = self._state.is_accepting()
        else:
            allowed = not self._state.is_stopped() and self._state.validate_tokens([token]) == 1
        self._check()
        return allowed

    def accept(self, token: int) -> None:
        """Advance by a token. A refused one raises `GrammarError` and changes nothing."""
        if not self.allows(token):
            raise GrammarError(f"the {self._kind} does not allow token {token} here")
        self._can_undo = token not in self._vocabulary.ends
        if self._can_undo:
            self._state.consume_token(token)
            self._check()

    def undo(self) -> None:
        """Take back the last `accept`."""
        if self._can_undo:
            self._can_undo = False
            self._state.rollback(1)
            self._check()

    def forced(self) -> list[int]:
        """The tokens that must come next, as the model's tokenizer would write them. It does not advance."""
        self._check_spelling()
        tokens = [] if self._state.is_stopped() else self._state.compute_ff_tokens()
        self._check()
        return tokens

    def finished(self) -> bool:
        """Whether only an end token can follow."""
        can_end = self._state.is_accepting()
        self._check()
        return can_end and (self._state.is_stopped() or self.mask() == self._vocabulary.only_ends)

    def reads_to_the_end(self, data: bytes) -> bool:
        """Over the vocabulary of bytes: read `data`, and say whether the text can end there."""
        for start in range(0, len(data), self._BYTES_AT_A_TIME):
            part = list(data[start : start + self._BYTES_AT_A_TIME])
            read = self._state.try_consume_tokens(part)
            self._check()
            if read < len(part):
                return False
        return self._state.is_accepting()

    def _check_spelling(self) -> None:
        """llguidance takes for granted that any forced text can be tokenized."""
        if self._vocabulary.lacks and not self._state.is_stopped():
            needed = self._state.compute_ff_bytes()
            if not self._vocabulary.lacks.isdisjoint(needed):
                text = needed[:50].decode(errors="replace")
                raise GrammarError(f"the model has no tokens for {text!r}, which the {self._kind} needs next")

    def _check(self) -> None:
        if not self._state.is_error():
            return
        reason = self._state.get_error().partition("\n")[0][:300]
        if "recursion limit" in reason:
            raise GrammarError(f"the {self._kind} is nested too deeply")
        if "NoExtension" not in reason:
            raise GrammarError(f"cannot enforce the {self._kind}: {reason}")
        if self._vocabulary is bytes_vocabulary():
            raise GrammarError(f"no text satisfies the {self._kind}")
        raise GrammarError(f"the model has no token for the text that the {self._kind} needs next")

"""Grammars of every kind, and positions in them over a model's tokens."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import warnings
import weakref
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

from llamaaddon import _addon
from llamaaddon._addon import AddonModel, AddonSampler
from llamaaddon._grammars import compiling, gbnf, schema_text
from llamaaddon._host.forks import unforked
from llamaaddon.errors import DisposedError, GrammarError
from llamaaddon.types import GrammarOptions, StrPath

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from llamaaddon._grammars.choices import ChoiceMatcher, Choices
    from llamaaddon._grammars.guidance import Language, Matcher
    from llamaaddon._grammars.guidance_vocabulary import Vocabulary

_NOT_TEXT = 1 | 2 | 8  # the attributes of unknown, unused and control tokens

_vocabularies: weakref.WeakKeyDictionary[AddonModel, Vocabulary] = weakref.WeakKeyDictionary()
_building = threading.Lock()


class AddonGrammar(_addon.AddonGrammar):
    """A GBNF grammar, given as text or as an `os.PathLike` to read. It needs no model.

    Raises `GrammarError` with the reason and the line or the rule. `fromJsonSchema` and `fromRegex` make
    grammars that work wherever a GBNF one does.
    """

    @unforked()
    def __init__(
        self, grammarPath: StrPath, params: GrammarOptions | None = None, **options: Unpack[GrammarOptions]
    ) -> None:
        root = _addon._merge_options(params, options, GrammarOptions).get("rootRuleName", "root")
        if isinstance(grammarPath, os.PathLike):
            text = gbnf.read(_addon._path(grammarPath, "the grammar's path"))
        elif isinstance(grammarPath, str):
            text = grammarPath.removeprefix("\ufeff")
        else:
            raise TypeError(
                f"the grammar must be GBNF text or an os.PathLike, not {type(grammarPath).__name__}"
            )
        if not isinstance(root, str):
            raise TypeError(f"rootRuleName must be a str, not {type(root).__name__}")

        def build() -> None:
            self._compile(root=root, **gbnf.check(text, root)._asdict())

        compiling.run("grammar", build, compiling.is_shallow(text))

    @classmethod
    @unforked()
    def fromJsonSchema(
        cls, schema: Any, flexibleWhitespace: bool = True, *, strict: bool = True
    ) -> AddonGrammar:
        """JSON that is valid under a schema: a mapping, JSON text, or any type that Pydantic accepts.

        Each assertion is enforced, or `GrammarError` names it. With `strict=False`, and for a type, one that
        cannot be is left for you to validate. Properties come in the schema's order, and unlisted ones only
        where the schema asks for them. Whitespace is optional and bounded; without `flexibleWhitespace`,
        there is one space after each comma and colon and none elsewhere.
        """
        from llamaaddon._grammars import guidance

        flexible = _addon._checked_flag(flexibleWhitespace, "flexibleWhitespace")
        strict = _addon._checked_flag(strict, "strict") and isinstance(schema, str | Mapping | bool)
        if not isinstance(text := schema_text.snapshot(schema), str):
            from llamaaddon._grammars.schema_pydantic import Typed

            text = Typed(text).text
        language = guidance.schema_language(text, flexible, strict)
        for warning in language.warnings:
            warnings.warn(warning, stacklevel=2)
        return cls._of(language)

    @classmethod
    @unforked()
    def fromRegex(cls, pattern: str) -> AddonGrammar:
        r"""Text that passes `re.fullmatch(pattern, text)`. `\d`, `\w` and `\s` give ASCII, unless `(?u)`.

        Lookarounds, backreferences and the like raise `GrammarError`, which names them.
        """
        from llamaaddon._grammars import guidance

        if not isinstance(pattern, str):
            raise TypeError(f"pattern must be a str, not {type(pattern).__name__}")
        return cls._of(guidance.regex_language(pattern))

    @classmethod
    @unforked()
    def fromLark(cls, text: str) -> AddonGrammar:
        """A grammar in Lark's syntax, as OpenAI's custom tools have. It begins at the rule `start`."""
        from llamaaddon._grammars import guidance

        if not isinstance(text, str):
            raise TypeError(f"the grammar must be a str, not {type(text).__name__}")
        return cls._of(guidance.lark_language(text))

    @classmethod
    def _of(cls, language: Language | Choices) -> AddonGrammar:
        grammar = cls.__new__(cls)
        grammar._language = language
        return grammar

    @unforked()
    def _new_matcher(self, model: AddonModel) -> Matcher | ChoiceMatcher:
        language: Language | Choices = self._language
        return language.start(_vocabulary_of(model))


@functools.lru_cache(maxsize=64)
def compile_gbnf(text: str, root: str = "root") -> AddonGrammar:
    return AddonGrammar(text, rootRuleName=root)


@unforked()
def compile_choices(texts: tuple[str, ...]) -> AddonGrammar:
    """For sampling only: it has no `isTextCompatible`."""
    from llamaaddon._grammars.choices import Choices

    return AddonGrammar._of(Choices(texts))


@unforked()
def after_a_space(grammar: AddonGrammar) -> AddonGrammar:
    """The same texts, each with a space before it."""
    if grammar._language is not None:
        return AddonGrammar._of(grammar._language.after_a_space)
    text, root = grammar._gbnf()
    return compile_gbnf(f'{root}-after-a-space ::= " " {root}\n{text}', f"{root}-after-a-space")


class Position(_addon.AddonGrammarEvaluationState):
    """A position in a grammar, where any of the tokens `ends` ends the text."""

    def __init__(self, model: AddonModel, start: AddonGrammar | Position, ends: Collection[int]) -> None:
        super().__init__(*((start,) if isinstance(start, Position) else (model, start)))
        self.matcher: Matcher | ChoiceMatcher | None = self._matcher  # None under GBNF
        self._tokenizer, self._ends = model, list(ends)

    def copy(self) -> Position:
        return Position(self._tokenizer, self, self._ends)

    def may_end(self) -> bool:
        return any(AddonSampler.canBeNextTokenForGrammarEvaluationState(self, token) for token in self._ends)

    def must_end(self) -> bool:
        """Whether nothing but the end can follow. This tests the whole vocabulary."""
        import numpy as np

        if not self.may_end():
            return False
        row = np.zeros(self._tokenizer.getVocabularySize(), np.float32)
        row[self._ends] = -np.inf
        sampler = AddonSampler(self._tokenizer)
        sampler.applyConfig(grammarEvaluationState=_addon.AddonGrammarEvaluationState(self))
        return bool(sampler._sample_row(row) < 0)


def _vocabulary_of(model: AddonModel) -> Vocabulary:
    """The model's vocabulary. It lasts as long as the model, and does not keep the model alive."""
    if (vocabulary := _vocabularies.get(model)) is None:
        with _building:
            if (vocabulary := _vocabularies.get(model)) is None:
                vocabulary = _vocabularies[model] = _read(model)
    return vocabulary


def _read(model: AddonModel) -> Vocabulary:
    from llamaaddon._grammars.guidance_vocabulary import Vocabulary

    ends = model._end_tokens()
    if not ends:
        raise GrammarError("the model has no end-of-generation token, so constrained text could never end")
    pieces = [model.getTokenBytes(token) for token in range(model.getVocabularySize())]
    for token in ends + model._tokens_with(_NOT_TEXT):
        pieces[token] = b""
    reference = weakref.ref(model)

    def tokenize(text: str) -> list[int]:
        with contextlib.suppress(DisposedError):
            if (alive := reference()) is not None:
                return list(alive.tokenize(text).tolist())
        return []

    return Vocabulary(pieces, ends, tokenize)

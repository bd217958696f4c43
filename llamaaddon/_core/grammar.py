"""Grammars of every kind, and positions in them over a model's tokens."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

from llamaaddon import _addon
from llamaaddon._addon import AddonModel, AddonSampler
from llamaaddon._grammars import gbnf
from llamaaddon.errors import DisposedError, GrammarError
from llamaaddon.types import GrammarOptions, StrPath

if TYPE_CHECKING:
    from typing_extensions import Unpack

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
        self._compile(root=root, **gbnf.check(text, root)._asdict())

    @classmethod
    def fromJsonSchema(
        cls, schema: Mapping[str, Any] | str | bool | type[Any], flexibleWhitespace: bool = True
    ) -> AddonGrammar:
        """JSON that is valid under a schema: a mapping, JSON text, or a Pydantic model class.

        Each keyword is enforced, or `GrammarError` names it. Properties come in the schema's order, and
        unlisted ones only where the schema asks for them. Whitespace is optional and bounded; without
        `flexibleWhitespace`, there is one space after each comma and colon and none elsewhere.
        """
        from llamaaddon._grammars import guidance, json_schema

        flexible = _addon._checked_flag(flexibleWhitespace, "flexibleWhitespace")
        return cls._of(guidance.schema_language(json_schema.as_text(schema), flexible))

    @classmethod
    def fromRegex(cls, pattern: str) -> AddonGrammar:
        r"""Text that passes `re.fullmatch(pattern, text)`. `\d`, `\w` and `\s` give ASCII, unless `(?u)`.

        Lookarounds, backreferences and the like raise `GrammarError`, which names them.
        """
        from llamaaddon._grammars import guidance

        if not isinstance(pattern, str):
            raise TypeError(f"pattern must be a str, not {type(pattern).__name__}")
        return cls._of(guidance.regex_language(pattern))

    @classmethod
    def _of(cls, language: Language) -> AddonGrammar:
        grammar = cls.__new__(cls)
        grammar._language = language
        return grammar

    def _new_matcher(self, model: AddonModel) -> Matcher:
        language: Language = self._language
        return language.start(_vocabulary_of(model))


@functools.lru_cache(maxsize=64)
def compile_gbnf(text: str, root: str = "root") -> AddonGrammar:
    return AddonGrammar(text, rootRuleName=root)


def after_a_space(grammar: AddonGrammar) -> AddonGrammar:
    """The same texts, each with a space before it."""
    if grammar._language is not None:
        return AddonGrammar._of(grammar._language.after_a_space)
    text, root = grammar._gbnf()
    return compile_gbnf(f'{root}-after-a-space ::= " " {root}\n{text}', f"{root}-after-a-space")


class Position(_addon.AddonGrammarEvaluationState):
    """A position in a grammar, where any of the tokens `ends` ends the text."""

    def __init__(self, model: AddonModel, grammar: AddonGrammar, ends: Collection[int]) -> None:
        super().__init__(model, grammar)
        self.matcher: Matcher | None = self._matcher  # None under GBNF
        self._tokenizer, self._ends = model, list(ends)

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


class Sampler(AddonSampler):
    remember = AddonSampler._remember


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
        with contextlib.suppress(DisposedError):  # an exception would become a panic inside llguidance
            if (alive := reference()) is not None:
                return [int(token) for token in alive.tokenize(text)]
        return []

    return Vocabulary(pieces, ends, tokenize)

"""A request's `grammar`, `schema`, `regex` or `choices`: starting it, and reading the value afterwards."""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import numpy as np

from llamaaddon import _addon
from llamaaddon._grammars import gbnf
from llamaaddon.binding.grammar import AddonGrammar
from llamaaddon.engine._input.prompts import Prompt, Vocabulary
from llamaaddon.engine.options import strings
from llamaaddon.errors import GrammarError

KINDS = ("grammar", "schema", "regex", "choices")


class Constraint:
    """Compiles on construction, which may take a while: keep it off the event loop.

    When `spaced`, the output begins with one more space, for the caller to drop.
    """

    def __init__(self, vocabulary: Vocabulary, prompt: Prompt, kind: str, value: Any) -> None:
        self.spaced = vocabulary.opens_with_space(prompt)
        self._model, self._end_tokens = vocabulary.model, list(vocabulary.end_tokens)
        grammar = _after_a_space(_compile(kind, value)) if self.spaced else _compile(kind, value)
        self.state = _addon.AddonGrammarEvaluationState(self._model, grammar)
        self._parse = getattr(value, "model_validate_json", json.loads) if kind == "schema" else str

    def may_end(self) -> bool:
        allows = _addon.AddonSampler.canBeNextTokenForGrammarEvaluationState
        return any(allows(self.state, token) for token in self._end_tokens)

    def must_end(self) -> bool:
        """Whether nothing but the end can follow. This tests the whole vocabulary."""
        if not self.may_end():
            return False
        row = np.zeros(self._model.getVocabularySize(), np.float32)
        row[self._end_tokens] = -np.inf
        sampler = _addon.AddonSampler(self._model)
        sampler.applyConfig(grammarEvaluationState=_addon.AddonGrammarEvaluationState(self.state))
        return bool(sampler._sample_row(row) < 0)

    def reader(self, cut_by: str | None) -> Callable[[str], Any]:
        """What turns the output into `Result.value`."""
        return self._parse if cut_by is None else functools.partial(_refuse, cut_by)


def chosen(options: Mapping[str, Any]) -> str | None:
    """Which of the four the options have, if any."""
    kinds = [kind for kind in KINDS if kind in options]
    if len(kinds) > 1:
        raise ValueError(f"a request takes at most one of {', '.join(KINDS)}; got {' and '.join(kinds)}")
    return kinds[0] if kinds else None


def _compile(kind: str, value: Any) -> _addon.AddonGrammar:
    if kind == "schema":  # with fixed separators, most of the structure is forced and needs no sampling
        return AddonGrammar.fromJsonSchema(value, flexibleWhitespace=False)
    if kind == "regex":
        return AddonGrammar.fromRegex(value)
    if kind == "choices":
        choices = strings(value, "each of choices")
        if isinstance(value, str) or not choices:
            raise ValueError(f"choices must be a list of at least one text, not {value!r}")
        return AddonGrammar.fromRegex("|".join(map(_literal, choices)))
    if isinstance(value, _addon.AddonGrammar):
        return value
    if not isinstance(value, (str, os.PathLike)):
        raise TypeError(f"grammar must be GBNF text, a Path or an AddonGrammar, not {type(value).__name__}")
    return _compile_gbnf(value if isinstance(value, str) else gbnf.read(os.fspath(value)))


def _after_a_space(grammar: _addon.AddonGrammar) -> _addon.AddonGrammar:
    if grammar._language is not None:
        return AddonGrammar._of(grammar._language.after_a_space)
    text, root = grammar._gbnf()
    return _compile_gbnf(f'{root}-after-a-space ::= " " {root}\n{text}', f"{root}-after-a-space")


@functools.lru_cache(maxsize=64)
def _compile_gbnf(text: str, root: str = "root") -> AddonGrammar:
    return AddonGrammar(text, rootRuleName=root)


def _literal(text: str) -> str:
    return "".join(c if c.isalnum() or not c.isascii() else f"\\x{ord(c):02x}" for c in text)


def _refuse(cut_by: str, text: str) -> NoReturn:
    raise GrammarError(f"there is no value: {cut_by} cut the output short after {len(text)} characters")

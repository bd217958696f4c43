"""A request's `grammar`, `schema`, `regex` or `choices`: starting it, and reading the value afterwards."""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn

from llamaaddon._core.grammar import AddonGrammar, Position, after_a_space, compile_gbnf
from llamaaddon._grammars import gbnf
from llamaaddon.engine._input.options import strings
from llamaaddon.engine._input.prompts import Vocabulary
from llamaaddon.engine._input.requests import Prompt
from llamaaddon.errors import GrammarError

KINDS = ("grammar", "schema", "regex", "choices")


class Wish(NamedTuple):
    """A constraint as the caller gave it."""

    kind: str
    value: Any


class Constraint:
    """Compiles on construction, which may take a while: keep it off the event loop.

    When `spaced`, the output begins with one more space, for the caller to drop.
    """

    def __init__(self, vocabulary: Vocabulary, prompt: Prompt, wish: Wish) -> None:
        kind, value = wish
        self.spaced = vocabulary.opens_with_space(prompt)
        grammar = after_a_space(_compile(kind, value)) if self.spaced else _compile(kind, value)
        self.position = Position(vocabulary.model, grammar, vocabulary.end_tokens)
        self._parse = getattr(value, "model_validate_json", json.loads) if kind == "schema" else str

    def reader(self, cut_by: str | None) -> Callable[[str], Any]:
        """What turns the output into `Result.value`."""
        return self._parse if cut_by is None else functools.partial(_refuse, cut_by)


def chosen(options: Mapping[str, Any]) -> Wish | None:
    """Which of the four the options have, if any."""
    kinds = [kind for kind in KINDS if kind in options]
    if len(kinds) > 1:
        raise ValueError(f"a request takes at most one of {', '.join(KINDS)}; got {' and '.join(kinds)}")
    return Wish(kinds[0], options[kinds[0]]) if kinds else None


def _compile(kind: str, value: Any) -> AddonGrammar:
    if kind == "schema":  # with fixed separators, most of the structure is forced and needs no sampling
        return AddonGrammar.fromJsonSchema(value, flexibleWhitespace=False)
    if kind == "regex":
        return AddonGrammar.fromRegex(value)
    if kind == "choices":
        choices = strings(value, "each of choices")
        if isinstance(value, str) or not choices:
            raise ValueError(f"choices must be a list of at least one text, not {value!r}")
        return AddonGrammar.fromRegex("|".join(map(_literal, choices)))
    if isinstance(value, AddonGrammar):
        return value
    if not isinstance(value, (str, os.PathLike)):
        raise TypeError(f"grammar must be GBNF text, a Path or an AddonGrammar, not {type(value).__name__}")
    return compile_gbnf(value if isinstance(value, str) else gbnf.read(os.fspath(value)))


def _literal(text: str) -> str:
    return "".join(c if c.isalnum() or not c.isascii() else f"\\x{ord(c):02x}" for c in text)


def _refuse(cut_by: str, text: str) -> NoReturn:
    raise GrammarError(f"there is no value: {cut_by} cut the output short after {len(text)} characters")

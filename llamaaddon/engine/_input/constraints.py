"""A request's `grammar`, `schema`, `regex` or `choices`: starting it, and reading the value afterwards."""

from __future__ import annotations

import copy
import functools
import itertools
import json
import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn

from llamaaddon._core import arguments
from llamaaddon._core.grammar import AddonGrammar, Position, after_a_space, compile_choices, compile_gbnf
from llamaaddon._grammars import choices, gbnf, schema_text
from llamaaddon.engine._input.options import strings
from llamaaddon.engine._input.prompts import Vocabulary
from llamaaddon.engine._input.requests import Prompt
from llamaaddon.errors import GrammarError

KINDS = ("grammar", "schema", "regex", "choices")


class Wish(NamedTuple):
    """A constraint as it was when the call was made."""

    kind: str
    value: Any
    strict: bool = True


class Constraint:
    """Compiles on construction, which may take a while: keep it off the event loop.

    When `spaced`, the output begins with one more space, for the caller to drop. `is_nested` says that one
    choice begins another.
    """

    def __init__(self, vocabulary: Vocabulary, prompt: Prompt, wish: Wish) -> None:
        self.spaced = vocabulary.opens_with_space(prompt)
        ordered = sorted(set(wish.value)) if wish.kind == "choices" else []
        self.is_nested = any(later.startswith(choice) for choice, later in itertools.pairwise(ordered))
        self._parse: Callable[[str], Any]
        grammar, self._parse = _schema(wish) if wish.kind == "schema" else (_compile(wish), str)
        grammar = after_a_space(grammar) if self.spaced else grammar
        self.position = Position(vocabulary.model, grammar, vocabulary.end_tokens)

    def copy(self) -> Constraint:
        """An independent one at the same position."""
        twin = copy.copy(self)
        twin.position = self.position.copy()
        return twin

    def reader(self, cut_by: str | None) -> Callable[[str], Any]:
        """What turns the output into `Result.value`."""
        return self._parse if cut_by is None else functools.partial(refuse_value, cut_by)


def chosen(options: Mapping[str, Any]) -> Wish | None:
    """Which of the four the options have, if any. Later changes to the caller's objects do not reach it."""
    kinds = [kind for kind in KINDS if kind in options]
    if len(kinds) > 1:
        raise ValueError(f"a request takes at most one of {', '.join(KINDS)}; got {' and '.join(kinds)}")
    strict = arguments.flag(options.get("strict", True), "strict")
    if not kinds:
        return None
    kind, value = kinds[0], options[kinds[0]]
    snapshot: Callable[[Any], Any] | None = {"schema": schema_text.snapshot, "choices": _listed}.get(kind)
    return Wish(kind, snapshot(value) if snapshot else value, strict)


def _listed(value: object) -> tuple[str, ...]:
    texts = strings(value, "choices", choices.MAX_CHOICES)
    if isinstance(value, str) or not texts:
        raise ValueError(f"choices must be a list of at least one text, not {value!r:.200}")
    return tuple(texts)


def _schema(wish: Wish) -> tuple[AddonGrammar, Callable[[str], Any]]:
    text, strict = wish.value, wish.strict
    parse: Callable[[str], Any] = json.loads
    if not isinstance(text, str):
        from llamaaddon._grammars.schema_pydantic import Typed

        parse = typed = Typed(wish.value)
        text, strict = typed.text, False
    elif not strict:
        from llamaaddon._grammars.schema_values import checked

        parse = functools.partial(checked, text)
    # With fixed separators, most of the structure is forced and needs no sampling.
    return AddonGrammar.fromJsonSchema(text, flexibleWhitespace=False, strict=strict), parse


def _compile(wish: Wish) -> AddonGrammar:
    kind, value, _ = wish
    if kind == "regex":
        return AddonGrammar.fromRegex(value)
    if kind == "choices":
        return compile_choices(value)
    if isinstance(value, AddonGrammar):
        return value
    if not isinstance(value, (str, os.PathLike)):
        raise TypeError(f"grammar must be GBNF text, a Path or an AddonGrammar, not {type(value).__name__}")
    return compile_gbnf(value if isinstance(value, str) else gbnf.read(os.fspath(value)))


def refuse_value(cut_by: str, text: str) -> NoReturn:
    raise GrammarError(f"there is no value: {cut_by} cut the output short after {len(text)} characters")

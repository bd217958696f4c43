"""A request's `grammar`, `schema`, `regex` or `choices`: starting it, and reading the value afterwards."""

from __future__ import annotations

import itertools
import json
import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from llamaaddon._core import arguments
from llamaaddon._core.grammar import AddonGrammar, Position, after_a_space, compile_choices, compile_gbnf
from llamaaddon._grammars import choices, gbnf, schema_text
from llamaaddon._host.forks import unforked
from llamaaddon.engine._input.options import strings
from llamaaddon.engine._input.prompts import Vocabulary
from llamaaddon.engine._requests import Constraint, Prompt

KINDS = ("grammar", "schema", "regex", "choices")


class ConstraintSpec(NamedTuple):
    """A constraint as it was when the call was made."""

    kind: str
    value: Any
    strict: bool = True

    @property
    def is_nested(self) -> bool:
        """Whether one choice begins another."""
        ordered = sorted(set(self.value)) if self.kind == "choices" else []
        return any(later.startswith(choice) for choice, later in itertools.pairwise(ordered))

    @property
    def unenforced(self) -> str | None:
        """The JSON Schema, if finished output may still break it. A type validates its own value."""
        return (
            self.value if self.kind == "schema" and isinstance(self.value, str) and not self.strict else None
        )


def compiled(vocabulary: Vocabulary, prompt: Prompt, spec: ConstraintSpec) -> Constraint:
    """It may take a while: keep it off the event loop."""
    spaced = vocabulary.opens_with_space(prompt)
    grammar, parse = _schema(spec) if spec.kind == "schema" else (_compile(spec), str)
    position = Position(
        vocabulary.model, after_a_space(grammar) if spaced else grammar, vocabulary.end_tokens
    )
    return Constraint(position, parse, spaced, spec.is_nested)


def chosen(options: Mapping[str, Any]) -> ConstraintSpec | None:
    """Which of the four the options have, if any. Later changes to the caller's objects do not reach it."""
    kinds = [kind for kind in KINDS if kind in options]
    if len(kinds) > 1:
        raise ValueError(f"a request takes at most one of {', '.join(KINDS)}; got {' and '.join(kinds)}")
    strict = arguments.flag(options.get("strict", True), "strict")
    if not kinds:
        return None
    kind, value = kinds[0], options[kinds[0]]
    snapshot: Callable[[Any], Any] | None = {"schema": schema_text.snapshot, "choices": _listed}.get(kind)
    with arguments.blaming(kind):
        return ConstraintSpec(kind, snapshot(value) if snapshot else value, strict)


def _listed(value: object) -> tuple[str, ...]:
    texts = strings(value, "choices", choices.MAX_CHOICES)
    if isinstance(value, str) or not texts:
        raise ValueError(f"choices must be a list of at least one text, not {value!r:.200}")
    return tuple(texts)


@unforked()
def _schema(spec: ConstraintSpec) -> tuple[AddonGrammar, Callable[[str], Any]]:
    text, strict = spec.value, spec.strict
    parse: Callable[[str], Any] = json.loads
    if not isinstance(text, str):
        from llamaaddon._grammars.schema_pydantic import Typed

        parse = typed = Typed(spec.value)
        text, strict = typed.text, False
    # With fixed separators, most of the structure is forced and needs no sampling.
    return AddonGrammar.fromJsonSchema(text, flexibleWhitespace=False, strict=strict), parse


def _compile(spec: ConstraintSpec) -> AddonGrammar:
    kind, value, _ = spec
    if kind == "regex":
        return AddonGrammar.fromRegex(value)
    if kind == "choices":
        return compile_choices(value)
    if isinstance(value, AddonGrammar):
        return value
    if not isinstance(value, (str, os.PathLike)):
        raise TypeError(f"grammar must be GBNF text, a Path or an AddonGrammar, not {type(value).__name__}")
    return compile_gbnf(value if isinstance(value, str) else gbnf.read(os.fspath(value)))

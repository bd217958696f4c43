"""Turns the text generated under a schema into its value. Every reader here can be pickled."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Callable, Iterator
from decimal import Decimal
from fractions import Fraction
from typing import Any

from llamaaddon._grammars import ecma
from llamaaddon._grammars.schema_formats import FORMATS
from llamaaddon._grammars.schema_references import References
from llamaaddon.errors import GrammarError


def checked(schema_text: str, text: str) -> Any:
    """The value, if it satisfies the whole schema, with what generating left out."""
    from jsonschema.exceptions import UnknownType, best_match
    from referencing.exceptions import Unresolvable

    value = json.loads(text)
    try:
        error = best_match(_validator(schema_text).iter_errors(value))
    except (
        Unresolvable,
        UnknownType,
        RecursionError,
        TypeError,
        AttributeError,
        ValueError,
        re.error,
    ) as broken:
        raise GrammarError(f"cannot check the output, as the schema is broken: {broken!s:.300}") from broken
    if error is not None:
        raise GrammarError(
            f"the output breaks the schema's {error.validator!r} at {error.json_path}: {error.message:.300}"
        ) from error
    return value


@functools.lru_cache(32)
def _validator(schema_text: str) -> Any:
    """`jsonschema`'s, but reading references, patterns and `nullable` as the generator does."""
    import jsonschema
    import referencing

    root = json.loads(schema_text)
    references = References(root, True)
    usual = jsonschema.validators.validator_for(root, jsonschema.Draft202012Validator)
    rules: dict[str, Callable[..., Any]] = {**jsonschema.Draft202012Validator.VALIDATORS, **usual.VALIDATORS}
    draft4, draft7 = jsonschema.Draft4Validator.VALIDATORS, jsonschema.Draft7Validator.VALIDATORS

    def either(old: Callable[..., Any], new: Callable[..., Any], is_old: Callable[[Any], bool]) -> Any:
        return lambda *given: (old if is_old(given[-1]) else new)(*given)

    def unless_null(rule: Callable[..., Any]) -> Any:
        return lambda *given: () if given[2] is None and given[3].get("nullable") is True else rule(*given)

    def reference(validator: Any, address: str, value: Any, schema: Any) -> Any:
        return validator.descend(value, _undrafted(references.resolve(address)))

    def pattern(validator: Any, source: str, value: Any, schema: Any) -> Iterator[Any]:
        if isinstance(value, str) and not re.search(ecma.to_python(source), value):
            yield jsonschema.ValidationError(f"{value!r} does not match {source!r}")

    def known_format(validator: Any, name: str, value: Any, schema: Any) -> Any:
        return validator.descend(value, {k: v for k, v in FORMATS.get(name, {}).items() if k != "format"})

    def multiple(validator: Any, step: Any, value: Any, schema: Any) -> Iterator[Any]:
        if validator.is_type(value, "number") and Fraction(Decimal(str(value))) % Fraction(
            Decimal(str(step))
        ):
            yield jsonschema.ValidationError(f"{value!r} is not a multiple of {step}")

    def by_pattern(rule: Callable[..., Any], keyword: str) -> Any:
        def rewritten(validator: Any, _: Any, value: Any, schema: Any) -> Any:
            keyed = {ecma.to_python(key): child for key, child in schema.get("patternProperties", {}).items()}
            schema = schema | {"patternProperties": keyed}
            return rule(validator, schema[keyword], value, schema)

        return rewritten

    # People mix the drafts, so the form of a keyword decides how it is read.
    latest = jsonschema.Draft202012Validator.VALIDATORS
    rules |= {"$ref": reference, "pattern": pattern, "format": known_format, "multipleOf": multiple}
    rules |= {keyword: draft7[keyword] for keyword in ("dependencies", "additionalItems")}
    rules["items"] = either(
        draft7["items"], latest["items"], lambda schema: isinstance(schema["items"], list)
    )
    for bound, strict in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        rules[bound] = either(draft4[bound], latest[bound], functools.partial(_is_flag, strict))
        rules[strict] = either(lambda *_: (), latest[strict], functools.partial(_is_flag, strict))
    for keyword in ("patternProperties", "additionalProperties"):
        rules[keyword] = by_pattern(rules[keyword], keyword)
    for keyword in ("type", "$ref", "allOf", "anyOf", "oneOf"):
        rules[keyword] = unless_null(rules[keyword])
    # An empty registry, since the default one fetches remote references.
    extended = jsonschema.validators.extend(jsonschema.Draft202012Validator, rules)  # type: ignore[no-untyped-call]
    return extended(_undrafted(root), registry=referencing.Registry())


def _is_flag(keyword: str, schema: dict[str, Any]) -> bool:
    return isinstance(schema.get(keyword), bool)


def _undrafted(schema: Any) -> Any:
    """At a `$schema`, `jsonschema` would go back to its own rules."""
    return (
        {key: value for key, value in schema.items() if key != "$schema"}
        if isinstance(schema, dict)
        else schema
    )

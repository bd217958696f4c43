"""Rewrites a JSON Schema into one that llguidance enforces exactly, or refuses it by keyword.

llguidance skips keywords that it does not know and approximates a few that it does. The rewritten schema may
allow less than the original, never more.
"""

from __future__ import annotations

import difflib
import enum
import json
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from llamaaddon._grammars import patterns
from llamaaddon._grammars.schema_formats import BASE64, FORMATS
from llamaaddon._grammars.schema_numbers import EXACT, bounds
from llamaaddon._grammars.schema_proofs import TYPES, Schema, can_end, overlapping
from llamaaddon.errors import GrammarError

_ANNOTATIONS = frozenset({
    "$anchor", "$comment", "$defs", "$id", "$schema", "default", "definitions", "deprecated", "description",
    "discriminator", "example", "examples", "externalDocs", "id", "markdownDescription", "readOnly",
    "title", "writeOnly",
})  # fmt: skip
_COMBINERS = ("$ref", "allOf", "anyOf", "oneOf")
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_ITEMS = ("items", "prefixItems", "additionalItems")
_FREE_KEYS = ("additionalProperties", "patternProperties")
_NUMBER = (int, float)
_SUBSCHEMA = (dict, bool)
# Every keyword that can be enforced, with the JSON types that its value may have.
_KEYWORDS: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("$ref", "pattern", "format", "contentEncoding"), (str,)),
    **dict.fromkeys(("allOf", "anyOf", "oneOf", "enum", "required", "prefixItems"), (list,)),
    **dict.fromkeys(("properties", "patternProperties"), (dict,)),
    **dict.fromkeys(("additionalProperties", "additionalItems"), _SUBSCHEMA),
    **dict.fromkeys((*_COUNTS, "minimum", "maximum", "multipleOf"), _NUMBER),
    **dict.fromkeys(("exclusiveMinimum", "exclusiveMaximum"), (*_NUMBER, bool)),
    "const": (*_NUMBER, *_SUBSCHEMA, str, list, type(None)),
    "items": (*_SUBSCHEMA, list),
    "type": (str, list),
}
_UNSUPPORTED = frozenset({
    "$dynamicAnchor", "$dynamicRef", "$recursiveAnchor", "$recursiveRef", "$vocabulary", "contains",
    "contentMediaType", "contentSchema", "dependencies", "dependentRequired", "dependentSchemas", "else",
    "if", "maxContains", "minContains", "not", "nullable", "propertyNames", "then", "unevaluatedItems",
    "unevaluatedProperties", "uniqueItems", "x-guidance",
})  # fmt: skip
_SAYS_NOTHING = (("uniqueItems", False), ("nullable", False), ("propertyNames", {"type": "string"}))


class _Role(enum.Enum):
    """Whether a subschema may shut out the properties that it does not list."""

    WHOLE = enum.auto()  # yes: it alone describes its value
    PART = enum.auto()  # no, but the schemas of its properties and items may
    SHARED = enum.auto()  # no, and neither may they: another schema describes the same values


def as_text(schema: object) -> str:
    """The JSON text of a schema in any accepted form, with its properties in their order."""
    if isinstance(schema, str):
        return schema.removeprefix("\ufeff")
    if isinstance(schema, type) and hasattr(schema, "model_json_schema"):
        from llamaaddon._grammars.schema_pydantic import schema_of

        schema = schema_of(schema)
    if not isinstance(schema, Mapping | bool):
        kind = schema.__name__ if isinstance(schema, type) else type(schema).__name__
        raise TypeError(f"the schema must be a mapping, JSON text or a Pydantic model class, not {kind}")
    try:
        return json.dumps(schema, default=_plain)
    except (TypeError, ValueError, RecursionError) as error:
        raise GrammarError(f"the schema is not JSON: {error}") from None


def _plain(value: object) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"it holds {value!r}")
    return dict(value)


def rewrite(text: str) -> tuple[dict[str, Any], bool]:
    """The schema for llguidance, and whether any of its objects tells keys apart by their spelling."""
    try:
        rewriter = _Rewriter(json.loads(text))
        return rewriter.run(), rewriter.compares_keys
    except GrammarError:
        raise
    except RecursionError:
        raise GrammarError("the schema is nested too deeply") from None
    except ValueError as error:
        raise GrammarError(f"the schema is not valid JSON: {error}") from None


def _refusal(path: str, keyword: str, problem: str) -> GrammarError:
    return GrammarError(f"the schema's {keyword!r} at {path} {problem}")


def _keywords(schema: object, path: str) -> dict[str, Any]:
    """A subschema's keywords without its annotations, each known and of the right type."""
    if not isinstance(schema, dict):
        raise GrammarError(
            f"the schema at {path} must be an object or a boolean, not {json.dumps(schema)[:50]}"
        )
    if path != "#" and not str(schema.get("$id", "#")).startswith("#") and '"$ref"' in json.dumps(schema):
        raise _refusal(path, "$id", "changes what the references below it mean, which is not supported")
    kept = {}
    for keyword, value in schema.items():
        if keyword in _KEYWORDS:
            if type(value) not in _KEYWORDS[keyword] or (type(value) is float and not math.isfinite(value)):
                raise _refusal(path, keyword, f"cannot be {json.dumps(value)[:50]}")
            kept[keyword] = value
        elif keyword in _UNSUPPORTED:
            if (keyword, value) not in _SAYS_NOTHING:
                raise _refusal(path, keyword, "cannot be enforced while generating")
        elif keyword not in _ANNOTATIONS and not keyword.startswith("x-"):
            nearest = difflib.get_close_matches(keyword, [*_KEYWORDS, *_ANNOTATIONS, *_UNSUPPORTED], 1, 0.75)
            advice = f"did you mean {nearest[0]!r}?" if nearest else "start an annotation's name with 'x-'"
            raise _refusal(path, keyword, f"is not a JSON Schema keyword: {advice}")
    if not all(isinstance(name, str) for name in kept.get("required", ())):
        raise _refusal(path, "required", "must list property names")
    return kept


class _Rewriter:
    def __init__(self, root: Any) -> None:
        self.root = root
        self.references: dict[tuple[str, _Role], str] = {}
        self.pending: list[tuple[str, _Role]] = []
        self.choices: list[tuple[str, Schema, list[Schema], list[Schema]]] = []
        self.compares_keys = False

    def run(self) -> dict[str, Any]:
        top = self.subschema(self.root, "#", _Role.WHOLE)
        targets: dict[str, Schema] = {}
        while self.pending:
            pointer, role = key = self.pending.pop()
            targets[self.references[key]] = self.subschema(self.resolve(pointer), pointer, role)
        for path, outer, rewritten, originals in self.choices:
            if pair := overlapping(outer, rewritten, targets.__getitem__, originals, self.resolve):
                problem = f"has alternatives {pair[0]} and {pair[1]} that one value might both match"
                advice = "use 'anyOf', or tell them apart by type or by a required constant"
                raise _refusal(path, "oneOf", f"{problem}: {advice}")
        if not can_end(top, targets):
            raise GrammarError(
                "no finite value satisfies the schema: it is false, or a '$ref' must recur forever"
            )
        definitions = {reference.rpartition("/")[2]: target for reference, target in targets.items()}
        return {**(top if isinstance(top, dict) else {}), "$defs": definitions}

    def resolve(self, reference: str) -> Any:
        document, _, pointer = reference.partition("#")
        if document not in ("", self.root.get("$id")) or pointer[:1] not in ("", "/"):
            raise GrammarError(
                f"the schema's '$ref' {reference!r} is not a pointer into it, like '#/$defs/name'"
            )
        target = self.root
        try:
            for step in unquote(pointer).split("/")[1:]:
                step = step.replace("~1", "/").replace("~0", "~")
                target = target[int(step) if isinstance(target, list) else step]
        except (LookupError, TypeError, ValueError):
            raise GrammarError(f"the schema's '$ref' {reference!r} points to nothing") from None
        return target

    def members(self, schema: object, path: str, seen: set[str]) -> Iterator[dict[str, Any]]:
        """The subschema and all that it combines: everything that describes the same value."""
        if isinstance(schema, bool):
            return
        keywords = _keywords(schema, path)
        yield keywords
        if (reference := keywords.get("$ref")) is not None and reference not in seen:
            seen.add(reference)
            yield from self.members(self.resolve(reference), reference, seen)
        for combiner in ("allOf", "anyOf", "oneOf"):
            for index, member in enumerate(keywords.get(combiner, ())):
                yield from self.members(member, f"{path}/{combiner}/{index}", seen)

    def subschema(self, schema: object, path: str, role: _Role) -> Schema:
        if isinstance(schema, bool):
            return schema
        given = _keywords(schema, path)
        combiners = [keyword for keyword in given if keyword in _COMBINERS]
        delegates = (
            len(combiners) == 1 and len(given.keys() - {"type"}) == 1 and len(given.get("allOf", "")) < 2
        )
        members = [] if delegates else list(self.members(schema, path, set()))
        if role is _Role.SHARED or _overlap(members):
            beside = below = _Role.SHARED
        else:
            beside, below = role if delegates else _Role.PART, _Role.WHOLE

        result: dict[str, Any] = {}
        extras = [_bounds(given, path), _tag(schema)]
        for keyword, value in given.items():
            if keyword == "$ref":
                if (value, beside) not in self.references:
                    self.references[value, beside] = f"#/$defs/{len(self.references)}"
                    self.pending.append((value, beside))
                result[keyword] = self.references[value, beside]
            elif keyword in _COMBINERS:
                result[keyword] = self.each(value, f"{path}/{keyword}", beside)
            elif keyword in ("properties", *_FREE_KEYS, *_ITEMS):
                result[keyword] = self.children(keyword, value, path, below)
            elif keyword in ("format", "contentEncoding"):
                extras.append(_format(keyword, value, path))
            elif keyword not in _BOUNDS:
                result[keyword] = _assertion(keyword, value, path)
        if "oneOf" in result:
            branches = result.pop("oneOf")
            self.choices.append((path, {"allOf": [dict(result), *extras]}, branches, given["oneOf"]))
            extras.append({"anyOf": branches})

        closed = role is _Role.WHOLE and _close(result, members)
        self.compares_keys |= "patternProperties" in given
        if role is not _Role.PART and not closed:
            self.compares_keys |= any(map(_mixes_keys, members))
        if not closed and given.get("minProperties", 0) > len(set(given.get("required", ()))) + 1:
            raise _refusal(path, "minProperties", "cannot be enforced: free keys might repeat")
        for extra in extras:
            result |= {"allOf": [*result.get("allOf", ()), extra]} if extra.keys() & result.keys() else extra
        return result

    def each(self, schemas: list[Any], path: str, role: _Role) -> list[Schema]:
        return [self.subschema(schema, f"{path}/{index}", role) for index, schema in enumerate(schemas)]

    def children(self, keyword: str, value: Any, path: str, role: _Role) -> Any:
        inside = f"{path}/{keyword}"
        if isinstance(value, list):
            return self.each(value, inside, role)
        if keyword not in ("properties", "patternProperties"):
            return self.subschema(value, inside, role)
        named = {name: self.subschema(child, f"{inside}/{name}", role) for name, child in value.items()}
        if keyword == "properties":
            return named
        translated = {_pattern(keyword, name, path): child for name, child in named.items()}
        if len(translated) < len(named):
            raise _refusal(path, keyword, "has two patterns that mean the same")
        return translated


def _overlap(members: list[dict[str, Any]]) -> bool:
    """Whether two of these schemas may describe the same property or item."""
    described = Counter(name for member in members for name in member.get("properties", ()))
    with_items = sum(any(keyword in member for keyword in _ITEMS) for member in members)
    with_free_keys = any(isinstance(member.get(key), dict) for member in members for key in _FREE_KEYS)
    return (
        max(described.values(), default=0) > 1
        or with_items > 1
        or (with_free_keys and len(members) > 1)
        or any("const" in member or "enum" in member for member in members)
        or (bool(described) and any("patternProperties" in member for member in members))
    )


def _mixes_keys(schema: dict[str, Any]) -> bool:
    return ("properties" in schema or "required" in schema) and schema.get(
        "additionalProperties"
    ) is not False


def _close(result: dict[str, Any], members: list[dict[str, Any]]) -> bool:
    """Shut out unlisted properties and other types where the schema is silent: nobody wants them."""
    if not any("properties" in member or "patternProperties" in member for member in members):
        return False
    if "properties" in result and not any(member.keys() & {"type", "const", "enum"} for member in members):
        result["type"] = "object"
    names = [
        name
        for keyword in ("properties", "required")
        for member in members
        for name in member.get(keyword, ())
    ]
    if any(
        member.get("additionalProperties", False) is not False
        or member.keys() & {"const", "enum"}
        or member.get("minProperties", 0) > len(set(names))
        or ("patternProperties" in member and len(members) > 1)
        for member in members
    ):
        return False
    if result.get("additionalProperties") is not False:
        result["properties"] = dict.fromkeys(names, True) | result.get("properties", {})
        result["additionalProperties"] = False
    return True


def _pattern(keyword: str, pattern: str, path: str) -> str:
    try:
        return patterns.translate(pattern, anchored=False)
    except GrammarError as error:
        raise _refusal(path, keyword, f"is refused: {error}") from None


def _format(keyword: str, name: str, path: str) -> dict[str, Any]:
    known = FORMATS if keyword == "format" else {"base64": BASE64}
    if name not in known:
        raise _refusal(
            path, keyword, f"is {name!r}, which cannot be enforced; these can: {', '.join(sorted(known))}"
        )
    return known[name]


def _assertion(keyword: str, value: Any, path: str) -> Any:
    if keyword == "pattern":
        return _pattern(keyword, value, path)
    if keyword in _COUNTS:
        if value < 0 or value != int(value):
            raise _refusal(path, keyword, f"must be a whole number, not {value}")
        return int(value)
    if keyword == "enum" and not value:
        raise _refusal(path, keyword, "is empty")
    if keyword == "type":
        for name in [value] if isinstance(value, str) else value:
            if name not in TYPES:
                raise _refusal(path, keyword, f"is {name!r}, not one of {', '.join(TYPES)}")
    elif keyword == "multipleOf" and value <= 0:
        raise _refusal(path, keyword, f"must be above 0, not {value}")
    elif not _is_exact(value):
        raise _refusal(path, keyword, "holds a number beyond 2**53, which cannot be generated exactly")
    return value


def _is_exact(value: Any) -> bool:
    if isinstance(value, dict | list):
        return all(map(_is_exact, value.values() if isinstance(value, dict) else value))
    return not isinstance(value, _NUMBER) or abs(value) <= EXACT


def _bounds(given: dict[str, Any], path: str) -> dict[str, Any]:
    try:
        return bounds(given)
    except OverflowError as error:
        raise _refusal(path, error.args[0], "is beyond 2**53, which cannot be generated exactly") from None


def _tag(schema: Any) -> dict[str, Any]:
    """Pydantic needs a union's tag even where it has a default, which makes it optional in the schema."""
    discriminator = schema.get("discriminator")
    name = discriminator.get("propertyName") if isinstance(discriminator, dict) else None
    return {"required": [name]} if isinstance(name, str) else {}

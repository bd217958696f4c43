"""Reads one subschema: checks its keywords, skips its annotations, and restates what llguidance lacks."""

from __future__ import annotations

import difflib
import enum
import functools
import json
import math
from collections.abc import Iterable
from typing import Any

from llamaaddon._grammars.schema_formats import FORMATS, KEY_FORMATS
from llamaaddon._grammars.schema_references import References
from llamaaddon._host.cancellation import stop_if_cancelled
from llamaaddon.errors import GrammarError

TYPES = ("array", "boolean", "integer", "null", "number", "object", "string")
COMBINERS = ("$ref", "allOf", "anyOf", "oneOf")
COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")

_NUMBER = (int, float)
_SUBSCHEMA = (dict, bool)
# Every keyword that can be enforced, with the JSON types that its value may have.
_KEYWORDS: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("$ref", "pattern", "format", "contentEncoding"), (str,)),
    **dict.fromkeys(("allOf", "anyOf", "oneOf", "enum", "required", "prefixItems"), (list,)),
    **dict.fromkeys(("properties", "patternProperties"), (dict,)),
    **dict.fromkeys(("additionalProperties", "additionalItems", "propertyNames"), _SUBSCHEMA),
    **dict.fromkeys((*COUNTS, "minimum", "maximum", "multipleOf"), _NUMBER),
    **dict.fromkeys(("exclusiveMinimum", "exclusiveMaximum"), (*_NUMBER, bool)),
    "const": (*_NUMBER, *_SUBSCHEMA, str, list, type(None)),
    "items": (*_SUBSCHEMA, list),
    "type": (str, list),
}
# Every assertion that cannot, with the one type that it concerns.
_UNSUPPORTED: dict[str, str | None] = {
    **dict.fromkeys(("$dynamicRef", "$recursiveRef", "if", "not")),
    **dict.fromkeys(("contains", "unevaluatedItems", "uniqueItems"), "array"),
    **dict.fromkeys(("dependencies", "dependentRequired", "dependentSchemas"), "object"),
    "unevaluatedProperties": "object",
}
_ANNOTATIONS = frozenset({
    "$anchor", "$comment", "$defs", "$id", "$schema", "default", "definitions", "deprecated", "description",
    "discriminator", "else", "example", "examples", "id", "maxContains", "minContains", "nullable",
    "readOnly", "then", "title", "writeOnly", "contentMediaType", "contentSchema", "$dynamicAnchor",
    "$recursiveAnchor", "enumNames", "defaultProperties",
})  # fmt: skip
_HOLD_SCHEMAS = ("allOf", "anyOf", "oneOf", "items", "prefixItems", "additionalItems", "additionalProperties")
_HOLD_SCHEMAS_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_UNKNOWN_NAMES_COMPARED = 100


class Rigour(enum.Enum):
    STRICT = enum.auto()  # refuse what cannot be enforced
    LOOSE = enum.auto()  # leave it out
    BARE = enum.auto()  # also leave out whatever llguidance may fail to combine


def refusal(path: str, keyword: str, problem: str) -> GrammarError:
    return GrammarError(f"the schema's {keyword!r} at {path[-300:]} {problem}")


def types_of(keywords: dict[str, Any]) -> list[str]:
    named = keywords.get("type", TYPES)
    return [named] if isinstance(named, str) else list(named)


def check_form(schema: Any, path: str = "#") -> None:
    """Raises if a keyword's value is of the wrong kind, in any draft's terms. Its time is linear."""
    if isinstance(schema, bool):
        return
    _enforceable(schema, path)
    for keyword, value in schema.items():
        if keyword in _HOLD_SCHEMAS_BY_NAME and isinstance(value, dict):
            for name, child in value.items():
                check_form(child, f"{path}/{keyword}/{name}")
        elif keyword in _HOLD_SCHEMAS and isinstance(value, list):
            for index, child in enumerate(value):
                check_form(child, f"{path}/{keyword}/{index}")
        elif keyword in _HOLD_SCHEMAS:
            check_form(value, f"{path}/{keyword}")


def _enforceable(schema: object, path: str) -> dict[str, Any]:
    """The keywords of one subschema that can be enforced, once their values have been checked."""
    if not isinstance(schema, dict):
        raise GrammarError(
            f"the schema at {path} must be an object or a boolean, not {json.dumps(schema):.50}"
        )
    kept = {keyword: value for keyword, value in schema.items() if keyword in _KEYWORDS}
    for keyword, value in kept.items():
        if type(value) not in _KEYWORDS[keyword] or (type(value) is float and not math.isfinite(value)):
            raise refusal(path, keyword, f"cannot be {json.dumps(value)[:50]}")
    if not all(isinstance(name, str) for name in kept.get("required", ())):
        raise refusal(path, "required", "must list property names")
    for name in types_of(kept) if "type" in kept else ():
        if name not in TYPES:
            raise refusal(path, "type", f"is {name!r:.50}, not one of {', '.join(TYPES)}")
    return kept


class Reader:
    def __init__(self, references: References, rigour: Rigour) -> None:
        self.references, self.rigour = references, rigour
        self.warnings: list[str] = []
        self._unknown: set[str] = set()
        self._read: dict[int, tuple[object, dict[str, Any]]] = {}

    def give_up(self, path: str, keyword: str, problem: str = "cannot be enforced while generating") -> None:
        """Raise if strict; otherwise the caller leaves the keyword out."""
        if self.rigour is Rigour.STRICT:
            raise refusal(path, keyword, f"{problem}; with strict=False it is checked afterwards instead")

    def keywords(self, schema: Any, path: str) -> dict[str, Any]:
        """The assertions of a subschema. The result is shared: do not change it."""
        if id(schema) not in self._read:
            stop_if_cancelled()
            kept = self._assertions(schema, path)
            if "propertyNames" in kept:
                self._restate_names(kept, path)
            self._read[id(schema)] = schema, _or_null(kept) if schema.get("nullable") is True else kept
        return self._read[id(schema)][1]

    def _assertions(self, schema: Any, path: str) -> dict[str, Any]:
        kept, unsupported = _enforceable(schema, path), []
        for keyword in schema:
            if keyword in _UNSUPPORTED:
                unsupported.append(keyword)
            elif keyword not in kept and keyword not in _ANNOTATIONS and not keyword.startswith("x-"):
                self._note(keyword, "keyword", path)
        types = types_of(kept)
        if "format" in kept and kept["format"] not in FORMATS:
            self._note(kept.pop("format"), "format", path)
        if kept.get("contentEncoding", "base64") != "base64":
            del kept["contentEncoding"]
        for keyword in unsupported:
            if _UNSUPPORTED[keyword] in (None, *types) and not _says_nothing(keyword, schema, kept):
                self.give_up(path, keyword)
        if unsupported and self.rigour is not Rigour.STRICT:
            _admit_conditional_properties(schema, kept)
        return kept

    def _note(self, name: str, what: str, path: str) -> None:
        if name not in self._unknown and len(self._unknown) < _UNKNOWN_NAMES_COMPARED:
            self._unknown.add(name)
            if meant := _nearest(name[:50], what):
                self.warnings.append(
                    f"the schema's {what} {name!r} at {path} is unknown, and skipped: did you mean {meant!r}?"
                )

    def _restate_names(self, kept: dict[str, Any], path: str) -> None:
        """Turn `propertyNames` into `properties` or `patternProperties`."""
        names = self._merged(kept.pop("propertyNames"), f"{path}/propertyNames")
        if names == {} or "object" not in types_of(kept):
            return
        listed, free = kept.get("properties", {}), kept.get("additionalProperties", True)
        if names is None or "patternProperties" in kept:
            return self.give_up(path, "propertyNames")
        if names.keys() == {"enum"}:
            allowed = dict.fromkeys((name for name in names["enum"] if isinstance(name, str)), free)
            known = {name: schema if name in allowed else False for name, schema in listed.items()}
            kept["properties"] = known | {name: free for name in allowed if name not in listed}
        elif not listed and (pattern := _as_pattern(names)) is not None:
            kept["patternProperties"] = {pattern: free}
        else:
            return self.give_up(path, "propertyNames")
        kept["additionalProperties"] = False

    def _merged(self, schema: object, path: str) -> dict[str, Any] | None:
        """What a schema asks of a string, through references; None where that is not one set of keywords."""
        if isinstance(schema, bool):
            return {} if schema else {"enum": []}
        keywords = dict(self.keywords(schema, path))
        if "string" not in types_of(keywords):
            return {"enum": []}
        keywords.pop("type", None)
        if keywords.keys() == {"$ref"}:
            return self._merged(self.references.resolve(keywords["$ref"]), keywords["$ref"])
        if keywords.keys() == {"const"}:
            return {"enum": [keywords["const"]]}
        if keywords.keys() in ({"anyOf"}, {"allOf"}):
            parts = [self._merged(part, path) for part in next(iter(keywords.values()))]
            if len(parts) == 1:
                return parts[0]
            if "anyOf" in keywords and all(part and part.keys() == {"enum"} for part in parts):
                return {"enum": [name for part in parts if part for name in part["enum"]]}
        return keywords if keywords.keys().isdisjoint(COMBINERS) else None


def _as_pattern(names: dict[str, Any]) -> str | None:
    if names.keys() == {"pattern"}:
        return str(names["pattern"])
    if names.keys() == {"format"}:
        return (FORMATS | KEY_FORMATS)[names["format"]].get("pattern")
    if names.keys() <= {"minLength", "maxLength"} and all(type(n) is int and n >= 0 for n in names.values()):
        return rf"^[\s\S]{{{names.get('minLength', 0)},{names.get('maxLength', '')}}}$"
    return None


def _or_null(kept: dict[str, Any]) -> dict[str, Any]:
    """OpenAPI's `nullable`. As there, an enum holds null only if it lists it."""
    if not kept.keys().isdisjoint(COMBINERS):
        return {"anyOf": [kept, {"type": "null"}]}
    if "type" not in kept:
        return kept | {"type": ["object", "null"]} if "properties" in kept else kept
    return kept | {"type": list(dict.fromkeys([*types_of(kept), "null"]))}


def _says_nothing(keyword: str, schema: dict[str, Any], kept: dict[str, Any]) -> bool:
    value = schema[keyword]
    if keyword == "uniqueItems":
        return value is False or kept.get("maxItems", 2) <= 1
    if keyword == "unevaluatedProperties" and value is False and kept.keys().isdisjoint(COMBINERS):
        kept.setdefault("additionalProperties", False)  # with nothing combined, the two mean the same
        return True
    if keyword.startswith("unevaluated"):
        return value is True or value == {}
    if keyword.startswith("depend") and isinstance(value, dict):
        required = kept.get("required", ())
        return all(isinstance(names, list) and all(n in required for n in names) for names in value.values())
    return keyword == "not" and value is False


def _admit_conditional_properties(schema: dict[str, Any], kept: dict[str, Any]) -> None:
    """Unlisted properties are never generated, so those that a skipped condition may demand are listed."""
    conditions = [schema.get("then"), schema.get("else")]
    for keyword in ("dependencies", "dependentRequired", "dependentSchemas"):
        conditions += schema[keyword].values() if isinstance(schema.get(keyword), dict) else ()
    names: list[Any] = []
    for condition in conditions:
        parts: Iterable[Any] = (
            map(condition.get, ("properties", "required")) if isinstance(condition, dict) else [condition]
        )
        names += [name for part in parts if isinstance(part, (dict, list)) for name in part]
    if "properties" in kept and "additionalProperties" not in kept:
        listed = kept["properties"]
        kept["properties"] = listed | {n: True for n in names if isinstance(n, str) and n not in listed}


@functools.lru_cache(1024)
def _nearest(name: str, what: str) -> str | None:
    known = FORMATS if what == "format" else [*_KEYWORDS, *_UNSUPPORTED, "nullable"]
    by_lower = {one.lower(): one for one in known}
    found = difflib.get_close_matches(name.lower(), by_lower, 1, 0.85 if what == "format" else 0.75)
    return by_lower[found[0]] if found else None

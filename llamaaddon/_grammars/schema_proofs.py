"""Cautious reasoning about JSON Schemas: can two share a value, and has one a finite value."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

Schema: TypeAlias = "dict[str, Any] | bool"
Resolver: TypeAlias = Callable[[str], Schema]

TYPES = ("array", "boolean", "integer", "null", "number", "object", "string")
_TYPE_OF = {list: "array", bool: "boolean", int: "number", float: "number", dict: "object", str: "string"}
_DEEPEST = 4  # levels of properties, and of nested unions, searched for a difference


def overlapping(
    outer: Schema, ours: list[Schema], resolve_ours: Resolver, theirs: list[Schema], resolve_theirs: Resolver
) -> tuple[int, int] | None:
    """Different indexes such that a value of `outer` and `ours[i]` might be valid under `theirs[j]`."""
    constants = [branch.get("const") if isinstance(branch, dict) else None for branch in theirs]
    if len({value for value in constants if isinstance(value, str | int)}) == len(theirs):
        return None  # a list of labelled constants, which can be too long to compare in pairs
    for i, j in itertools.permutations(range(len(ours)), 2):
        if not _excludes({"allOf": [outer, ours[i]]}, resolve_ours, theirs[j], resolve_theirs):
            return i, j
    return None


def _excludes(ours: Schema, resolve_ours: Resolver, theirs: Schema, resolve_theirs: Resolver) -> bool:
    """True only if no value of `ours` is valid under `theirs`. Each side resolves its own references."""

    def apart(left: list[Schema], right: list[Schema], depth: int) -> bool:
        mine, other = _conjuncts(left, resolve_ours), _conjuncts(right, resolve_theirs)
        types = _types(mine) & _types(other)
        if not types or _constants_differ(mine, other):
            return True
        if types == {"number"} and (_lies_below(mine, other) or _lies_below(other, mine)):
            return True
        if depth == _DEEPEST:
            return False
        required = {name for part in mine + other for name in part.get("required", ())}
        if types == {"object"} and any(
            apart(_property(mine, name), _property(other, name), depth + 1) for name in required
        ):
            return True
        return any(
            all(apart([*rest, branch], right, depth + 1) for branch in branches)
            for rest, branches in _unions(mine)
        ) or any(
            all(apart(left, [*rest, branch], depth + 1) for branch in branches)
            for rest, branches in _unions(other)
        )

    return apart([ours], [theirs], 0)


def _conjuncts(schemas: list[Schema], resolve: Resolver) -> list[dict[str, Any]]:
    """The schemas that a value must all satisfy, with references and `allOf` opened."""
    found: list[dict[str, Any]] = []
    todo, seen = list(schemas), set()
    while todo:
        schema = todo.pop()
        if isinstance(schema, bool):
            found.append({} if schema else {"type": []})
            continue
        found.append(
            {keyword: value for keyword, value in schema.items() if keyword not in ("$ref", "allOf")}
        )
        todo += schema.get("allOf", ())
        if "$ref" in schema and schema["$ref"] not in seen:
            seen.add(schema["$ref"])
            todo.append(resolve(schema["$ref"]))
    return found


def _unions(parts: list[dict[str, Any]]) -> list[tuple[list[Schema], list[Schema]]]:
    """The first union among the parts, if any: everything else, and its branches."""
    for index, part in enumerate(parts):
        for keyword in part.keys() & {"anyOf", "oneOf"}:
            rest = {other: value for other, value in part.items() if other != keyword}
            return [([*parts[:index], rest, *parts[index + 1 :]], part[keyword])]
    return []


def _constants(parts: list[dict[str, Any]]) -> list[list[Any]]:
    listed = [part["enum"] for part in parts if "enum" in part]
    return listed + [[part["const"]] for part in parts if "const" in part]


def _constants_differ(ours: list[dict[str, Any]], theirs: list[dict[str, Any]]) -> bool:
    return any(
        not any(a == b and isinstance(a, bool) == isinstance(b, bool) for a in left for b in right)
        for left in _constants(ours)
        for right in _constants(theirs)
    )


def _types(parts: list[dict[str, Any]]) -> set[str]:
    """The types that a value might have, counting integers as numbers."""
    types = set(TYPES) - {"integer"}
    for part in parts:
        named = part.get("type", TYPES)
        types &= {
            name.replace("integer", "number") for name in ([named] if isinstance(named, str) else named)
        }
    for values in _constants(parts):
        types &= {_TYPE_OF.get(type(value), "null") for value in values}
    return types


def _lies_below(lower: list[dict[str, Any]], upper: list[dict[str, Any]]) -> bool:
    def limits(parts: list[dict[str, Any]], *keywords: str) -> list[tuple[float, bool]]:
        found = [
            (part.get(keyword), keyword.startswith("exclusive")) for part in parts for keyword in keywords
        ]
        return [
            (limit, strict) for limit, strict in found if limit is not None and not isinstance(limit, bool)
        ]

    return any(
        top < bottom or (top == bottom and (open_top or open_bottom))
        for top, open_top in limits(lower, "maximum", "exclusiveMaximum")
        for bottom, open_bottom in limits(upper, "minimum", "exclusiveMinimum")
    )


def _property(parts: list[dict[str, Any]], name: str) -> list[Schema]:
    return [
        part.get("properties", {}).get(
            name, "patternProperties" in part or part.get("additionalProperties", True)
        )
        for part in parts
    ]


def can_end(schema: Schema, targets: Mapping[str, Schema]) -> bool:
    """False if every value would have to be infinitely deep. `targets` holds what each reference means."""
    finite: set[str] = set()

    def ends(schema: Schema) -> bool:
        if isinstance(schema, bool):
            return schema
        needed = list(schema.get("allOf", ()))
        if schema.get("type") == "object":
            needed += [schema.get("properties", {}).get(name, True) for name in schema.get("required", ())]
        if schema.get("type") == "array" and schema.get("minItems"):
            first = schema.get("prefixItems") or schema.get("items", True)
            needed += first[:1] if isinstance(first, list) else [first]
        return (
            ("$ref" not in schema or schema["$ref"] in finite)
            and all(map(ends, needed))
            and any(map(ends, schema.get("anyOf", [True])))
        )

    known = -1
    while known < len(finite):
        known = len(finite)
        finite.update(name for name in reversed(list(targets)) if name not in finite and ends(targets[name]))
    return ends(schema)

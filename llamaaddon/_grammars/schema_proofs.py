"""Cautious reasoning about JSON Schemas: can two share a value, and has one a finite value."""

from __future__ import annotations

import json
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

from llamaaddon._grammars.guidance_library import RefusalError
from llamaaddon._grammars.guidance_vocabulary import bytes_vocabulary
from llamaaddon._grammars.schema_keywords import TYPES, types_of
from llamaaddon._host.cancellation import stop_if_cancelled

Schema: TypeAlias = "dict[str, Any] | bool"
_Parts: TypeAlias = list[dict[str, Any]]

MAX_WAYS = 200_000  # to begin all the patterns on one string; llguidance tries each

_TYPE_OF = {list: "array", bool: "boolean", int: "number", float: "number", dict: "object", str: "string"}
_DEEPEST = 4  # levels of properties, and of nested unions, searched for a difference


class Source(NamedTuple):
    """How to read one side of a comparison."""

    resolve: Callable[[str], Schema]
    keywords: Callable[[dict[str, Any]], dict[str, Any]]


def separate(
    outer: Schema, ours: list[Schema], our_source: Source, theirs: list[Schema], their_source: Source
) -> tuple[int, int] | None:
    """Narrow `ours`, in place, so that no value of `outer` and `ours[i]` is valid under another `theirs[j]`.

    Returns the two indexes where that fails.
    """
    others = [_conjuncts([branch], their_source) for branch in theirs]
    overlaps = _Overlaps(others, their_source)
    for i, branch in enumerate(ours):
        added: list[Schema] = []
        done, mine = {i}, _conjuncts([outer, branch], our_source)
        todo = overlaps.of(mine, our_source)
        while todo:
            if (j := todo.pop()) in done:
                continue
            done.add(j)
            for extra in _narrowings(mine, our_source, others[j], their_source):
                if _excludes([*mine, extra], our_source, theirs[j], their_source):
                    break
            else:
                return i, j
            if extra:
                added.append(extra)
                mine.append(extra)
                ours[i], todo = {"allOf": [branch, *added]}, overlaps.of(mine, our_source)
    return None


def _narrowings(
    mine: _Parts, source: Source, other: _Parts, other_source: Source
) -> Iterator[dict[str, Any]]:
    """Nothing, and then what an author leaves unsaid: not null, the type, a tag, no other's key, an item."""
    yield {}
    types, required = _types(mine), _required(mine)
    if "null" in types and len(types) > 1:
        yield {"type": sorted(types - {"null"})}
    listed = {name for part in mine for name in part.get("properties", ())}
    if "object" in types and (listed or required):
        tags = _tags(mine, listed - required, source).keys() & _tags(other, listed, other_source).keys()
        for typed in ({}, {"type": "object"}):
            yield typed
            yield from (typed | {"required": [name]} for name in sorted(filter(None, tags)))
            yield from (typed | {"properties": {name: False}} for name in sorted(_required(other) - required))
    if "array" in types and any("items" in part for part in mine):
        yield {"minItems": 1}


class _Overlaps:
    """Indexes a union's branches by what tells them apart, so that few pairs are left to compare."""

    def __init__(self, branches: list[_Parts], source: Source) -> None:
        self._count = len(branches)
        # For the value itself (None) and for each property: the branches that allow each constant there.
        self._by_tag: dict[str | None, dict[Hashable, list[int]]] = defaultdict(lambda: defaultdict(list))
        self._tagged: dict[str | None, set[int]] = defaultdict(set)
        self._by_required: dict[str | None, list[int]] = defaultdict(list)
        uses = Counter(name for parts in branches for name in _required(parts))
        for index, parts in enumerate(branches):
            names = {name for part in parts for name in part.get("properties", ())}
            for name, values in _tags(parts, names, source).items():
                self._tagged[name].add(index)
                for value in values:
                    self._by_tag[name][value].append(index)
            self._by_required[min(_required(parts), key=uses.__getitem__, default=None)].append(index)

    def of(self, parts: _Parts, source: Source) -> list[int]:
        """Every branch that might share a value with these schemas, and perhaps more."""
        is_object = _types(parts) == {"object"}
        options: list[tuple[int, list[list[int]], set[int] | None]] = [(self._count, [], set())]
        for name, values in _tags(parts, _required(parts) if is_object else set(), source).items():
            groups, tagged = [self._by_tag[name][value] for value in values], self._tagged[name]
            options.append((sum(map(len, groups)) + self._count - len(tagged), groups, tagged))
        for part in parts if is_object else ():
            if part.get("additionalProperties") is False and "patternProperties" not in part:
                groups = [self._by_required[name] for name in (None, *part.get("properties", ()))]
                options.append((sum(map(len, groups)), groups, None))
        _, groups, skipped = min(options, key=lambda option: option[0])
        rest = () if skipped is None or len(skipped) == self._count else set(range(self._count)) - skipped
        return sorted({*rest, *(index for group in groups for index in group)}, reverse=True)


def _tags(parts: _Parts, names: set[str], source: Source) -> dict[str | None, set[Hashable]]:
    """The constants that the value (None), and each of these properties, is limited to."""
    places: dict[str | None, _Parts] = {name: _conjuncts(_property(parts, name), source) for name in names}
    listed = {name: _constants(place) for name, place in (places | {None: parts}).items()}
    return {name: set(map(_kind, lists[0])) for name, lists in listed.items() if lists}


def _kind(value: Any) -> Hashable:
    """Equal exactly for constants that JSON Schema holds equal: 1 and 1.0, but not 1 and true."""
    if isinstance(value, dict):
        return frozenset((key, _kind(item)) for key, item in value.items())
    return ("array", *map(_kind, value)) if isinstance(value, list) else (isinstance(value, bool), value)


def _required(parts: _Parts) -> set[str]:
    return {name for part in parts for name in part.get("required", ())}


def _excludes(ours: _Parts, our_source: Source, theirs: Schema, their_source: Source) -> bool:
    """True only if no value of `ours` is valid under `theirs`."""

    def apart(left: list[Schema], right: list[Schema], depth: int) -> bool:
        mine, other = _conjuncts(left, our_source), _conjuncts(right, their_source)
        types = _types(mine) & _types(other)
        if not types or _constants_differ(mine, other):
            return True
        if types == {"number"} and (_lies_below(mine, other) or _lies_below(other, mine)):
            return True
        if types == {"string"} and _no_string_satisfies(mine + other):
            return True
        if types == {"array"} and _counts_differ(mine + other):
            return True
        if depth == _DEEPEST:
            return False
        if (
            types == {"array"}
            and any(part.get("minItems") for part in mine + other)
            and apart(_first_item(mine), _first_item(other), depth + 1)
        ):
            return True
        if types == {"object"} and any(
            apart(_property(mine, name), _property(other, name), depth + 1)
            for name in sorted(_required(mine + other))
        ):
            return True
        return any(
            all(apart([*rest, branch], right, depth + 1) for branch in branches)
            for rest, branches in _unions(mine)
        ) or any(
            all(apart(left, [*rest, branch], depth + 1) for branch in branches)
            for rest, branches in _unions(other)
        )

    return apart([*ours], [theirs], 0)


def _conjuncts(schemas: list[Schema], source: Source) -> _Parts:
    """The schemas that a value must all satisfy, with references and `allOf` opened."""
    stop_if_cancelled()
    found: _Parts = []
    todo, seen = list(schemas), set()
    while todo:
        schema = todo.pop()
        if isinstance(schema, bool):
            found.append({} if schema else {"type": []})
            continue
        schema = source.keywords(schema)
        found.append(
            {keyword: value for keyword, value in schema.items() if keyword not in ("$ref", "allOf")}
        )
        todo += schema.get("allOf", ())
        if "$ref" in schema and schema["$ref"] not in seen:
            seen.add(schema["$ref"])
            todo.append(source.resolve(schema["$ref"]))
    return found


def _unions(parts: _Parts) -> list[tuple[list[Schema], list[Schema]]]:
    """The first union among the parts, if any: everything else, and its branches."""
    for index, part in enumerate(parts):
        for keyword in part.keys() & {"anyOf", "oneOf"}:
            rest = {other: value for other, value in part.items() if other != keyword}
            return [([*parts[:index], rest, *parts[index + 1 :]], part[keyword])]
    return []


def _constants(parts: _Parts) -> list[list[Any]]:
    listed = [part["enum"] for part in parts if "enum" in part]
    return listed + [[part["const"]] for part in parts if "const" in part]


def _constants_differ(ours: _Parts, theirs: _Parts) -> bool:
    return any(
        set(map(_kind, left)).isdisjoint(map(_kind, right))
        for left in _constants(ours)
        for right in _constants(theirs)
    )


def _types(parts: _Parts) -> set[str]:
    """The types that a value might have, counting integers as numbers."""
    types = set(TYPES) - {"integer"}
    for part in parts:
        if "type" in part:
            types &= {name.replace("integer", "number") for name in types_of(part)}
    for values in _constants(parts):
        types &= {_TYPE_OF.get(type(value), "null") for value in values}
    return types


def _lies_below(lower: _Parts, upper: _Parts) -> bool:
    def limits(parts: _Parts, *keywords: str) -> list[tuple[float, bool]]:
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


def ways(schema: dict[str, Any]) -> int:
    """Roughly how many ways a translated pattern has to go on."""
    return 2 + schema["pattern"].count("|") + schema["pattern"].count("{0,") if "pattern" in schema else 1


def _no_string_satisfies(parts: _Parts) -> bool:
    keywords = ("const", "enum", "minLength", "maxLength", "pattern")
    asked = [{key: part[key] for key in keywords if key in part} for part in parts]
    if not any(asked) or math.prod(map(ways, parts)) > MAX_WAYS:
        return False
    schema = {"type": "string", "allOf": asked}
    try:
        bytes_vocabulary().start(json.dumps({"grammars": [{"json_schema": schema}]}).encode())
    except RefusalError as refusal:
        return "Unsatisfiable" in str(refusal) or "are unsatisfiable" in str(refusal)
    return False


def _counts_differ(parts: _Parts) -> bool:
    least = max(part.get("minItems", 0) for part in parts)
    return any(part.get("maxItems", least) < least for part in parts)


def _first_item(parts: _Parts) -> list[Schema]:
    firsts = [part.get("prefixItems") or part.get("items", True) for part in parts]
    return [(first or [True])[0] if isinstance(first, list) else first for first in firsts]


def _property(parts: _Parts, name: str) -> list[Schema]:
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
        stop_if_cancelled()
        known = len(finite)
        finite.update(name for name in reversed(list(targets)) if name not in finite and ends(targets[name]))
    return ends(schema)

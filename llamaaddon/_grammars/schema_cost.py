"""Refuses a rewritten schema that would cost llguidance too much stack, memory or time."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from llamaaddon._grammars.patterns import MAX_SHORTEST
from llamaaddon._grammars.schema_proofs import MAX_WAYS, Schema, ways
from llamaaddon._host.cancellation import stop_if_cancelled
from llamaaddon.errors import GrammarError

MAX_DEPTH = 500  # subschemas, one inside another, through references
MAX_SIZE = 500_000  # parts, with each combined reference written out
MAX_PROPERTIES = 5_000
MAX_OPTIONAL = 2_000

_FREE_OF_COST = {"type", "minimum", "maximum", "multipleOf", "maxLength", "format"}
_ONE_SCHEMA = ("items", "additionalItems", "additionalProperties")


class _Patterns(NamedTuple):
    """The `ways` of the patterns on a value, and on each property. Items and free keys are under None."""

    own: int
    inside: dict[str | None, _Patterns]


def _merged(
    combine: Callable[[int, int], int], one: _Patterns | None, other: _Patterns | None
) -> _Patterns | None:
    if one is None or other is None or (one is other and combine is max):
        return one or other
    stop_if_cancelled()
    own = combine(one.own, other.own)
    if own > max(MAX_WAYS, one.own, other.own):
        raise GrammarError(f"the patterns for one string combine in more ways than the limit of {MAX_WAYS}")
    both = {
        key: _merged(combine, one.inside[key], other.inside[key]) for key in one.inside.keys() & other.inside
    }
    return _Patterns(own, one.inside | other.inside | {key: part for key, part in both.items() if part})


class _Cost(NamedTuple):
    depth: int = 0
    size: int = 1
    shortest: int = 0  # a lower bound on the characters of a value, apart from repeated items
    items: int = 0  # at least so many
    item: int = 0  # of so many characters
    patterns: _Patterns | None = None

    @property
    def characters(self) -> int:
        return self.shortest + self.items * (self.item + 1)


def _object_size(names: int, optional: int, counted: bool) -> int:
    """llguidance's time is quadratic in an object's properties, and cubic if it has to count them."""
    return (names * names // 60 + optional * optional // 12) * (max(optional // 4, 1) if counted else 1)


def check(top: Schema, targets: Mapping[str, Schema], copied: set[str], widths: Mapping[str, int]) -> int:
    """Returns the depth. The `copied` targets are written out at each use; `widths` are the patterns'."""
    known: dict[str, _Cost] = {}

    def cost(schema: Any, level: int) -> _Cost:
        if level > MAX_DEPTH:
            raise _too_deep()
        if not isinstance(schema, dict):
            return _Cost()
        if schema.keys() <= _FREE_OF_COST:
            return _Cost(1, 1, 1)
        stop_if_cancelled()
        named, inner, same, branches = {}, [], [], []
        for name, child in schema.get("properties", {}).items():
            named[name] = cost(child, level + 1)
        for keyword in (*_ONE_SCHEMA, "prefixItems", "patternProperties"):
            if keyword in schema:
                value = list(schema[keyword].values()) if keyword == "patternProperties" else schema[keyword]
                for child in value if isinstance(value, list) else [value]:
                    inner.append(cost(child, level + 1))
        for child in schema.get("allOf", ()):
            same.append(cost(child, level + 1))
        for child in schema.get("anyOf", ()):
            if child is not False:
                branches.append(cost(child, level + 1))
        if (reference := schema.get("$ref")) is not None:
            if reference not in known:
                known[reference] = _Cost()  # for a cycle
                known[reference] = cost(targets[reference], level + 1)
            written_out = reference in copied or len(schema) > 1
            same.append(known[reference] if written_out else known[reference]._replace(size=1))
        return _total(schema, named, inner, same, branches, widths)

    whole = cost(top, 0)
    if whole.size + sum(one.size for name, one in known.items() if name not in copied) > MAX_SIZE:
        raise _too_large()
    return whole.depth


def _total(
    schema: dict[str, Any],
    named: dict[str, _Cost],
    inner: list[_Cost],
    same: list[_Cost],
    branches: list[_Cost],
    widths: Mapping[str, int],
) -> _Cost:
    """`same` are the other schemas that the value must satisfy, and `inner` those of items and free keys."""
    required = set(schema.get("required", ()))
    constants = (
        repr(schema["enum"]) if "enum" in schema else repr(schema["const"]) if "const" in schema else ""
    )
    counted = "maxProperties" in schema or schema.get("minProperties", 0) > len(required)
    size = 1 + sum(part.size for part in (*named.values(), *inner, *same))
    size += _object_size(len(named.keys() | required), len(named.keys() - required), counted)
    size += (len(constants) + len(schema.get("pattern", "")) + sum(map(len, named))) // 20
    size += len(schema.get("patternProperties", ())) ** 2 * 10  # they are compared in pairs
    size = size * max(len(branches), 1) + sum(branch.size for branch in branches)

    alike = [*same, min(branches, key=lambda branch: branch.characters)] if branches else same
    shortest = (
        sum(len(name) + (named[name].characters if name in named else 1) for name in required)
        + max(schema.get("minLength", 0), widths.get(schema.get("pattern", ""), 0))
        + (len(constants) if "const" in schema else 0)
        + schema.get("minProperties", 0)
        + max((part.shortest for part in alike), default=0)
    )
    total = _Cost(
        1 + max((part.depth for part in (*named.values(), *inner, *same, *branches)), default=0),
        size,
        shortest,
        max([schema.get("minItems", 0), *(part.items for part in alike)]),
        max([0, *(part.characters for part in inner), *(part.item for part in alike)]),
        _patterns(schema, named, inner, same, branches),
    )
    if total.depth > MAX_DEPTH:
        raise _too_deep()
    if total.size > MAX_SIZE:
        raise _too_large()
    if total.characters > MAX_SHORTEST:
        raise GrammarError(f"the schema demands a value longer than the limit of {MAX_SHORTEST} characters")
    return total


def _patterns(
    schema: dict[str, Any],
    named: dict[str, _Cost],
    inner: list[_Cost],
    same: list[_Cost],
    branches: list[_Cost],
) -> _Patterns | None:
    def worst(parts: list[_Cost]) -> _Patterns | None:
        found = None
        for part in parts:
            found = _merged(max, found, part.patterns)
        return found

    inside: dict[str | None, _Patterns] = {
        name: part.patterns for name, part in named.items() if part.patterns
    }
    if free := worst(inner):
        inside[None] = free
    own = _Patterns(ways(schema), inside) if inside or "pattern" in schema else None
    for other in (worst(branches), *(part.patterns for part in same)):
        own = _merged(operator.mul, own, other)
    return own


def _too_deep() -> GrammarError:
    return GrammarError(
        f"the schema is nested too deeply, past the limit of {MAX_DEPTH} subschemas through its references"
    )


def _too_large() -> GrammarError:
    return GrammarError(
        f"the schema is larger than the limit of {MAX_SIZE} parts, once what it combines is written out: "
        "use fewer optional properties, or fewer keywords beside '$ref', 'allOf' and unions"
    )

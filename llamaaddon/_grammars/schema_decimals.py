"""Keeps the digits of a `Decimal`. Pydantic reads a JSON number through a float, but a string exactly."""

from __future__ import annotations

import json
from typing import Any

MARK = "x-decimal"  # on the number form of each Decimal in a type's schema


class _Digits(float):
    text: str


def _digits(text: str) -> _Digits:
    number = _Digits(text)
    number.text = text
    return number


def quoted(schema: dict[str, Any], text: str) -> str:
    """The JSON text, with quotes around each fraction that only a Decimal can take."""

    def alternatives(schemas: list[Any]) -> list[dict[str, Any]]:
        found, seen, todo = [], set(), list(schemas)
        while todo:
            one = todo.pop()
            if one is False or id(one) in seen:
                continue
            seen.add(id(one))
            one = one if isinstance(one, dict) else {}
            parts = [part for keyword in ("anyOf", "oneOf", "allOf") for part in one.get(keyword, ())]
            if "$ref" in one:
                parts.append(schema.get("$defs", {}).get(one["$ref"].rpartition("/")[2], True))
            todo += parts
            found += [] if parts else [one]
        return found

    def convert(value: Any, schemas: list[Any]) -> Any:
        if not isinstance(value, (_Digits, list, dict)):
            return value
        kind = "array" if isinstance(value, list) else "object" if isinstance(value, dict) else "number"
        fitting = [one for one in alternatives(schemas) if kind in one.get("type", kind)]
        if isinstance(value, _Digits):
            return value.text if fitting and all(MARK in one for one in fitting) else value
        if isinstance(value, list):
            return [convert(item, [_item(one, at) for one in fitting]) for at, item in enumerate(value)]
        fitting = [one for one in fitting if _may_be(one, value)]
        return {key: convert(item, [_property(one, key) for one in fitting]) for key, item in value.items()}

    return json.dumps(convert(json.loads(text, parse_float=_digits), [schema]))


def _item(schema: dict[str, Any], index: int) -> Any:
    first = schema.get("prefixItems", ())
    return first[index] if index < len(first) else schema.get("items", True)


def _property(schema: dict[str, Any], name: str) -> Any:
    free = next(iter(schema.get("patternProperties", {}).values()), schema.get("additionalProperties", True))
    return schema.get("properties", {}).get(name, free)


def _may_be(schema: dict[str, Any], value: dict[str, Any]) -> bool:
    """False for a member of a union that the keys or a tag rule out."""
    listed = schema.get("properties", {})
    tags = {name: one for name, one in listed.items() if name in value and isinstance(one, dict)}
    return (
        value.keys() >= set(schema.get("required", ()))
        and (not listed or bool(schema.get("additionalProperties")) or value.keys() <= listed.keys())
        and all(value[name] in one.get("enum", [one.get("const", value[name])]) for name, one in tags.items())
    )

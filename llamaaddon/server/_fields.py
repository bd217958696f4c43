"""Reading a request's JSON, so that every refusal names its field."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import Any, TypeVar

from pydantic_core import from_json, to_json

from llamaaddon.server._errors import SUBJECT, Json, Refusal

T = TypeVar("T")

_MOST_VALUES = 1_000_000
_VALUE_SIZE = 64  # bytes, about, that `[],` takes once it is parsed
_MOST_ITEMS = 10_000
_MOST_OBJECTS = 50_000  # that are read, which is done on the event loop
_KINDS = {str: "text", bool: "true or false", int: "an integer", float: "a number", list: "a list"}


@dataclass
class Notes:
    """What has been learnt from reading one body."""

    objects: int = 0
    sources: dict[str, str] = field(default_factory=dict)  # the field behind each of the Engine's arguments
    images: dict[str, str] = field(default_factory=dict)  # their URLs, by field


class Fields:
    """A JSON object. A field that is null counts as absent, and one that nobody asks for is ignored."""

    def __init__(self, value: object, path: str = "", notes: Notes | None = None) -> None:
        self.notes = notes or Notes()
        self.notes.objects += 1
        if self.notes.objects > _MOST_OBJECTS:
            raise Refusal(f"the request has more than {_MOST_OBJECTS:,} messages, parts and calls", path)
        if not isinstance(value, dict):
            raise mismatch(path, "an object", value)
        self.given: Json = {name: item for name, item in value.items() if item is not None}
        self._prefix = path and f"{path}."

    @classmethod
    def parse(cls, body: bytes) -> Fields:
        try:
            return cls(
                from_json(body.decode(json.detect_encoding(body)), allow_inf_nan=False, cache_strings="keys")
            )
        except ValueError as error:
            raise Refusal(f"the body is not valid JSON: {error}") from None

    def path(self, name: str) -> str:
        return self._prefix + name

    def blame(self, name: str, *arguments: str) -> None:
        """The Engine's errors about these arguments are this field's. With none, all the others are."""
        self.notes.sources |= dict.fromkeys(arguments or [SUBJECT], self.path(name))

    def refusal(self, name: str, complaint: str) -> Refusal:
        return Refusal(f"{self.path(name)} {complaint}", self.path(name))

    def get(self, name: str, kind: type[T]) -> T | None:
        value: Any = self.given.get(name)
        if kind is int and type(value) is float and value.is_integer():
            value = int(value)
        elif kind is float and type(value) is int and abs(value) < 2**63:
            value = float(value)
        if value is not None and type(value) is not kind:
            raise mismatch(self.path(name), _KINDS.get(kind, "an object"), value)
        return value

    def need(self, name: str, kind: type[T]) -> T:
        if (value := self.get(name, kind)) is None:
            raise self.refusal(name, "is required")
        return value

    def integer(self, name: str, low: int, high: int = 2**63 - 1) -> int | None:
        if (value := self.get(name, int)) is not None and not low <= value <= high:
            raise mismatch(self.path(name), f"from {low} to {high}", value)
        return value

    def one_of(self, name: str, *choices: str) -> str:
        """The first is the default."""
        if (value := self.given.get(name, choices[0])) not in choices:
            raise mismatch(self.path(name), " or ".join(f'"{choice}"' for choice in choices), value)
        return str(value)

    def child(self, name: str) -> Fields:
        return Fields(self.given.get(name, {}), self.path(name), self.notes)

    def items(self, name: str, most: int = _MOST_ITEMS) -> list[Any]:
        if len(items := self.get(name, list) or []) > most:
            raise self.refusal(name, f"has {len(items):,} items, and the limit is {most:,}")
        return items

    def children(self, name: str) -> list[Fields]:
        path = self.path(name)
        return [Fields(item, f"{path}[{index}]", self.notes) for index, item in enumerate(self.items(name))]

    def refuse(self, reasons: dict[str, str]) -> None:
        """Fields that cannot be honoured. An empty one asks for nothing."""
        for name, reason in reasons.items():
            if self.given.get(name):
                raise self.refusal(name, f"is not supported: {reason}")


def growth_of(body: bytes) -> int:
    """About how many bytes parsing will add. It refuses a body with too many values."""
    if (count := sum(map(body.count, b",[{"))) > _MOST_VALUES:
        raise Refusal(f"the body has more than {_MOST_VALUES:,} commas and brackets", status=413)
    return count * _VALUE_SIZE


def mismatch(path: str, wanted: str, value: object) -> Refusal:
    shown = to_json(value)[:60].decode(errors="ignore")
    return Refusal(f"{path or 'the body'} must be {wanted}, not {shown}", path or None)

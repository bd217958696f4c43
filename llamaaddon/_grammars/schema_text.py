"""Takes a schema in any accepted form, quickly: it runs on the caller's thread."""

from __future__ import annotations

import json
import typing
from collections.abc import Mapping
from typing import Any

from llamaaddon.errors import GrammarError

MAX_CHARACTERS = 8_000_000
MAX_VALUES = 250_000
MAX_NESTING = 120  # llguidance reads JSON up to 128 deep

_TOO_LONG = f"the schema is longer than the limit of {MAX_CHARACTERS} characters"
_TYPE_MAKERS = ("typing", "typing_extensions", "pydantic.type_adapter")


def snapshot(schema: object) -> Any:
    """JSON text, with the properties in their order; or else the type for Pydantic that was given."""
    if isinstance(schema, Mapping | bool):
        check_size(schema)
        try:
            schema = json.dumps(schema, default=_plain)
        except (TypeError, ValueError) as error:
            raise GrammarError(f"the schema is not JSON: {error}") from None
    if isinstance(schema, str):
        if len(schema) > MAX_CHARACTERS:
            raise GrammarError(_TOO_LONG)
        return schema.removeprefix("\ufeff")
    if isinstance(schema, type) or typing.get_origin(schema) or type(schema).__module__ in _TYPE_MAKERS:
        return schema
    raise TypeError(
        f"the schema must be a mapping, JSON text or a type for Pydantic, not {type(schema).__name__}"
    )


def check_size(schema: object) -> int:
    """Returns the depth. A mapping that holds itself, or one part many times over, costs little."""
    level, values, characters = [schema], 0, 0
    for depth in range(MAX_NESTING):
        below: list[object] = []
        for value in level:
            if isinstance(value, str):
                characters += len(value)
            elif isinstance(value, (list, tuple)):
                below += value
            elif isinstance(value, (dict, Mapping)):
                below += value.values()
                characters += sum(len(key) for key in value if isinstance(key, str))
            if values + len(below) > MAX_VALUES:
                raise GrammarError(f"the schema holds more values than the limit of {MAX_VALUES}")
        if characters > MAX_CHARACTERS:
            raise GrammarError(_TOO_LONG)
        if not below:
            return depth
        level, values = below, values + len(below)
    raise GrammarError(f"the schema is nested too deeply, past the limit of {MAX_NESTING} objects and arrays")


def _plain(value: object) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"it holds {value!r}")
    return dict(value)

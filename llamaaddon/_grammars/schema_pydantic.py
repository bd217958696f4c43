"""A Pydantic model's JSON Schema, narrowed where the usual one allows values that the model then refuses."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, PydanticUserError
from pydantic.json_schema import GenerateJsonSchema

from llamaaddon._grammars.schema_formats import NAIVE_DATETIME
from llamaaddon.errors import GrammarError

_BOUNDS = {"now_op": "being past or future", **{key: key for key in ("ge", "gt", "le", "lt", "multiple_of")}}
_FINITE = {"minimum": -(2**53), "maximum": 2**53}  # without bounds, an exponent can overflow a float
_INTEGER = "0|-?[1-9][0-9]*"
_FRACTION = rf"(?:{_INTEGER})(?:\.[0-9]+)?"
_KEYS = {"int": _INTEGER, "float": _FRACTION, "decimal": _FRACTION, "bool": "true|false"}


def schema_of(model: type[BaseModel]) -> dict[str, Any]:
    try:
        return model.model_json_schema(schema_generator=_Narrowed)
    except PydanticUserError as error:
        raise GrammarError(f"{model.__name__} has no JSON Schema: {error.message}") from error


def _refuse_bounds(schema: Mapping[str, Any], what: str) -> None:
    for key, name in _BOUNDS.items():
        if schema.get(key) is not None:
            raise GrammarError(f"JSON Schema cannot enforce {name} on {what}: check it afterwards instead")


class _Narrowed(GenerateJsonSchema):
    def generate_inner(self, schema: Any) -> dict[str, Any]:
        if schema.get("type") in ("date", "time", "datetime", "timedelta"):
            _refuse_bounds(schema, f"a {schema['type']}")
        return super().generate_inner(schema)

    def datetime_schema(self, schema: Any) -> dict[str, Any]:
        naive = schema.get("tz_constraint") == "naive"
        return {"type": "string", **NAIVE_DATETIME} if naive else super().datetime_schema(schema)

    def float_schema(self, schema: Any) -> dict[str, Any]:
        usual = super().float_schema(schema)
        return _FINITE | usual if schema.get("allow_inf_nan") is False else usual

    def decimal_schema(self, schema: Any) -> dict[str, Any]:
        """A number only: the usual alternative is a string that the bounds do not apply to."""
        usual = super().decimal_schema(schema)
        number: dict[str, Any] = _FINITE | usual.get("anyOf", [usual])[0]
        digits, places = schema.get("max_digits"), schema.get("decimal_places")
        if places is None and digits is not None:
            raise GrammarError("JSON Schema cannot enforce max_digits alone: give decimal_places too")
        if digits is not None:
            largest = round(10 ** (digits - places) - 10**-places, places)
            number.update(minimum=max(number["minimum"], -largest), maximum=min(number["maximum"], largest))
        return number if places is None else {"multipleOf": 10**-places} | number

    def dict_schema(self, schema: Any) -> dict[str, Any]:
        usual = super().dict_schema(schema)
        keys, values = schema.get("keys_schema", {}), usual.get("additionalProperties", True)
        _refuse_bounds(keys, "a dictionary's keys")
        if keys.get("type") in _KEYS:
            usual["patternProperties"] = {f"^(?:{_KEYS[keys['type']]})$": values}
        return usual | {"additionalProperties": False} if "patternProperties" in usual else usual

    def url_schema(self, schema: Any) -> dict[str, Any]:
        schemes = "|".join(map(re.escape, schema.get("allowed_schemes") or ())) or "[a-z]+"
        host = r"(?:[A-Za-z0-9][A-Za-z0-9-]*\.)*[A-Za-z]+(?::[0-9]{1,4})?"
        return super().url_schema(schema) | {"pattern": f"^(?:{schemes})://{host}(?:[/?#].*)?$"}

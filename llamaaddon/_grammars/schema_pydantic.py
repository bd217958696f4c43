"""A type's JSON Schema, narrowed where Pydantic's usual one allows values that the type then refuses."""

from __future__ import annotations

import functools
import json
import operator
import re
import sys
import types
import typing
from collections.abc import Callable
from typing import Any

import typing_extensions
from pydantic import (
    BaseModel,
    PydanticInvalidForJsonSchema,
    PydanticUndefinedAnnotation,
    PydanticUserError,
    TypeAdapter,
)
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import PydanticOmit
from typing_extensions import NotRequired, Required

from llamaaddon._grammars import schema_decimals
from llamaaddon._grammars.schema_formats import LOCAL_FORMATS, whole
from llamaaddon._grammars.schema_text import snapshot
from llamaaddon.errors import GrammarError

_FINITE = {"minimum": -(2**53), "maximum": 2**53}  # without bounds, an exponent can overflow a float
_INTEGER = "0|-?[1-9][0-9]*"
_FRACTION = rf"(?:{_INTEGER})(?:\.[0-9]+)?"
_KEYS = {"int": _INTEGER, "float": _FRACTION, "decimal": _FRACTION, "bool": "true|false"}
_MARKS: tuple[object, ...] = (Required, NotRequired)
_EXACT_PLACES = 9  # llguidance holds a number to no finer a step
_BOUNDS = ("ge", "gt", "le", "lt", "multiple_of")


class Typed:
    """A type's schema as `text`. Called with JSON, it gives the validated value. It pickles as the type."""

    def __init__(self, kind: Any) -> None:
        self._kind = kind
        self._validate: Callable[[str], Any]
        try:
            if isinstance(kind, type) and not typing.get_origin(kind) and issubclass(kind, BaseModel):
                self._schema = _of_model(kind, kind.__pydantic_validator__)
                self._validate = kind.model_validate_json
            else:
                adapter = kind if isinstance(kind, TypeAdapter) else TypeAdapter(_portable(kind, ()))
                self._schema = adapter.json_schema(schema_generator=_Narrowed)
                self._validate = adapter.validate_json
        except (PydanticUserError, PydanticUndefinedAnnotation) as error:
            name = getattr(kind, "__name__", kind)
            raise GrammarError(f"{name} has no JSON Schema: {error.message}") from error
        except RecursionError:
            raise GrammarError("the type is nested too deeply for Pydantic") from None
        self.text: str = snapshot(self._schema | {"x-patterns": "pydantic"})

    def __call__(self, text: str) -> Any:
        has_decimals = schema_decimals.MARK in self.text
        return self._validate(schema_decimals.quoted(self._schema, text) if has_decimals else text)

    def __reduce__(self) -> tuple[Any, ...]:
        return Typed, (self._kind,)


@functools.lru_cache(128)
def _of_model(model: type[BaseModel], validator: object) -> dict[str, Any]:
    """Rebuilding a model gives it a new `validator`."""
    return model.model_json_schema(schema_generator=_Narrowed)


def _portable(kind: Any, outer: tuple[Any, ...]) -> Any:
    """Before Python 3.12, Pydantic takes a `TypedDict` only from `typing_extensions`."""
    if sys.version_info >= (3, 12) or kind in outer:
        return kind
    if typing.is_typeddict(kind):
        fields = {}
        for name, hint in typing_extensions.get_type_hints(kind, include_extras=True).items():
            marked = typing.get_origin(hint) in _MARKS
            field = _portable(hint, (*outer, kind))
            fields[name] = field if marked or name in kind.__required_keys__ else NotRequired[field]
        return typing_extensions.TypedDict(kind.__name__, fields)  # type: ignore[operator,unused-ignore]
    origin, given = typing.get_origin(kind), typing.get_args(kind)
    arguments = tuple(_portable(argument, outer) for argument in given)
    if all(map(operator.is_, arguments, given)):
        return kind
    if origin is types.UnionType:
        return functools.reduce(operator.or_, arguments)
    return origin[arguments if len(arguments) > 1 else arguments[0]]


class _Narrowed(GenerateJsonSchema):
    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012

    def default_schema(self, schema: Any) -> dict[str, Any]:
        """A field that JSON cannot hold, such as a function, is left to its default."""
        try:
            return super().default_schema(schema)
        except PydanticInvalidForJsonSchema:
            raise PydanticOmit from None

    def function_plain_schema(self, schema: Any) -> dict[str, Any]:
        try:
            return super().function_plain_schema(schema)
        except PydanticInvalidForJsonSchema:
            return {}

    def datetime_schema(self, schema: Any) -> dict[str, Any]:
        return _with_offset(schema, super().datetime_schema(schema))

    def time_schema(self, schema: Any) -> dict[str, Any]:
        return _with_offset(schema, super().time_schema(schema))

    def complex_schema(self, schema: Any) -> dict[str, Any]:
        return {"type": "string", **whole(rf"{_FRACTION}(?:[+-][0-9]+(?:\.[0-9]+)?j)?")}

    def float_schema(self, schema: Any) -> dict[str, Any]:
        usual = super().float_schema(schema)
        return _FINITE | usual if schema.get("allow_inf_nan") is False else usual

    def decimal_schema(self, schema: Any) -> dict[str, Any]:
        """A number; or a string too, unless there are bounds, which only a number can be held to."""
        usual = super().decimal_schema(schema)
        number: dict[str, Any] = _FINITE | usual.get("anyOf", [usual])[0] | {schema_decimals.MARK: True}
        digits, places = schema.get("max_digits"), schema.get("decimal_places")
        if digits is not None:
            largest = round(10 ** (digits - (places or 0)) - 10 ** -(places or 0), places or 0)
            number.update(minimum=max(number["minimum"], -largest), maximum=min(number["maximum"], largest))
        if places is not None and places <= _EXACT_PLACES:
            number.setdefault("multipleOf", 10**-places)
        if any(schema.get(bound) is not None for bound in _BOUNDS):
            return number
        text = {"type": "string", **whole(_decimal_text(digits, places))}
        return text if (places or 0) > _EXACT_PLACES else {"anyOf": [number, text]}

    def dict_schema(self, schema: Any) -> dict[str, Any]:
        usual = super().dict_schema(schema)
        keys, values = schema.get("keys_schema", {}), usual.get("additionalProperties", True)
        if keys.get("type") in _KEYS:
            signed = all(keys.get(bound) is None or keys[bound] < 0 for bound in ("ge", "gt"))
            pattern = _KEYS[keys["type"]] if signed else _KEYS[keys["type"]].replace("-?", "")
            usual["patternProperties"] = {f"^(?:{pattern})$": values}
        elif listed := self._listed(keys, usual.get("propertyNames", {})):
            usual["propertyNames"] = {
                "enum": [key if isinstance(key, str) else json.dumps(key) for key in listed]
            }
        return usual | {"additionalProperties": False} if "patternProperties" in usual else usual

    def _listed(self, keys: Any, names: dict[str, Any]) -> list[Any]:
        """The values of an Enum or a Literal, which as keys are strings even if they are numbers."""
        if "$ref" in names:
            names = self.get_schema_from_definitions(names["$ref"]) or {}
        return list(names.get("enum") or [getattr(key, "value", key) for key in keys.get("expected", ())])

    def url_schema(self, schema: Any) -> dict[str, Any]:
        schemes = "|".join(map(re.escape, schema.get("allowed_schemes") or ())) or "[a-z]+"
        host = r"(?:[A-Za-z0-9][A-Za-z0-9-]*\.)*[A-Za-z]+(?::[0-9]{1,4})?"
        return super().url_schema(schema) | {"pattern": f"^(?:{schemes})://{host}(?:[/?#].*)?$"}


def _with_offset(schema: Any, usual: dict[str, Any]) -> dict[str, Any]:
    """The formats demand an offset, which a model would have to invent."""
    if usual.get("format") not in LOCAL_FORMATS or schema.get("tz_constraint") not in (None, "naive"):
        return usual
    return {"type": "string", **LOCAL_FORMATS[usual["format"]][schema.get("tz_constraint")]}


def _decimal_text(digits: int | None, places: int | None) -> str:
    def shape(before: int | None, after: int | None) -> str:
        more = "*" if before is None else f"{{0,{before - 1}}}"
        fraction = "" if after == 0 else rf"(?:\.[0-9]{{1,{after or ''}}})?"
        return ("0" if before == 0 else f"(?:0|[1-9][0-9]{more})") + fraction

    if digits is None or places is not None:
        return "-?" + shape(None if digits is None else max(digits - (places or 0), 0), places)
    return f"-?(?:{'|'.join(shape(digits - after, after) for after in range(min(digits, 100) + 1))})"

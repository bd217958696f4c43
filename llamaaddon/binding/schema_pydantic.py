"""A Pydantic model's JSON Schema, narrowed where the usual one allows values that the model then refuses."""

from __future__ import annotations

import re
from typing import Any

from pydantic import BaseModel, PydanticUserError
from pydantic.json_schema import GenerateJsonSchema

from llamaaddon.errors import GrammarError


def schema_of(model: type[BaseModel]) -> dict[str, Any]:
    try:
        return model.model_json_schema(schema_generator=_Narrowed)
    except PydanticUserError as error:
        raise GrammarError(f"{model.__name__} has no JSON Schema: {error.message}") from error


class _Narrowed(GenerateJsonSchema):
    def decimal_schema(self, schema: Any) -> dict[str, Any]:
        """A number only: the usual alternative is a string that the bounds do not apply to."""
        usual = super().decimal_schema(schema)
        number: dict[str, Any] = usual.get("anyOf", [usual])[0]
        places = schema.get("decimal_places")
        return number if places is None else {"multipleOf": 10**-places} | number

    def dict_schema(self, schema: Any) -> dict[str, Any]:
        usual = super().dict_schema(schema)
        keys, values = schema.get("keys_schema", {}), usual.get("additionalProperties", True)
        if keys.get("type") == "int":
            usual["patternProperties"] = {"^(?:0|-?[1-9][0-9]*)$": values}
        return usual | {"additionalProperties": False} if "patternProperties" in usual else usual

    def url_schema(self, schema: Any) -> dict[str, Any]:
        schemes = "|".join(map(re.escape, schema.get("allowed_schemes") or ())) or "[a-z]+"
        host = r"(?:[A-Za-z0-9][A-Za-z0-9-]*\.)*[A-Za-z]+(?::[0-9]{1,4})?"
        return super().url_schema(schema) | {"pattern": f"^(?:{schemes})://{host}(?:[/?#].*)?$"}

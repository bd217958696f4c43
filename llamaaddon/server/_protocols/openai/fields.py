"""The fields that OpenAI's three generating routes share."""

from __future__ import annotations

from llamaaddon.server._errors import Json
from llamaaddon.server._fields import Fields
from llamaaddon.server._protocols import options
from llamaaddon.server._service import Call


def inner(holder: Fields, kind: str) -> Fields:
    """Chat Completions has the details in a field that is named after the type, and Responses beside it."""
    return holder.child(kind) if kind in holder.given else holder


def generating(call: Call) -> Json:
    return options.sampling(call, call.body) | options.scope(call, call.body, "user", "safety_identifier")


def conversing(body: Fields, effort: str | None) -> Json:
    drops = body.one_of("truncation", "disabled", "auto") == "auto"
    return options.thinking(body, effort) | {
        "continue_final_message": body.get("continue_final_message", bool),
        "overflow": "drop_oldest" if drops else None,
    }


def output_format(body: Fields, name: str, asked: Fields) -> Json:
    """`asked` is the format, which lies in the field `name`."""
    kind = asked.one_of("type", "text", "json_object", "json_schema")
    if kind == "text":
        return {}
    holder = inner(asked, "json_schema")
    schema = holder.need("schema", dict) if kind == "json_schema" else holder.get("schema", dict) or None
    if about := holder.get("description", str):
        schema = {"description": about} | (schema or {})
    return options.schema(
        body, name, options.ANY_OBJECT if schema is None else schema, bool(holder.get("strict", bool))
    )

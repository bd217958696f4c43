"""Starting the answer to a conversation."""

from __future__ import annotations

from llamaaddon.engine import Engine, Generation
from llamaaddon.server._errors import Json, Refusal


async def begin(engine: Engine, messages: list[Json], options: Json) -> Generation:
    """OpenAI takes tools and a schema together, and the Engine one or the other.

    So the model first chooses whether to call. If it does not, it answers once more, under the schema.
    """
    if "schema" not in options or options.get("tool_choice", "none") == "none":
        return engine.chat(messages, **options)
    calling: Json = options | {"schema": None, "strict": None}
    answering: Json = options | {"tool_choice": "none"}
    if options["tool_choice"] != "auto":
        return engine.chat(messages, **calling)
    if options.get("n", 1) > 1:
        raise Refusal("n must be 1 where the model chooses between tools and a response_format", "n")
    trial: Json = answering | {"max_tokens": 0}
    await engine.chat(messages, **trial)  # raises what is wrong with the schema
    result = await (first := engine.chat(messages, **calling))
    has_called = result.tool_calls or result.unfinished_call is not None
    return first if has_called else engine.chat(messages, **answering)

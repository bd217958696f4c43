"""The Engine's options, from the fields that OpenAI's generating routes share.

Only what is named here reaches the Engine, so a request has no way to name a file.
"""

from __future__ import annotations

import math
from typing import Any

from llamaaddon.server._errors import Json
from llamaaddon.server._fields import Fields, mismatch
from llamaaddon.server._service import Service

MOST_CHOICES = 64

_MOST_TOP_LOGPROBS, _MOST_TOP_LOGPROBS_IN_ALL = 20, 160
_MOST_STOPS, _LONGEST_STOP = 64, 256  # each of the choices tokenizes them all
_MOST_BIASES = 10_000
_BAN = -100
_NUMBERS = "temperature top_p min_p repeat_penalty presence_penalty frequency_penalty dry_strength dry_base"
_PLAIN: dict[str, type] = {
    **dict.fromkeys([*_NUMBERS.split(), "xtc_probability", "xtc_threshold"], float),
    **dict.fromkeys(["top_k", "penalty_window", "dry_allowed_length", "dry_window"], int),
    "ignore_eos": bool,
}
# As other local servers spell them.
_ALIASES = {
    "repetition_penalty": "repeat_penalty",
    "repeat_last_n": "penalty_window",
    "dry_multiplier": "dry_strength",
}
_UNSUPPORTED = {
    "lora": "a request cannot load an adapter",
    "chat_template": "the server's template is chosen when it starts",
    "mirostat": "use temperature, top_k, top_p and min_p",
    "moderation": "this server has no moderation model",
}
_ANY_OBJECT = {"type": "object", "additionalProperties": True}


def sampling(service: Service, body: Fields) -> Json:
    body.refuse(_UNSUPPORTED)
    options: Json = {}
    for name in body.given:
        if (option := _ALIASES.get(name, name)) in _PLAIN:
            options[option] = body.get(name, _PLAIN[option])
    if options.get("temperature", 0) < 0:
        raise mismatch("temperature", "0 or more", options["temperature"])
    if options.get("top_k") == -1:
        options["top_k"] = 0
    if (seed := body.get("seed", int)) is not None and seed != -1:
        options["seed"] = seed % (2**32 - 1)  # the Engine takes the highest for "random"
    for name in ("n_predict", "max_tokens", "max_completion_tokens", "max_output_tokens"):
        if (most := body.integer(name, -1)) is not None:
            options["max_tokens"] = None if most == -1 else most
    options["stop"], options["logit_bias"] = _stops(body), _biases(body)
    options["cache_salt"] = body.get("cache_salt", str)
    options["user"] = body.get("safety_identifier", str) or body.get("user", str)
    if grammar := body.get("grammar", str):
        if not service.allows_grammars:
            raise body.refusal("grammar", "is switched off: use a JSON Schema, or see --allow-grammars")
        options["grammar"] = grammar
    if "json_schema" in body.given:
        options |= {"schema": body.need("json_schema", dict), "strict": False}
    return options


def _stops(body: Fields) -> list[str]:
    given = body.given.get("stop")
    stops = [given] if isinstance(given, str) else body.items("stop", _MOST_STOPS)
    for stop in stops:
        if not isinstance(stop, str) or len(stop) > _LONGEST_STOP:
            raise mismatch("stop", f"texts of at most {_LONGEST_STOP} characters", stop)
    return [stop for stop in stops if stop]


def _biases(body: Fields) -> dict[int, float]:
    """OpenAI's object of ids as text, or llama-server's list of pairs, where false is a ban."""
    given = body.given.get("logit_bias", {})
    pairs = [*given.items()] if isinstance(given, dict) else body.items("logit_bias", _MOST_BIASES)
    if len(pairs) > _MOST_BIASES:
        raise body.refusal("logit_bias", f"has {len(pairs):,} items, and the limit is {_MOST_BIASES:,}")
    biases = {}
    bias: Any
    for pair in pairs:
        token, bias = pair if isinstance(pair, (tuple, list)) and len(pair) == 2 else (None, None)
        bias = _BAN if bias is False else bias
        if not (str(token).isdecimal() and len(str(token)) < 10 and type(bias) in (int, float)):
            raise mismatch("logit_bias", "token ids, each with a number", pair)
        biases[int(str(token))] = -math.inf if bias <= _BAN else bias
    return biases


def top_logprobs(body: Fields, name: str, choices: int = 1) -> int | None:
    """How many of the likeliest tokens to list at each place, which is what makes an answer large."""
    count = body.integer(name, 0, _MOST_TOP_LOGPROBS)
    if count and count * choices > _MOST_TOP_LOGPROBS_IN_ALL:
        raise body.refusal(name, f"times the number of choices must be at most {_MOST_TOP_LOGPROBS_IN_ALL}")
    return count


def output_format(asked: Fields) -> Json:
    """Chat Completions has the schema in a field of its own, and Responses beside the type."""
    kind = asked.one_of("type", "text", "json_object", "json_schema")
    if kind == "text":
        return {}
    holder = asked.child("json_schema") if "json_schema" in asked.given else asked
    schema = (
        holder.need("schema", dict) if kind == "json_schema" else holder.get("schema", dict) or _ANY_OBJECT
    )
    return {"schema": schema, "strict": bool(holder.get("strict", bool))}


def conversing(body: Fields, tools: list[Fields], effort: str | None) -> Json:
    """What `chat` takes beyond `complete`."""
    variables = dict(body.get("chat_template_kwargs", dict) or {})
    for name in ("messages", "tools"):
        if name in variables:
            raise body.refusal(f"chat_template_kwargs.{name}", "cannot be set: it is a field of the request")
    if (adds_prompt := body.get("add_generation_prompt", bool)) is not None:
        variables["add_generation_prompt"] = adds_prompt
    options: Json = {"template_variables": variables, **_tools(body, tools)}
    if body.get("continue_final_message", bool):
        options["continue_final_message"] = True
    budget = body.integer("reasoning_budget", -1)
    if effort == "none":
        options["reasoning"] = False
    elif budget not in (None, -1):
        options["reasoning"] = budget
    if effort not in (None, "none"):
        variables.setdefault("reasoning_effort", effort)
    return options


def _tools(body: Fields, tools: list[Fields]) -> Json:
    functions = [_function(tool) for tool in tools]
    choice: Any = body.given.get("tool_choice", "auto")
    if isinstance(choice, dict):
        asked = body.child("tool_choice")
        if asked.one_of("type", "function", "allowed_tools") == "function":
            choice = {"type": "function", "function": {"name": _function(asked)["name"]}}
        else:
            asked = asked.child("allowed_tools") if "allowed_tools" in asked.given else asked
            allowed = {_function(tool)["name"] for tool in asked.children("tools")}
            functions = [function for function in functions if function["name"] in allowed]
            choice = asked.one_of("mode", "auto", "required")
    else:
        choice = body.one_of("tool_choice", "auto", "none", "required")
    is_parallel = body.get("parallel_tool_calls", bool) is not False
    if not functions:
        if choice not in ("auto", "none"):
            raise body.refusal("tool_choice", "asks for a call, but no function is offered in tools")
        return {}
    definitions = [{"type": "function", "function": function} for function in functions]
    return {"tools": definitions, "tool_choice": choice, "parallel_tool_calls": is_parallel}


def _function(tool: Fields) -> Json:
    """Chat Completions has it in a field of its own, and Responses beside the type."""
    tool.one_of("type", "function")
    function = tool.child("function") if "function" in tool.given else tool
    return {
        "name": function.need("name", str),
        "description": function.get("description", str),
        "parameters": function.get("parameters", dict),
    }

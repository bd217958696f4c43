"""The Engine's options, from the fields that the generating routes share.

Only what is named here reaches the Engine, so a request has no way to name a file.
"""

from __future__ import annotations

import math
from typing import Any

from pydantic_core import to_json

from llamaaddon.server._errors import Json
from llamaaddon.server._fields import Fields, mismatch
from llamaaddon.server._service import Call

MOST_CHOICES = 64
ANY_OBJECT = {"type": "object", "additionalProperties": True}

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
    "dry_penalty_last_n": "dry_window",
}
_LENGTHS = ("num_predict", "n_predict", "max_tokens", "max_completion_tokens", "max_output_tokens")
_OTHER_SAMPLERS = "use temperature, top_k, top_p and min_p"
_CONSTRAINTS = "guided_json guided_regex guided_choice guided_grammar structured_outputs"
_UNSUPPORTED = {
    "lora": "an adapter is served under a model name of its own",
    "chat_template": "the server's template is chosen when it starts",
    "moderation": "this server has no moderation model",
    "stop_token_ids": "use stop",
    "min_tokens": "see ignore_eos",
    **dict.fromkeys(("mirostat", "use_beam_search", "dynatemp_range"), _OTHER_SAMPLERS),
    **dict.fromkeys(_CONSTRAINTS.split(), "give a JSON Schema in this protocol's own field"),
}
_THIS_MACHINE = (None, "127.0.0.1", "::1")
_BY_ADDRESS = "\0"  # begins the name of a caller that gave none


def sampling(call: Call, holder: Fields) -> Json:
    holder.refuse(_UNSUPPORTED)
    for name in ("typical_p", "tfs_z"):
        if holder.get(name, float) not in (None, 1):
            raise holder.refusal(name, f"is not supported: {_OTHER_SAMPLERS}")
    options: Json = {}
    for name in holder.given:
        if (option := _ALIASES.get(name, name)) in _PLAIN:
            options[option] = holder.get(name, _PLAIN[option])
            holder.blame(name, option)
    if options.get("temperature", 0) < 0:
        raise mismatch(holder.path("temperature"), "0 or more", options["temperature"])
    if options.get("top_k") == -1:
        options["top_k"] = 0
    if (seed := holder.get("seed", int)) is not None and seed != -1:
        options["seed"] = seed % (2**32 - 1)  # the Engine takes the highest for "random"
    for name in _LENGTHS:
        if (most := holder.integer(name, -2 if name == "num_predict" else -1)) is not None:
            options["max_tokens"] = None if most < 0 else most
    options["stop"] = _stops(holder, "stop") + _stops(holder, "stop_sequences")
    if biases := _biases(holder):
        options["logit_bias"] = biases
        holder.blame("logit_bias", "logit_bias")
    if grammar := holder.get("grammar", str):
        if not call.service.allows_grammars:
            raise holder.refusal("grammar", "is switched off: use a JSON Schema, or see --allow-grammars")
        options["grammar"] = grammar
        holder.blame("grammar", "grammar")
    if "json_schema" in holder.given:
        options |= schema(holder, "json_schema", holder.need("json_schema", dict))
    return options


def scope(call: Call, holder: Fields, *names: str) -> Json:
    """With whom it shares its prompt. Another machine that names no user is one of its own."""
    user = None if call.address in _THIS_MACHINE else f"{_BY_ADDRESS}{call.address}"
    for name in names:
        if given := holder.get(name, str):
            if given.startswith(_BY_ADDRESS):
                raise mismatch(holder.path(name), "a name", given)
            holder.blame(name, "user")
            user = given
    call.body.blame("cache_salt", "cache_salt")
    return {"user": user, "cache_salt": call.body.get("cache_salt", str)}


def _stops(holder: Fields, name: str) -> list[str]:
    given = holder.given.get(name)
    stops = [given] if isinstance(given, str) else holder.items(name, _MOST_STOPS)
    for stop in stops:
        if not isinstance(stop, str) or len(stop) > _LONGEST_STOP:
            raise mismatch(holder.path(name), f"texts of at most {_LONGEST_STOP} characters", stop)
    return [stop for stop in stops if stop]


def _biases(holder: Fields) -> dict[int, float]:
    """OpenAI's object of ids as text, or llama-server's list of pairs, where false is a ban."""
    given = holder.given.get("logit_bias", {})
    pairs = [*given.items()] if isinstance(given, dict) else holder.items("logit_bias", _MOST_BIASES)
    if len(pairs) > _MOST_BIASES:
        raise holder.refusal("logit_bias", f"has {len(pairs):,} items, and the limit is {_MOST_BIASES:,}")
    biases = {}
    bias: Any
    for pair in pairs:
        token, bias = pair if isinstance(pair, (tuple, list)) and len(pair) == 2 else (None, None)
        bias = _BAN if bias is False else bias
        if not (str(token).isdecimal() and len(str(token)) < 10 and type(bias) in (int, float)):
            raise mismatch(holder.path("logit_bias"), "token ids, each with a number", pair)
        biases[int(str(token))] = -math.inf if bias <= _BAN else bias
    return biases


def top_logprobs(body: Fields, name: str, choices: int = 1) -> int | None:
    """How many of the likeliest tokens to list at each place, which is what makes an answer large."""
    count = body.integer(name, 0, _MOST_TOP_LOGPROBS)
    if count and count * choices > _MOST_TOP_LOGPROBS_IN_ALL:
        raise body.refusal(name, f"times the number of choices must be at most {_MOST_TOP_LOGPROBS_IN_ALL}")
    return count


def logprobs(body: Fields, choices: int = 1) -> Json:
    top = top_logprobs(body, "top_logprobs", choices) or None
    return {"logprobs": bool(body.get("logprobs", bool) or top), "top_logprobs": top}


def schema(holder: Fields, name: str, value: Json, strict: bool = False) -> Json:
    """As text, which the Engine does not have to copy for each prompt, on the event loop."""
    holder.blame(name, "schema")
    return {"schema": to_json(value).decode(), "strict": strict}


def thinking(body: Fields, effort: str | None, reasoning: bool | int | None = None) -> Json:
    """How much to reason, and what else goes to the template."""
    variables = dict(body.get("chat_template_kwargs", dict) or {})
    for name in ("messages", "tools"):
        if name in variables:
            raise body.refusal(f"chat_template_kwargs.{name}", "cannot be set: it is a field of the request")
    if variables:
        body.blame("chat_template_kwargs", "template_variables")
    if (adds_prompt := body.get("add_generation_prompt", bool)) is not None:
        variables["add_generation_prompt"] = adds_prompt
    if effort not in (None, "none"):
        variables.setdefault("reasoning_effort", effort)
    if (budget := body.integer("reasoning_budget", -1, 2**31 - 1)) not in (None, -1):
        reasoning = budget
    return {"template_variables": variables, "reasoning": False if effort == "none" else reasoning}


def function(tool: Fields, parameters: str = "parameters") -> Json:
    described = {
        "name": tool.need("name", str),
        "description": tool.get("description", str),
        "parameters": tool.get(parameters, dict),
    }
    return described | {"strict": True} if tool.get("strict", bool) else described


def calling(body: Fields, functions: list[Json], choice: str | Json = "auto", parallel: bool = True) -> Json:
    """`choice` is "auto", "none", "required", or holds a function's name."""
    if not functions:
        if choice not in ("auto", "none"):
            raise body.refusal("tool_choice", "asks for a call, but no function is offered in tools")
        return {}
    body.blame("tools", "tools")
    body.blame("tool_choice", "tool_choice")
    definitions = [{"type": "function", "function": each} for each in functions]
    return {"tools": definitions, "tool_choice": choice, "parallel_tool_calls": parallel}

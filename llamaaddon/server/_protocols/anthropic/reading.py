"""A request for a message: its options, its tools and its blocks."""

from __future__ import annotations

import re

from llamaaddon.server._errors import Json
from llamaaddon.server._fields import Fields
from llamaaddon.server._job import Job
from llamaaddon.server._protocols import options
from llamaaddon.server._protocols.anthropic.writing import Blocks
from llamaaddon.server._protocols.conversations import Chat, continuing, encoded_image, text, tool_call
from llamaaddon.server._service import Call

_UNSUPPORTED = {"container": "this server runs no code", "mcp_servers": "this server fetches nothing"}
_RUN_BY_PROVIDER = ("web_search", "web_fetch", "code_execution", "tool_search_tool", "mcp_toolset", "advisor")
_PARTS = ("text", "image", "document", "search_result", "tool_reference")
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
# Claude Code's first words. They change with each request, so nothing after them would ever be cached.
BILLING = re.compile(r"\Ax-anthropic-billing-header:(?: *\w+=[^;\n]*;)*\s*")


async def answer(call: Call) -> Job:
    chat = await _read(call)
    return Job(call, [chat.answer()], Blocks(call, chat.options))


async def count(call: Call) -> Json:
    return {"input_tokens": await (await _read(call)).count()}


async def _read(call: Call) -> Chat:
    body, output = call.body, call.body.child("output_config")
    body.refuse(_UNSUPPORTED)
    body.need("messages", list)
    body.blame("messages")
    messages = _system(body) + [each for given in body.children("messages") for each in _messages(given)]
    chosen = {
        **options.sampling(call, body),
        **options.scope(call, body.child("metadata"), "user_id"),
        **options.thinking(body, output.get("effort", str), _reasoning(body.child("thinking"))),
        **_tools(call),
        **continuing(messages),
    }
    for holder, name in (body, "output_format"), (output, "format"):
        if name in holder.given:
            (asked := holder.child(name)).one_of("type", "json_schema")
            chosen |= options.schema(holder, name, asked.need("schema", dict))
    await call.lease("generative")
    return Chat(call, messages, chosen)


def _reasoning(thinking: Fields) -> bool | int:
    """Unless it is asked for there is none, since programs take the first block for the text."""
    if thinking.one_of("type", "disabled", "enabled", "adaptive", "between_tools") == "disabled":
        return False
    budget = thinking.integer("budget_tokens", 0, 2**31 - 1)
    return True if budget is None else budget


def _tools(call: Call) -> Json:
    functions = []
    for tool in call.body.children("tools"):
        if skipped := next(filter((tool.get("type", str) or "").startswith, _RUN_BY_PROVIDER), None):
            call.service.skip_tool(skipped)
        else:
            tool.one_of("type", "custom")
            functions.append(options.function(tool, "input_schema"))
    asked = call.body.child("tool_choice")
    choice = _CHOICES.get(asked.one_of("type", *_CHOICES, "tool")) or {"name": asked.need("name", str)}
    return options.calling(call.body, functions, choice, not asked.get("disable_parallel_tool_use", bool))


def _system(body: Fields) -> list[Json]:
    if isinstance(body.given.get("system"), list):
        texts = [block.need("text", str) for block in body.children("system")]
    else:
        texts = [body.get("system", str) or ""]
    parts = [text(words) for each in texts if (words := BILLING.sub("", each))]
    return [{"role": "system", "content": parts}] if parts else []


def _messages(given: Fields) -> list[Json]:
    """A user's message holds the tools' results, which are messages of their own here, and come first."""
    given.need("role", str)
    message: Json = {"role": given.one_of("role", "user", "assistant", "system")}
    if not isinstance(given.given.get("content"), list):
        return [message | {"content": given.need("content", str)}]
    own = (
        ("thinking", "redacted_thinking", "tool_use") if message["role"] == "assistant" else ("tool_result",)
    )
    parts, thoughts, results = [], [], []
    for block in given.children("content"):
        if (kind := block.one_of("type", *_PARTS, *own)) in _PARTS:
            parts += _parts(block)
        elif kind == "thinking":
            thoughts.append(block.need("thinking", str))
        elif kind == "tool_use":
            made = tool_call(block.need("id", str), block.need("name", str), block.get("input", dict))
            message.setdefault("tool_calls", []).append(made)
        elif kind == "tool_result":
            content = [text("Error:")] * bool(block.get("is_error", bool)) + _content(block)
            results.append(
                {"role": "tool", "tool_call_id": block.need("tool_use_id", str), "content": content}
            )
    if any(thoughts):
        message["reasoning_content"] = "\n\n".join(filter(None, thoughts))
    return results if results and not parts else [*results, message | {"content": parts}]


def _content(holder: Fields) -> list[Json]:
    if isinstance(holder.given.get("content"), list):
        return [part for block in holder.children("content") for part in _parts(block)]
    return [text(holder.get("content", str) or "")]


def _parts(block: Fields) -> list[Json]:
    kind = block.one_of("type", *_PARTS)
    if kind == "text":
        return [text(block.need("text", str))]
    if kind == "tool_reference":
        return [text(block.need("tool_name", str))]
    if kind == "image":
        (source := block.child("source")).one_of("type", "base64")
        return [encoded_image(source, "data", source.need("data", str))]
    labels = ("title", "source") if kind == "search_result" else ("title", "context")
    head = [text(label) for name in labels if (label := block.get(name, str))]
    if kind == "search_result":
        return head + _content(block)
    source = block.child("source")
    is_plain = source.one_of("type", "text", "content") == "text"
    return head + ([text(source.need("data", str))] if is_plain else _content(source))

"""OpenAI's kinds of tool, each offered to the model as a function."""

from __future__ import annotations

from typing import NamedTuple

from llamaaddon.server._errors import Json
from llamaaddon.server._fields import Fields
from llamaaddon.server._protocols import options
from llamaaddon.server._protocols.openai.fields import inner
from llamaaddon.server._service import Call

_RUN_BY_PROVIDER = (
    *("web_search", "file_search", "code_interpreter", "image_generation", "mcp", "tool_search"),
    *("programmatic_tool_calling", "video_read", "clock"),
)
_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class Syntax(NamedTuple):
    """Of a custom tool's input."""

    kind: str  # "lark" or "regex"
    text: str
    path: str


class Tool(NamedTuple):
    kind: str  # "function", "custom" or "tool_search"
    name: str
    namespace: str | None
    function: Json
    syntax: Syntax | None = None


def full_name(named: Fields) -> str:
    """What the model calls a tool that has a `name`, and perhaps a `namespace`."""
    return _joined(named.get("namespace", str), named.need("name", str))


def _joined(namespace: str | None, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


class Tools:
    def __init__(self, call: Call) -> None:
        self._call = call
        self.by_name: dict[str, Tool] = {}
        self.add(call.body, replaces=False)

    def add(self, holder: Fields, replaces: bool = True) -> None:
        """Its `tools`. Those that a conversation brings up again replace the earlier ones."""
        for given in holder.children("tools"):
            for tool in self._read(given, None):
                if (name := tool.function["name"]) in self.by_name and not replaces:
                    raise holder.refusal("tools", f"has two that are named {name:.200}")
                self.by_name[name] = tool

    def _read(self, given: Fields, namespace: str | None) -> list[Tool]:
        kind = given.get("type", str) or "function"
        if kind == "tool_search" and given.get("execution", str) == "client":
            searching = {
                "description": given.get("description", str),
                "parameters": given.get("parameters", dict),
            }
            return [Tool(kind, kind, None, {"name": kind, **searching})]
        if skipped := next(filter(kind.startswith, _RUN_BY_PROVIDER), None):
            self._call.service.skip_tool(skipped)
            return []
        if given.one_of("type", "function", "custom", *["namespace"] * (namespace is None)) == "namespace":
            namespace = given.need("name", str)
            tools = [tool for each in given.children("tools") for tool in self._read(each, namespace)]
            if tools and (about := given.get("description", str)):
                first = tools[0].function
                first["description"] = (
                    f"{first['description'] or ''}\n\nAll tools of {namespace}: {about}".lstrip()
                )
            return tools
        function = options.function(given := inner(given, kind))
        name, syntax = function["name"], _syntax(given.child("format")) if kind == "custom" else None
        function["name"] = _joined(namespace, name)
        if kind == "custom":
            rule = f"\n\nThe input follows this {syntax.kind} grammar:\n{syntax.text}" if syntax else ""
            function |= {
                "description": f"{function['description'] or ''}{rule}".lstrip(),
                "parameters": _FREE_TEXT,
            }
        return [Tool(kind, name, namespace, function, syntax)]

    def options(self) -> Json:
        body, offered = self._call.body, self.by_name
        choice: str | Json
        if not isinstance(body.given.get("tool_choice"), dict):
            choice = body.one_of("tool_choice", "auto", "none", "required")
        elif (asked := body.child("tool_choice")).get("type", str) == "allowed_tools":
            asked = inner(asked, "allowed_tools")
            allowed = {*map(_chosen, asked.children("tools"))}
            offered = {name: tool for name, tool in offered.items() if {name, tool.namespace} & allowed}
            choice = asked.one_of("mode", "auto", "required")
        else:
            choice = {"name": _chosen(asked)}
        functions = [tool.function for tool in offered.values()]
        return options.calling(body, functions, choice, body.get("parallel_tool_calls", bool) is not False)


def _chosen(named: Fields) -> str:
    return full_name(inner(named, named.one_of("type", "function", "custom", "namespace")))


def _syntax(given: Fields) -> Syntax | None:
    if given.one_of("type", "text", "grammar") == "text":
        return None
    given = inner(given, "grammar")
    return Syntax(
        given.one_of("syntax", "lark", "regex"), given.need("definition", str), given.path("definition")
    )

"""Tools as callers give them, turned into OpenAI's dicts. Pydantic is imported on first use."""

from __future__ import annotations

import contextlib
import functools
import inspect
import json
import pickle
import re
import types
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from llamaaddon._core.arguments import blaming
from llamaaddon._formats.description import target_of
from llamaaddon._host.cancellation import stop_if_cancelled
from llamaaddon._host.forks import unforked
from llamaaddon.engine._input import docstrings
from llamaaddon.errors import ToolError

MAX_TOOLS = 128
MAX_CHARACTERS = 1 << 18  # of all the definitions, as JSON
MAX_DEPTH = 32  # of objects and arrays in a definition

ToolLike: TypeAlias = Callable[..., Any] | Mapping[str, Any]

_NAME = re.compile(r"[A-Za-z0-9_.-]{1,128}")
_CHOICES = ("auto", "required", "none")
_CACHED, _LARGEST_CACHED = 4 * MAX_TOOLS, 1 << 14  # tools of each form; bytes of one


class Tool(NamedTuple):
    """Requests share it, so nothing in it may be changed."""

    definition: dict[str, Any]  # OpenAI's dict for chat
    size: int  # of that, as JSON
    written: str  # the texts that a grammar takes from it
    is_strict: bool = False
    adapter: Any = None  # Pydantic's, for the arguments of `function`
    function: Callable[..., Any] | None = None  # a dict or a Pydantic model has none

    @property
    def name(self) -> str:
        name: str = self.definition["function"]["name"]
        return name

    @property
    def parameters(self) -> dict[str, Any]:
        parameters: dict[str, Any] = self.definition["function"]["parameters"]
        return parameters

    def bind(self, arguments: dict[str, Any]) -> functools.partial[Any]:
        """The call, not yet made; its result may be awaitable. Invalid arguments raise `ToolError`."""
        import pydantic

        if self.function is None:
            raise ValueError(f"the tool {self.name} has no function to call")
        try:
            values = self.adapter.validate_json(json.dumps(arguments))
        except pydantic.ValidationError as error:
            problems = (f"{'.'.join(map(str, one['loc']))}: {one['msg']}" for one in error.errors()[:8])
            raise ToolError(f"invalid arguments: {'; '.join(problems)}") from None
        parameters = inspect.signature(self.function).parameters.values()
        positional = [values.pop(p.name) for p in parameters if p.kind is p.POSITIONAL_ONLY]
        return functools.partial(self.function, *positional, **values)


class _Pickled(bytes):
    """A dict as it was when the call was made."""


def kept_tools(tools: Any) -> Any:
    """The list and its dicts as they are now. What is wrong with them is for `Toolbox` to say."""
    return [*map(_kept, tools)] if isinstance(tools, (list, tuple)) and len(tools) <= MAX_TOOLS else tools


def _kept(tool: object) -> object:
    with contextlib.suppress(Exception):
        if isinstance(tool, dict):
            return _Pickled(pickle.dumps(tool))
    return tool


class Toolbox:
    """A request's tools, checked and copied. `choice` is "auto", "required", "none" or a tool's name."""

    @unforked()
    def __init__(self, tools: Sequence[ToolLike], choice: str | Mapping[str, Any] | None = None) -> None:
        if not isinstance(tools, Sequence) or isinstance(tools, (str, bytes)):
            raise TypeError(f"tools must be a list, not {type(tools).__name__}")
        if len(tools) > MAX_TOOLS:
            raise ValueError(f"{len(tools)} tools are more than the limit of {MAX_TOOLS}")
        self.tools: dict[str, Tool] = {}
        size = 0
        for number, given in enumerate(tools):
            stop_if_cancelled()
            try:
                tool = _tool(given)
            except ValueError as error:
                raise ValueError(f"tool {number}: {error}") from error
            if tool.name in self.tools:
                raise ValueError(f"two tools are named {tool.name}")
            self.tools[tool.name] = tool
            if (size := size + tool.size) > MAX_CHARACTERS:
                raise ValueError(f"the tools are longer than the limit of {MAX_CHARACTERS} characters")
        self.definitions = [tool.definition for tool in self.tools.values()]
        self.strict = {name: tool.parameters for name, tool in self.tools.items() if tool.is_strict}
        self.choice = self._chosen("auto" if choice is None else choice)

    def refuse_spellings(self, control: re.Pattern[str]) -> None:
        """Raise `ValueError` if the grammar would make the model write something that `control` finds."""
        for name, tool in self.tools.items():
            if found := control.search(tool.written):
                raise ValueError(
                    f"the tool {name} has the control token {found[0]} in a name or in a fixed value"
                )

    @blaming("tool_choice")
    def _chosen(self, choice: object) -> str:
        name = choice
        if isinstance(choice, Mapping):
            named = choice.get("function", choice)
            name = named.get("name") if isinstance(named, Mapping) else None
        elif choice in _CHOICES:
            if choice == "required" and not self.tools:
                raise ValueError('tool_choice is "required", but there are no tools')
            return str(choice)
        if not isinstance(name, str) or name not in self.tools:
            known = ", ".join([*_CHOICES, *self.tools])
            raise ValueError(f"tool_choice must be one of {known}; not {choice!r:.80}")
        return name


def _tool(given: object) -> Tool:
    if isinstance(given, _Pickled):
        return (_from_pickle if len(given) <= _LARGEST_CACHED else _from_pickle.__wrapped__)(given)
    if isinstance(given, Mapping):
        return _from_dict(given)
    if not callable(given):
        raise ValueError(f"a tool is a function, a Pydantic model or a dict, not {type(given).__name__}")
    import pydantic

    try:
        if isinstance(given, type) and issubclass(given, pydantic.BaseModel):
            return _from_model(given)
        return _from_function(given)
    except (pydantic.PydanticUserError, NameError, SyntaxError, TypeError, AttributeError) as error:
        reason = str(error).partition("\n")[0]
        raise ValueError(f"the parameters of {given!r:.80} have no JSON Schema: {reason}") from error


@functools.lru_cache(_CACHED)
def _from_pickle(data: bytes) -> Tool:
    return _from_dict(pickle.loads(data))


def _from_dict(given: Mapping[str, Any]) -> Tool:
    from llamaaddon._grammars.schema_keywords import check_form

    function = given.get("function", given)
    if given.get("type", "function") != "function" or not isinstance(function, Mapping):
        raise ValueError(f"only tools of the type 'function' are supported, not {given!r:.80}")
    if unknown := function.keys() - {"type", "name", "description", "parameters", "strict"}:
        raise ValueError(f"{min(map(repr, unknown))} is not a field of a tool")
    tool = _defined(function.get("name"), function.get("description"), function.get("parameters"))
    try:
        check_form(tool.parameters)
    except ValueError as error:
        raise ValueError(f"its parameters are no JSON Schema: {error}") from None
    return tool._replace(is_strict=bool(function.get("strict")))


@functools.lru_cache(_CACHED)
def _from_model(model: type[Any]) -> Tool:
    schema = model.model_json_schema()
    if "$ref" in schema:  # a model that holds itself
        schema |= schema["$defs"][schema.pop("$ref").rpartition("/")[2]]
    schema.pop("title", None)
    return _defined(model.__name__.partition("[")[0], schema.pop("description", None), schema)


def _from_function(function: Callable[..., Any]) -> Tool:
    inner, fixed = function, set[str]()
    while isinstance(inner, functools.partial):  # what the caller has fixed, the model cannot change
        fixed |= inner.keywords.keys()
        inner = inner.func
    parameters = [
        parameter
        for parameter in inspect.signature(function).parameters.values()
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        and parameter.name not in fixed
    ]
    name = getattr(function, "__name__", None) or getattr(inner, "__name__", type(inner).__name__)
    hints = _hints(inner, parameters)
    typed = [p.replace(kind=p.KEYWORD_ONLY, annotation=hints.get(p.name, p.empty)) for p in parameters]
    signature = name, inspect.getdoc(inner) or "", *typed
    try:
        hash(signature)
    except TypeError:  # as with a list for a default
        return _from_signature.__wrapped__(*signature)._replace(function=function)
    return _from_signature(*signature)._replace(function=function)


@functools.lru_cache(_CACHED)
def _from_signature(name: str, docstring: str, *parameters: inspect.Parameter) -> Tool:
    """Without the function, which a cache must not keep alive."""
    import pydantic

    # Pydantic calls a function once it has validated the arguments. This one only hands them back.
    def collect(**arguments: Any) -> dict[str, Any]:
        return arguments

    collect.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    collect.__annotations__ = {p.name: p.annotation for p in parameters if p.annotation is not p.empty}
    adapter: Any = pydantic.TypeAdapter(collect)  # type: ignore[arg-type]
    schema = adapter.json_schema()
    summary, described = docstrings.split(docstring)
    for key, member in schema["properties"].items():
        member.pop("title", None)  # it only repeats the name
        if key in described:
            member.setdefault("description", described[key])
    return _defined(name, summary, schema)._replace(adapter=adapter)


def _hints(function: Callable[..., Any], parameters: list[inspect.Parameter]) -> dict[str, Any]:
    """Only these are resolved: the types of the result and of fixed arguments need not exist at run time."""
    module = inspect.getmodule(function)
    names = getattr(inspect.unwrap(function), "__globals__", vars(module) if module else {})
    written = {p.name: p.annotation for p in parameters if p.annotation is not p.empty}
    return typing.get_type_hints(types.SimpleNamespace(__annotations__=written), names, include_extras=True)


def _defined(name: object, description: object, parameters: object) -> Tool:
    if not isinstance(name, str) or not _NAME.fullmatch(name) or name in _CHOICES:
        raise ValueError(
            f"{name!r:.140} cannot name a tool: use 1 to 128 ASCII letters, digits, dots, hyphens and "
            f"underscores, and none of {', '.join(_CHOICES)}"
        )
    if not isinstance(description, (str, type(None))):
        raise ValueError(f"the description of {name} must be text")
    schema = _copied({} if parameters is None else parameters, 1, [MAX_CHARACTERS])
    if not isinstance(schema, dict) or schema.get("type", "object") != "object":
        raise ValueError(f"the parameters of {name} must be the JSON Schema of an object")
    schema = {"type": "object", **schema}
    if not schema.keys() & {"$ref", "anyOf", "oneOf", "allOf"}:
        schema.setdefault("properties", {})  # many templates fail without it
    for key, value in _members(schema):
        if key in ("$ref", "$dynamicRef") and isinstance(value, str):
            _check_reference(schema, value)
    function = {
        "name": name,
        "description": _copied(description or "", 1, [MAX_CHARACTERS]),
        "parameters": schema,
    }
    definition = {"type": "function", "function": function}
    return Tool(
        definition, len(json.dumps(definition, ensure_ascii=False)), "\0".join([name, *_written(schema)])
    )


def _copied(value: object, depth: int, room: list[int]) -> Any:
    """Plain JSON. `room` is the characters left, which also stops a value that is shared many times."""
    room[0] -= len(value) + 1 if isinstance(value, str) else 1
    if room[0] < 0:
        raise ValueError(f"it is longer than the limit of {MAX_CHARACTERS} characters")
    if isinstance(value, (Mapping, list, tuple)) and depth > MAX_DEPTH:
        raise ValueError(f"it is nested deeper than the limit of {MAX_DEPTH}")
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {_copied(key, depth, room): _copied(item, depth + 1, room) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_copied(item, depth + 1, room) for item in value]
    try:
        if not isinstance(value, Mapping):
            return json.loads(json.dumps(value, allow_nan=False, ensure_ascii=False).encode())
    except (TypeError, ValueError):
        pass
    raise ValueError(f"{value!r:.60} is not JSON")


def _check_reference(schema: dict[str, Any], reference: str) -> None:
    """A validator would download any other."""
    if target_of(schema, reference) is None:
        raise ValueError(f"the reference {reference!r:.80} does not point into its parameters")


def _members(value: Any) -> Iterator[tuple[str, Any]]:
    """Each key of each object inside the value, with what it holds."""
    if isinstance(value, dict):
        yield from value.items()
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _members(item)


def _written(schema: dict[str, Any]) -> Iterator[str]:
    """The texts that a grammar takes from the schema."""
    for key, value in _members(schema):
        yield key
        if key == "const" or (key in ("enum", "required") and isinstance(value, list)):
            yield json.dumps(value, ensure_ascii=False)

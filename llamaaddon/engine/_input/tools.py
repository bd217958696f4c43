"""Tools as callers give them, turned into OpenAI's dicts. The validators are imported on first use."""

from __future__ import annotations

import functools
import inspect
import json
import re
import types
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from llamaaddon._core.arguments import blaming
from llamaaddon._formats.description import target_of
from llamaaddon.engine._input import docstrings

MAX_TOOLS = 128
MAX_CHARACTERS = 1 << 18  # of all the definitions, as JSON
MAX_DEPTH = 32  # of objects and arrays in a definition

ToolLike: TypeAlias = Callable[..., Any] | Mapping[str, Any]

_NAME = re.compile(r"[A-Za-z0-9_.-]{1,128}")
_CHOICES = ("auto", "required", "none")


@dataclass(frozen=True)
class Tool:
    definition: dict[str, Any]  # OpenAI's dict for chat
    _validate: Callable[[dict[str, Any]], Any]
    function: Callable[..., Any] | None = None  # a dict or a Pydantic model has none

    @property
    def name(self) -> str:
        name: str = self.definition["function"]["name"]
        return name

    def validate(self, arguments: dict[str, Any]) -> Any:
        """The arguments in their declared types. Raises `ValueError`, in words meant for the model."""
        return self._validate(arguments)

    def bind(self, arguments: dict[str, Any]) -> functools.partial[Any]:
        """The call, validated and not yet made. Its result may be awaitable."""
        if self.function is None:
            raise ValueError(f"the tool {self.name} has no function to call")
        values = self.validate(arguments)
        parameters = inspect.signature(self.function).parameters.values()
        positional = [values.pop(p.name) for p in parameters if p.kind is p.POSITIONAL_ONLY]
        return functools.partial(self.function, *positional, **values)


class Toolbox:
    """A request's tools, checked and copied. `choice` is "auto", "required", "none" or a tool's name."""

    def __init__(self, tools: Sequence[ToolLike], choice: str | Mapping[str, Any] | None = None) -> None:
        if not isinstance(tools, Sequence) or isinstance(tools, (str, bytes)):
            raise TypeError(f"tools must be a list, not {type(tools).__name__}")
        if len(tools) > MAX_TOOLS:
            raise ValueError(f"{len(tools)} tools are more than the limit of {MAX_TOOLS}")
        self.tools: dict[str, Tool] = {}
        size = 0
        for number, given in enumerate(tools):
            try:
                tool = _tool(given)
            except ValueError as error:
                raise ValueError(f"tool {number}: {error}") from error
            if self.tools.setdefault(tool.name, tool) is not tool:
                raise ValueError(f"two tools are named {tool.name}")
            if (size := size + len(json.dumps(tool.definition, ensure_ascii=False))) > MAX_CHARACTERS:
                raise ValueError(f"the tools are longer than the limit of {MAX_CHARACTERS} characters")
        self.definitions = [tool.definition for tool in self.tools.values()]
        self.choice = self._chosen("auto" if choice is None else choice)

    def refuse_spellings(self, control: re.Pattern[str]) -> None:
        """Raise `ValueError` if the grammar would make the model write something that `control` finds."""
        for name, tool in self.tools.items():
            for text in (name, *_written(tool.definition["function"]["parameters"])):
                if found := control.search(text):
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


def _from_dict(given: Mapping[str, Any]) -> Tool:
    import jsonschema

    function = given.get("function", given)
    if given.get("type", "function") != "function" or not isinstance(function, Mapping):
        raise ValueError(f"only tools of the type 'function' are supported, not {given!r:.80}")
    if unknown := function.keys() - {"type", "name", "description", "parameters", "strict"}:
        raise ValueError(f"{min(map(repr, unknown))} is not a field of a tool")
    definition = _definition(function.get("name"), function.get("description"), function.get("parameters"))
    schema = definition["function"]["parameters"]
    if not isinstance(schema.get("$schema", ""), str):
        raise ValueError("its parameters are no JSON Schema: $schema must be text")
    dialect: Any = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    try:
        dialect.check_schema(schema, format_checker=None)  # a pattern need not be in Python's syntax
    except jsonschema.SchemaError as error:
        raise ValueError(
            f"its parameters are no JSON Schema, at {error.json_path}: {error.message:.200}"
        ) from None

    def validate(arguments: dict[str, Any]) -> dict[str, Any]:
        try:
            error = jsonschema.exceptions.best_match(dialect(schema).iter_errors(arguments))
        except (re.error, RecursionError) as failure:
            raise ValueError(f"the tool's schema cannot be checked: {failure}") from None
        if error:
            raise ValueError(f"invalid arguments: {error.json_path}: {error.message:.200}")
        return arguments

    return Tool(definition, validate)


def _from_model(model: type[Any]) -> Tool:
    import pydantic

    adapter = pydantic.TypeAdapter(model)
    schema = adapter.json_schema()
    if "$ref" in schema:  # a model that holds itself
        schema |= schema["$defs"][schema.pop("$ref").rpartition("/")[2]]
    schema.pop("title", None)
    name = model.__name__.partition("[")[0]
    return Tool(
        _definition(name, schema.pop("description", None), schema), functools.partial(_typed, adapter)
    )


def _from_function(function: Callable[..., Any]) -> Tool:
    import pydantic

    inner, fixed = function, set[str]()
    while isinstance(inner, functools.partial):  # what the caller has fixed, the model cannot change
        fixed |= inner.keywords.keys()
        inner = inner.func
    parameters = [
        parameter.replace(kind=parameter.KEYWORD_ONLY)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        and parameter.name not in fixed
    ]

    # Pydantic calls a function once it has validated the arguments. This one only hands them back.
    def collect(**arguments: Any) -> dict[str, Any]:
        return arguments

    collect.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    collect.__annotations__ = _hints(inner, parameters)
    adapter: Any = pydantic.TypeAdapter(collect)  # type: ignore[arg-type]
    schema = adapter.json_schema()
    summary, described = docstrings.split(inspect.getdoc(inner) or "")
    for name, member in schema["properties"].items():
        member.pop("title", None)  # it only repeats the name
        if name in described:
            member.setdefault("description", described[name])
    name = getattr(function, "__name__", None) or getattr(inner, "__name__", type(inner).__name__)
    return Tool(_definition(name, summary, schema), functools.partial(_typed, adapter), function)


def _hints(function: Callable[..., Any], parameters: list[inspect.Parameter]) -> dict[str, Any]:
    """Only these are resolved: the types of the result and of fixed arguments need not exist at run time."""
    module = inspect.getmodule(function)
    names = getattr(inspect.unwrap(function), "__globals__", vars(module) if module else {})
    written = {p.name: p.annotation for p in parameters if p.annotation is not p.empty}
    return typing.get_type_hints(types.SimpleNamespace(__annotations__=written), names, include_extras=True)


def _typed(adapter: Any, arguments: dict[str, Any]) -> Any:
    import pydantic

    try:
        return adapter.validate_json(json.dumps(arguments))
    except pydantic.ValidationError as error:
        problems = (f"{'.'.join(map(str, one['loc']))}: {one['msg']}" for one in error.errors()[:8])
        raise ValueError(f"invalid arguments: {'; '.join(problems)}") from None


def _definition(name: object, description: object, parameters: object) -> dict[str, Any]:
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
    return {"type": "function", "function": function}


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

"""Tools in each form become OpenAI's dicts, and their arguments are validated."""

from __future__ import annotations

import cProfile
import datetime
import functools
import re
import socket
import subprocess
import sys
import weakref
from typing import TYPE_CHECKING, Annotated, Literal

import pytest
from pydantic import BaseModel, Field

from llamaaddon._host.cancellation import cancellable
from llamaaddon.engine._input import docstrings
from llamaaddon.engine._input.tools import MAX_CHARACTERS, MAX_DEPTH, MAX_TOOLS, Toolbox, kept_tools

if TYPE_CHECKING:
    from sqlite3 import Connection


def weather(city: str, days: Annotated[int, Field(description="How far ahead.", ge=1)] = 1) -> Connection:
    """Get the forecast.

    Args:
        city: Its name,
            in English.
        days: Loses to the field.
    """
    return city, days


def only(tool):
    [made] = Toolbox([tool]).tools.values()
    return made


def flat(name="f", **parameters):
    return {"type": "function", "name": name, "parameters": parameters}


def test_a_function_is_described_by_its_signature_and_docstring():
    properties = {
        "city": {"type": "string", "description": "Its name, in English."},
        "days": {"type": "integer", "description": "How far ahead.", "minimum": 1, "default": 1},
    }
    parameters = {
        "type": "object",
        "properties": properties,
        "required": ["city"],
        "additionalProperties": False,
    }
    function = {"name": "weather", "description": "Get the forecast.", "parameters": parameters}
    assert Toolbox([weather]).definitions == [{"type": "function", "function": function}]
    assert only(weather).bind({"city": "Bern"})() == ("Bern", 1)


@pytest.mark.parametrize(
    "section",
    [
        "Args:\n    a (int): One\n        more.\n    b: Two: 2.\n",
        "Parameters\n----------\na : int\n    One\n    more.\nb\n    Two: 2.\n",
        ":param int a: One\n    more.\n:type a: int\n:param b: Two: 2.\n",
    ],
)
def test_each_style_of_docstring_is_read(section):
    rest = "Returns\n-------\nint\n    A sum."
    assert docstrings.split(f"Add.\n\n{section}\n{rest}") == (
        f"Add.\n\n{rest}",
        {"a": "One more.", "b": "Two: 2."},
    )


async def test_an_async_method_gets_typed_arguments():
    class Diary:
        async def book(self, day: datetime.date, /, *rest, _json=None, schema: int = Field(3), **more):
            return day, _json, schema

    tool = only(Diary().book)
    assert list(tool.definition["function"]["parameters"]["properties"]) == ["day", "_json", "schema"]
    assert await tool.bind({"day": "2030-01-02"})() == (datetime.date(2030, 1, 2), None, 3)


def test_what_a_partial_fixes_is_hidden_from_the_model():
    def find(database: Connection, query: str, user: str):
        return database, query, user

    tool = only(functools.partial(find, "db", user="me"))
    assert (tool.name, list(tool.definition["function"]["parameters"]["properties"])) == ("find", ["query"])
    assert tool.bind({"query": "q"})() == ("db", "q", "me")
    with pytest.raises(ValueError, match="user"):
        tool.bind({"query": "q", "user": "root"})


class Tree(BaseModel):
    """Plant a tree."""

    kind: Literal["oak", "elm"]
    branches: list[Tree] = []


def test_a_pydantic_model_is_described_and_has_nothing_to_call():
    tool = only(Tree)
    function = tool.definition["function"]
    assert (tool.name, function["description"]) == ("Tree", "Plant a tree.")
    assert function["parameters"]["required"] == ["kind"]
    with pytest.raises(ValueError, match="no function"):
        tool.bind({"kind": "oak"})


def test_both_forms_of_dict_give_one_copy():
    given = flat(properties={"n": {"type": "integer"}})
    nested = {
        "type": "function",
        "function": {"name": "f", "strict": True, "parameters": given["parameters"]},
    }
    tool = only(given)
    assert tool.definition == only(nested).definition
    given["parameters"]["properties"].clear()
    assert tool.parameters["properties"] == {"n": {"type": "integer"}}


def test_a_schema_may_mix_the_drafts():
    pair = {"items": [{"type": "string"}, {"minimum": 0, "exclusiveMinimum": True}]}
    assert only(flat(properties={"pair": pair})).parameters["properties"] == {"pair": pair}


def calls_made_by(work):
    profile = cProfile.Profile()
    profile.runcall(work)
    return sum(entry.callcount for entry in profile.getstats())


def test_the_work_of_checking_a_tool_is_linear_and_can_be_cancelled():
    def tool(size):
        draft = {"$schema": "http://json-schema.org/draft-04/schema#"}
        return flat(**draft, properties={"a": {"enum": [{"n": n} for n in range(size)]}})

    only(tool(1))
    assert calls_made_by(lambda: only(tool(1000))) < 2.2 * calls_made_by(lambda: only(tool(500)))
    with cancellable(lambda: 1 / 0), pytest.raises(ZeroDivisionError):
        only(tool(1))


def test_the_same_tools_are_paid_for_once_and_no_function_is_kept_alive():
    class Shop:
        def order(self, item: str, count: int = 1): ...

    shop = Shop()
    tools = [shop.order, *(flat(f"g{n}", properties={"a": {"enum": [*"abcdefgh"]}}) for n in range(100))]
    first, again = (calls_made_by(lambda: Toolbox(kept_tools(tools))) for _ in range(2))
    assert again < first / 10
    tools[1]["parameters"]["properties"]["a"]["enum"].clear()
    assert Toolbox(kept_tools(tools)).definitions[1]["function"]["parameters"]["properties"] == {
        "a": {"enum": []}
    }
    alive = weakref.ref(shop)
    shop = tools = None
    assert alive() is None


def unresolved(a: Connection): ...


def opaque(a: socket.socket): ...


def nested(depth):
    return functools.reduce(lambda inner, _: {"not": inner}, range(depth - 1), {})


@pytest.mark.parametrize(
    ("tools", "problem"),
    [
        ([weather, weather], "two tools are named weather"),
        ([weather, 3], "tool 1: a tool is a function"),
        ([lambda: 0], "'<lambda>' cannot name"),
        ([flat("auto")], "cannot name"),
        ([{"type": "function"}], "None cannot name"),
        ([{"type": "web_search"}], "only tools of the type"),
        ([{"name": "f", "input_schema": {}}], "'input_schema' is not a field"),
        ([unresolved], "'Connection' is not defined"),
        ([opaque], "no JSON Schema"),
        ([flat(type="string")], "of an object"),
        ([flat(properties={"a": {"type": "text"}})], "'type' at #/properties/a is 'text'"),
        ([flat(properties={"a": {"$ref": "other.json"}})], "does not point into"),
        ([flat(properties={"a": {"$ref": "#/$defs/none"}})], "does not point into"),
        ([flat(default=float("nan"))], "nan is not JSON"),
        ([flat(title="\ud800")], "is not JSON"),
        ([flat(**nested(MAX_DEPTH + 1))], f"limit of {MAX_DEPTH}"),
        ([flat(default=functools.reduce(lambda a, _: [a] * 9, range(20), 0))], f"limit of {MAX_CHARACTERS}"),
        ([flat(name, title="x" * (MAX_CHARACTERS // 2)) for name in "ab"], f"limit of {MAX_CHARACTERS}"),
        ([flat(f"f{n}") for n in range(MAX_TOOLS + 1)], f"limit of {MAX_TOOLS}"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_definition_is_refused(tools, problem):
    with pytest.raises(ValueError, match=problem):
        Toolbox(tools)


def test_the_limits_themselves_are_allowed():
    assert (
        len(Toolbox([flat(f"f{n}") for n in range(MAX_TOOLS - 1)] + [flat(**nested(MAX_DEPTH))]).tools)
        == MAX_TOOLS
    )


def test_a_choice_is_a_mode_or_an_offered_name():
    named = [
        "weather",
        {"type": "function", "function": {"name": "weather"}},
        {"type": "function", "name": "weather"},
    ]
    assert [Toolbox([weather], choice).choice for choice in [None, "none", *named]] == [
        "auto",
        "none",
        *["weather"] * 3,
    ]
    for tools, choice in (([weather], "any"), ([weather], {"name": []}), ([weather], True), ([], "required")):
        with pytest.raises(ValueError, match="tool_choice"):
            Toolbox(tools, choice)


@pytest.mark.parametrize(
    "member", [{"properties": {"<s>": {}}}, {"enum": ["a<s>"]}, {"const": {"a": ["<s>"]}}]
)
def test_a_control_spelling_is_refused_where_the_model_would_write_it(member):
    control = re.compile("<s>")
    Toolbox([flat(properties={"enum": {"description": "<s>"}})]).refuse_spellings(control)
    with pytest.raises(ValueError, match="control token <s>"):
        Toolbox([flat(properties={"a": member})]).refuse_spellings(control)


def test_nothing_heavy_is_imported_before_a_tool_is_given():
    code = "import sys, llamaaddon.engine._input.tools\n"
    code += "assert not {'pydantic', 'jsonschema'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True)

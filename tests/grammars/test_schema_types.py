"""Schemas from the types that Pydantic accepts, and the values read back."""

import dataclasses
import datetime
import decimal
import enum
import json
import pickle
import typing
import uuid
from collections.abc import Callable
from decimal import Decimal
from typing import Annotated, Literal

import pydantic
import pytest
from addon.sampling.small_models import tiny
from grammars.everyday_schemas import Cat, Dog, Person, Priority
from grammars.random_text import random_texts

from llamaaddon import AddonGrammar, GrammarError
from llamaaddon._grammars.schema_pydantic import Typed


@dataclasses.dataclass
class Point:
    x: int


class Corner(typing.TypedDict):
    x: int


class Box(typing.TypedDict, total=False):
    corners: list[Corner]


class Level(enum.IntEnum):
    ONE = 1


class Leaf(pydantic.BaseModel):
    kind: Literal["leaf"] = "leaf"
    weight: float = 0


class Branch(pydantic.BaseModel):
    kind: Literal["branch"] = "branch"
    weight: Decimal = Decimal(0)
    below: list[Annotated["Leaf | Branch", pydantic.Field(discriminator="kind")]] = []


class Hooked(pydantic.BaseModel):
    hook: Callable[[], int] = int


def bounded(kind, **bounds):
    return Annotated[kind, pydantic.Field(**bounds)]


NOON = datetime.datetime(2030, 1, 2, 12)


@pytest.mark.parametrize(
    ("kind", "text", "value", "refused"),
    [
        (int, "1", 1, "1.5"),
        (Point, '{"x":1}', Point(1), "{}"),
        (Box, '{"corners":[{"x":1}]}', {"corners": [{"x": 1}]}, '{"corners":[{}]}'),
        (list[Person], '[{"name":"A","age":1}]', [Person(name="A", age=1)], "[1]"),
        (Cat | Dog | None, '{"kind":"dog","trained":true}', Dog(kind="dog", trained=True), "1"),
        (Priority, '"low"', Priority.LOW, '"mid"'),
        (pydantic.TypeAdapter(tuple[int, str]), '[1,"a"]', (1, "a"), "[1]"),
        (set[str], '["a","b"]', {"a", "b"}, "[1]"),
        (dict[Priority, int], '{"high":1}', {Priority.HIGH: 1}, '{"mid":1}'),
        (dict[Level, int], '{"1":2}', {Level.ONE: 2}, '{"2":2}'),
        (dict[Literal["a", "b"], int], '{"b":2}', {"b": 2}, '{"c":2}'),
        (dict[uuid.UUID, int], f'{{"{uuid.UUID(int=1)}":2}}', {uuid.UUID(int=1): 2}, '{"c":2}'),
        (dict[pydantic.PositiveInt, int], '{"1":2}', {1: 2}, '{"-1":2}'),
        (bounded(datetime.date, ge=NOON.date()), '"2030-01-02"', NOON.date(), '"soon"'),
        (datetime.datetime, '"2030-01-02T12:00:00"', NOON, '"2030-01-02"'),
        (datetime.datetime, '"2030-01-02T12:00:00Z"', NOON.replace(tzinfo=datetime.timezone.utc), "1"),
        (pydantic.NaiveDatetime, '"2030-01-02T12:00:00"', NOON, '"2030-01-02T12:00:00Z"'),
        (datetime.time, '"12:00:00"', NOON.time(), '"12"'),
        (bounded(str, pattern=r"^\W\p{Lu}$"), '" É"', " É", '"éÉ"'),
        (Hooked, "{}", Hooked(), '{"hook":1}'),
        (Branch, '{"below":[{"kind":"leaf"}]}', Branch(below=[Leaf()]), '{"below":[{}]}'),
    ],
    ids=lambda value: str(sorted(value) if isinstance(value, set) else value)[:24],
)
def test_a_type_gives_its_own_values(kind, text, value, refused):
    grammar = AddonGrammar.fromJsonSchema(kind)
    assert [grammar.isTextCompatible(one) for one in (text, refused)] == [True, False]
    assert Typed(kind)(text) == value


def test_an_aware_datetime_needs_its_offset():
    assert not AddonGrammar.fromJsonSchema(pydantic.AwareDatetime).isTextCompatible('"2030-01-02T12:00:00"')


def test_pydantic_checks_what_generating_cannot():
    with pytest.raises(pydantic.ValidationError, match="2030-01-02"):
        Typed(bounded(datetime.date, ge=NOON.date()))('"2029-01-01"')


@pytest.mark.parametrize("digits", ["1234567890123456.789", "14.50", "0.10", "3"])
@pytest.mark.parametrize("kind", [Decimal, Decimal | None, bounded(Decimal, max_digits=19)])
def test_a_decimal_has_the_digits_that_were_written(kind, digits):
    for text in (f"[{digits}]", f'["{digits}"]'):
        assert AddonGrammar.fromJsonSchema(list[kind]).isTextCompatible(text)
        assert str(Typed(list[kind])(text)[0]) == digits


def test_a_price_keeps_its_last_zero():
    kind = bounded(Decimal, gt=0, decimal_places=2)
    assert AddonGrammar.fromJsonSchema(kind).isTextCompatible("14.50")
    assert str(Typed(kind)("14.50")) == "14.50"


def test_only_decimals_are_read_as_decimals_also_after_pickling():
    read = pickle.loads(pickle.dumps(Typed(tuple[Branch, typing.Any, dict[str, Decimal], float | str])))
    below = '[{"kind":"leaf","weight":1.50},{"kind":"branch","weight":1.50}]'
    tree, anything, prices, either = read(f'[{{"below":{below}}},[1.50],{{"a":2.50}},3.50]')
    assert [repr(node.weight) for node in tree.below] == ["1.5", "Decimal('1.50')"]
    assert (json.dumps(anything), str(prices["a"]), either) == ("[1.5]", "2.50", 3.5)


def test_a_type_that_json_cannot_hold_is_refused_by_name():
    with pytest.raises(GrammarError, match="memoryview has no JSON Schema"):
        AddonGrammar.fromJsonSchema(memoryview)


def test_a_pydantic_model_gets_values_that_it_accepts_where_its_usual_schema_is_looser():
    class Listing(pydantic.BaseModel):
        price: decimal.Decimal = pydantic.Field(gt=0, lt=100, decimal_places=2)
        link: pydantic.HttpUrl
        stock: dict[int, bool]
        codes: dict[Annotated[str, pydantic.Field(pattern="^[a-c]$")], None]

    texts = list(
        random_texts(tiny(), AddonGrammar.fromJsonSchema(Listing), range(10), 3000, favoured=b'",}:')
    )
    assert len([Listing.model_validate_json(text) for text in texts]) >= 8


def model_with(annotation, **bounds):
    return pydantic.create_model("Model", field=(annotation, pydantic.Field(**bounds)))


@pytest.mark.parametrize(
    "model",
    [
        model_with(pydantic.NaiveDatetime),
        model_with(pydantic.AwareDatetime),
        model_with(pydantic.FiniteFloat),
        model_with(decimal.Decimal),
        model_with(decimal.Decimal, max_digits=5, decimal_places=2),
        model_with(decimal.Decimal, max_digits=38, decimal_places=18),
        model_with(decimal.Decimal, max_digits=2, decimal_places=2, gt=0),
        model_with(dict[float, None]),
        model_with(dict[bool, None]),
    ],
    ids=lambda model: str(model.model_fields["field"].annotation),
)
def test_pydantic_accepts_what_is_generated_for_its_stricter_types(model):
    texts = random_texts(tiny(), AddonGrammar.fromJsonSchema(model), range(20), 500, favoured=b'",}:E')
    assert len([model.model_validate_json(text) for text in texts]) >= 10

"""What a schema allows at its edges, and how one that cannot be enforced is refused."""

import datetime
import decimal
import itertools
import json
import re
import types
from operator import ge, gt, le, lt
from typing import Annotated

import pydantic
import pytest
from addon.sampling.small_models import tiny
from grammars.everyday_schemas import (
    INTEGER,
    NULL,
    NUMBER,
    SCHEMAS,
    STRING,
    Person,
    formatted,
    listing,
    matching,
    record,
    whole,
)
from grammars.random_text import random_texts

from llamaaddon import AddonGrammar, GrammarError


@pytest.mark.parametrize(
    ("schema", "allowed", "refused"),
    [
        ({"anyOf": [STRING, NULL]}, ['"a"', "null", r'"\u00e9"'], ["1", r'"\ud800"']),
        (whole(-3, 12), ["-3", "12"], ["-4", "13", "1.5"]),
        (INTEGER | {"exclusiveMinimum": 0, "exclusiveMaximum": 10}, ["1", "9"], ["0", "10"]),
        (
            NUMBER | {"exclusiveMinimum": 0, "exclusiveMaximum": 1},
            ["0.000001", "0.999999"],
            ["0.0", "0." + "9" * 20],
        ),
        (NUMBER | {"multipleOf": 0.01}, ["19.99", "3", "0.5"], ["0.001"]),
        (NUMBER | {"minimum": 5e-324, "maximum": 1e308}, ["0.001", "1"], ["0", "-1"]),
        (whole(0, 2**64), [str(2**53)], [str(2**64 + 1), "-1"]),
        (INTEGER | {"format": "int32"}, [str(2**31 - 1)], [str(2**31)]),
        (STRING | {"minLength": 2, "maxLength": 2}, ['"é😀"', r'"\n\""'], ['"é"', '"abc"']),
        (matching(r"\d"), ['"a1b"'], ['"ab"', '"١"']),
        (matching(r"^[^\d]\W$"), ['"é "'], ['"١ "', '"aé"']),
        (matching("^a") | {"format": "uuid4"}, ['"a0000000-0000-4000-8000-000000000000"'], ['"a"']),
        (formatted("time"), ['"23:59:59.5+01:00"'], ['"23:59:60Z"', '"24:00:00Z"']),
        (record(["b"], a=NULL, b=NULL), ['{"a":null}', '{"a":null,"b":null}'], ["{}", '{"a":null,"c":1}']),
        (
            record(a=NULL) | {"additionalProperties": True},
            ['{"a":null,"c":1}'],
            ['{"a":null,"a":1}', r'{"a":null,"\u0061":1}'],
        ),
        (
            SCHEMAS["inheritance"],
            ['{"id":1,"owner":{"name":""}}'],
            ['{"id":1}', '{"id":1,"owner":{"name":""},"x":1}'],
        ),
        (
            {"allOf": [record(a=record(x=NULL)), record(a=record(y=NULL))]},
            ['{"a":{"x":null,"y":null}}'],
            ['{"a":{}}'],
        ),
        (SCHEMAS["either contact"], ['{"fax":1}', '{"phone":"1234567"}'], ["{}"]),
        (
            SCHEMAS["Owner"],
            ['{"pets":[{"kind":"cat","lives":9},{"kind":"puppy","trained":true}]}'],
            ['{"pets":[{"lives":9}]}'],
        ),
        ({"properties": {"a": NULL}, "minProperties": 1}, ['{"a":null}'], ["{}", '{"b":1}', "1"]),
        ({"type": "object", "patternProperties": {r"^\w$": NULL}}, ['{"a":null}'], ['{"a":1}', '{"é":1}']),
        ({"oneOf": [{"const": n, "title": "T"} for n in range(2000)]}, ["1999"], ["2000"]),
        ({"type": "object"}, ['{"any":[1,{}]}'], ["[]"]),
        (True, ["1", '{"a":[]}'], ["", "nul"]),
        (
            listing(NULL, uniqueItems=False, title="T", examples=[{"not": 1}], **{"x-order": 1}),
            ["[null,null]"],
            ["[1]"],
        ),
    ],
)
def test_a_keyword_holds_at_its_edges(schema, allowed, refused):
    grammar = AddonGrammar.fromJsonSchema(schema)
    assert [text for text in allowed + refused if grammar.isTextCompatible(text)] == allowed


def test_dates_are_those_of_the_calendar():
    grammar = AddonGrammar.fromJsonSchema(formatted("date"))
    days = [(year, 2, 29) for year in [*range(0, 10_000, 100), *range(1990, 2030)]]
    for year, month, day in days + [
        (2023, month, day) for month in range(14) for day in (0, 1, 28, 29, 30, 31, 32)
    ]:
        try:
            exists = bool(datetime.date(year, month, day))
        except ValueError:
            exists = False
        assert grammar.isTextCompatible(f'"{year:04}-{month:02}-{day:02}"') == exists


def test_whitespace_is_optional_and_bounded_or_else_fixed():
    value = {"a": [1, 2], "b": {"c": None}}
    schema = record(a=listing(INTEGER), b=record(c=NULL))
    usual = json.dumps(value)
    others = [
        json.dumps(value, **style) for style in ({"separators": (",", ":")}, {"indent": 4}, {"indent": "\t"})
    ]
    padded = [usual + "\n", " " + usual, usual.replace(" ", "\n\n"), usual.replace(" ", "\n" + " " * 41)]
    for flexible, expected in ((True, [usual, *others]), (False, [usual])):
        grammar = AddonGrammar.fromJsonSchema(schema, flexibleWhitespace=flexible)
        assert [text for text in [usual, *others, *padded] if grammar.isTextCompatible(text)] == expected


def test_a_schema_can_be_a_mapping_text_or_a_model():
    schema = Person.model_json_schema()
    for form in (
        Person,
        schema,
        types.MappingProxyType(schema),
        json.dumps(schema),
        "\ufeff" + json.dumps(schema),
    ):
        grammar = AddonGrammar.fromJsonSchema(form)
        assert [grammar.isTextCompatible(f'{{"name":"A","age":{age}}}') for age in (120, 121)] == [
            True,
            False,
        ]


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


def test_decimals_are_allowed_exactly_when_within_the_bounds():
    comparisons = {"minimum": ge, "exclusiveMinimum": gt, "maximum": le, "exclusiveMaximum": lt}
    limits = ["-40.55", "-1", "-0.25", "0", "0.001", "0.205", "1", "99.99"]
    texts = {
        limit[:length] + more for limit in limits for length in range(1, 7) for more in ("", "1", "9", "99")
    }
    texts = sorted(text for text in texts if re.fullmatch(r"0|-?[1-9]\d*|-?(0|[1-9]\d*)\.\d*[1-9]", text))
    for low, high in itertools.combinations(limits, 2):
        for keywords in itertools.product(("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
            given = dict(zip(keywords, (float(low), float(high)), strict=True))
            grammar = AddonGrammar.fromJsonSchema(NUMBER | given)
            inside = [
                text for text in texts if all(comparisons[key](float(text), given[key]) for key in given)
            ]
            assert list(filter(grammar.isTextCompatible, texts)) == inside, given


def test_the_cache_tells_property_orders_apart_and_sees_changes():
    schema = record(a=NULL, b=NULL)
    first = AddonGrammar.fromJsonSchema(schema)
    assert AddonGrammar.fromJsonSchema(record(a=NULL, b=NULL))._language is first._language
    schema["properties"]["a"] = schema["properties"].pop("a")
    second = AddonGrammar.fromJsonSchema(schema)
    assert [grammar.isTextCompatible('{"a":null,"b":null}') for grammar in (first, second)] == [True, False]
    assert second.isTextCompatible('{"b":null,"a":null}')


@pytest.mark.parametrize(
    "keywords",
    [
        {"uniqueItems": True},
        {"not": NULL},
        {"if": NULL},
        {"contains": NULL},
        {"propertyNames": {"maxLength": 1}},
        {"dependentRequired": {"a": ["b"]}},
        {"unevaluatedProperties": False},
        {"nullable": True},
        {"x-guidance": {"lenient": True}},
        {"format": "colour"},
        {"contentEncoding": "base32"},
        {"pattern": "(?=a)"},
        {"pattern": "("},
        {"patternProperties": {r"\bx": NULL}},
        {"oneOf": [INTEGER, NUMBER]},
        {"oneOf": [record(a=NULL), record(["b"], b=NULL)]},
        {"oneOf": [{"const": 1}, {"const": 1.0}]},
        {"patternProperties": {"a": NULL, "[a]": STRING}},
        {"minProperties": 2},
        {"const": 2**53 + 1},
        {"minimum": 1e300},
        {"minimum": "1"},
        {"maximum": float("nan")},
        {"maxLength": -1},
        {"multipleOf": 0},
        {"type": "str"},
        {"required": True},
        {"required": [1]},
        {"colour": "red"},
    ],
    ids=lambda keywords: next(iter(keywords)),
)
def test_a_keyword_that_cannot_be_enforced_is_refused_by_name_and_place(keywords, capfd):
    with pytest.raises(GrammarError, match=f"'{next(iter(keywords))}' at #/properties/field/items "):
        AddonGrammar.fromJsonSchema(record(field=listing(keywords)))
    assert capfd.readouterr() == ("", "")


def nested(depth):
    return '{"items":' * depth + "{}" + "}" * depth


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"minlength": 1}, "'minlength'.*did you mean 'minLength'"),
        ({"name": STRING}, "'name'.*not a JSON Schema keyword"),
        (record(name="string"), "#/properties/name must be an object"),
        ({"$ref": "#/$defs/missing"}, r"'\$ref'.*points to nothing"),
        ({"$ref": "other.json#/a"}, r"'\$ref'.*not a pointer into it"),
        ({"$ref": "#"}, "no finite value"),
        (record(next={"$ref": "#"}), "no finite value"),
        (False, "no finite value"),
        (whole(5, 1), "minimum"),
        ({"enum": []}, "enum"),
        (matching("^a{3}$") | {"maxLength": 2}, "[Uu]nsatisfiable"),
        ('{"type": "string",}', "not valid JSON.*line 1"),
        ({"enum": {1, 2}}, "not JSON"),
        (nested(200), "nested too deeply"),
        (nested(100_000), "nested too deeply"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_broken_schema_is_refused_with_the_reason(schema, message, capfd):
    with pytest.raises(GrammarError, match=message):
        AddonGrammar.fromJsonSchema(schema)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("arguments", [(None,), (b"{}",), (int,), (Person(name="A", age=1),), ({}, "no")])
def test_an_argument_of_the_wrong_type_is_a_type_error(arguments):
    with pytest.raises(TypeError, match="must be"):
        AddonGrammar.fromJsonSchema(*arguments)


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
        model_with(decimal.Decimal, max_digits=2, decimal_places=2, gt=0),
        model_with(dict[float, None]),
        model_with(dict[bool, None]),
    ],
    ids=lambda model: str(model.model_fields["field"].annotation),
)
def test_pydantic_accepts_what_is_generated_for_its_stricter_types(model):
    texts = random_texts(tiny(), AddonGrammar.fromJsonSchema(model), range(20), 500, favoured=b'",}:E')
    assert len([model.model_validate_json(text) for text in texts]) >= 10


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (model_with(datetime.date, ge=datetime.date(2030, 1, 1)), "ge on a date"),
        (model_with(list[pydantic.PastDatetime]), "past or future on a datetime"),
        (model_with(datetime.timedelta, lt=datetime.timedelta(1)), "lt on a timedelta"),
        (model_with(decimal.Decimal, max_digits=3), "max_digits"),
        (model_with(dict[pydantic.PositiveInt, None]), "gt on a dictionary's keys"),
    ],
)
def test_a_pydantic_bound_that_no_schema_can_hold_is_refused_by_name(model, reason):
    with pytest.raises(GrammarError, match=reason):
        AddonGrammar.fromJsonSchema(model)

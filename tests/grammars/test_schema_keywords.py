"""What a schema allows at its edges, and how one that cannot be enforced is refused."""

import datetime
import itertools
import json
import re
import types
from operator import ge, gt, le, lt

import pytest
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

from llamaaddon import AddonGrammar, GrammarError
from llamaaddon._grammars.schema_values import checked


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
        (matching(r"^[^\d]\W$"), ['"é "', '"١é"'], ['"1 "', '"aa"']),
        (STRING | {"name": "n", "format": "table", "x-guidance": {"lenient": True}}, ['"a"'], ["1"]),
        (INTEGER | {"uniqueItems": True, "pattern": "(?=a)"}, ["1"], ['"a"']),
        (STRING | {"nullable": True}, ['"a"', "null"], ["1"]),
        (STRING | {"nullable": True, "enum": ["a"]}, ['"a"'], ["null"]),
        ({"nullable": True, "$ref": "#/$defs/a", "$defs": {"a": INTEGER}}, ["1", "null"], ['"a"']),
        ({"$ref": "#n", "$defs": {"a": INTEGER | {"$anchor": "n"}}}, ["1"], ['"a"']),
        ({"$ref": "#n", "definitions": {"a": INTEGER | {"id": "#n"}}}, ["1"], ['"a"']),
        (listing({"$ref": "urn:me"}, **{"$id": "urn:me"}), ["[[],[[]]]"], ["[1]"]),
        (
            {
                "$id": "https://example.com/a/top.json",
                "$ref": "inner.json",
                "$defs": {
                    "n": NULL,
                    "b": {"$id": "inner.json", "$ref": "#/$defs/n", "$defs": {"n": INTEGER}},
                },
            },
            ["1"],
            ["null"],
        ),
        (
            {"type": "object", "propertyNames": {"enum": ["a", "b"]}, "additionalProperties": INTEGER},
            ["{}", '{"a":1,"b":2}', '{"b":2}'],
            ['{"c":1}', '{"a":null}'],
        ),
        (record("ab", a=NULL, b=NULL) | {"propertyNames": {"const": "a"}}, ['{"a":null}'], ['{"b":null}']),
        ({"type": "object", "propertyNames": {"pattern": "^x"}}, ['{"xy":1}'], ['{"yx":1}']),
        ({"type": "object", "propertyNames": {"maxLength": 1}}, ['{"é":1}'], ['{"ab":1}']),
        (
            formatted("email"),
            ['"o\'neil@example.com"', '"a.b.c.d@example.com"'],
            ['"a..b@example.com"', '".a@example.com"', f'"{"a" * 65}@example.com"'],
        ),
        (
            formatted("uri-reference"),
            ['"#top"', '"/a?b=1"', '"//h/a"', '"../a"', '""', '"https://h/a"'],
            ['"a b"', '"#a#b"', '"%zz"', '"1:a"'],
        ),
        (formatted("regex"), ['"^(a|b)+[0-9]{2}$"'], ['"("', '"[a"', '"a**"']),
        (formatted("uri-template"), ['"/a/{b}{?c,d}"'], ['"/a/{b"']),
        (listing(NULL, prefixItems=[INTEGER], additionalItems=False), ["[1,null]"], ["[null]"]),
        (
            record("ab", a=NULL, b=NULL) | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
            ['{"a":null}', '{"b":null}'],
            ["{}", '{"a":null,"b":null}'],
        ),
        ({"oneOf": [{"type": [kind, "null"]} for kind in ("string", "number")]}, ['"a"', "1"], ["null"]),
        ({"oneOf": [listing(NULL), listing(INTEGER)]}, ["[null]", "[1]"], ["[]"]),
        ({"oneOf": [{"enum": ["any"]}, matching(r"^\d$"), matching("^x")]}, ['"any"', '"1"'], ['"b"']),
        ({"oneOf": [record("k", k={"const": n}) for n in (1, 2)]}, ['{"k":1}', '{"k":2}'], ["{}"]),
        (
            {"type": "array", "items": {"type": "array", "$ref": "#"}},
            ["[[[]]]"],
            ["[1]"],
        ),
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
        {"propertyNames": {"maxLength": 1, "pattern": "a"}},
        {"dependencies": {"a": ["b"]}},
        {"dependentRequired": {"a": ["b"]}},
        {"unevaluatedProperties": False, "anyOf": [record(a=NULL)]},
        {"oneOf": [matching("a"), {"enum": ["bab"]}]},
        {"oneOf": [NULL, STRING | {"nullable": True}]},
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
    ],
    ids=lambda keywords: next(iter(keywords)),
)
def test_a_keyword_that_cannot_be_enforced_is_refused_by_name_and_place(keywords, capfd):
    with pytest.raises(GrammarError, match=f"'{next(iter(keywords))}' at #/properties/field/items "):
        AddonGrammar.fromJsonSchema(record(field=listing(keywords)))
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("given", "meant"),
    [({"maxlength": 1}, "maxLength"), ({"min_items": 1}, "minItems"), ({"format": "datetime"}, "date-time")],
)
def test_a_near_miss_is_skipped_with_a_warning_each_time(given, meant):
    for _ in range(2):
        with pytest.warns(UserWarning, match=f"at #/items .*did you mean '{meant}'"):
            grammar = AddonGrammar.fromJsonSchema(listing(STRING | given))
    assert grammar.isTextCompatible('["abc"]')


@pytest.mark.filterwarnings("error")
def test_other_annotations_give_no_warning():
    names = ["name", "label", "readonly", "propertyOrder", "markdownDescription", "self", "version", "units"]
    schema = STRING | dict.fromkeys(names, 1) | {"format": "colour"}
    assert AddonGrammar.fromJsonSchema(schema).isTextCompatible('"a"')


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        (listing(INTEGER, uniqueItems=True), [1, 2], [1, 1]),
        (INTEGER | {"not": {"const": 1}}, 2, 1),
        ({"oneOf": [whole(0, 5), whole(5, 9)]}, 4, 5),
        (record("a", a=NULL) | {"dependencies": {"a": ["b"]}}, {"a": None, "b": 1}, {"a": None}),
        (record(a=INTEGER) | {"if": record(a={"const": 1}), "then": record(b=NULL)}, {"a": 2}, {"a": 1}),
        (matching(r"^(?!no)\p{L}+$"), "yés", "no"),
        (listing(NUMBER | {"multipleOf": 0.01, "nullable": True}, uniqueItems=True), [19.99, None], [1, 1]),
        ({"type": "object", "patternProperties": {"a": INTEGER, "b": NULL}}, {"a": 1}, {"ab": 1}),
        (record("ab", a=NULL, b=NULL) | {"minProperties": 2}, {"a": None, "b": None}, {}),
        (record("a", a={"$ref": "#", "required": ["a"]}), {}, {"a": {}}),
        (
            {"$schema": "http://json-schema.org/draft-04/schema#"}
            | listing(whole(0, 3, exclusiveMinimum=True), uniqueItems=True),
            [1],
            [1, 1],
        ),
    ],
)
def test_what_strict_refuses_is_generated_loosely_and_checked_afterwards(schema, valid, invalid):
    with pytest.raises(GrammarError, match="strict=False"):
        AddonGrammar.fromJsonSchema(schema)
    grammar = AddonGrammar.fromJsonSchema(schema, strict=False)
    assert [grammar.isTextCompatible(json.dumps(v, ensure_ascii=False)) for v in (valid, invalid)] == [
        True
    ] * 2
    assert not grammar.isTextCompatible("true")
    assert checked(json.dumps(schema), json.dumps(valid)) == valid
    with pytest.raises(GrammarError, match="the output breaks the schema's"):
        checked(json.dumps(schema), json.dumps(invalid))


def test_checking_never_fetches_a_reference():
    with pytest.raises(GrammarError, match="never fetched"):
        checked(json.dumps({"not": {"$ref": "https://example.invalid/a.json"}}), "1")


def nested(depth):
    return '{"items":' * depth + "{}" + "}" * depth


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"$ref": "https://example.invalid/a.json"}, "never fetched"),
        ({"const": "\ud800"}, "lone surrogate"),
        (record(**{"a\udfff": NULL}), "lone surrogate"),
        (matching("\ud800"), "lone surrogate"),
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


@pytest.mark.parametrize("arguments", [(None,), (b"{}",), (Person(name="A", age=1),), ({}, "no")])
def test_an_argument_of_the_wrong_type_is_a_type_error(arguments):
    with pytest.raises(TypeError, match="must be"):
        AddonGrammar.fromJsonSchema(*arguments)

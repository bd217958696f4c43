"""Any schema, also a mistyped one, is refused with `GrammarError` or gives what `jsonschema` accepts."""

import contextlib
import json

import jsonschema
import pytest
from addon.sampling.small_models import tiny
from grammars.fuzzing import fuzzed
from grammars.random_text import random_texts
from hypothesis import strategies as st

from llamaaddon import AddonGrammar, GrammarError
from llamaaddon._grammars.schema_values import checked

NAMES = st.sampled_from("abc")
BOUNDS = st.integers(-12, 12) | st.sampled_from([-0.5, 0.1, 0.25, 2.75, 99.99, 1e-3, 1e6])
TYPES = st.sampled_from(["object", "array", "string", "integer", "number", "boolean", "null"])
CONSTANTS = st.sampled_from([0, 1, 1.5, True, None, "a", "", [1], {"a": 1}])


def some(kind, **keywords):
    return st.fixed_dictionaries({"type": st.just(kind)}, optional=keywords) | st.fixed_dictionaries(
        {}, optional=keywords
    )


LEAVES = st.one_of(
    *(
        some(kind, minimum=BOUNDS, exclusiveMaximum=BOUNDS)
        | some(kind, exclusiveMinimum=BOUNDS, maximum=BOUNDS)
        for kind in ("integer", "number")
    ),
    some("integer", multipleOf=st.sampled_from([2, 3]), minimum=BOUNDS),
    some(
        "string",
        minLength=st.integers(0, 2),
        maxLength=st.integers(1, 4),
        pattern=st.sampled_from(["^a", "[^a-z]$"]),
    ),
    st.fixed_dictionaries({"enum": st.lists(CONSTANTS, min_size=1, max_size=3)}),
    st.fixed_dictionaries({"const": CONSTANTS}),
    st.fixed_dictionaries({"type": st.lists(TYPES, min_size=1, max_size=2, unique=True)}),
    st.sampled_from([{"$ref": "#/$defs/shared"}, {"$ref": "#name"}]),
)


def containers(inner):
    objects = some(
        "object",
        properties=st.dictionaries(NAMES, inner, max_size=2),
        required=st.lists(NAMES, max_size=2, unique=True),
        additionalProperties=st.booleans() | inner,
        minProperties=st.integers(0, 1),
        maxProperties=st.integers(1, 3),
        propertyNames=st.sampled_from([{"enum": ["a", "d"]}, {"pattern": "^[ab]"}, {"maxLength": 1}]),
        patternProperties=st.dictionaries(st.just("^[ad]"), inner),
    )
    arrays = some(
        "array", items=inner, prefixItems=st.lists(inner, min_size=1, max_size=2), minItems=st.integers(0, 2)
    )
    combined = st.dictionaries(
        st.sampled_from(["oneOf", "anyOf", "allOf"]),
        st.lists(inner | objects, min_size=1, max_size=3),
        min_size=1,
        max_size=1,
    )
    return objects | arrays | combined | st.builds(lambda a, b: a | b, objects, combined)


SCHEMAS = st.recursive(LEAVES, containers, max_leaves=5)
SHARED = {
    "$defs": {"shared": {"$anchor": "name", "type": "object", "properties": {"a": {"type": "boolean"}}}}
}
KEYWORDS = """type enum const $ref $id id $anchor $schema allOf anyOf oneOf properties required items
    prefixItems additionalItems additionalProperties patternProperties propertyNames nullable discriminator
    format pattern minimum exclusiveMinimum multipleOf minItems maxItems maxLength minProperties not if then
    dependencies uniqueItems unevaluatedProperties contentEncoding""".split()  # noqa: SIM905
ODD_VALUES = st.sampled_from(
    [
        None,
        True,
        False,
        -1,
        0.5,
        1e308,
        10**400,
        1e-300,
        "",
        "#",
        "date",
        "http://[",
        "\ud800",
        "\0",
        "string",
    ]
)
ODD = st.recursive(
    ODD_VALUES,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYWORDS), inner, max_size=3),
    max_leaves=5,
)


def check_output(schema):
    """Returns how many texts were judged."""
    try:
        grammar = AddonGrammar.fromJsonSchema(schema, False)
    except GrammarError:
        return 0
    texts = list(random_texts(tiny(), grammar, range(4), longest=80))
    for text in texts:
        jsonschema.Draft202012Validator(schema).validate(json.loads(text))
        assert checked(json.dumps(schema), text) == json.loads(text)
    return len(texts)


def test_any_mix_of_keywords_is_enforced_and_most_are_accepted():
    judged = []

    @fuzzed(SCHEMAS, 200)
    def check(schema):
        judged.append(check_output(schema | SHARED))

    check()
    assert sum(map(bool, judged)) > len(judged) / 2


@pytest.mark.filterwarnings("ignore:the schema's")
@fuzzed(st.tuples(SCHEMAS, st.dictionaries(st.sampled_from(KEYWORDS), ODD, min_size=1, max_size=2)), 200)
def test_a_mistyped_schema_raises_nothing_but_grammar_error(capfd, drawn):
    sound, odd = drawn
    for schema in (sound | odd, {"oneOf": [sound, odd]}):
        for strict in (True, False):
            with contextlib.suppress(GrammarError):
                grammar = AddonGrammar.fromJsonSchema(schema | SHARED, strict=strict)
                for text in random_texts(tiny(), grammar, [0], longest=30):
                    checked(json.dumps(schema | SHARED), text)
    assert capfd.readouterr() == ("", "")

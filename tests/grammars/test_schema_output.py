"""Whatever is generated under a schema passes the `jsonschema` package, with its format checks on."""

import json

import jsonschema
import pytest
from addon.sampling.small_models import load, sampler_for, tiny
from grammars.everyday_schemas import SCHEMAS
from grammars.random_text import random_texts
from hypothesis import given, settings
from hypothesis import strategies as st

from llamaaddon import AddonContext, AddonGrammar, AddonGrammarEvaluationState, GrammarError


def assert_valid(schema, text):
    if isinstance(schema, type):
        schema.model_validate_json(text)
        schema = schema.model_json_schema()
    validator = jsonschema.validators.validator_for(schema)
    validator(schema, format_checker=validator.FORMAT_CHECKER).validate(json.loads(text))


@pytest.mark.parametrize("name", SCHEMAS)
def test_random_logits_give_valid_values(name):
    for flexible in (True, False):
        texts = list(random_texts(tiny(), AddonGrammar.fromJsonSchema(SCHEMAS[name], flexible), range(5)))
        assert len(texts) >= 3
        for text in texts:
            assert_valid(SCHEMAS[name], text)


async def test_a_real_model_gives_valid_values_and_nearly_always_finishes(q8_path):
    model = load(q8_path)
    runs = [(schema, seed) for schema in SCHEMAS.values() for seed in (1, 2)]
    assert len(SCHEMAS) >= 40
    samplers, outputs = [], [[] for _ in runs]
    for index, (schema, seed) in enumerate(runs):
        state = AddonGrammarEvaluationState(model, AddonGrammar.fromJsonSchema(schema, seed == 1))
        samplers.append(
            sampler_for(model, temperature=1, seed=2 * index + seed, grammarEvaluationState=state)
        )

    waiting = dict.fromkeys(range(len(runs)), model.tokenize("JSON:\n").tolist())
    finished = 0
    async with model, AddonContext(model, contextSize=256 * len(runs), sequences=len(runs)) as context:
        while waiting:
            context.initBatch(sum(map(len, waiting.values())))
            rows = {
                run: context.addToBatch(
                    run, context.getSequenceKvCacheMaxPosition(run) + 1, tokens, [len(tokens) - 1]
                )
                for run, tokens in waiting.items()
            }
            await context.decodeBatch()
            waiting = {}
            for run, [row] in rows.items():
                tokens = [await context.sampleToken(row, samplers[run])]
                matcher = samplers[run]._grammar_state._matcher
                for token in matcher.forced():
                    matcher.accept(token)
                    tokens.append(token)
                outputs[run] += tokens
                if model.isEogToken(tokens[0]) or matcher.finished():
                    assert_valid(runs[run][0], model.detokenize(outputs[run]))
                    finished += 1
                elif len(outputs[run]) < 100:
                    waiting[run] = tokens
    assert finished >= 0.8 * len(runs)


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
        pattern=st.sampled_from(["^a", r"\W$"]),
    ),
    st.fixed_dictionaries({"enum": st.lists(CONSTANTS, min_size=1, max_size=3)}),
    st.fixed_dictionaries({"const": CONSTANTS}),
    st.fixed_dictionaries({"type": st.lists(TYPES, min_size=1, max_size=2, unique=True)}),
    st.just({"$ref": "#/$defs/shared"}),
)


def containers(inner):
    objects = some(
        "object",
        properties=st.dictionaries(NAMES, inner, max_size=2),
        required=st.lists(NAMES, max_size=2, unique=True),
        additionalProperties=st.booleans() | inner,
        minProperties=st.integers(0, 1),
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


@settings(max_examples=200)
@given(st.recursive(LEAVES, containers, max_leaves=5))
def test_any_mix_of_keywords_is_enforced_or_refused(schema):
    schema = schema | {"$defs": {"shared": {"type": "object", "properties": {"a": {"type": "boolean"}}}}}
    try:
        grammar = AddonGrammar.fromJsonSchema(schema, False)
    except GrammarError:
        return
    for text in random_texts(tiny(), grammar, range(4), longest=80):
        assert_valid(schema, text)

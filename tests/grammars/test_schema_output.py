"""Whatever is generated under a schema passes the `jsonschema` package, with its format checks on."""

import json

import jsonschema
import pytest
from addon.sampling.small_models import load, sampler_for, tiny
from grammars.everyday_schemas import SCHEMAS
from grammars.random_text import random_texts

from llamaaddon import AddonContext, AddonGrammar, AddonGrammarEvaluationState


def assert_valid(schema, text):
    if isinstance(schema, type):
        schema.model_validate_json(text)  # which judges the formats: a datetime needs no offset
        return jsonschema.validate(json.loads(text), schema.model_json_schema())
    validator = jsonschema.validators.validator_for(schema)
    validator(schema, format_checker=validator.FORMAT_CHECKER).validate(json.loads(text))


@pytest.mark.parametrize("name", SCHEMAS)
def test_random_logits_give_valid_values(name):
    for flexible in (True, False):
        texts = list(random_texts(tiny(), AddonGrammar.fromJsonSchema(SCHEMAS[name], flexible), range(5)))
        assert len(texts) >= 3
        for text in texts:
            assert_valid(SCHEMAS[name], text)


@pytest.mark.slow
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

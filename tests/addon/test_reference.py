"""The answers recorded from node-llama-cpp's addon, reproduced on our own F16 conversion."""

import numpy as np
import pytest
from support import feed

from llamaaddon import AddonGrammar, AddonGrammarEvaluationState, AddonSampler


def test_getters(model, addon_results):
    assert {name: getattr(model, name)() for name in addon_results["getters"]} == addon_results["getters"]


def test_tokenization(model, addon_results):
    for case in addon_results["tokenize"]:
        tokens = model.tokenize(case["text"], case["special"])
        assert tokens.dtype == np.uint32
        assert tokens.tolist() == case["tokens"]
        assert model.detokenize(tokens, case["special"]) == case["detokenized"]


def test_grammar_verdicts(addon_results):
    for case in addon_results["grammars"]:
        grammar = AddonGrammar(case["grammar"])
        assert [[text, grammar.isTextCompatible(text)] for text, _ in case["verdicts"]] == case["verdicts"]


@pytest.mark.parametrize("number", range(5))
async def test_generation(model, context, addon_results, number):
    case = addon_results["generations"][number]
    config = dict(case["config"])
    if "grammar" in case:
        config["grammarEvaluationState"] = AddonGrammarEvaluationState(model, AddonGrammar(case["grammar"]))
    sampler = AddonSampler(model)
    sampler.applyConfig(config)

    tokens = model.tokenize(case["prompt"], True)
    for step in case["steps"]:
        token, probabilities, confidence = await context.sampleToken(
            await feed(context, tokens), sampler, True, True
        )
        assert probabilities[0:6:2] == [token for token, _ in step["top"]]
        assert probabilities[1:6:2] == pytest.approx([p for _, p in step["top"]], abs=0.01)
        assert confidence == probabilities[2 * probabilities[::2].index(token) + 1]
        if "temperature" not in config:
            assert token == step["token"]
        tokens = [step["token"]]

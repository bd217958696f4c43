"""Each key of `applyConfig` against arithmetic done by hand, and what a sampler remembers between configs."""

import math

import numpy as np
import pytest
from addon.sampling.small_models import TINY_SIZE, distribution, sampler_for, softmax, tiny
from support import feed

import llamaaddon
from llamaaddon.types import SamplerConfig

A, B, C, D = b"abcd"
LOGITS = [3.0, 2.0, 1.0, -1.0]  # of a, b, c, d: about 0.66, 0.24, 0.09 and 0.01
OUT = -math.inf
FLAT = np.zeros(TINY_SIZE, np.float32)
HISTORY = {"repeatPenaltyTokens": [A, D, A]}
DRY = {"dryRepeatPenaltyStrength": 1.0, "dryRepeatPenaltySequenceBreakers": []}
RUN = b"xyzaxyz"  # "a" would extend a repeat of three tokens


def row_of(logits, tokens=(A, B, C, D)):
    row = np.full(TINY_SIZE, OUT, np.float32)
    row[list(tokens)] = logits
    return row


def produce(sampler, tokens):
    for token in tokens:
        assert sampler._sample_row(row_of([0], [token])) == token


def assert_logits(sampler, expected):
    assert distribution(sampler, row_of(LOGITS))[1] == pytest.approx(softmax(row_of(expected)), abs=1e-6)


def draws(sampler, count=20):
    return [sampler._sample_row(FLAT) for _ in range(count)]


# The config beside temperature 1, and the logits that it should be left with once RUN has been produced.
EFFECTS = {
    "temperature": ({"temperature": 0.5}, [6, 4, 2, -2]),
    "topK": ({"topK": 3}, [3, 2, 1, OUT]),
    "topP": ({"topP": 0.8}, [3, 2, OUT, OUT]),
    "minP": ({"minP": 0.1}, [3, 2, 1, OUT]),
    "xtcProbability": ({"xtcProbability": 1, "xtcThreshold": 0.2}, [OUT, 2, 1, -1]),
    "xtcThreshold": ({"xtcProbability": 1, "xtcThreshold": 0.05}, [OUT, OUT, 1, -1]),
    "tokenBiasKeys": ({"tokenBiasKeys": [B], "tokenBiasValues": [OUT]}, [3, OUT, 1, -1]),
    "tokenBiasValues": ({"tokenBiasKeys": [D, A], "tokenBiasValues": [2.5, -1]}, [2, 2, 1, 1.5]),
    "repeatPenaltyTokens": ({"repeatPenaltyTokens": [B], "repeatPenalty": 2}, [1.5, 1, 1, -1]),
    "repeatPenalty": (HISTORY | {"repeatPenalty": 3}, [1, 2, 1, -3]),
    "repeatPenaltyMaxTokens": (HISTORY | {"repeatPenalty": 3, "repeatPenaltyMaxTokens": 8}, [1, 2, 1, -1]),
    "repeatPenaltyPresencePenalty": (HISTORY | {"repeatPenaltyPresencePenalty": 0.5}, [2.5, 2, 1, -1.5]),
    "repeatPenaltyFrequencyPenalty": (HISTORY | {"repeatPenaltyFrequencyPenalty": 0.5}, [1.5, 2, 1, -1.5]),
    "dryRepeatPenaltyStrength": (DRY | {"dryRepeatPenaltyStrength": 2}, [3 - 2 * 1.75, 2, 1, -1]),
    "dryRepeatPenaltyBase": (DRY | {"dryRepeatPenaltyBase": 4}, [3 - 4, 2, 1, -1]),
    "dryRepeatPenaltyAllowedLength": (DRY | {"dryRepeatPenaltyAllowedLength": 1}, [3 - 1.75**2, 2, 1, -1]),
    "dryRepeatPenaltyLastTokens": (DRY | {"dryRepeatPenaltyLastTokens": 6}, [3 - 1, 2, 1, -1]),
    "dryRepeatPenaltySequenceBreakers": (DRY | {"dryRepeatPenaltySequenceBreakers": ["y"]}, LOGITS),
}


def test_every_key_is_covered():
    assert {*EFFECTS, "seed", "grammarEvaluationState"} == set(SamplerConfig.__annotations__)


@pytest.mark.parametrize("key", EFFECTS)
def test_a_key_changes_the_probabilities_until_it_is_left_out(key):
    config, expected = EFFECTS[key]
    sampler = sampler_for(tiny(), **{"temperature": 1} | config)
    for _ in range(2):  # the second time, the key comes back with the value that it had before
        produce(sampler, RUN)
        assert_logits(sampler, expected)
        sampler.applyConfig(temperature=1)
        produce(sampler, RUN)
        assert_logits(sampler, LOGITS)
        sampler.applyConfig({"temperature": 1} | config)


def test_a_grammar_state_constrains_and_is_advanced_until_it_is_left_out():
    state = llamaaddon.AddonGrammarEvaluationState(tiny(), llamaaddon.AddonGrammar('root ::= "c" [bd] "d"'))
    sampler = sampler_for(tiny(), temperature=1, topK=2, grammarEvaluationState=state)
    assert_logits(sampler, [OUT, OUT, 1, OUT])  # "c" is not among the best two: the grammar came first
    assert_logits(sampler, [OUT, 2, OUT, -1])
    sampler.applyConfig(temperature=1)
    assert_logits(sampler, LOGITS)
    assert sampler.canBeNextTokenForGrammarEvaluationState(state, D)


def test_greedy_is_the_default_and_skips_truncation_but_not_xtc():
    assert llamaaddon.AddonSampler(tiny())._sample_row(row_of(LOGITS)) == A
    assert_logits(sampler_for(tiny(), topK=1, topP=0.1, minP=0.9), LOGITS)
    assert sampler_for(tiny(), xtcProbability=1, xtcThreshold=0.2)._sample_row(row_of(LOGITS)) == B


@pytest.mark.parametrize(
    "config",
    [
        {"xtcProbability": 1},
        {"xtcThreshold": 0.05},
        {"repeatPenalty": 3, "repeatPenaltyPresencePenalty": 1},
        HISTORY | {"repeatPenalty": 3, "repeatPenaltyMaxTokens": 0},
        DRY | {"dryRepeatPenaltyLastTokens": 0},
        {"topK": -5, "topP": 1, "minP": 0},
    ],
)
def test_a_stage_that_is_incomplete_or_at_its_off_value_does_nothing(config):
    sampler = sampler_for(tiny(), temperature=1, **config)
    produce(sampler, RUN)
    assert_logits(sampler, LOGITS)


def test_the_same_seed_or_none_continues_the_stream_and_another_restarts_it():
    stream = draws(sampler_for(tiny(), temperature=1, seed=7), 60)
    sampler = sampler_for(tiny(), temperature=1, seed=7)
    assert draws(sampler) == stream[:20]
    sampler.applyConfig(temperature=1, seed=7)
    assert draws(sampler) == stream[20:40]
    sampler.applyConfig(temperature=2)
    assert draws(sampler) == stream[40:]
    sampler.applyConfig(temperature=1, seed=8)
    assert draws(sampler) != stream[:20]
    sampler.applyConfig(temperature=1, seed=7)
    assert draws(sampler) == stream[:20]


@pytest.mark.parametrize("seed", [None, 0xFFFFFFFF])
def test_samplers_without_a_fixed_seed_differ(seed):
    assert len({tuple(draws(sampler_for(tiny(), temperature=1, seed=seed))) for _ in range(3)}) == 3


def test_a_new_config_resets_the_penalty_history_to_the_list_given():
    config = {"temperature": 1, "repeatPenaltyTokens": [], "repeatPenalty": 2}
    sampler = sampler_for(tiny(), **config)
    produce(sampler, [B])
    sampler.applyConfig(config)
    produce(sampler, [C])
    assert_logits(sampler, [3, 2, 0.5, -1])


@pytest.mark.parametrize(
    ("change", "penalty"),
    [
        ({}, 1),
        ({"dryRepeatPenaltySequenceBreakers": False}, 1),
        ({"topK": 10}, 1),
        ({"dryRepeatPenaltySequenceBreakers": None}, 0),
        ({"dryRepeatPenaltySequenceBreakers": ["q"]}, 0),
        ({"dryRepeatPenaltyBase": 2}, 0),
    ],
)
def test_dry_keeps_its_history_only_while_its_values_stand(change, penalty):
    config = DRY | {"temperature": 1, "dryRepeatPenaltySequenceBreakers": ["x"]}
    sampler = sampler_for(tiny(), **config)
    produce(sampler, RUN)
    sampler.applyConfig(config | change)
    assert_logits(sampler, [3 - penalty, 2, 1, -1])


def test_leaving_the_breakers_out_means_none():
    sampler = sampler_for(tiny(), **DRY | {"dryRepeatPenaltySequenceBreakers": ["y"]})
    sampler.applyConfig(temperature=1, dryRepeatPenaltyStrength=1)
    produce(sampler, RUN)
    assert_logits(sampler, [3 - 1.75, 2, 1, -1])


def test_a_refused_config_leaves_the_previous_one():
    sampler = sampler_for(tiny(), temperature=1, topK=2)
    with pytest.raises(ValueError, match="dryRepeatPenaltyBase"):
        sampler.applyConfig(temperature=0.1, topK=3, dryRepeatPenaltyBase=0.5)
    assert_logits(sampler, [3, 2, OUT, OUT])


SELECTIONS = [{}, *({"temperature": 1} | cut for cut in ({}, {"topK": 5}, {"topP": 0.9}, {"minP": 0.1}))]


@pytest.mark.parametrize("config", SELECTIONS)
def test_rows_that_are_not_finite_never_give_a_banned_token(config):
    sampler = sampler_for(tiny(), **config)
    assert sampler._sample_row(row_of([OUT] * 4)) == -1
    assert sampler._sample_row(row_of([math.nan] * 4)) == -1
    assert sampler._sample_row(row_of([math.nan, OUT, -3e38, math.nan])) == C
    assert sampler._sample_row(row_of([0, math.inf, 1, OUT])) == B


def test_taking_a_sample_back_restores_the_stream_the_histories_and_the_grammar():
    def make():
        state = llamaaddon.AddonGrammarEvaluationState(
            tiny(), llamaaddon.AddonGrammar("root ::= ([ab] [cd])*")
        )
        penalties = {"repeatPenaltyTokens": [], "repeatPenaltyMaxTokens": 3, "repeatPenalty": 2}
        dry = DRY | {"dryRepeatPenaltyLastTokens": 6}
        return sampler_for(tiny(), temperature=2, seed=1, grammarEvaluationState=state, **penalties, **dry)

    steady, hesitant = make(), make()
    for _ in range(40):
        hesitant._sample_row(row_of(LOGITS[::-1]))
        hesitant._undo_sample()
        assert hesitant._sample_row(row_of(LOGITS), True) == steady._sample_row(row_of(LOGITS), True)


async def test_sample_token_reports_the_softmax_of_the_models_logits():
    async with llamaaddon.AddonContext(tiny(), contextSize=64) as context:
        index = await feed(context, list(b"hello"))
        expected = softmax(context.getLogits(index))
        sampler = sampler_for(tiny())
        token, pairs, confidence = await context.sampleToken(index, sampler, True, True)
        assert await context.sampleToken(index, sampler, False) == (token, None, None)
    assert pairs[0::2] == np.argsort(-expected).tolist()
    assert pairs[1::2] == pytest.approx(np.sort(expected)[::-1], rel=1e-5)
    assert (token, confidence) == (expected.argmax(), pytest.approx(expected.max(), rel=1e-5))

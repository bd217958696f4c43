"""The fast paths against llama.cpp's own sampler chain and grammar mask, on random rows and configs."""

from pathlib import Path

import numpy as np
import pytest
from addon.sampling.small_models import TINY_SIZE, distribution, sampler_for, softmax, tiny, tiny_path
from hypothesis import given, settings
from hypothesis import strategies as st

import llamaaddon
from addon.sampling import llama_chain

JSON = (Path(__file__).parents[3] / "examples/json.gbnf").read_text("utf-8")
GRAMMARS = [
    JSON,
    'root ::= "yes" | "no" | "maybe " [0-9]{1,3}',
    'root ::= ([a-z]+ " "?)+ "."',
    'root ::= [^é\\n]{2,6} "é" [^a-z]',
    'root ::= ("日本" | [α-ω] | "😀" | " ")+',
    'root ::= "-"{20,40} "\\n" " "{17,30} "internationalization"',
    'root ::= <[97]> [a-c]* !<[98]> ("x" | <[120]> "y")',
    "root ::= .*",
]
SHAPES = ("normal", "peaked", "flat", "ties", "holes", "few", "rising")
FAVOURITES = b"abcx"  # pushed up in every row, so that the histories repeat


def random_row(random, shape, size):
    row = random.normal(0, {"peaked": 6, "flat": 0}.get(shape, 2), size)
    if shape != "flat":
        row[list(FAVOURITES)] += 8
    if shape == "ties":
        row = np.round(row)
    elif shape == "rising":
        row.sort()
    elif shape in ("holes", "few"):
        row[random.random(size) > (0.5 if shape == "holes" else 4 / size)] = -np.inf
    return row.astype(np.float32)


def maybe(**keys):
    return st.just({}) | st.fixed_dictionaries(keys)


def between(low, high):
    """Values that no sum of a few equal probabilities lands on."""
    return st.integers(0, 996).map(lambda step: low + (high - low) * (step + 0.318) / 997)


TOKENS = st.sampled_from(FAVOURITES) | st.integers(0, TINY_SIZE - 1)
BIASES = st.dictionaries(TOKENS, between(-5, 5) | st.just(-np.inf), max_size=4)
CONFIGS = st.tuples(
    st.fixed_dictionaries(
        {"temperature": between(0.1, 3) | st.just(1) | st.just(0), "seed": st.integers(0, 999)}
    ),
    maybe(topK=st.sampled_from([40, 1, 2, 5, 200, 3000, 10**6])),
    maybe(topP=between(0, 1) | st.sampled_from([0.951, 0])),
    maybe(minP=between(0, 0.3) | st.just(1)),
    maybe(xtcProbability=st.just(1), xtcThreshold=between(0.01, 0.6)),
    BIASES.map(lambda biases: {"tokenBiasKeys": [*biases], "tokenBiasValues": [*biases.values()]}),
    maybe(
        repeatPenaltyTokens=st.lists(TOKENS, max_size=10),
        repeatPenaltyMaxTokens=st.integers(1, 12),
        repeatPenalty=between(0.5, 2) | st.just(1),
        repeatPenaltyFrequencyPenalty=between(-1, 1),
        repeatPenaltyPresencePenalty=between(-1, 1),
    ),
    maybe(
        dryRepeatPenaltyStrength=between(0.1, 2),
        dryRepeatPenaltyBase=between(1, 2),
        dryRepeatPenaltyAllowedLength=st.integers(0, 2),
        dryRepeatPenaltyLastTokens=st.integers(1, 12),
        dryRepeatPenaltySequenceBreakers=st.lists(st.sampled_from(["x", "bc"]), max_size=1),
    ),
).map(lambda parts: {key: value for part in parts for key, value in part.items()})


def finite(entries):
    return np.sort(entries["logit"][entries["logit"] > -np.inf])[::-1]


def assert_same_candidates(config, row, probabilities, kept):
    """`row` has been through llama.cpp's first stages. Ties are interchangeable, so logits are compared."""
    greedy = config["temperature"] == 0
    top_k, top_p, min_p = (
        (0, 1, 0) if greedy else (config.get("topK", 0), config.get("topP", 1), config.get("minP", 0))
    )
    # llama.cpp sums probabilities in single precision, so its cut is only this exact.
    slack = 0 if top_p == 1 else 1e-5 + 2e-8 * len(row)
    fewest, most = (
        len(finite(llama_chain.run(llama_chain.truncators(top_k, top_p + shift, min_p), row)))
        for shift in (-slack, slack)
    )
    rest = [llama_chain.Stage("xtc", 1, config["xtcThreshold"], 0, 0)] if "xtcThreshold" in config else []
    options = [
        finite(llama_chain.run([llama_chain.Stage("top_k", count), *rest], row))
        for count in range(max(fewest, len(kept)), min(most, len(kept) + 100 * len(rest)) + 1)
    ]
    ours = np.sort(row[kept])[::-1]
    assert any(np.array_equal(ours, theirs) for theirs in options)
    expected = softmax(row[kept] / (1 if greedy else config["temperature"]))
    np.testing.assert_allclose(probabilities, expected, rtol=1e-3, atol=1e-9)


def follow_the_chain(model, path, config, grammar, shape, steps):
    size = model.getVocabularySize()
    stages = llama_chain.adjusters(path, size, config)
    states = [None, None]
    if grammar:
        stages.append(llama_chain.grammar(path, grammar))
        states = [
            llamaaddon.AddonGrammarEvaluationState(model, llamaaddon.AddonGrammar(grammar)) for _ in states
        ]
    asking, silent = (sampler_for(model, **config, grammarEvaluationState=state) for state in states)
    random = np.random.default_rng(config["seed"])
    for _ in range(steps):
        logits = random_row(random, shape, size)
        logits.flags.writeable = False
        row = llama_chain.adjusted(stages, logits)
        token, pairs, _ = asking._sample_row(logits, True)
        assert silent._sample_row(logits) == token
        if row.max() == -np.inf:
            assert token == -1
            continue
        listed, probabilities = np.array(pairs[0::2]), np.array(pairs[1::2])
        possible = row[listed] > -np.inf
        assert not probabilities[~possible].any()
        assert (np.diff(probabilities) <= 0).all()
        assert len(np.unique(listed)) == len(listed)
        assert_same_candidates(config, row, probabilities[possible], listed[possible])
        assert token in listed[possible]
        assert config["temperature"] > 0 or row[token] == row[listed].max()
        for stage in stages:
            stage.accept(token)


@settings(max_examples=300)
@given(CONFIGS, st.none() | st.sampled_from(GRAMMARS), st.sampled_from(SHAPES))
def test_a_small_vocabulary_gets_llama_cpps_candidates_and_probabilities(config, grammar, shape):
    follow_the_chain(tiny(), tiny_path(), config, grammar, shape, steps=10)


@settings(max_examples=30)
@given(CONFIGS, st.none() | st.sampled_from(GRAMMARS), st.sampled_from(SHAPES))
def test_a_real_vocabulary_gets_llama_cpps_candidates_and_probabilities(
    model, f16_path, config, grammar, shape
):
    follow_the_chain(model, f16_path, config, grammar, shape, steps=2)


@pytest.mark.parametrize(("tail", "kept"), [(-20, 1), (-9, 2), (-6, 18), (-4, 25)])
def test_allowed_tokens_far_down_the_row_count_towards_top_p(model, f16_path, tail, kept):
    grammar, config = "root ::= [a-z]", {"temperature": 1, "topK": 40, "topP": 0.98}
    letters = [model.tokenize(letter)[0] for letter in "abcdefghijklmnopqrstuvwxyz"]
    logits = np.full(model.getVocabularySize(), tail, np.float32)
    logits[letters] = [0, -3.9, *[tail - 0.001] * 24]  # behind every token that the grammar refuses
    state = llamaaddon.AddonGrammarEvaluationState(model, llamaaddon.AddonGrammar(grammar))
    _, probabilities = distribution(sampler_for(model, **config, grammarEvaluationState=state), logits)
    stages = [llama_chain.grammar(f16_path, grammar), *llama_chain.truncators(40, 0.98, 0)]
    assert np.count_nonzero(probabilities) == len(finite(llama_chain.run(stages, logits))) == kept


@pytest.mark.parametrize("grammar", GRAMMARS, ids=range(len(GRAMMARS)))
def test_the_pruned_mask_is_llama_cpps_mask_along_a_random_text(model, f16_path, grammar):
    state = llamaaddon.AddonGrammarEvaluationState(model, llamaaddon.AddonGrammar(grammar))
    sampler = sampler_for(model, temperature=1, seed=3, grammarEvaluationState=state)
    theirs = llama_chain.grammar(f16_path, grammar)
    flat = np.zeros(model.getVocabularySize(), np.float32)
    for _ in range(6):
        expected = llama_chain.adjusted([theirs], flat) == 0
        for token in [*np.flatnonzero(expected)[-50:], *np.flatnonzero(~expected)[-50:]]:
            assert sampler.canBeNextTokenForGrammarEvaluationState(state, token) == expected[token]
        token, probabilities = distribution(sampler, flat)
        assert np.array_equal(probabilities > 0, expected)
        theirs.accept(token)


@pytest.mark.parametrize("grammar", [None, "root ::= [a-m]*", "root ::= [^x]*"])
@pytest.mark.parametrize(
    "cut",
    [{}, {"topK": 6}, {"topP": 0.9}, {"minP": 0.03}, {"xtcProbability": 0.3, "xtcThreshold": 0.05}],
    ids=str,
)
def test_draws_follow_the_chains_probabilities(grammar, cut):
    logits = np.full(TINY_SIZE, -np.inf, np.float32)
    logits[ord("a") : ord("z") + 1] = np.random.default_rng(1).normal(0, 1.5, 26)
    stages = [llama_chain.grammar(tiny_path(), grammar)] if grammar else []
    stages += llama_chain.truncators(cut.get("topK", 0), cut.get("topP", 1), cut.get("minP", 0))
    expected = np.zeros(TINY_SIZE)
    excluding = cut.get("xtcProbability", 0)
    for share, xtc in ((1 - excluding, []), (excluding, [llama_chain.Stage("xtc", 1, 0.05, 0, 0)])):
        entries = llama_chain.run([*stages, *xtc, llama_chain.Stage("temp", 1.3)], logits)
        expected[entries["id"]] += share * softmax(entries["logit"])

    state = grammar and llamaaddon.AddonGrammarEvaluationState(tiny(), llamaaddon.AddonGrammar(grammar))
    sampler = sampler_for(tiny(), temperature=1.3, seed=5, grammarEvaluationState=state, **cut)
    count = 4000
    drawn = np.bincount([sampler._sample_row(logits) for _ in range(count)], minlength=TINY_SIZE)
    assert (abs(drawn - count * expected) <= 4.5 * np.sqrt(count * expected * (1 - expected))).all()

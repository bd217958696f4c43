"""Positions in every kind of grammar: the static checks, copies, end tokens, and the bound on ambiguity."""

import numpy as np
import pytest
from addon.sampling.small_models import TINY_SIZE, distribution, sampler_for, tiny
from models.tiny_llama import END, T12, TOOL
from support import run_python

from llamaaddon import AddonGrammar, AddonGrammarEvaluationState, AddonSampler, GrammarError

allows = AddonSampler.canBeNextTokenForGrammarEvaluationState
accept = AddonSampler.acceptGrammarEvaluationStateToken

ONE_TO_TWELVE = {
    "gbnf": lambda: AddonGrammar('root ::= [1-9] | "1" [0-2]'),
    "regex": lambda: AddonGrammar.fromRegex("[1-9]|1[0-2]"),
    "schema": lambda: AddonGrammar.fromJsonSchema({"type": "integer", "minimum": 1, "maximum": 12}),
}


@pytest.fixture(params=ONE_TO_TWELVE)
def grammar(request):
    return ONE_TO_TWELVE[request.param]()


def allowed(state, size=TINY_SIZE):
    return {token for token in range(size) if allows(state, token)}


def ends_of(model):
    return {token for token in range(model.getVocabularySize()) if model.isEogToken(token)}


def test_only_a_whole_text_is_compatible(grammar):
    texts = ["", "0", "1", "9", "12", "13", "1 ", "1\0", "１"]
    assert [text for text in texts if grammar.isTextCompatible(text)] == ["1", "9", "12"]


def test_a_copy_moves_independently(grammar):
    state = AddonGrammarEvaluationState(tiny(), grammar)
    accept(state, ord("1"))
    copy = AddonGrammarEvaluationState(state)
    accept(state, ord("2"))
    assert allowed(state) == ends_of(tiny())
    assert allowed(copy) == {*b"012"} | ends_of(tiny())
    assert allowed(AddonGrammarEvaluationState(tiny(), grammar)) == {*b"123456789", T12}


@pytest.mark.parametrize("token", [ord("0"), END, TOOL, 0, 0xFF, TINY_SIZE - 1])
def test_a_refused_token_leaves_the_state_usable(grammar, token):
    state = AddonGrammarEvaluationState(tiny(), grammar)
    with pytest.raises(GrammarError, match=f"does not allow token {token} "):
        accept(state, token)
    assert sampler_for(tiny(), grammarEvaluationState=state)._sample_row(np.zeros(TINY_SIZE, "f")) == ord("1")


def test_every_end_token_is_allowed_exactly_when_the_text_can_end(model, grammar):
    ends = ends_of(model)
    assert len(ends) > 1
    state = AddonGrammarEvaluationState(model, grammar)
    flat = np.zeros(model.getVocabularySize(), np.float32)
    [one], [two] = model.tokenize("1"), model.tokenize("2")
    for token, can_end in [(None, False), (one, True), (max(ends), True), (two, True), (min(ends), True)]:
        if token is not None:
            accept(state, token)
        sampler = sampler_for(model, temperature=1, grammarEvaluationState=AddonGrammarEvaluationState(state))
        probabilities = distribution(sampler, flat)[1]
        assert {(allows(state, end), probabilities[end] > 0) for end in ends} == {(can_end, can_end)}
    assert set(np.flatnonzero(probabilities)) == ends


@pytest.mark.parametrize("text", [b"", b"1", b"12"])
def test_a_sample_that_is_taken_back_leaves_the_position(grammar, text):
    state = AddonGrammarEvaluationState(tiny(), grammar)
    for token in text:
        accept(state, token)
    before = allowed(state)
    sampler = sampler_for(tiny(), temperature=1, seed=0, grammarEvaluationState=state)
    random = np.random.default_rng(0)
    for _ in range(10):
        assert sampler._sample_row(random.normal(0, 5, TINY_SIZE).astype("f")) in before
        sampler._undo_sample()
        assert allowed(state) == before


def test_a_grammar_can_name_tokens():
    grammar = AddonGrammar("root ::= <tool> (<[97,98]> | <[97,99]> | <[97-100]> | <[97,120]>) [0-1]")
    state = AddonGrammarEvaluationState(tiny(), grammar)
    for token, following in [(TOOL, b"abcdx"), (ord("a"), b"01")]:
        accept(state, token)
        assert allowed(state) == set(following)
    with pytest.raises(GrammarError, match="needs a model"):
        grammar.isTextCompatible("<tool>a0")
    with pytest.raises(GrammarError, match="<think>, which is not one token"):
        AddonGrammarEvaluationState(tiny(), AddonGrammar("root ::= <think>"))


@pytest.mark.slow
def test_an_exponentially_ambiguous_grammar_is_stopped_everywhere(f16_path):
    result = run_python(
        """
        import asyncio, sys
        import numpy as np
        from llamaaddon import *

        model = AddonModel(sys.argv[1], vocabOnly=True)
        asyncio.run(model.init())
        grammar = AddonGrammar('root ::= "-" root "a" | "-" root "b" | "."')
        [dash], [dashes] = model.tokenize("-"), model.tokenize("-" * 32)
        row = np.zeros(model.getVocabularySize(), np.float32)
        row[dash] = 50

        def start():
            return AddonGrammarEvaluationState(model, grammar)

        def accept():
            state = start()
            for _ in range(40):
                AddonSampler.acceptGrammarEvaluationStateToken(state, dash)

        def sample():
            sampler = AddonSampler(model)
            sampler.applyConfig(grammarEvaluationState=start())
            for _ in range(40):
                sampler._sample_row(row)

        for attempt in (
            lambda: grammar.isTextCompatible("-" * 40),
            lambda: AddonSampler.canBeNextTokenForGrammarEvaluationState(start(), dashes),
            accept,
            sample,
        ):
            try:
                attempt()
            except GrammarError as error:
                print("too ambiguous" in str(error))
        print(grammar.isTextCompatible("--.ab"))

        # Each of 2**31 readings fails only at the token's last character.
        grammar = AddonGrammar('root ::= ("-" | [-+]){31} "."')
        print(not AddonSampler.canBeNextTokenForGrammarEvaluationState(start(), dashes))
        """,
        f16_path,
    )
    assert (result.returncode, result.stdout.split(), result.stderr) == (0, ["True"] * 6, "")

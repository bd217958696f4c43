"""Careless calls on models, samplers, grammars and adapters. After each, the kit must still work."""

import math

import pytest
from models.tiny_llama import END
from pytest import raises
from safety.isolation import isolated
from safety.kit import (
    PROMPT,
    VOCABULARY,
    assert_close,
    expected_logits,
    load,
    logits_after,
    open_context,
    started,
)
from support import feed

import llamaaddon
from llamaaddon import (
    AddonContext,
    AddonGrammar,
    AddonGrammarEvaluationState,
    AddonModel,
    AddonModelLora,
    AddonSampler,
    DisposedError,
    GrammarError,
    ModelLoadError,
)

accept = AddonSampler.acceptGrammarEvaluationStateToken
allows = AddonSampler.canBeNextTokenForGrammarEvaluationState
LAST = VOCABULARY - 1


@isolated
async def test_a_missing_model_can_be_loaded_once_it_exists(files, tmp_path):
    model = AddonModel(tmp_path / "absent.gguf")
    with raises(FileNotFoundError, match=r"absent\.gguf"):
        await model.init()
    (tmp_path / "absent.gguf").write_bytes(files.llama.read_bytes())
    assert await model.init()


@isolated
async def test_a_model_that_is_not_gguf(kit):
    (kit.folder / "notes.gguf").write_text("some notes")
    with raises(ModelLoadError, match=r"notes\.gguf is not a GGUF file.*some"):
        await load(kit.folder / "notes.gguf")


@pytest.mark.parametrize("length", [100, -100])
@isolated
async def test_a_model_truncated_in_its_header_or_tensors(kit, length):
    (kit.folder / "cut.gguf").write_bytes(kit.files.llama.read_bytes()[:length])
    with raises(ModelLoadError, match=r"cut\.gguf is truncated"):
        await load(kit.folder / "cut.gguf")


@isolated
async def test_nul_in_the_model_path(files):
    with raises(ValueError, match=r"modelPath.*NUL.*\\x00more"):
        AddonModel(f"{files.llama}\0more")


@isolated
async def test_an_override_string_that_is_too_long(files):
    with raises(ValueError, match=r"general\.name must be at most 127 bytes.*xxx"):
        AddonModel(files.llama, overridesList=[("general.name", "x" * 128)])


@isolated
async def test_tokenizing_before_init(files):
    model = AddonModel(files.llama)
    with raises(RuntimeError, match=r"AddonModel is not initialised.*init\(\)"):
        model.tokenize("Hello", False)
    await model.init()
    assert model.tokenize("Hello", False).tolist() == PROMPT


@isolated
async def test_a_sampler_on_a_model_that_is_not_loaded(files):
    with raises(RuntimeError, match="AddonModel is not initialised"):
        AddonSampler(AddonModel(files.llama))


@isolated
async def test_a_context_on_a_model_that_failed_to_load(tmp_path):
    model = AddonModel(tmp_path / "absent.gguf")
    with raises(FileNotFoundError):
        await model.init()
    with raises(RuntimeError, match="AddonModel is not initialised"):
        await AddonContext(model).init()


@isolated
async def test_tokenizing_after_disposing_twice(files):
    model = await load(files.llama)
    await model.dispose()
    await model.dispose()
    with raises(DisposedError, match="AddonModel"):
        model.tokenize("Hello", False)


@isolated
async def test_disposing_of_a_model_while_it_loads(kit):
    model = AddonModel(kit.files.llama)
    loading = await started(model.init())
    await model.dispose()
    with raises(DisposedError, match="AddonModel"):
        await loading


@isolated
async def test_a_context_on_a_vocabulary(files):
    model = await load(files.llama, vocabOnly=True)
    with raises(ValueError, match="vocabOnly"):
        await open_context(model)
    assert model.tokenize("Hello", False).tolist() == PROMPT


@pytest.mark.parametrize("token", [-1, VOCABULARY, 999999])
@pytest.mark.parametrize("method", ["detokenize", "getTokenString", "getTokenAttributes", "getTokenBytes"])
@isolated
async def test_a_token_outside_the_vocabulary(kit, method, token):
    with raises(ValueError, match=f"between 0 and {LAST}, not {token}"):
        getattr(kit.model, method)([token] if method == "detokenize" else token)


@isolated
async def test_a_token_outside_the_vocabulary_does_not_end_generation(kit):
    assert [kit.model.isEogToken(token) for token in (999999, -1, 2**32 + END, END)] == [0, 0, 0, 1]


@isolated
async def test_a_lone_surrogate_in_text(kit):
    with raises(UnicodeEncodeError, match="ud800"):
        kit.model.tokenize("a\ud800b", False)


@isolated
async def test_nul_in_text_survives(kit):
    assert kit.model.tokenize("a\0c", False).tolist() == [97, 0, 99]
    assert kit.model.detokenize([97, 0, 99]) == "a\0c"


@isolated
async def test_detokenizing_part_of_a_character(kit):
    assert kit.model.detokenize([0xE7, 0x8C]) == "\ufffd"
    assert kit.model.detokenizeBytes([0xE7, 0x8C]) == "猫".encode()[:2]


@isolated
async def test_tokenizing_a_very_long_word(kit):
    assert kit.model.tokenize("a" * 300_000, False).tolist() == [97] * 300_000


@isolated
async def test_sampling_without_a_config_is_greedy(kit):
    index = await feed(kit.context, PROMPT)
    assert await kit.context.sampleToken(index, kit.sampler) == expected_logits(PROMPT).argmax()


@isolated
async def test_a_disposed_sampler(kit):
    sampler = AddonSampler(kit.model)
    sampler.dispose()
    with raises(DisposedError, match="AddonSampler"):
        await kit.context.sampleToken(-1, sampler)
    with raises(DisposedError, match="AddonSampler"):
        sampler.applyConfig(temperature=1)


@isolated
async def test_a_model_in_place_of_the_sampler(kit):
    with raises(TypeError, match="must be an AddonSampler, not AddonModel"):
        await kit.context.sampleToken(-1, kit.model)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"temperature": math.nan}, "temperature must be.*not nan"),
        ({"topP": 7}, "topP must be.*between 0 and 1, not 7"),
        ({"minP": -1}, "minP must be.*between 0 and 1, not -1"),
        ({"repeatPenalty": 0, "repeatPenaltyTokens": [1]}, "repeatPenalty must be.*not 0"),
        ({"repeatPenaltyTokens": [999999]}, f"repeatPenaltyTokens must be between 0 and {LAST}, not 999999"),
        ({"tokenBiasKeys": [999999], "tokenBiasValues": [1]}, "tokenBiasKeys must be.*not 999999"),
        ({"tokenBiasKeys": [1, 2], "tokenBiasValues": [1]}, "equally long, not 2 and 1"),
    ],
)
@isolated
async def test_a_bad_config_leaves_the_previous_one(kit, config, message):
    kit.sampler.applyConfig(tokenBiasKeys=[7], tokenBiasValues=[100])
    with raises(ValueError, match=message):
        kit.sampler.applyConfig(config)
    assert await kit.context.sampleToken(-1, kit.sampler) == 7


@isolated
async def test_a_negative_top_k_is_off(kit):
    kit.sampler.applyConfig(temperature=1, topK=-5)
    _, probabilities, _ = await kit.context.sampleToken(-1, kit.sampler, True)
    assert sorted(probabilities[::2]) == list(range(VOCABULARY))


@pytest.mark.parametrize("temperature", [0, 1])
@isolated
async def test_banning_every_token_selects_none(kit, temperature):
    bans = {"tokenBiasKeys": range(VOCABULARY), "tokenBiasValues": [-math.inf] * VOCABULARY}
    kit.sampler.applyConfig(bans, temperature=temperature)
    assert await kit.context.sampleToken(-1, kit.sampler) == -1


BAD_GRAMMARS = {
    "left recursion": ('root ::= root "a" | "a"', "(?i)left.recurs"),
    "undefined rule": ("root ::= absent", "absent"),
    "empty": ("", "empty|no rule"),
    "no root": ('other ::= "a"', "root"),
    "huge repetition": ('root ::= "a"{100000000}', "100000000|repetition"),
    "nested repetitions": ('root ::= ((("a"{0,1000}){0,1000}){0,1000}){0,1000}', "repetition|expand"),
    "deep parentheses": ("root ::= " + "(" * 100_000 + '"a"' + ")" * 100_000, "nest|deep"),
    "NUL": ('root ::= "a"\0 "b"', "NUL"),
}


@pytest.mark.parametrize("name", BAD_GRAMMARS)
@isolated
async def test_a_bad_grammar(name):
    grammar, message = BAD_GRAMMARS[name]
    with raises(GrammarError, match=message):
        AddonGrammar(grammar)


@isolated
async def test_an_exponentially_ambiguous_grammar_is_stopped():
    grammar = AddonGrammar('root ::= x\nx ::= "a" x "b" | "a" x "c" | "a" x "d" | ""')
    with raises(GrammarError, match="ambiguous"):
        grammar.isTextCompatible("a" * 40)
    assert grammar.isTextCompatible("aacd")


def grammar_state(model):
    return AddonGrammarEvaluationState(model, AddonGrammar('root ::= "xy"'))


@pytest.mark.parametrize(
    ("token", "error", "message"),
    [
        (ord("z"), GrammarError, "122.*'z'"),
        (END, GrammarError, "end of the text"),
        (999999, ValueError, "999999"),
    ],
)
@isolated
async def test_a_refused_token_leaves_the_grammar_state_ready_to_sample(kit, token, error, message):
    state = grammar_state(kit.model)
    with raises(error, match=message):
        accept(state, token)
    kit.sampler.applyConfig(grammarEvaluationState=state)
    assert [await kit.context.sampleToken(-1, kit.sampler) for _ in "xy"] == list(b"xy")
    assert allows(state, END)


@isolated
async def test_a_grammar_state_after_its_model_is_disposed_of(files):
    model = await load(files.llama)
    state = grammar_state(model)
    await model.dispose()
    for call in (allows, accept):
        with raises(DisposedError, match="AddonGrammarEvaluationState"):
            call(state, ord("x"))


@isolated
async def test_an_adapter_that_is_not_gguf(kit):
    (kit.folder / "notes.gguf").write_text("some notes")
    with raises(ModelLoadError, match=r"notes\.gguf is not a GGUF file"):
        await kit.lora(kit.folder / "notes.gguf")


@isolated
async def test_applying_an_adapter_that_is_not_loaded(kit):
    lora = AddonModelLora(kit.model, kit.files.lora)
    with raises(ValueError, match=r"lora\.gguf is not loaded.*loadLora"):
        kit.context.setLoras([lora], [1])
    await kit.model.loadLora(lora)
    kit.context.setLoras([lora], [1])


@isolated
async def test_decoding_after_disposing_of_an_active_adapter(kit):
    lora = await kit.lora()
    kit.context.setLoras([lora], [1])
    await lora.dispose()
    assert_close(await logits_after(kit.context, PROMPT), expected_logits(PROMPT))


@isolated
async def test_an_unknown_numa_strategy(kit):
    with raises(ValueError, match=r"distribute.*not 'foo'"):
        llamaaddon.setNuma("foo")

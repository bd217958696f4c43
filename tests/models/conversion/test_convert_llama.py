"""Llama conversions, against a NumPy forward pass and against answers recorded for SmolLM2."""

import codecs
import json
from pathlib import Path

import numpy as np
import pytest
from models import tiny_llama
from models.evaluation import logits, metadata
from models.tiny_llama import AB, BYTE_LEVEL, END, HALT, START, T123, T1234, TOOL

import llamaaddon
from llamaaddon.errors import ModelLoadError
from llamaaddon.models import DEFAULT_MODEL, convert_model, resolve_model

TOKENS = list(range(40, 220, 5))
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
BPE = tiny_llama.tokenizer()["model"]


@pytest.fixture
def convert(tmp_path):
    def convert(type="f32", **changes):
        return convert_model(
            tiny_llama.write_folder(tmp_path / "tiny", **changes), tmp_path / "out.gguf", type
        )

    return convert


def sequence(*steps):
    return {"type": "Sequence", "pretokenizers": steps}


def split(pattern):
    step = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    return sequence(step, BYTE_LEVEL | {"use_regex": False})


async def test_smollm2_gives_the_recorded_answers():
    reference = json.loads((Path(__file__).parents[2] / "data/addon-results.json").read_bytes())
    path = resolve_model(f"{DEFAULT_MODEL}:F16")
    async with llamaaddon.AddonModel(path, gpuLayers=0) as model:
        assert {name: getattr(model, name)() for name in reference["getters"]} == reference["getters"]
        for case in reference["tokenize"]:
            assert list(model.tokenize(case["text"], case["special"])) == case["tokens"]
        generation = reference["generations"][0]
        prompt = model.tokenize(generation["prompt"], False)
    weights = np.exp((await logits(path, prompt))[-1].astype(np.float64))
    for token, probability in generation["steps"][0]["top"]:
        assert weights[token] / weights.sum() == pytest.approx(probability, abs=0.01)


@pytest.mark.parametrize(
    ("config", "scaling"),
    [
        ({}, None),
        ({"rope_scaling": {"type": "linear", "factor": 4.0}}, {"factor": 4.0}),
        ({"rope_scaling": LLAMA3_ROPE}, LLAMA3_ROPE),
        ({"rope_theta": None, "rope_parameters": LLAMA3_ROPE | {"rope_theta": 1000.0}}, LLAMA3_ROPE),
    ],
)
async def test_logits_match_numpy_for_each_rope_scaling(convert, config, scaling):
    expected = tiny_llama.forward(tiny_llama.weights(), TOKENS, scaling)
    np.testing.assert_allclose(await logits(convert(config=config), TOKENS), expected, atol=0.02)


async def test_logits_match_numpy_for_bf16_shards_with_biases_and_a_tied_head(convert):
    tensors = tiny_llama.weights(biases=True)
    del tensors["lm_head.weight"]
    path = convert(config={"tie_word_embeddings": True}, tensors=tensors, dtype="BF16", shards=3)
    np.testing.assert_allclose(await logits(path, TOKENS), tiny_llama.forward(tensors, TOKENS), atol=0.02)


@pytest.mark.parametrize(
    ("pre_tokenizer", "ignore_merges", "expected"),
    [
        (BYTE_LEVEL, False, [*b"ab", T1234]),
        (sequence({"type": "Digits", "individual_digits": True}, BYTE_LEVEL), False, [*b"ab1234"]),
        (split(LLAMA3_WORDS), True, [AB, T123, *b"4"]),
        (split(LLAMA3_WORDS), False, [*b"ab", T123, *b"4"]),
        (split(LLAMA3_WORDS.replace("{1,3}", "")), False, [*b"ab1234"]),
    ],
)
async def test_each_pre_tokenizer_splits_as_it_says(convert, pre_tokenizer, ignore_merges, expected):
    changes = {"pre_tokenizer": pre_tokenizer, "model": BPE | {"ignore_merges": ignore_merges}}
    async with llamaaddon.AddonModel(convert(tokenizer_changes=changes), vocabOnly=True) as model:
        assert list(model.tokenize("ab1234", False)) == expected
        assert model.detokenize(model.tokenize("é , it 's .", False)) == "é , it 's ."
        assert not model.shouldPrependBosToken()


async def test_special_tokens_keep_their_roles(convert):
    template = {
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": "<start>"}}, {"Sequence": {"id": "A"}}],
        "special_tokens": {"<start>": {"ids": [START]}},
    }
    path = convert(
        tokenizer_changes={"post_processor": {"type": "Sequence", "processors": [BYTE_LEVEL, template]}},
        files={"generation_config.json": {"eos_token_id": [HALT, END]}},
    )
    async with llamaaddon.AddonModel(path, vocabOnly=True) as model:
        assert (model.tokenBos(), model.tokenEos(), model.shouldPrependBosToken()) == (START, END, True)
        assert [token for token in range(272) if model.isEogToken(token)] == [END, HALT]
        assert list(model.tokenize("<tool><end>", True)) == [TOOL, END]
        assert list(model.tokenize("<tool><end>", False)) == [TOOL, *b"<end>"]


def test_the_chat_template_and_sampling_defaults_are_stored(convert, tmp_path):
    sampling = {"temperature": 0.5, "top_k": 20, "top_p": 0.75, "min_p": 0.125, "repetition_penalty": 1.25}
    files = {
        "generation_config.json": sampling,
        "tokenizer_config.json": {"chat_template": "old", "eos_token": "<end>"},
    }
    stored = metadata(convert(files=files))
    assert stored["tokenizer.chat_template"] == "old"
    assert {key.removeprefix("general.sampling."): stored[key] for key in stored if ".sampling." in key} == {
        "temp": 0.5,
        "top_k": 20,
        "top_p": 0.75,
        "min_p": 0.125,
        "penalty_repeat": 1.25,
    }

    (tmp_path / "tiny/chat_template.jinja").write_bytes(codecs.BOM_UTF8 + b"new\r\nline")
    stored = metadata(convert(files=files | {"generation_config.json": {"do_sample": False}}))
    assert (stored["tokenizer.chat_template"], stored["general.sampling.temp"]) == ("new\nline", 0)


def test_byte_order_marks_and_crlf_change_nothing(convert, tmp_path):
    plain = convert(shards=2).read_bytes()
    for path in (tmp_path / "tiny").glob("*.json"):
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    assert convert_model(tmp_path / "tiny", tmp_path / "again.gguf", "f32").read_bytes() == plain


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"config": {"architectures": ["OPTForCausalLM"]}}, "architecture 'OPTForCausalLM'"),
        ({"config": {"rope_scaling": {"rope_type": "dynamic", "factor": 2}}}, "RoPE scaling 'dynamic'"),
        ({"config": {"hidden_act": "relu"}}, "activation 'relu'"),
        ({"tokenizer_changes": {"model": BPE | {"byte_fallback": True}}}, "SentencePiece"),
        ({"tokenizer_changes": {"model": {"type": "WordLevel"}}}, "tokenizer 'WordLevel'"),
        ({"tokenizer_changes": {"normalizer": {"type": "NFKC"}}}, "normalizer NFKC"),
        ({"tensors": tiny_llama.weights() | {"model.q_norm": np.ones(2, np.float32)}}, "tensor model.q_norm"),
        ({"dtype": "I32"}, "data type I32"),
    ],
)
def test_what_has_no_exact_conversion_is_refused_by_name(convert, changes, name):
    with pytest.raises(ModelLoadError, match=f"{name}.* is not supported; use a published GGUF"):
        convert(**changes)


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"config": {"architectures": ["Qwen3MoeForCausalLM"]}}, "architecture 'Qwen3MoeForCausalLM'"),
        ({"config": {"rope_scaling": {"rope_type": "yarn", "factor": 2}}}, "RoPE scaling 'yarn'"),
        ({"config": {"quantization_config": {"quant_method": "gptq"}}}, "quantization 'gptq'"),
        ({"tokenizer_changes": {"pre_tokenizer": split("x+")}}, r"pre-tokenizer \[Split x\+"),
        (
            {"tokenizer_changes": {"pre_tokenizer": BYTE_LEVEL | {"add_prefix_space": True}}},
            "add_prefix_space",
        ),
    ],
)
def test_what_is_left_to_llama_cpp_asks_for_the_extra(convert, without_the_extra, changes, name):
    with pytest.raises(ModelLoadError, match=rf'{name}.* `pip install "\.\[convert\]"`'):
        convert(**changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"config": {"num_hidden_layers": 3}}, "model.layers.2.input_layernorm.weight is missing"),
        ({"config": {"intermediate_size": 32}}, r"has shape \(96, 64\), not \(32, 64\)"),
        ({"config": {"hidden_size": None}}, "lack 'hidden_size'"),
        ({"config": {"vocab_size": 100}}, "264 tokens, but vocab_size is 100"),
        ({"files": {"config.json": []}}, "malformed"),
        (
            {"tensors": tiny_llama.weights() | {"lm_head.weight": np.full((272, 64), 1e6, "f4")}},
            "too large for F16",
        ),
    ],
)
def test_an_inconsistent_folder_says_what_is_wrong(convert, changes, message):
    with pytest.raises(ModelLoadError, match=message):
        convert("f16", **changes)

"""Each family against results recorded from transformers, by `models/record_transformers.py`."""

import asyncio
import json
from pathlib import Path

import numpy as np
import pytest
from images.drawing import asking, noise
from models import families, tiny_bert, tiny_llama, vocabularies
from models.evaluation import log_softmax, logits, metadata
from models.families import QUERY, TEXTS

import llamaaddon
from llamaaddon import AddonModel, Engine, ModelLoadError, SyncEngine, resolve_model
from llamaaddon.cli import main
from llamaaddon.models import convert_model
from llamaaddon.models.conversion.bundled import jobs
from llamaaddon.models.conversion.converters import check_settings

RECORDED = json.loads((Path(__file__).parents[2] / "data/family-results.json").read_bytes())
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
GPT2 = "distilbert/distilgpt2"
TRANSLATIONS = [
    ["The cat is asleep.", "Die Katze schläft.", "El gato está dormido.", "Кошка спит.", "猫在睡觉。"],
    [
        "The train is late.",
        "Der Zug hat Verspätung.",
        "El tren llega tarde.",
        "Поезд опаздывает.",
        "火车晚点了。",
    ],
    ["I like apples.", "Ich mag Äpfel.", "Me gustan las manzanas.", "Я люблю яблоки.", "我喜欢苹果。"],
]


@pytest.fixture
def convert(tmp_path):
    return lambda name, **changes: convert_model(
        families.write_folder(tmp_path / "m", name, **changes), tmp_path / "m.gguf", "f32"
    )


@pytest.fixture(scope="module")
def multilingual():
    with SyncEngine(f"hf:{MULTILINGUAL}", gpu_layers=0) as llm:
        yield llm


async def assert_predicts(path, tokens, recorded):
    found = np.take_along_axis(log_softmax(await logits(path, tokens)), np.array(recorded["best"]), 1)
    np.testing.assert_allclose(found, recorded["log_probabilities"], atol=0.02)


def assert_tokens(model, texts, recorded):
    assert [" ".join(map(str, model.tokenize(text, True))) for text in texts] == recorded


@pytest.mark.parametrize("name", families.DECODERS)
async def test_a_decoder_predicts_as_in_transformers(convert, without_the_extra, name):
    await assert_predicts(convert(name), families.TOKENS, RECORDED[name])


@pytest.mark.parametrize("name", families.EMBEDDERS)
def test_an_embedder_has_sentence_transformers_pooling_length_and_prompts(convert, name):
    with SyncEngine(convert(name), gpu_layers=0) as llm:
        np.testing.assert_allclose(llm.embed(TEXTS, truncate=True), RECORDED[name]["default"], atol=0.002)
        np.testing.assert_allclose(llm.embed(QUERY, prompt_name="query"), RECORDED[name]["query"], atol=0.002)
        np.testing.assert_allclose(llm.embed(QUERY, prompt="query, "), RECORDED[name]["query"], atol=0.002)
        np.testing.assert_allclose(llm.embed(QUERY, prompt=""), RECORDED[name]["none"], atol=0.002)


@pytest.mark.parametrize(
    ("option", "value", "expected"), [("prompt_name", "query", "query"), ("prompt", "", "none")]
)
def test_the_asyncio_engine_and_the_command_take_prompts_too(convert, capsys, option, value, expected):
    async def embedded():
        async with Engine(path, gpu_layers=0) as llm:
            return await llm.embed(QUERY, **{option: value})

    path = convert("xlm-roberta")
    assert main(["embed", QUERY, "-m", str(path), f"--{option.replace('_', '-')}={value}"]) == 0
    for vector in json.loads(capsys.readouterr().out), asyncio.run(embedded()):
        np.testing.assert_allclose(vector, RECORDED["xlm-roberta"][expected], atol=0.002)


@pytest.mark.parametrize("name", families.RERANKERS)
def test_a_reranker_scores_as_in_transformers(convert, name):
    with SyncEngine(convert(name), gpu_layers=0) as llm:
        np.testing.assert_allclose(llm.rank(QUERY, TEXTS), RECORDED[name], atol=0.01)


async def test_a_sentencepiece_llama_tokenizes_and_predicts_as_in_transformers(tmp_path):
    path = convert_model(vocabularies.write_llama_2(tmp_path / "m"), tmp_path / "m.gguf", "f32")
    recorded = RECORDED["llama 2"]
    async with AddonModel(path, vocabOnly=True) as model:
        assert model.shouldPrependBosToken()
        assert [model.tokenBos(), *model.tokenize(vocabularies.AWKWARD[0], False)] == recorded["tokens"]
    await assert_predicts(path, recorded["tokens"], recorded)


async def test_distilgpt2_tokenizes_and_predicts_as_in_transformers():
    path = resolve_model(f"hf:{GPT2}:F32")
    await assert_predicts(path, RECORDED[GPT2]["tokens"], RECORDED[GPT2])
    async with AddonModel(path, vocabOnly=True) as model:
        assert_tokens(model, vocabularies.AWKWARD, RECORDED[GPT2]["awkward"])


@pytest.mark.slow
async def test_the_multilingual_embedder_matches_sentence_transformers(multilingual):
    recorded = RECORDED[MULTILINGUAL]
    vectors = multilingual.embed(recorded["sentences"], truncate=True)
    assert (vectors * recorded["unit_vectors"]).sum(axis=1).min() >= 0.999
    async with AddonModel(resolve_model(f"hf:{MULTILINGUAL}"), vocabOnly=True) as model:
        assert_tokens(model, vocabularies.AWKWARD, recorded["awkward"])


@pytest.mark.slow
def test_the_multilingual_embedder_puts_sentences_beside_their_translations(multilingual):
    vectors = multilingual.embed([sentence for row in TRANSLATIONS for sentence in row])
    meanings = np.repeat(np.arange(len(TRANSLATIONS)), len(TRANSLATIONS[0]))
    cosines, is_same = vectors @ vectors.T, meanings[:, None] == meanings
    assert cosines[is_same].min() > 0.8 and cosines[~is_same].max() < 0.4


@pytest.mark.slow
@pytest.mark.parametrize("form", vocabularies.FORMS)
async def test_a_real_vocabulary_gives_the_ids_of_tokenizers_and_its_text_back(tmp_path, form):
    folder = vocabularies.write_folder(tmp_path / "m", vocabularies.tokenizer(form))
    async with AddonModel(convert_model(folder, tmp_path / "m.gguf", "f32"), vocabOnly=True) as model:
        assert_tokens(model, vocabularies.texts(form), RECORDED[f"{form} tokens"])
        for text in vocabularies.AWKWARD:
            expected = text.removeprefix(" ") if form == "mistral" else text  # as in transformers
            assert model.detokenize(model.tokenize(text, False)) == expected


def test_a_wrong_choice_of_prompt_is_explained(convert):
    files = {"config_sentence_transformers.json": {"prompts": {"passage": "passage, "}}}
    with SyncEngine(convert("roberta", files=files), gpu_layers=0) as llm:
        np.testing.assert_array_equal(llm.embed("a", prompt_name="document"), llm.embed("passage, a"))
        np.testing.assert_array_equal(llm.embed("a", prompt_name="query"), llm.embed("a"))
        for options, error, message in [
            (
                {"prompt_name": "qery"},
                ValueError,
                "no prompt 'qery'; the model has 'query', 'document', 'pas",
            ),
            ({"prompt_name": "query", "prompt": ""}, ValueError, "not both"),
            ({"prompt": 1}, TypeError, "prompt must be a str"),
            ({"prompt": "\ud800"}, ValueError, "prompt is not valid Unicode"),
        ]:
            with pytest.raises(error, match=message):
                llm.embed("a", **options)


def test_naming_a_prompt_of_a_file_that_has_none_is_an_error(tmp_path):
    path = convert_model(tiny_bert.write_folder(tmp_path / "m"), tmp_path / "m.gguf", "f32")
    with SyncEngine(path, gpu_layers=0) as llm:
        np.testing.assert_array_equal(llm.embed("b", prompt="a "), llm.embed("a b"))
        with pytest.raises(ValueError, match="has no prompts: pass the text of 'query' as prompt="):
            llm.embed("a", prompt_name="query")


LISTED = {"added_tokens_decoder": {"264": {"content": "<new>", "special": False}}}


@pytest.mark.parametrize(
    ("name", "files", "text", "expected"),
    [
        ("qwen3", {"added_tokens.json": {"<new>": 264}}, "a<new>", [*b"a", 264]),
        ("qwen3", {"tokenizer_config.json": LISTED}, "a<new>", [*b"a", 264]),
        ("distilbert", {"tokenizer_config.json": {"do_lower_case": False}}, "a A", [5, 1]),
        ("distilbert", {"tokenizer_config.json": {"strip_accents": False}}, "A á", [5, 1]),
    ],
)
async def test_a_file_that_changes_the_tokenizer_is_used(convert, name, files, text, expected):
    async with AddonModel(convert(name, files=files), vocabOnly=True) as model:
        assert model.tokenize(text).tolist() == expected


def test_the_length_is_also_read_from_an_older_file_name(tmp_path):
    folder = tiny_bert.write_folder(tmp_path / "m")
    (folder / "sentence_bert_config.json").rename(folder / "sentence_distilbert_config.json")
    assert metadata(convert_model(folder, tmp_path / "m.gguf"))["llamaaddon.max_seq_length"] == 16


def test_convert_gives_the_type_that_loading_by_name_does(capsys):
    assert main(["convert", f"hf:{GPT2}"]) == main(["convert", f"hf:{GPT2}:F32"]) == 0
    paths = [resolve_model(f"hf:{GPT2}{suffix}") for suffix in ("", ":F32")]
    assert capsys.readouterr().out.split() == [*map(str, paths)] and "-F16-" in paths[0].name


@pytest.mark.parametrize(("config", "size"), [({"sliding_window": 64}, 64), ({"sliding_window": None}, 256)])
def test_mistrals_context_ends_at_its_window(convert, config, size):
    assert metadata(convert("mistral", config=config))["llama.context_length"] == size


def test_without_the_extra_gemma_3_reads_text_and_says_what_pictures_need(
    hub, tmp_path, without_the_extra, caplog
):
    folder = families.write_folder(tmp_path / "m", "gemma3 with a vision tower")
    with SyncEngine(folder, chat_template="{{ messages[0].content }}") as llm:
        assert llm.chat("a", max_tokens=1).tokens and "its projector needs an extra" in caplog.text
        with pytest.raises(ModelLoadError, match="its projector needs an extra"):
            llm.chat(asking(noise(9, 9)))
        assert not llm.describe().reads_images


def test_gemma_3_converts_in_a_build_without_llama_cpps_converters(hub, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(llamaaddon._addon.__spec__, "origin", str(tmp_path / "_addon.so"))
    jobs.architectures.cache_clear()
    folder = families.write_folder(tmp_path / "m", "gemma3 with a vision tower")
    assert resolve_model(folder).read_bytes() == convert_model(folder, tmp_path / "m.gguf").read_bytes()
    assert "LLAMAADDON_LLAMA_PREFIX lacks" in caplog.text


def test_a_control_token_with_no_embedding_is_left_out(convert):
    tokenizer = tiny_llama.tokenizer()
    tokenizer["added_tokens"].append(families.added_token(272, "<image_soft_token>"))
    assert (
        len(metadata(convert("gemma3", files={"tokenizer.json": tokenizer}))["tokenizer.ggml.tokens"]) == 272
    )


def test_named_chat_templates_are_kept(convert, tmp_path):
    def stored():
        listed = [{"name": name, "template": f"listed {name}"} for name in ("default", "tool_use", "rag")]
        found = metadata(convert("qwen3", files={"tokenizer_config.json": {"chat_template": listed}}))
        return [found.get(f"tokenizer.chat_template{name}") for name in ("", ".tool_use", ".rag", ".my_own")]

    assert stored() == ["listed default", "listed tool_use", "listed rag", None]
    (tmp_path / "m/additional_chat_templates").mkdir()
    for name in "chat_template", "additional_chat_templates/tool_use", "additional_chat_templates/my-own":
        (tmp_path / f"m/{name}.jinja").write_text(name[-3:])
    assert stored() == ["ate", "use", "listed rag", "own"]


def sentence_piece(**changes):
    vocabulary = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "▁a", "\n", "a\n"]
    model = {"type": "BPE", "byte_fallback": True, "merges": changes.pop("merges", [])}
    model["vocab"] = {text: index for index, text in enumerate(vocabulary)}
    return {"tokenizer.json": {"model": model, **changes}}


MODULES = [
    {"type": f"sentence_transformers.models.{kind}", "path": "1_Pooling"} for kind in ("Pooling", "Dense")
]
T5 = {"architectures": ["T5ForConditionalGeneration"]}
EXCLUDING = {"pooling_mode": "mean", "include_prompt": False}
ONE_SEPARATOR = {"type": "BertProcessing", "cls": ["<start>", 260], "sep": ["<end>", 261]}


@pytest.mark.parametrize(
    ("name", "config", "files", "reason"),
    [
        ("qwen2", {"use_sliding_window": True}, {}, "use_sliding_window True is not"),
        ("qwen2", {"head_dim": 32}, {}, "head_dim 32 is not"),
        ("qwen3", {"rope_scaling": {"type": "dynamic", "factor": 4}}, {}, "scaling 'dynamic' is not"),
        ("qwen3", {"attention_bias": True}, {}, "attention_bias True is not"),
        ("distilbert", {"architectures": ["DistilBertForSequenceClassification"]}, {}, "cation' is not"),
        (
            "qwen3 embedder",
            {"architectures": ["ModernBertModel"]},
            {"modules.json": MODULES},
            "'Dense' is not",
        ),
        ("qwen3", {"architectures": ["Qwen3Model"]}, {}, "Qwen3Model with no Pooling module is not"),
        ("qwen3 embedder", {"is_causal": False}, {}, "attention is its own"),
        ("qwen3 embedder", {}, {"modules.json": MODULES}, "module 'Dense' is not"),
        ("roberta", {}, {"modules.json": [{"type": "own.Transformer"}]}, "module 'own.Transformer' is not"),
        ("qwen3 embedder", T5, {}, "T5 with the pooling"),
        ("gemma3", {"use_bidirectional_attention": True}, {}, "use_bidirectional_attention True is not"),
        ("gemma3", {"layer_types": ["full_attention"]}, {}, "not one for each layer"),
        ("gemma3", {"query_pre_attn_scalar": 0}, {}, "query_pre_attn_scalar in config.json must be"),
        ("mistral", {}, sentence_piece(normalizer={"type": "NFKC"}), r"steps \[NFKC\] is not"),
        ("mistral", {}, sentence_piece(normalizer=vocabularies.FORMS["llama 2"][1]), "no merge of 'a' and"),
        (
            "gemma3",
            {},
            sentence_piece(normalizer=vocabularies.FORMS["gemma"][1], merges=["a \n"]),
            "line break",
        ),
        ("qwen3", {}, {"adapter_config.json": {"peft_type": "LORA"}}, "would apply its adapter_config.json"),
        ("qwen3", {}, {"embedding_config.json": {"pooling": "last_token"}}, "embedding_config.json is not"),
        ("qwen3", {"auto_map": {"AutoModelForCausalLM": "own.Model"}}, {}, r"its own \(auto_map in config"),
        ("qwen3", {}, {"tokenizer_config.json": {"auto_map": ["own.Words"]}}, "auto_map in tokenizer_config"),
        ("qwen3", {"transformers_weights": "other.safetensors"}, {}, "transformers_weights 'other"),
        ("roberta", {}, {"tokenizer_config.json": {"add_prefix_space": True}}, "add_prefix_space in"),
        ("roberta reranker", {}, {"config_sentence_transformers.json": {"default_prompt_name": "q"}}, "'q'"),
        ("roberta", {"pad_token_id": 70}, {}, "pad_token_id in config.json must be"),
        ("roberta", {}, {"1_Pooling/config.json": EXCLUDING}, "include_prompt"),
        ("roberta", {}, {"config_sentence_transformers.json": {"truncate_dim": 8}}, "truncate_dim 8 is not"),
        ("roberta", {}, {"config_sentence_transformers.json": {"default_prompt_name": "x"}}, "is 'x', which"),
        ("roberta", {}, {"config_sentence_transformers.json": {"prompts": ["x"]}}, "a text for each name"),
        ("xlm-roberta", {}, {"sentence_bert_config.json": {"do_lower_case": True}}, "do_lower_case"),
        ("distilbert", {"activation": "relu"}, {}, "activation 'relu' is not"),
        ("distilbert", {"n_heads": 5}, {}, "not a multiple"),
        (
            "roberta reranker",
            {},
            {"tokenizer.json": tiny_llama.tokenizer() | {"post_processor": ONE_SEPARATOR}},
            "layout of a pair 'cls A sep B:1 sep:1' is not",
        ),
    ],
)
def test_what_has_no_exact_conversion_is_refused_without_the_weights(tmp_path, name, config, files, reason):
    (families.write_folder(tmp_path, name, config, files) / "model.safetensors").unlink()
    with pytest.raises(ModelLoadError, match=reason):
        check_settings(tmp_path)

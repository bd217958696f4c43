"""BERT and T5 conversions, against results recorded from transformers."""

import json
from pathlib import Path

import gguf
import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from models import tiny_llama
from models.evaluation import log_softmax

import llamaaddon
from llamaaddon.errors import ModelLoadError
from llamaaddon.models import convert_model, resolve_model
from llamaaddon.models.segments import _tensors, load_segment_embeddings

REFERENCE = json.loads((Path(__file__).parents[2] / "data/transformers-results.json").read_bytes())
EMBED, RANK, TRANSLATE = REFERENCE["embed"], REFERENCE["rank"], REFERENCE["encoder_decoder"]
CLS, SEP = 101, 102

VARIED_TEXT = "Naïve  CAFÉ, unaffable 猫 ﬁ ① $3.50\n[unused1]"
# From the `tokenizers` package, without special tokens.
VARIED_TOKENS = {
    EMBED["model"]: "15743 7668 1010 14477 20961 3468 100 1984 100 1002 1017 1012 2753 1031 15171 2487 1033",
    TRANSLATE["model"]: "1823 2 162 3087 371 6759 6 73 4127 179 3 2 361 209 5583 5 1752 784 23273 536 908",
}


def resolve(case):
    return resolve_model(f"hf:{case['model']}")


@pytest.mark.parametrize("repository", VARIED_TOKENS)
async def test_varied_text_is_tokenized_as_by_transformers(repository):
    async with llamaaddon.AddonModel(resolve_model(f"hf:{repository}"), vocabOnly=True) as model:
        assert " ".join(map(str, model.tokenize(VARIED_TEXT, False))) == VARIED_TOKENS[repository]


async def embed(path, sentence):
    async with (
        llamaaddon.AddonModel(path, gpuLayers=0) as model,
        llamaaddon.AddonContext(model, contextSize=64, embeddings=True, threads=1) as context,
    ):
        tokens = [model.tokenBos(), *model.tokenize(sentence, False), model.sepToken()]
        context.initBatch(len(tokens))
        context.addToBatch(0, 0, tokens, list(range(len(tokens))))
        await context.decodeBatch()
        vector = np.array(context.getSequenceEmbedding(0))
    return vector / np.linalg.norm(vector)


async def test_embeddings_match_transformers():
    for sentence, expected in zip(EMBED["sentences"], EMBED["unit_vectors"], strict=True):
        assert await embed(resolve(EMBED), sentence) @ expected >= 0.999


async def test_reranker_logits_match_transformers_with_the_second_segment():
    segments = load_segment_embeddings(resolve(RANK))
    async with (
        llamaaddon.AddonModel(resolve(RANK), gpuLayers=0) as model,
        llamaaddon.AddonContext(model, contextSize=64, embeddings=True, ranking=True, threads=1) as context,
    ):
        query = segments.rows([CLS, *model.tokenize(RANK["query"], False).tolist(), SEP], 0)
        for document, expected in zip(RANK["documents"], RANK["logits"], strict=True):
            rows = np.concatenate([query, segments.rows([*model.tokenize(document, False).tolist(), SEP], 1)])
            context.initBatch(len(rows))
            context.addEmbeddingsToBatch(0, 0, rows, list(range(len(rows))))
            await context.decodeBatch()
            assert context.getSequenceEmbedding(0)[0] == pytest.approx(expected, abs=0.1)


def test_segment_rows_of_a_quantized_file_are_dequantized(tmp_path):
    quantized = load_segment_embeddings(convert_model(resolve(RANK), tmp_path / "q8.gguf", "q8_0"))
    tokens = np.array([0, 2000, 30521], np.uint32)
    rows = quantized.rows(tokens, 1)
    assert (rows.dtype, rows.shape, quantized.rows([], 1).shape) == (np.float32, (3, 384), (0, 384))
    np.testing.assert_allclose(rows, load_segment_embeddings(resolve(RANK)).rows(tokens, 1), atol=0.005)
    for tokens, segment in [([-1], 0), ([30522], 0), ([0.5], 0), ([0], 2)]:
        with pytest.raises(ValueError, match="must be"):
            quantized.rows(tokens, segment)


def test_a_model_without_segments_has_no_segment_embeddings(tmp_path):
    path = convert_model(tiny_llama.write_folder(tmp_path / "tiny"), tmp_path / "tiny.gguf", "f16")
    assert load_segment_embeddings(path) is None


async def translate(repository, limit):
    """The greedy text, and the log-probabilities of its first token."""
    async with (
        llamaaddon.AddonModel(resolve_model(f"hf:{repository}"), gpuLayers=0) as model,
        llamaaddon.AddonContext(model, contextSize=64, threads=1) as context,
    ):
        assert model.shouldAppendEosToken()
        prompt = [*model.tokenize(TRANSLATE["prompt"], False).tolist(), model.tokenEos()]
        context.initBatch(len(prompt))
        context.addToBatch(0, 0, prompt, [])
        await context.encodeBatch()
        tokens, rows = [int(model.getMetadata()["t5.decoder_start_token_id"])], []
        while tokens[-1] != model.tokenEos() and len(rows) < limit:
            context.initBatch(1)
            [index] = context.addToBatch(0, len(tokens) - 1, tokens[-1:], [0])
            await context.decodeBatch()
            rows.append(np.array(context.getLogits(int(index))))
            tokens.append(int(rows[-1].argmax()))
        return model.detokenize(tokens[1:-1]).strip(), log_softmax(rows[0])


async def test_flan_t5_translates_as_transformers_does():
    text, first = await translate(TRANSLATE["model"], 20)
    assert text == TRANSLATE["greedy_text"]
    np.testing.assert_allclose(first[[2739, 571, 2751]], [-1.1181, -1.4745, -3.0451], atol=0.02)


async def test_the_original_t5_has_its_logits_scaled_as_in_transformers():
    _, first = await translate("google-t5/t5-small", 1)
    np.testing.assert_allclose(first[[2739, 2751, 12625]], [-0.1837, -3.5063, -4.1028], atol=0.02)


@pytest.fixture(scope="module")
def embedder_files():
    names = ("config.json", "tokenizer.json", "model.safetensors")
    return {name: Path(hf_hub_download(EMBED["model"], name)) for name in names}


@pytest.fixture
def convert_embedder(embedder_files, tmp_path):
    """Convert the real embedder with other sentence-transformers modules."""

    def convert(pooling, *later_modules):
        (tmp_path / "1_Pooling").mkdir()
        (tmp_path / "1_Pooling/config.json").write_text(json.dumps(pooling))
        kinds = ("Transformer", "Pooling", *later_modules)
        modules = [{"type": f"sentence_transformers.models.{kind}", "path": f"1_{kind}"} for kind in kinds]
        (tmp_path / "modules.json").write_text(json.dumps(modules))
        for name, path in embedder_files.items():
            (tmp_path / name).symlink_to(path)
        return convert_model(tmp_path, tmp_path / "out.gguf", "f16")

    return convert


async def test_the_folder_chooses_the_pooling(convert_embedder):
    vector = await embed(convert_embedder({"pooling_mode": "cls"}), EMBED["sentences"][0])
    # The cosine between transformers' state at [CLS] and its mean state.
    assert vector @ EMBED["unit_vectors"][0] == pytest.approx(0.6485, abs=0.005)


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ([{"pooling_mode_max_tokens": True}], "pooling 'max_tokens'"),
        ([{"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": True}], r"cls_token \+ mean_tokens"),
        ([{"pooling_mode": "mean"}, "Dense"], "module 'Dense'"),
    ],
)
def test_other_sentence_transformers_modules_are_refused_by_name(convert_embedder, arguments, name):
    with pytest.raises(ModelLoadError, match=name):
        convert_embedder(*arguments)


def test_the_reader_that_skips_arrays_finds_the_tensors_that_the_public_one_does(tiny_path):
    for ours, theirs in zip(_tensors(tiny_path), gguf.GGUFReader(tiny_path).tensors, strict=True):
        assert (ours.name, ours.data.tobytes()) == (theirs.name, theirs.data.tobytes())

"""The ids of converted and published vocabularies, against the `tokenizers` package."""

import functools
import json
import re
import time
import unicodedata

import pytest
from huggingface_hub import hf_hub_download
from models import families, scripts, tiny_bert, tiny_llama, vocabularies
from pinned_source import pinned_source
from tokenizers import Tokenizer

from llamaaddon import AddonModel, SyncEngine, resolve_model
from llamaaddon.models import convert_model

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = scripts.texts(1000)
DECOMPOSED = [unicodedata.normalize("NFD", text) for text in scripts.SENTENCES.values()]
MARKED = ["<s>a", "<s> a", " <s> ", "a</s>\nb <s>  c", "<s><s>"]
O200K = "|".join(
    [
        rf"[^\r\n\p{{L}}\p{{N}}]?[\p{{Lu}}\p{{Lt}}\p{{Lm}}\p{{Lo}}\p{{M}}]{upper}"
        rf"[\p{{Ll}}\p{{Lm}}\p{{Lo}}\p{{M}}]{lower}(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
        for upper, lower in ("*+", "+*")
    ]
    + [r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"]
)


def encoder(content, special=True):
    tokenizer = Tokenizer.from_str(json.dumps(content | {"truncation": None, "padding": None}))
    if hasattr(tokenizer, "compile"):  # from its version 1 on
        encode = functools.partial(tokenizer.compile().encode, encode_special_tokens=not special)
    else:
        tokenizer.encode_special_tokens, encode = not special, tokenizer.encode
    return lambda text: list(encode(text, add_special_tokens=False).ids)


async def assert_same(path, tokenizer, texts, special=True):
    encode = encoder(tokenizer, special)
    async with AddonModel(path, vocabOnly=True) as model:
        found = {text: model.tokenize(text, special).tolist() for text in texts}
    expected = {text: encode(text) for text in texts}
    assert sorted((text for text in texts if found[text] != expected[text]), key=len) == []


def published(repository):
    with open(hf_hub_download(repository, "tokenizer.json"), encoding="utf-8") as file:
        return json.load(file)


def converted(tmp_path, tokenizer):
    """The smallest model that may have this tokenizer."""
    path = tmp_path / "m.gguf"
    if "merges" in tokenizer["model"]:
        return convert_model(vocabularies.write_folder(tmp_path / "m", tokenizer), path, "f32")
    size, files = len(tokenizer["model"]["vocab"]), {"tokenizer.json": tokenizer}
    files["tokenizer_config.json"] = {}
    return convert_model(families.write_folder(tmp_path / "m", "roberta", {"vocab_size": size}, files), path)


def test_the_default_embedder_tells_words_apart_by_their_vowels():
    with SyncEngine(f"hf:{EMBEDDER}") as llm:
        love, person, work, less = llm.embed(["사랑", "사람", "काम", "कम"])
    assert love @ person < 0.99 and work @ less < 0.99


@pytest.mark.parametrize(
    "repository",
    [
        EMBEDDER,
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "google/flan-t5-small",
        pytest.param("google-t5/t5-small", marks=pytest.mark.slow),
        pytest.param("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", marks=pytest.mark.slow),
    ],
)
async def test_a_trained_model(repository):
    """Of two decomposed accents on a letter, the Unigram of `tokenizers` loses one. Ours does not."""
    texts = TEXTS + [text for text in DECOMPOSED if not re.search("[\u0300-\u036f]{2}", text)]
    await assert_same(resolve_model(f"hf:{repository}"), published(repository), texts)


async def test_a_control_tokens_spelling_is_text_as_with_split_special_tokens():
    texts = ["a [MASK] b[SEP]", *DECOMPOSED]
    await assert_same(resolve_model(f"hf:{EMBEDDER}"), published(EMBEDDER), texts, special=False)


async def test_files_from_elsewhere():
    """Qwen's does not say that it composes accents."""
    await assert_same(pinned_source() / "models/ggml-vocab-bert-bge.gguf", published(EMBEDDER), TEXTS)
    await assert_same(vocabularies.source("qwen"), vocabularies.tokenizer("qwen"), TEXTS + DECOMPOSED)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "longest"),
    [({}, 100), ({"lowercase": True}, 20), ({"lowercase": True, "strip_accents": False}, 100)],
)
async def test_a_multilingual_word_piece_vocabulary(tmp_path, options, longest):
    tokenizer = published("google-bert/bert-base-multilingual-cased")
    tokenizer["normalizer"] |= options
    tokenizer["model"]["max_input_chars_per_word"] = longest
    await assert_same(converted(tmp_path, tokenizer), tokenizer, TEXTS + DECOMPOSED)


@pytest.mark.parametrize("step", [None, {"type": "Strip", "strip_left": False, "strip_right": True}])
async def test_unigram_keeps_the_spaces_that_its_normalizer_leaves(tmp_path, step):
    tokenizer = published("google/flan-t5-small")
    precompiled, merging = tokenizer["normalizer"]["normalizers"]
    tokenizer["normalizer"]["normalizers"] = [precompiled, step, merging] if step else [precompiled]
    texts = [*TEXTS, " ", "  ", "a </s> b", " </s> "]
    await assert_same(converted(tmp_path, tokenizer), tokenizer, texts)


async def test_between_two_equally_likely_splits_only_the_order_can_differ():
    """There `tokenizers` follows the rounding errors of its JSON parser."""
    encode = encoder(published("google/flan-t5-small"))
    async with AddonModel(resolve_model("hf:google/flan-t5-small"), vocabOnly=True) as model:
        for text in (letter * count for letter in "-=.*0" for count in range(2, 80)):
            assert sorted(model.tokenize(text)) == sorted(encode(text))


@pytest.mark.slow
@pytest.mark.parametrize("form", vocabularies.FORMS)
async def test_a_decoders_vocabulary(tmp_path, form):
    tokenizer = vocabularies.tokenizer(form)
    await assert_same(
        converted(tmp_path, tokenizer), tokenizer, TEXTS + DECOMPOSED + vocabularies.texts(form)
    )


async def test_metaspace_puts_no_second_space_before_a_text(tmp_path):
    tokenizer = vocabularies.tokenizer("mistral")
    tokenizer["pre_tokenizer"] = tokenizer["pre_tokenizer"] | {"prepend_scheme": "always"}
    await assert_same(converted(tmp_path, tokenizer), tokenizer, TEXTS + MARKED)


@pytest.mark.parametrize("scheme", ["first", "always"])
async def test_a_sentencepiece_file_from_elsewhere_follows_its_prepend_scheme(tmp_path, scheme):
    tokenizer = vocabularies.tokenizer("mistral")
    tokenizer["pre_tokenizer"] = tokenizer["pre_tokenizer"] | {"prepend_scheme": scheme}
    path = vocabularies.write_gguf(tmp_path, "llama-spm", {"metaspace.prepend_scheme": scheme})
    await assert_same(path, tokenizer, TEXTS + MARKED)


def test_a_chat_has_no_space_after_a_control_token_if_the_scheme_is_first(tmp_path):
    tokenizer = vocabularies.tokenizer("mistral")
    template = "{% for message in messages %}{{ message.content }}</s>{% endfor %}<s>\nGo"
    with SyncEngine(converted(tmp_path, tokenizer), chat_template=template) as llm:
        prompt = llm.render([{"role": role, "content": "Hi"} for role in ("user", "assistant", "user")])
    assert prompt.tokens == encoder(tokenizer)(prompt.text)


@pytest.mark.slow
async def test_gpt_oss_pattern_keeps_vowel_signs_in_their_words(tmp_path):
    """With Qwen3.5's vocabulary, which has merges across them."""
    words = {"type": "Split", "pattern": {"Regex": O200K}, "behavior": "Isolated", "invert": False}
    tokenizer = vocabularies.tokenizer("qwen", vocabularies.read("qwen35")) | {"normalizer": None}
    steps = [words, tiny_llama.BYTE_LEVEL | {"use_regex": False}]
    tokenizer["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}
    tokenizer["model"]["ignore_merges"] = True
    await assert_same(vocabularies.write_gguf(tmp_path, "qwen35", {"pre": "gpt-4o"}), tokenizer, TEXTS)


@pytest.mark.slow
async def test_smollm3_as_llama_cpp_converts_it_looks_up_whole_words(tmp_path):
    path = vocabularies.write_gguf(tmp_path, "llama-bpe", {"pre": "smaug-bpe"})
    await assert_same(path, published("HuggingFaceTB/SmolLM3-3B"), TEXTS)


@pytest.mark.parametrize("kind", ["WordPiece", "NFC"])
async def test_a_run_of_accents_takes_time_in_proportion(tmp_path, kind):
    if kind == "NFC":
        folder = tiny_llama.write_folder(tmp_path / "m", tokenizer_changes={"normalizer": {"type": "NFC"}})
    else:
        folder = tiny_bert.write_folder(tmp_path / "m")
    async with AddonModel(convert_model(folder, tmp_path / "m.gguf"), vocabOnly=True) as model:
        start = time.process_time()
        model.tokenize("a" + "\u0301\u0323" * 150_000)
        assert time.process_time() - start < 20  # a guard against minutes

"""`detokenize` gives back the text that was tokenized, whatever its spaces and however long its words."""

import gguf
import pytest
from models import tiny_bert, tiny_llama
from safety.kit import load
from support import run_python

from llamaaddon.models import convert_model

TEXTS = ["if a != b: cd ./x", " .", " , x", "it 's ' a ' we 're ?", "  two", "", "é !"]


def write_vocabulary(path, kind, pre=None, **flags):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model(kind)
    if kind == "gpt2":
        writer.add_tokenizer_pre(pre)
        writer.add_token_merges(["Ġ ."])
        tokens = dict.fromkeys([*tiny_llama.tokenizer()["model"]["vocab"], "Ġ."], gguf.TokenType.NORMAL)
    else:
        tokens = dict.fromkeys([f"<0x{byte:02X}>" for byte in range(256)], gguf.TokenType.BYTE)
        tokens |= dict.fromkeys(["▁", ".", "▁."], gguf.TokenType.NORMAL)
    writer.add_token_list([*tokens, "<s>"])
    writer.add_token_types([*tokens.values(), gguf.TokenType.CONTROL])
    writer.add_bos_token_id(len(tokens))
    writer.add_eos_token_id(len(tokens))
    for name, value in flags.items():
        writer.add_bool(f"tokenizer.ggml.{name}", value)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


@pytest.mark.parametrize(
    "vocabulary",
    [
        {"kind": "gpt2", "pre": "llama-bpe"},
        {"kind": "gpt2", "pre": "gpt-2"},
        {"kind": "gpt2", "pre": "qwen2", "clean_spaces": True},
        {"kind": "llama"},
        {"kind": "llama", "clean_spaces": True},
        {"kind": "llama", "add_space_prefix": False},
    ],
    ids=str,
)
async def test_a_text_comes_back_with_its_spaces(tmp_path, vocabulary):
    model = await load(write_vocabulary(tmp_path / "vocabulary.gguf", **vocabulary), vocabOnly=True)
    for text in TEXTS:
        tokens = model.tokenize(text)
        assert (model.detokenize(tokens), model.detokenizeBytes(tokens)) == (text, text.encode())
        after_a_control_token = [model.tokenBos(), *tokens]
        pieces = b"".join(model.getTokenBytes(token, True) for token in after_a_control_token)
        assert model.detokenizeBytes(after_a_control_token, True) == pieces
    await model.dispose()


async def test_word_pieces_have_no_spaces_of_their_own_so_punctuation_is_still_joined(tmp_path):
    model = await load(
        convert_model(tiny_bert.write_folder(tmp_path / "bert"), tmp_path / "bert.gguf", "f32")
    )
    assert model.detokenize(model.tokenize("a, ba")) == " a, ba"
    await model.dispose()


@pytest.mark.parametrize("pre", ["falcon", "deepseek-llm", "gpt-4o"])
def test_a_very_long_word_does_not_overflow_the_stack(tmp_path, pre):
    """These vocabularies split a text with std::regex. A run is tokenized in parts of about 128 KiB."""
    code = """
        import asyncio, sys, llamaaddon
        model = llamaaddon.AddonModel(sys.argv[1], vocabOnly=True)
        asyncio.run(model.init())
        for text in "a" * 40_000, "x " + "-" * 40_000, "\\u732b" * 50_000:
            assert model.detokenize(model.tokenize(text)) == text
        tokens = model.tokenize("-" * (2**17 - 9) + "<s>" * 9, True).tolist()
        assert tokens == [ord("-")] * (2**17 - 9) + [model.tokenBos()] * 9
    """
    done = run_python(code, write_vocabulary(tmp_path / "vocabulary.gguf", "gpt2", pre))
    assert (done.returncode, done.stderr) == (0, "")

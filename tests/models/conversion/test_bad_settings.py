"""Sources that would convert into nonsense, or fail obscurely, are refused by name."""

import math

import numpy as np
import pytest
from models import families, tiny_llama
from models.evaluation import metadata
from models.tiny_llama import END

from llamaaddon import DecodeError, Engine, ModelLoadError, resolve_model
from llamaaddon.models import convert_model

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"


def convert(tmp_path, config=None, **more):
    return convert_model(tiny_llama.write_folder(tmp_path / "m", config, **more), tmp_path / "m.gguf", "f32")


@pytest.mark.parametrize(
    ("config", "generation", "reason"),
    [
        ({"rope_theta": math.nan}, {}, "rope_theta in config.json must be a number above 0, not nan"),
        ({"rope_scaling": {"type": "linear", "factor": 0}}, {}, "factor in config.json"),
        ({"vocab_size": 300.0}, {}, "vocab_size in config.json must be an integer"),
        ({"rms_norm_eps": "1e-5"}, {}, "rms_norm_eps in config.json"),
        ({}, {"top_p": 7}, "top_p in generation_config.json"),
        ({}, {"eos_token_id": [261, "262"]}, "eos_token_id in generation_config.json must be an integer"),
        ({"bos_token_id": 260.0}, {}, "bos_token_id in config.json must be an integer"),
    ],
)
def test_an_impossible_number_is_named(tmp_path, config, generation, reason):
    with pytest.raises(ModelLoadError, match=reason):
        convert(tmp_path, config, files={"generation_config.json": generation})


@pytest.mark.parametrize("index", [260.0, "260", -1])
def test_an_impossible_token_id_is_named(tmp_path, index):
    with pytest.raises(ModelLoadError, match=rf"id in tokenizer\.json must be .*, not {index!r}"):
        convert(tmp_path, tokenizer_changes={"added_tokens": [families.added_token(index, "<end>")]})


def test_the_tokenizers_length_may_be_written_with_a_point_but_not_as_text(tmp_path):
    def stored(length):
        files = {"sentence_bert_config.json": {}, "tokenizer_config.json": {"model_max_length": length}}
        folder = families.write_folder(tmp_path / "m", "distilbert", files=files)
        return metadata(convert_model(folder, tmp_path / "m.gguf", "f32")).get("llamaaddon.max_seq_length")

    assert [stored(20), stored(20.0), stored(1e30)] == [20, 20, None]
    with pytest.raises(ModelLoadError, match=r"model_max_length in tokenizer_config\.json must be a number"):
        stored("20")


def test_the_end_token_comes_from_whichever_file_names_one_and_must_exist(tmp_path):
    files = {"tokenizer_config.json": {}, "generation_config.json": {"eos_token_id": None}}
    assert (
        metadata(convert(tmp_path, {"eos_token_id": END}, files=files))["tokenizer.ggml.eos_token_id"] == END
    )
    with pytest.raises(ModelLoadError, match="neither eos_token nor eos_token_id"):
        convert(tmp_path, {"eos_token_id": None}, files=files)


@pytest.mark.parametrize(("content", "reason"), [(POINTER, "Git LFS pointer"), (b"<html>", "HTML page")])
@pytest.mark.parametrize("name", ["m.gguf", "m.pth", "m/model.safetensors"])
def test_a_failed_download_is_named_in_every_format(tmp_path, monkeypatch, name, content, reason):
    monkeypatch.setenv("LLAMAADDON_CACHE", str(tmp_path / "cache"))
    tiny_llama.write_folder(tmp_path / "m")
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ModelLoadError, match=reason):
        resolve_model(tmp_path / name.partition("/")[0])


def test_an_output_link_is_followed_and_a_folders_name_refused(tmp_path):
    (tmp_path / "m.gguf").symlink_to(tmp_path / "real.gguf")
    assert convert(tmp_path).is_symlink() and (tmp_path / "real.gguf").read_bytes()[:4] == b"GGUF"
    with pytest.raises(ValueError, match="must be a file name"):
        convert_model(tmp_path / "m", f"{tmp_path}/new/")


async def test_logits_that_are_not_numbers_are_named_by_the_engine(tmp_path):
    weights = tiny_llama.weights()
    weights["model.norm.weight"] = np.full_like(weights["model.norm.weight"], np.nan)
    async with Engine(convert(tmp_path, tensors=weights), gpu_layers=0) as llm:
        with pytest.raises(DecodeError, match="logits are not numbers"):
            await llm.complete("Hi")

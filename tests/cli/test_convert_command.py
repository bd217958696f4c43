"""`llamaaddon convert`, and quantizing through llama.cpp."""

import argparse

import numpy as np
import pytest
from gguf import LlamaFileType
from models import tiny_llama
from models.evaluation import logits, metadata, tensor_types

from llamaaddon.cli.convert import add_commands
from llamaaddon.errors import ModelLoadError
from llamaaddon.models.file_types import FILE_TYPES

TOKENS = list(range(40, 220, 5))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMAADDON_CACHE", str(tmp_path / "cache"))
    return tiny_llama.write_folder(tmp_path / "tiny")


def convert(*arguments):
    parser = argparse.ArgumentParser()
    add_commands(parser.add_subparsers())
    args = parser.parse_args(["convert", *map(str, arguments)])
    args.run(args)


def test_the_default_is_q8_0_in_the_cache_and_the_path_is_printed(folder, tmp_path, capfd):
    convert(folder)
    [path] = (tmp_path / "cache/models").glob("*.gguf")
    assert capfd.readouterr() == (f"{path}\n", "")
    assert tensor_types(path)["blk.0.ffn_up.weight"] == "Q8_0"


def test_q8_0_l_keeps_the_values_projection_at_f16(folder, tmp_path):
    convert(folder, "-o", tmp_path / "out.gguf", "--type", "Q8_0_L")
    types = tensor_types(tmp_path / "out.gguf")
    assert [types[f"blk.1.{name}.weight"] for name in ("attn_v", "attn_k", "ffn_up")] == [
        "F16",
        "Q8_0",
        "Q8_0",
    ]


@pytest.mark.parametrize("name", FILE_TYPES)
async def test_every_type_is_what_it_says_and_stays_close_to_the_weights(folder, tmp_path, name):
    path = tmp_path / "out.gguf"
    convert(folder, "-o", path, "--type", name.upper())
    assert LlamaFileType(metadata(path)["general.file_type"]).name.split("_", 1)[1] == name.upper()
    expected = tiny_llama.forward(tiny_llama.weights(), TOKENS)
    assert np.corrcoef((await logits(path, TOKENS)).ravel(), expected.ravel())[0, 1] > 0.9


def test_a_gguf_is_quantized_but_not_twice(folder, tmp_path):
    convert(folder, "-o", tmp_path / "f32.gguf", "--type", "f32")
    convert(tmp_path / "f32.gguf", "-o", tmp_path / "q4.gguf", "--type", "q4_0")
    assert tensor_types(tmp_path / "q4.gguf")["blk.0.ffn_up.weight"] == "Q4_0"

    (tmp_path / "kept.gguf").write_text("an earlier file")
    with pytest.raises(ModelLoadError, match="requantizing"):
        convert(tmp_path / "q4.gguf", "-o", tmp_path / "kept.gguf", "--type", "q5_0")
    assert [path.read_text() for path in tmp_path.glob("kept*")] == ["an earlier file"]


def test_the_source_is_never_overwritten(folder, tmp_path):
    source, link = tmp_path / "f16.gguf", tmp_path / "link.gguf"
    convert(folder, "-o", source, "--type", "f16")
    link.symlink_to(source)
    for name, output in [(source, source), (link, source), (folder, folder / "model.safetensors")]:
        before = output.read_bytes()
        with pytest.raises(ValueError, match="would overwrite the source"):
            convert(name, "-o", output)
        assert output.read_bytes() == before


def test_bad_arguments_are_explained(folder, tmp_path):
    with pytest.raises(ValueError, match="unknown file type 'q9'; choose from f32, f16"):
        convert(folder, "--type", "q9")
    with pytest.raises(ValueError, match="must be a file name"):
        convert(folder, "-o", tmp_path)
    with pytest.raises(FileNotFoundError, match="output folder"):
        convert(folder, "-o", tmp_path / "absent/out.gguf")

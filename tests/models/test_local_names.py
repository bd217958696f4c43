"""Resolving files and folders, and the cache of conversions."""

import contextlib
import os
import subprocess
import sys

import gguf
import pytest
from models import tiny_llama
from models.evaluation import tensor_types

from llamaaddon.errors import ModelLoadError
from llamaaddon.models import resolve_model

RESOLVE = """
import os, sys
from llamaaddon.models import resolve_model
path = resolve_model(sys.argv[1])
print(path, os.stat(path).st_ino)
"""


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMAADDON_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "models"


@pytest.fixture
def folder(tmp_path):
    return tiny_llama.write_folder(tmp_path / "tiny [v1]")


def test_a_gguf_file_is_itself_whatever_its_name(tmp_path):
    path = tmp_path / "sha256-0123"
    path.write_bytes(b"GGUF")
    assert resolve_model(path) == resolve_model(str(path)) == path


def test_any_part_or_the_folder_of_a_split_model_gives_its_first_part(tmp_path):
    first, second = (tmp_path / f"m-0000{number}-of-00002.gguf" for number in (1, 2))
    first.write_bytes(b"GGUF")
    with pytest.raises(FileNotFoundError, match=f"lacks {second.name}"):
        resolve_model(first)
    second.write_bytes(b"GGUF")
    assert resolve_model(second) == resolve_model(tmp_path) == first


def test_what_is_not_a_model_is_explained(tmp_path, folder):
    with pytest.raises(FileNotFoundError, match="write hf:some-org/some-model"):
        resolve_model("some-org/some-model")
    with pytest.raises(ModelLoadError, match="name the folder"):
        resolve_model(folder / "model.safetensors")
    with pytest.raises(ValueError, match="empty"):
        resolve_model("")
    (tmp_path / "nothing").mkdir()
    with pytest.raises(FileNotFoundError, match="neither"):
        resolve_model(tmp_path / "nothing")


def test_a_folder_is_converted_to_q8_0_once_and_again_when_it_changes(folder, cache):
    first = resolve_model(folder)
    written, before = first.stat().st_mtime_ns, gguf.GGUFReader(first).tensors[0].data.tobytes()
    assert tensor_types(first)["blk.0.attn_q.weight"] == "Q8_0"
    (folder / "README.md").write_text("No conversion reads this.")
    assert resolve_model(folder).stat().st_mtime_ns == written

    tiny_llama.write_safetensors(folder / "model.safetensors", tiny_llama.weights(seed=1))
    second = resolve_model(folder)
    assert gguf.GGUFReader(second).tensors[0].data.tobytes() != before
    assert list(cache.glob("tiny*")) == [second]


def test_the_cache_follows_xdg_cache_home_then_the_home_folder(folder, tmp_path, monkeypatch):
    monkeypatch.delenv("LLAMAADDON_CACHE")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert resolve_model(folder).parent == tmp_path / "xdg/llamaaddon/models"
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert resolve_model(folder).parent == tmp_path / ".cache/llamaaddon/models"


def test_processes_that_ask_at_once_share_one_file(folder, cache):
    command = [sys.executable, "-c", RESOLVE, folder]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) for _ in range(2)]
    outputs = [process.communicate() for process in processes]
    [path] = cache.glob("tiny*")
    assert outputs == [(f"{path} {path.stat().st_ino}\n".encode(), b"")] * 2


def test_a_failed_conversion_leaves_nothing_behind(folder, cache):
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(ModelLoadError, match=r"model\.safetensors is truncated"):
        resolve_model(folder)
    assert list(cache.glob("tiny*")) == []


def test_a_terminal_gets_a_progress_bar(folder):
    screen, terminal = os.openpty()
    command, shown = [sys.executable, "-c", RESOLVE, folder], b""
    with subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=terminal, env=os.environ | {"TERM": "xterm"}
    ):
        os.close(terminal)
        # Linux ends a terminal's output with an error.
        with contextlib.suppress(OSError):
            while chunk := os.read(screen, 4096):
                shown += chunk
    os.close(screen)
    assert b"Converting tiny [v1]" in shown


def test_importing_loads_no_heavy_library():
    script = "import sys, llamaaddon.models; print({*sys.argv[1:]} & set(sys.modules))"
    heavy = "gguf", "huggingface_hub", "rich", "torch", "transformers"
    assert subprocess.check_output([sys.executable, "-c", script, *heavy], text=True) == "set()\n"

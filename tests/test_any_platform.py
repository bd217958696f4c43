"""What a wheel must do on every platform. It needs nothing of POSIX, and is short under emulation."""

import json
import subprocess
import sys

import pytest
from support import SMOL

import llamaaddon
from llamaaddon._host import files
from llamaaddon.models import convert_model, quantizer


def test_the_command_answers_a_question():
    command = ["chat", "What is the capital of France?", "--temperature", "0", "--max-tokens", "16"]
    ran = subprocess.run(
        [sys.executable, "-m", "llamaaddon", *command],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert "Paris" in ran.stdout, ran.stderr


async def test_an_answer_follows_a_schema_with_its_template_in_a_helper(caplog):
    schema = {"type": "object", "properties": {"city": {"enum": ["Zürich"]}}, "required": ["city"]}
    async with llamaaddon.Engine(SMOL, context_size=256) as llm:
        result = await llm.chat("Name a city.", schema=schema, temperature=0, max_tokens=24)
    assert json.loads(result.text) == {"city": "Zürich"}
    assert "run in this process" not in caplog.text


def test_an_endless_template_is_stopped():
    endless = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
    assert llamaaddon.AddonJinjaRenderer("{{ 6 * 7 }}").render({}) == "42"
    with pytest.raises(ValueError, match="time limit"):
        llamaaddon.AddonJinjaRenderer(endless).render({})


def test_a_child_process_quantizes_into_a_folder_with_an_accent(tiny_path, tmp_path, monkeypatch):
    monkeypatch.setattr(quantizer, "LARGEST_IN_PROCESS", 0)
    monkeypatch.delattr(quantizer, "quantize_here")
    (folder := tmp_path / "José's").mkdir()
    path = convert_model(tiny_path, folder / "tiny.gguf", "q4_0")
    assert path.stat().st_size < tiny_path.stat().st_size / 2
    with llamaaddon.SyncEngine(path, context_size=64) as llm:
        assert llm.complete("Hi", max_tokens=1).usage.completion_tokens == 1


async def test_a_failed_assertion_in_llama_cpp_is_an_exception(tiny_path):
    with pytest.raises(llamaaddon.ModelLoadError, match="GGML_ASSERT"):
        await llamaaddon.AddonModel(tiny_path, overridesList=[("llama.block_count", 100_000, 0)]).init()


def test_a_file_with_a_hole_reads_as_zeros(tmp_path):
    with (tmp_path / "hollow").open("wb") as file:
        file.write(b"head")
        files.extend_with_a_hole(file, 1 << 20)
    assert (tmp_path / "hollow").read_bytes() == b"head".ljust(1 << 20, b"\0")

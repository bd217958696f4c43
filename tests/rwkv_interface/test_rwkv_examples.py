"""The RWKV examples and the guide's code, on a random checkpoint."""

import io
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from models.evaluation import log_softmax

from llamaaddon.rwkv import PIPELINE_ARGS

ROOT = Path(__file__).parents[2]


@pytest.fixture
def run_example(rwkv_file, monkeypatch, capsys):
    def run(name, *arguments, typed=""):
        monkeypatch.setattr(sys, "argv", [name, str(rwkv_file("7")), *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_the_chat_remembers_retries_and_resets(run_example):
    typed = "+\nHi\nHi\n+\n+reset\nHi\n"
    output = run_example("rwkv_chat.py", "--temperature=0", "--max-tokens=5", typed=typed)
    opening, first, second, retried, after_reset = output.replace("The chat was reset.\n\n", "").split(
        "Assistant:"
    )
    assert "nothing to retry" in opening
    assert after_reset == first != second == retried


@pytest.mark.parametrize(("factor", "prompt"), [(0, "Once"), (1, "Storms. Once")])
def test_guidance_spans_ignoring_and_reading_the_context(run_example, pipeline, factor, prompt):
    options = [
        "--context=Storms. ",
        "--prompt=Once",
        "--temperature=0",
        "--max-tokens=5",
        f"--factor={factor}",
    ]
    settings = PIPELINE_ARGS(temperature=0, alpha_frequency=0.4, alpha_presence=0.4, alpha_decay=1)
    assert run_example("rwkv_guidance.py", *options) == f"Once{pipeline.generate(prompt, 5, settings)}\n"


def test_last_word_perplexity_agrees_with_forward(run_example, seven, pipeline, tmp_path):
    (tmp_path / "passages.txt").write_text("The cat sat on the doormat\n\n")
    start, word = pipeline.encode("\nThe cat sat on the"), pipeline.encode(" doormat")
    rows = log_softmax(seven.forward(start + word, None, full_output=True)[0])[len(start) - 1 :]
    output = run_example("rwkv_last_word.py", tmp_path / "passages.txt")
    perplexity = float(re.fullmatch(r"1 passages, perplexity (\S+), accuracy 0.0%\n", output)[1])
    assert np.log(perplexity) == pytest.approx(-rows[range(len(word)), word].sum(), abs=1e-2)


def test_the_guides_code_runs(rwkv_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rwkv7-world.gguf").write_bytes(rwkv_file("7").read_bytes())
    namespace = {}
    for block in re.findall(r"```py\n(.*?)```", (ROOT / "docs/rwkv.md").read_text("utf-8"), re.DOTALL):
        exec(block, namespace)
    assert namespace["resumed"].tobytes() == namespace["logits"].tobytes()

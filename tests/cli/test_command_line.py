"""`llamaaddon chat`, `complete` and `embed`, run as a user would."""

import json
import os
import re
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import llamaaddon
from llamaaddon import probe

COMMAND = [sys.executable, "-m", "llamaaddon"]


def run(*arguments, stdin=b""):
    done = subprocess.run(
        [*COMMAND, *map(str, arguments)],
        input=stdin,
        capture_output=True,
        cwd=tempfile.gettempdir(),
        timeout=120,
    )
    return done.returncode, done.stdout.decode(), done.stderr.decode()


def test_chat_answers_with_the_default_model_and_nothing_on_stderr(q8_path):
    status, out, err = run("chat", "What is the capital of France?", "--temperature", 0)
    assert (status, err) == (0, "")
    assert "Paris" in out
    assert out.endswith("\n")


def test_the_version_is_that_of_the_project_and_of_the_changelog():
    root = Path(__file__).parents[2]
    assert f'version = "{llamaaddon.__version__}"' in (root / "pyproject.toml").read_text("utf-8")
    assert f"## {llamaaddon.__version__}" in (root / "CHANGELOG.md").read_text("utf-8")
    assert run("--version") == (0, f"llamaaddon {llamaaddon.__version__}\n", "")


def test_complete_reads_piped_input_and_reports_stats(f16_path):
    arguments = ["-m", f16_path, "--temperature", 0, "--max-tokens", 2, "--stats"]
    status, out, err = run("complete", "The capital", *arguments, stdin=b"\xef\xbb\xbf of France is")
    assert (status, out) == (0, " Paris.\n")
    assert re.search(r"prompt: 5 tokens.*answer: 2 tokens", err)
    assert f"[kernels: {probe()['kernels']['name']}]" in err


def test_the_kernels_flag_switches_ours_off_and_refuses_other_names(q8_path):
    status, _, err = run("complete", "Hi", "--max-tokens", 1, "--stats", "--kernels", "llama.cpp")
    assert status == 0 and "[kernels: llama.cpp]" in err
    status, _, err = run("complete", "Hi", "--kernels", "fast")
    assert status == 1 and "kernels must be one of" in err


def test_a_system_prompt_replaces_the_default_one_and_a_grammar_file_applies(model, q8_path, tmp_path):
    (tmp_path / "g.gbnf").write_bytes(b'\xef\xbb\xbfroot ::= word "!"\r\nword ::= "moo"')
    status, out, err = run(
        "chat", "--system", "Be", "--grammar", tmp_path / "g.gbnf", "--stats", stdin=b"Hi\n"
    )
    prompt = "<|im_start|>system\nBe<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    assert (status, out) == (0, "moo!\n")
    assert f"prompt: {len(model.tokenize(prompt, True))} tokens" in err


def test_a_schema_file_and_a_regex_apply(q8_path, tmp_path):
    (tmp_path / "s.json").write_text('{"type": "integer", "minimum": 41, "maximum": 43}', "utf-16")
    assert json.loads(run("complete", "n =", "--schema", tmp_path / "s.json")[1]) in (41, 42, 43)
    status, out, err = run("complete", "n =", "--regex", "[a-c]{200}", "--max-tokens", 2)
    assert re.fullmatch("[a-c]+\n", out)
    assert (status, "cut the output short" in err) == (1, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["chat", "Hi", "-m", "no-such.gguf"], "no-such.gguf"),
        (["chat", "Hi", "--grammar", __file__], "line 1"),
        (["chat", "Hi", "--schema", __file__], "not valid JSON"),
        (["chat", "Hi", "--max-tokens", "many"], "--max-tokens"),
        (["chat", "word " * 99, "--context-size", "64"], "context_size is 64"),
        (["embed", "word " * 999], "pass --truncate"),
        (["complete"], "no prompt"),
        ([], "COMMAND"),
    ],
)
def test_an_error_is_one_line_on_stderr(arguments, message):
    status, out, err = run(*arguments)
    assert (status > 0, out, err.count("\n")) == (True, "", 1)
    assert message in err


def test_a_schema_file_that_holds_null_is_refused(tmp_path):
    (tmp_path / "s.json").write_text("null")
    status, _, err = run("chat", "Hi", "--schema", tmp_path / "s.json")
    assert (status, "must hold a JSON object, not null" in err) == (1, True)


def test_input_may_come_from_a_socket_and_piped_output_is_utf_8_in_any_locale(q8_path):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.sendall(b"Hi")
        ours.shutdown(socket.SHUT_WR)
        command, locale = [*COMMAND, "complete", "--regex", "日本"], {"PYTHONIOENCODING": "cp1252"}
        done = subprocess.run(command, stdin=theirs, capture_output=True, env=os.environ | locale)
    assert (done.returncode, done.stdout.decode()) == (0, "日本\n")


def test_embed_prints_one_vector_for_each_line(transformers_results):
    reference = transformers_results["embed"]
    lines = "\r\n".join(reference["sentences"]).encode()
    status, out, _ = run("embed", "-m", f"hf:{reference['model']}:F16", stdin=lines)
    assert status == 0
    for line, expected in zip(out.splitlines(), reference["unit_vectors"], strict=True):
        assert json.loads(line) == pytest.approx(expected, abs=2e-3)
    for line, expected in zip(
        run("embed", stdin=lines)[1].splitlines(), reference["unit_vectors"], strict=True
    ):
        assert sum(a * b for a, b in zip(json.loads(line), expected, strict=True)) > 0.999


def test_a_long_prompt_shows_progress_on_a_terminal_and_erases_it(q8_path):
    arguments = ["complete", "word " * 700, "--max-tokens", "1"]
    assert run(*arguments)[::2] == (0, "")
    terminal, child_end = os.openpty()
    try:
        subprocess.run(
            [*COMMAND, *arguments], stdin=child_end, stdout=subprocess.PIPE, stderr=child_end, check=True
        )
        shown = os.read(terminal, 4096).decode()
    finally:
        os.close(terminal)
        os.close(child_end)
    assert re.findall(r"reading the prompt: (\d+) of 701 tokens", shown) == ["0", "512"]
    assert re.search(r"\]\r +\r$", shown)

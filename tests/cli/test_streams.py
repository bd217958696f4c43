"""What the commands do to a terminal, and with a stdout that is closed."""

import contextlib
import os
import re
import subprocess
import sys
import tempfile

import pytest
from models import tiny_bert, tiny_llama
from support import run_python
from tiny_swa import write_swa_model

from llamaaddon.models import convert_model

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")


def run(arguments, **streams):
    command = [sys.executable, "-m", "llamaaddon", *map(str, arguments)]
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
    environment = os.environ | {"PYTHONUTF8": "1"}
    return subprocess.run(command, cwd=tempfile.gettempdir(), timeout=120, env=environment, **streams)


def on_a_terminal(arguments):
    terminal, child_end = os.openpty()
    run(arguments, stdout=child_end, stderr=child_end)
    os.close(child_end)
    with open(terminal, "rb", buffering=0) as file:
        shown = b""
        with contextlib.suppress(OSError):  # Linux's way to end it
            while piece := file.read(4096):
                shown += piece
    return shown.decode().replace("\r\n", "\n")


def test_control_characters_are_text_on_a_terminal_and_bytes_in_a_pipe(tiny_path, tmp_path):
    """Each byte is a token, so U+009B comes in two pieces."""
    (tmp_path / "g.gbnf").write_text(r'root ::= "a\x1b[2J\u009b2J\x07\r\x08\x7f\té\nb"', "utf-8")
    arguments = ["complete", "Hi", "-m", tiny_path, "--grammar", tmp_path / "g.gbnf", "--temperature", 0]
    assert run(arguments).stdout.decode() == "a\x1b[2J\x9b2J\x07\r\x08\x7f\té\nb\n"
    assert on_a_terminal(arguments) == r"a\x1b[2J\x9b2J\x07\x0d\x08\x7f" + "\té\nb\n"


def test_text_from_a_models_files_is_text_in_a_message(tmp_path):
    tensors = tiny_llama.weights()
    tensors["\x1b]0;title\x07"] = tensors["model.norm.weight"]
    folder = tiny_llama.write_folder(tmp_path / "m", tensors=tensors)
    shown = on_a_terminal(["convert", folder, "-o", tmp_path / "m.gguf"])
    assert r"the tensor \x1b]0;title\x07 is not supported" in shown and "\x1b" not in shown


@pytest.mark.parametrize("how", ["broken", "closed"])
@pytest.mark.parametrize("command", ["complete", "embed", "convert", "probe", "rpc-server", "--help"])
def test_a_closed_stdout_is_a_quiet_exit(tiny_path, tmp_path, command, how):
    embedder = convert_model(tiny_bert.write_folder(tmp_path / "bert"), tmp_path / "bert.gguf", "f32")
    arguments = {
        "complete": ["Hi", "-m", tiny_path, "--regex", "abc", "--seed", 1],
        "embed": ["a", "-m", embedder],
        "convert": [tiny_path, "-o", tmp_path / "out.gguf"],
        "rpc-server": ["--port", 0],
    }
    reading, writing = os.pipe()
    os.close(reading)
    streams = {"stdout": writing} if how == "broken" else {"preexec_fn": lambda: os.close(1)}
    done = run([command, *arguments.get(command, [])], **streams)
    os.close(writing)
    assert done.stderr == b""
    assert done.returncode in ((0, 141) if command == "--help" else (141,))  # argparse ignores a failed write
    assert (tmp_path / "out.gguf").exists() == (command == "convert")


def test_with_stderr_closed_an_error_stays_out_of_the_output():
    done = run(["complete", "Hi", "-m", "missing.gguf"], preexec_fn=lambda: os.close(2))
    assert (done.returncode, done.stdout) == (1, b"")


def test_a_file_that_is_piped_into_complete_stays_as_it_is(tiny_path):
    def size(*arguments, **streams):
        done = run(["complete", *arguments, "-m", tiny_path, "--max-tokens", 1, "--stats"], **streams)
        return int(re.search(rb"prompt: (\d+)", done.stderr)[1])

    piped = {"stdin": None, "input": b"a<end>\r\n"}
    assert (size(**piped), size("--parse-special", **piped), size("a<end>")) == (8, 4, 2)


def test_warnings_show_by_default_and_a_cancelled_batch_does_not(tmp_path, long_path):
    degraded = without_a_pre_tokenizer(tmp_path)
    [line] = run(["complete", "a", "-m", degraded, "--max-tokens", 1]).stderr.decode().splitlines()
    assert line.startswith("llamaaddon: warning: ") and "quality will be degraded" in line
    code = """
        import logging, shutil, sys, llamaaddon
        degraded, endless, folder = sys.argv[1:]
        llamaaddon.SyncEngine(degraded).open().close()
        options = {"context_size": 1 << 16, "cache_dir": folder, "chat_template": TEMPLATE}
        with llamaaddon.SyncEngine(endless, **options) as llm:
            levels = []
            logging.getLogger("llamaaddon.llama_cpp").addFilter(lambda one: levels.append(one.levelno) or 1)
            for token in range(256):
                with llm.complete([token] * 60_000, stream=True) as stream:
                    next(event for event in stream.events() if event.done > 4000)
                llm.complete("a", max_tokens=1)
                if logging.ERROR in levels:
                    break
            assert logging.ERROR in levels
            shutil.rmtree(folder)
            open(folder, "w").close()
            llm.chat("Hello. " * 100, max_tokens=1)
    """
    template = "{{ messages[0].content }}{{ 'a'.zfill(2) }}{{ lipsum(0) }}"
    done = run_python(code.replace("TEMPLATE", repr(template)), degraded, long_path, tmp_path / "cache")
    expected = "quality will be degraded", "cannot tell how this model writes", "cannot store a prompt"
    lines = done.stderr.splitlines()
    assert done.returncode == 0 and all(any(words in line for line in lines) for words in expected)
    assert "failed to compute" not in done.stderr


def without_a_pre_tokenizer(folder):
    """A model whose file does not name it, as in early GGUF files."""
    path = write_swa_model(folder / "old.gguf")
    path.write_bytes(path.read_bytes().replace(b"tokenizer.ggml.pre", b"tokenizer.ggml.xyz"))
    return path

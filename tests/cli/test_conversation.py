"""`llamaaddon chat` on a pseudo-terminal."""

import contextlib
import os
import re
import select
import signal
import subprocess
import sys
import tempfile

import pytest
from images.tiny_vision import write_model, write_projector
from PIL import Image

import llamaaddon
from llamaaddon.cli import main

READY = r"\x1b\[\?2004h"  # the editor asks the terminal to mark pastes


@contextlib.contextmanager
def chatting(*flags):
    """Gives the process, and a function that types and returns what is shown until the next prompt."""
    terminal, child_end = os.openpty()
    command = [sys.executable, "-m", "llamaaddon", "chat", "--temperature=0", "--stats", *map(str, flags)]
    options = {"stdin": child_end, "stdout": child_end, "stderr": child_end, "cwd": tempfile.gettempdir()}
    options["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # in case it is ignored
    options["env"] = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}

    def say(typed, until=READY):
        os.write(terminal, typed.encode())
        seen = ""
        while not re.search(until, seen):
            assert select.select([terminal], [], [], 60)[0], seen
            seen += os.read(terminal, 4096).decode(errors="replace")
        return seen

    def enter(typed):
        return say(typed + "\r", r"(?s)\x1b\[\?2004l.*" + READY)

    with subprocess.Popen(command, **options) as chat:
        try:
            say("")
            yield chat, say, enter
            os.write(terminal, b"\x04")
            assert chat.wait(60) == 0
        finally:
            chat.kill()
            os.close(terminal)
            os.close(child_end)


def prompt_size(shown):
    [count] = re.findall(r"prompt: (\d+) tokens", shown)
    return int(count)


def test_a_conversation_survives_ctrl_c(q8_path):
    with chatting("--context-size=8192") as (chat, say, enter):  # the story goes on for thousands of tokens
        say("Write a long story about a dragon.\r", r"(?s)\x1b\[\?2004l\w+ \w+")
        chat.send_signal(signal.SIGINT)
        assert "answer:" not in say("")
        second = enter("What is the capital of France?")
        assert "Paris" in second
        assert int(re.search(r"\((\d+) cached", second)[1]) > 30


def test_a_full_conversation_drops_old_turns(q8_path):
    with chatting("--context-size=160", "--max-tokens=60") as (_, _, enter):
        enter("Write a long story about a dragon.")
        assert "context_size is 160" in enter("word " * 200)
        assert "dropped the oldest" in enter("Say yes. " * 22)


def test_a_paste_is_one_turn_and_commands_change_what_the_model_reads(q8_path):
    pasted, system = "One line.\n\n/clear\nAnother.", {"role": "system", "content": "Be brief."}
    with llamaaddon.SyncEngine(q8_path, context_size=256) as engine:
        chats = (pasted, [system, {"role": "user", "content": "Hi"}], "Hi")
        sizes = [engine.chat(messages, max_tokens=0).usage.prompt_tokens for messages in chats]
    with chatting("--max-tokens=1") as (_, _, enter):
        assert prompt_size(enter(f"\x1b[200~{pasted.replace(chr(10), chr(13))}\x1b[201~")) == sizes[0]
        assert "/image FILE" in enter("/help")
        assert "there is no /claer" in enter("/claer")
        enter("/system Be brief.")
        enter("/clear")
        assert prompt_size(enter("Hi")) == sizes[1]
        assert "there is none at" in enter("/image missing.png")
        enter(f"/image {__file__}")
        assert "prompt:" not in enter("What is this?")
        enter("/system")
        enter("/clear")
        assert prompt_size(enter("Hi")) == sizes[2]


def test_a_picture_goes_with_the_next_message(tmp_path):
    write_projector(tmp_path / "mmproj-F32.gguf", "qwen2vl")
    model, picture = write_model(tmp_path / "tiny-F32.gguf", "qwen2vl"), tmp_path / "a b.png"
    Image.new("RGB", (64, 64), "red").save(picture)
    with llamaaddon.SyncEngine(model) as engine:
        usage = engine.chat([{"role": "user", "content": [picture, "Hi"]}], max_tokens=0).usage
    with chatting("-m", model, "--max-tokens=1") as (_, _, enter):
        enter(f"/image '{picture}' ")
        assert prompt_size(enter("Hi")) == usage.prompt_tokens


@pytest.mark.parametrize(
    "options",
    [
        {"top_k": 2, "repeat_penalty": 1.9},
        {"top_p": 0.3, "presence_penalty": 2.0, "stop": "e"},
        {"min_p": 0.6, "frequency_penalty": 2.0},
    ],
)
def test_sampling_flags_are_the_engines_options(q8_path, capsys, options):
    options |= {"temperature": 1.5, "seed": 3, "max_tokens": 12}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    assert main(["complete", "la la la la", "--context-size=64", "--no-speculate", *flags]) == 0
    with llamaaddon.SyncEngine(q8_path, context_size=64, sequences=1, speculate=False) as engine:
        assert capsys.readouterr().out.rstrip() == engine.complete("la la la la", **options).text.rstrip()

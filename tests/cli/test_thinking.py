"""The command line shows reasoning dimmed on a terminal, and keeps it out of a pipe."""

import os
import subprocess
import sys

from engine.chains import write_chain_model


def test_reasoning_is_dimmed_or_left_out(tmp_path):
    path = write_chain_model(tmp_path / "model.gguf", "\n<think>a\x1bc</think>XYZ")
    command = [sys.executable, "-m", "llamaaddon", "chat", "Hi", "-m", path, "--temperature", "0"]
    options = {
        "stdin": subprocess.DEVNULL,
        "check": True,
        "env": os.environ | {"TERM": "xterm", "NO_COLOR": ""},
    }
    assert subprocess.run(command, stdout=subprocess.PIPE, **options).stdout == b"XYZ\n"
    terminal, child_end = os.openpty()
    try:
        subprocess.run(command, stdout=child_end, **options)
        shown = os.read(terminal, 4096).decode()
    finally:
        os.close(terminal)
        os.close(child_end)
    assert shown.replace("\x1b[22m\x1b[2m", "") == "\x1b[2ma\\x1bc\x1b[22m\r\n\r\nXYZ\r\n"

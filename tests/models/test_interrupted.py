"""A conversion that is cancelled, killed or out of disk space says so, and leaves nothing behind."""

import errno
import functools
import os
import select
import signal
import subprocess
import sys
import time

import psutil
import pytest
from filelock import FileLock
from models import tiny_llama
from support import run_python

from llamaaddon import ModelLoadError
from llamaaddon._core.model import quantize
from llamaaddon._host.cancellation import cancellable
from llamaaddon._host.files import replacing
from llamaaddon.models import convert_model, quantizer, resolve_model

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX limits and locks")


class Cancelled(Exception):
    pass


def cancelled_at(count):
    calls = iter(range(count))

    def check():
        if next(calls, None) is None:
            raise Cancelled

    return cancellable(check)


@pytest.fixture
def folder(tmp_path):
    return tiny_llama.write_folder(tmp_path / "tiny")


@pytest.fixture
def output(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out" / "m.gguf"


@pytest.mark.parametrize("step", ["writing", "quantizing"])
def test_a_cancel_is_noticed_at_each_tensor(folder, tiny_path, output, step):
    source, kind = (folder, "f16") if step == "writing" else (tiny_path, "q8_0")
    checks = []
    with cancellable(lambda: checks.append(1)):
        complete = convert_model(source, output, kind).read_bytes()
    assert len(checks) >= len(tiny_llama.weights())
    for count in 0, len(checks) - 9, len(checks) - 1:
        with pytest.raises(Cancelled), cancelled_at(count):
            convert_model(source, output, kind)
        assert (list(output.parent.iterdir()), output.read_bytes()) == ([output], complete)


def test_a_cancel_ends_the_wait_for_another_conversion(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMAADDON_CACHE", str(tmp_path / "cache"))
    path = resolve_model(folder)
    path.unlink()
    lock = FileLock(path.parent / "locks" / path.name.rpartition("-")[0])
    with lock, pytest.raises(Cancelled), cancelled_at(6):
        resolve_model(folder)
    assert resolve_model(folder) == path


@posix_only
@pytest.mark.parametrize(("step", "room"), [("writing", 100), ("writing", 50_000), ("quantizing", 50_000)])
def test_a_failed_write_names_the_file_and_the_cause(folder, tiny_path, output, step, room):
    code = f"""
        import resource, sys
        from llamaaddon.cli import main
        resource.setrlimit(resource.RLIMIT_FSIZE, ({room}, {room}))
        sys.dont_write_bytecode = True
        sys.exit(main(["convert", sys.argv[1], "-o", sys.argv[2]]))
    """
    done = run_python(code, folder if step == "writing" else tiny_path, output)
    assert (done.returncode, done.stderr) == (
        1,
        f"llamaaddon: [Errno {errno.EFBIG}] File too large: '{output}'\n",
    )
    assert list(output.parent.iterdir()) == []


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_quantizing_to_a_full_disk_says_so(tiny_path):
    with pytest.raises(OSError, match="No space left on device: '/dev/full'"):
        quantize(tiny_path, "/dev/full", 7, "")


@posix_only
def test_the_next_run_removes_what_a_killed_one_left_and_nothing_else(folder, output):
    code = """
import sys
from llamaaddon._host.cancellation import cancellable
from llamaaddon.models import convert_model
from pathlib import Path
def pause():
    if any(Path(sys.argv[2]).parent.glob("*/m.gguf*")):
        print(flush=True), input()
with cancellable(pause):
    convert_model(*sys.argv[1:])
"""
    command = [sys.executable, "-c", code, folder, output]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=folder) as other:
        try:
            other.stdout.readline()
            [scratch] = output.parent.iterdir()
            (notes := output.with_name("m.gguf.partial-notes")).mkdir()
            (notes / "mine.txt").touch()
            convert_model(folder, output, "f16")
            assert any(scratch.iterdir())
        finally:
            other.kill()
    with replacing(output) as ours:
        ours.touch()
        convert_model(folder, output, "f16")
        assert set(output.parent.iterdir()) == {output, notes, ours.parent}


def test_a_large_model_gives_the_same_file_and_errors(tiny_path, output, monkeypatch):
    expected = convert_model(tiny_path, output.with_name("small.gguf"), "q8_0_l")
    monkeypatch.setattr(quantizer, "LARGEST_IN_PROCESS", 0)
    with monkeypatch.context() as apart:
        apart.delattr(quantizer, "quantize_here")
        assert convert_model(tiny_path, output, "q8_0_l").read_bytes() == expected.read_bytes()
        with pytest.raises(ModelLoadError, match=r"cannot quantize .*small\.gguf: .*requantizing"):
            convert_model(expected, output, "q4_0")
    monkeypatch.setattr(sys, "executable", str(output.with_name("python")))  # which cannot be started
    assert convert_model(tiny_path, output, "q8_0_l").read_bytes() == expected.read_bytes()


@posix_only
def test_a_large_model_is_stopped_in_the_middle_of_a_tensor(tiny_path, output, monkeypatch):
    """Nobody empties the pipe, so llama.cpp never gets to its next tensor."""
    monkeypatch.setattr(quantizer, "LARGEST_IN_PROCESS", 0)
    os.mkfifo(output)
    before = set(psutil.Process().children())

    def check():
        if select.select([pipe], [], [], 0)[0]:
            raise Cancelled

    with open(output, "r+b", 0) as pipe, pytest.raises(Cancelled), cancellable(check):
        quantizer.quantize(tiny_path, output, 0, "")
    assert set(psutil.Process().children()) <= before


@posix_only
def test_ctrl_c_stops_a_quantization_and_leaves_nothing(f16_path, output):
    command = [sys.executable, "-m", "llamaaddon", "convert", f16_path, "-o", output, "--type", "iq3_s"]
    restore = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a shell may have it ignored
    with subprocess.Popen(command, stderr=subprocess.PIPE, cwd=output.parent, preexec_fn=restore) as process:
        try:
            while process.poll() is None and not any(output.parent.glob("*/m.gguf")):
                time.sleep(0.005)
            process.send_signal(signal.SIGINT)
            assert (process.communicate(timeout=60)[1], process.returncode) == (b"", 130)
        finally:
            process.kill()
    assert list(output.parent.iterdir()) == []

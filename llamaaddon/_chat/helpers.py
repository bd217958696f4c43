"""Runs untrusted work in a few small processes, each job under a limit of time and memory."""

from __future__ import annotations

import contextlib
import functools
import json
import math
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import markupsafe

from llamaaddon._chat import serving
from llamaaddon._host.cancellation import stop_if_cancelled
from llamaaddon._host.logger import logger
from llamaaddon.errors import DisposedError

MOST_PROCESSES = 4
_TICK = 0.01  # seconds between looks for a cancel
_PATIENCE = 0.1  # seconds to wait for a busy process, which is about what starting another takes

# Empty packages stand in for ours, whose __init__ files would load the extension.
_BOOT = """
import os, sys
_, parent, name, folder, *libraries = sys.argv
sys.path = [*filter(None, sys.path), *libraries]
package = name
while package:
    sys.modules[package] = type(sys)(package)
    sys.modules[package].__path__ = [folder]
    package, folder = package.rpartition(".")[0], os.path.dirname(folder)
__import__(name, fromlist=["jobs", "serving"]).serving.serve(int(parent))
"""


@dataclass(frozen=True)
class Limits:
    seconds: float  # of CPU time
    memory: int  # bytes, beyond what the process started with


class Crash(ValueError):
    """The process died, which need not be the job's doing."""


class _NoInterpreter(Exception):
    pass


class Helpers:
    """For any thread. Each process gets a pickled `shared` with its first job, and keeps it."""

    def __init__(
        self,
        shared: object,
        subject: str = "chat template",
        path: Sequence[str] = (),
        starts_at_once: bool = True,
    ) -> None:
        """`subject` is what errors say was running. `path` is where the jobs find more than Jinja."""
        self.shared, self._subject, self._path = shared, subject, [*filter(None, path)]
        self._changed = threading.Condition()
        self._all: list[_Process] = []
        self._idle: list[_Process] = []
        self._end = weakref.finalize(self, _end_all, self._all, self._idle)
        self._has_interpreter = True
        with contextlib.suppress(_NoInterpreter, OSError):  # the first job meets it again
            self._idle += [self._start()] if starts_at_once else []

    def run(self, job: Callable[..., Any], arguments: tuple[object, ...], limits: Limits | None) -> Any:
        """`job(shared, *arguments)`, by way of JSON; or without `limits`, in this process.

        `job` is a function of `jobs`. Its errors, a limit and a crash raise `ValueError`.
        """
        self._refuse_if_closed()
        if limits and self._has_interpreter:
            try:
                return self._run_apart((job, arguments, limits.seconds, limits.memory), limits)
            except _NoInterpreter as error:
                self._has_interpreter = False
                _warn(str(error))
        try:
            return job(self.shared, *arguments)
        except MemoryError:
            raise ValueError(f"the {self._subject} ran out of memory") from None

    def close(self) -> None:
        with self._changed:
            self._end()
            self._changed.notify_all()

    def _run_apart(self, request: object, limits: Limits) -> Any:
        process, kind = self._take(), None
        try:
            kind, value = process.run(self.shared, pickle.dumps(request), limits)
        except ValueError:
            self._refuse_if_closed()
            raise
        finally:
            self._give_back(process, is_sound=kind is not None)
        if kind == "error":
            raise ValueError(value)
        return value

    def _refuse_if_closed(self) -> None:
        if not self._end.alive:
            raise DisposedError("the Engine is closed") from None

    def _start(self) -> _Process:
        self._all.append(_Process(self._subject, self._path))
        return self._all[-1]

    def _take(self) -> _Process:
        since = time.monotonic()
        while True:
            stop_if_cancelled()
            with self._changed:
                self._refuse_if_closed()
                while self._idle:
                    if (process := self._idle.pop()).is_alive():
                        return process
                    self._give_back(process, is_sound=False)
                if len(self._all) < (MOST_PROCESSES if time.monotonic() - since > _PATIENCE else 1):
                    return self._start()
                self._changed.wait(_TICK)

    def _give_back(self, process: _Process, is_sound: bool) -> None:
        with self._changed:
            if is_sound and self._end.alive:
                self._idle.append(process)
            else:
                process.end()
                process.line.close()
                self._all.remove(process)
            self._changed.notify()


def _end_all(processes: list[_Process], idle: list[_Process]) -> None:
    for process in processes:
        process.end()
    for process in idle:  # the line of a busy one is closed by the thread that reads it
        process.line.close()


@functools.cache
def _warn(reason: str) -> None:
    logger.warning("Chat templates run in this process, with no limit on their time or memory: %s", reason)


def _interpreter() -> str:
    """On Windows, a virtual environment's python.exe only starts this one, as another process."""
    return str(vars(sys)["_base_executable"]) if sys.platform == "win32" else sys.executable


class _Process:
    def __init__(self, subject: str, path: Sequence[str]) -> None:
        self._subject = subject
        name = Path(sys.executable or "").name.lower()
        if getattr(sys, "frozen", False) or not name.startswith(("python", "pypy")):
            raise _NoInterpreter("this program cannot start a Python interpreter")
        libraries = [str(Path(str(module.__file__)).parents[1]) for module in (jinja2, markupsafe)]
        place = [str(os.getpid()), __name__.rpartition(".")[0], str(Path(__file__).parent), *libraries, *path]
        kept = {k: v for k, v in os.environ.items() if not k.startswith("PYTHON") or k == "PYTHONHOME"}
        self.line, theirs = socket.socketpair()
        try:
            with theirs:
                theirs.setblocking(True)  # whatever the program's default timeout is
                self._child = subprocess.Popen(
                    [_interpreter(), "-S", *["-B"] * sys.dont_write_bytecode, "-c", _BOOT, *place],
                    stdin=subprocess.PIPE if sys.platform == "win32" else theirs.fileno(),
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    env=kept | {"PYTHONHASHSEED": "0"},  # so that a set renders alike in each
                    start_new_session=True,  # out of reach of the terminal's Ctrl-C
                    creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),  # the same on Windows
                )
                if sys.platform == "win32":  # where a socket is not a file
                    assert self._child.stdin
                    with self._child.stdin as pipe:
                        pipe.write(theirs.share(self._child.pid))
        except OSError as error:
            self.line.close()
            if isinstance(error, (FileNotFoundError, PermissionError)):
                raise _NoInterpreter(error) from None
            raise
        self.line.settimeout(_TICK)
        self._greetings = 0

    def is_alive(self) -> bool:
        return self._child.poll() is None

    def end(self) -> None:
        """Harmless in a fork, where `kill` finds that the process is not a child."""
        self._child.kill()
        self._child.wait()

    def run(self, shared: object, request: bytes, limits: Limits) -> tuple[str, Any]:
        """Returns "result" or "error" with its value. After an exception the process is of no more use."""
        self._limits, self._deadline = limits, time.monotonic() + serving.longest_wait(limits.seconds)
        self._most_cpu = math.inf
        try:
            while self._greetings < 2:
                self._receive()
                self._greetings += 1
                if self._greetings == 1:
                    self._send(pickle.dumps(shared))
            if sys.platform == "win32":  # which has no timer of processor time
                self._most_cpu = self._usage()[0] + limits.seconds
            self._send(request)
            reply = self._receive()
        except (EOFError, ConnectionError):
            raise self._cause_of_death() from None
        if reply[0] == "memory":
            raise self._out_of_memory()
        return reply

    def _send(self, data: bytes) -> None:
        rest = memoryview(serving.LENGTH.pack(len(data)) + data)
        while rest:
            rest = rest[self._patiently(self.line.send, rest) :]

    def _receive(self) -> tuple[str, Any]:
        (size,) = serving.LENGTH.unpack(self._read(serving.LENGTH.size))
        if size > self._limits.memory:
            raise self._out_of_memory()
        kind, value = json.loads(self._read(size))
        return kind, value

    def _read(self, size: int) -> bytearray:
        rest = memoryview(data := bytearray(size))
        while rest:
            if not (count := self._patiently(self.line.recv_into, rest)):
                raise EOFError
            rest = rest[count:]
        return data

    def _patiently(self, move: Callable[[memoryview], int], data: memoryview) -> int:
        while True:
            with contextlib.suppress(TimeoutError):
                return move(data)
            self._watch()

    def _watch(self) -> None:
        stop_if_cancelled()
        if time.monotonic() > self._deadline:
            raise self._out_of_time()
        if sys.platform != "linux":  # only there do the process's own limits all hold
            seconds, memory = self._usage()
            if seconds > self._most_cpu:
                raise self._out_of_time()
            if memory > self._limits.memory:
                raise self._out_of_memory()

    def _usage(self) -> tuple[float, int]:
        """Processor time and memory."""
        import psutil

        with contextlib.suppress(psutil.Error):
            process = psutil.Process(self._child.pid)
            return sum(process.cpu_times()[:2]), process.memory_info().rss
        return 0, 0

    def _cause_of_death(self) -> Exception:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.wait(1)
        status = self._child.returncode or 0
        if sys.platform != "win32" and status == -signal.SIGPROF:
            return self._out_of_time()
        if status > 0 and not self._greetings:
            return _NoInterpreter(f"{sys.executable} ended with status {status}")
        cause = signal.strsignal(-status) if status < 0 else f"status {status}"
        return Crash(f"the process that runs the {self._subject} crashed ({cause})")

    def _out_of_time(self) -> ValueError:
        return ValueError(
            f"the {self._subject} ran past its time limit of {self._limits.seconds:.1f} seconds"
        )

    def _out_of_memory(self) -> ValueError:
        return ValueError(f"the {self._subject} ran past its memory limit of {self._limits.memory >> 20} MiB")

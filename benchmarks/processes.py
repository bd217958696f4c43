"""The driver's side of the protocol in subjects/protocol.py: subjects as processes that outlive a run."""

from __future__ import annotations

import contextlib
import json
import subprocess
import tempfile
import time
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil

from benchmarks.environments import BARE, OUR_SERVER, OURS, BenchmarkError, Environments

Message = dict[str, Any]


@dataclass(frozen=True)
class Setup:
    """What a process is started with. Rows with equal setups share the process."""

    subject: str
    model: Path
    threads: int
    sequences: int | None = 1  # None, with no `context_size`, leaves a server as it comes
    context_size: int | None = 2048
    speculate: bool = False  # ours as by default, and a peer with its own drafts from the prompt
    has_head: bool = False  # then a peer drafts with that instead
    draft: Path | None = None
    kernels: str | None = None
    mmap: bool = False
    reserved_for: str = ""  # a row that must not see what other rows did to the process
    tuning: tuple[tuple[str, Any], ...] = ()  # from tunings.py


class Process:
    def __init__(self, name: str, command: list[str | Path], setup: Message) -> None:
        self._name = name
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            self._child = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log
            )
        except OSError as error:
            raise BenchmarkError(f"cannot start {name}: {error}") from None
        self.hello = self.ask(setup)

    def ask(self, message: Message) -> Message:
        """Send a job, and return its answer once the subject has left the processors to the next one."""
        assert self._child.stdin is not None and self._child.stdout is not None
        with contextlib.suppress(BrokenPipeError):
            self._child.stdin.write(json.dumps(message, ensure_ascii=False).encode() + b"\n")
            self._child.stdin.flush()
        for line in self._child.stdout:
            if line.startswith(b"= "):
                self._wait_until_idle()
                answer: Message = json.loads(line[2:])
                return answer | {"peak_MB": self._peak_memory() / 1e6}
        status = self._child.wait()
        self._log.seek(0)
        last_words = self._log.read()[-2000:].decode(errors="replace")
        raise BenchmarkError(f"{self._name} ended with status {status}:\n{last_words}")

    def _wait_until_idle(self) -> None:
        for _ in range(200):
            before = self._cpu_times()
            time.sleep(0.025)  # more than two ticks of the clock that counts CPU time
            if self._cpu_times() == before:
                return
        raise BenchmarkError(f"{self._name} keeps a processor busy while idle, which would slow the others")

    def _family(self) -> list[psutil.Process]:
        """The subject and what it has started, such as a server."""
        with contextlib.suppress(psutil.NoSuchProcess):
            if self._child.poll() is None:
                process = psutil.Process(self._child.pid)
                return [process, *process.children(recursive=True)]
        return []

    def _cpu_times(self) -> list[object]:
        times: list[object] = []
        for process in self._family():
            with contextlib.suppress(psutil.NoSuchProcess):
                times.append(process.cpu_times())
        return times

    def _peak_memory(self) -> int:
        """The highest resident size on Linux, and elsewhere the present one."""
        status = Path(f"/proc/{self._child.pid}/status")
        if status.exists():
            return 1024 * int(status.read_text().split("VmHWM:")[1].split()[0])
        return psutil.Process(self._child.pid).memory_info().rss

    def close(self) -> None:
        for process in self._family():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self._child.communicate()
        self._log.close()


class Pool:
    """Starts each process when it is first needed. `engine` holds extra options for our Engine."""

    def __init__(self, environments: Environments, engine: Message) -> None:
        self.environments = environments
        self._engine = engine
        self._processes: dict[Setup, Process] = {}

    def __getitem__(self, setup: Setup) -> Process:
        if setup not in self._processes:
            message: Message = {
                "model": str(setup.model),
                "threads": setup.threads,
                "sequences": setup.sequences,
                "context_size": setup.context_size,
                "draft_tokens": 0,
                "has_head": setup.has_head,
                "mmap": setup.mmap,
            }
            if setup.subject in (OURS, OUR_SERVER):
                own = {"speculate": None if setup.speculate else False, "kernels": setup.kernels}
                own |= {"mmap": setup.mmap or None, "draft": str(setup.draft) if setup.draft else None}
                message["engine"] = {
                    key: item for key, item in own.items() if item is not None
                } | self._engine
            elif setup.subject == BARE:
                message |= self[replace(setup, subject=OURS, tuning=())].hello["settings"]
            message |= setup.tuning
            self._processes[setup] = Process(setup.subject, self.environments.command(setup.subject), message)
        return self._processes[setup]

    def keep_only(self, setups: Collection[Setup] = ()) -> None:
        for setup in [setup for setup in self._processes if setup not in setups]:
            self.close(setup)

    def close(self, setup: Setup) -> None:
        if process := self._processes.pop(setup, None):
            process.close()

"""The main loop of a helper process. It reads pickles and writes JSON, each after its length."""

from __future__ import annotations

import contextlib
import json
import os
import pickle
import signal
import socket
import struct
import sys

LENGTH = struct.Struct("<Q")
_STALL = 60  # seconds


def longest_wait(seconds: float) -> float:
    """The wall time after which a job with this much processor time is taken to be blocked."""
    return 10 * seconds + _STALL


def serve(parent: int) -> None:
    limits = _Limits(parent)
    if sys.platform == "win32":
        line = socket.fromshare(sys.stdin.buffer.read())
    else:
        line = socket.socket(fileno=0)
    reader = line.makefile("rb")

    def exchange(data: bytes) -> bytes:
        line.sendall(LENGTH.pack(len(data)) + data)
        if not (head := reader.read(LENGTH.size)):
            os._exit(0)
        return reader.read(LENGTH.unpack(head)[0])

    shared, reply = pickle.loads(exchange(_encoded("ready", None))), _encoded("ready", None)
    while True:
        job, arguments, seconds, memory = pickle.loads(exchange(reply))
        limits.impose(seconds, memory)
        try:
            reply = _encoded("result", job(shared, *arguments))
        except MemoryError:
            reply = b'["memory", null]'
        except Exception as error:
            reply = _encoded("error", str(error)[:2000] or type(error).__name__)
        limits.lift()


def _encoded(kind: str, value: object) -> bytes:
    return json.dumps([kind, value], ensure_ascii=False).encode("utf-8", "surrogatepass")


if sys.platform == "win32":
    import faulthandler

    class _Limits:
        """The parent watches the limits. This only ends a job that has outlived it."""

        def __init__(self, parent: int) -> None:
            pass

        def impose(self, seconds: float, memory: int) -> None:
            faulthandler.dump_traceback_later(longest_wait(seconds), exit=True)  # which needs no GIL

        def lift(self) -> None:
            faulthandler.cancel_dump_traceback_later()

else:
    import resource

    class _Limits:
        def __init__(self, parent: int) -> None:
            def leave_with_parent(*_: object) -> None:
                if os.getppid() != parent:
                    os._exit(0)

            signal.signal(signal.SIGINT, signal.SIG_IGN)
            signal.signal(signal.SIGPROF, signal.SIG_DFL)  # which ends the process, also inside a C function
            signal.signal(signal.SIGALRM, leave_with_parent)
            signal.pthread_sigmask(signal.SIG_SETMASK, ())
            signal.setitimer(signal.ITIMER_REAL, 1, 1)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            self._start, self._usual = _address_space(), resource.getrlimit(resource.RLIMIT_AS)

        def impose(self, seconds: float, memory: int) -> None:
            if self._start:
                most, (ceiling, hard) = self._start + memory, self._usual
                most = most if ceiling == resource.RLIM_INFINITY else min(most, ceiling)
                resource.setrlimit(resource.RLIMIT_AS, (most, hard))
            signal.setitimer(signal.ITIMER_PROF, seconds)

        def lift(self) -> None:
            signal.setitimer(signal.ITIMER_PROF, 0)
            if self._start:
                resource.setrlimit(resource.RLIMIT_AS, self._usual)

    def _address_space() -> int:
        """In bytes, or 0 where the system does not say. A sanitizer starts with terabytes."""
        with contextlib.suppress(OSError), open("/proc/self/statm", "rb") as file:
            return int(file.read().split()[0]) * os.sysconf("SC_PAGE_SIZE")
        return 0

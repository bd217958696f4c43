"""The main loop of a helper process. It reads pickles and writes JSON, each after its length."""

from __future__ import annotations

import contextlib
import json
import os
import pickle
import signal
import socket
import struct

LENGTH = struct.Struct("<Q")


def serve(parent: int) -> None:
    import resource

    def leave_with_parent(*_: object) -> None:
        if os.getppid() != parent:
            os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # which ends the process, also inside a C function
    signal.signal(signal.SIGALRM, leave_with_parent)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    signal.setitimer(signal.ITIMER_REAL, 1, 1)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    start, (ceiling, hard) = _address_space(), resource.getrlimit(resource.RLIMIT_AS)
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
        if start:
            most = start + memory if ceiling == resource.RLIM_INFINITY else min(start + memory, ceiling)
            resource.setrlimit(resource.RLIMIT_AS, (most, hard))
        signal.setitimer(signal.ITIMER_PROF, seconds)
        try:
            reply = _encoded("result", job(shared, *arguments))
        except MemoryError:
            reply = b'["memory", null]'
        except Exception as error:
            reply = _encoded("error", str(error)[:2000] or type(error).__name__)
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_AS, (ceiling, hard))


def _encoded(kind: str, value: object) -> bytes:
    return json.dumps([kind, value], ensure_ascii=False).encode("utf-8", "surrogatepass")


def _address_space() -> int:
    """In bytes, or 0 where the system does not say. A sanitizer starts with terabytes."""
    with contextlib.suppress(OSError), open("/proc/self/statm", "rb") as file:
        return int(file.read().split()[0]) * os.sysconf("SC_PAGE_SIZE")
    return 0

"""Addresses of RPC workers, and the sockets that reach them."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING

from llamaaddon.errors import BackendError

if TYPE_CHECKING:
    from socket import socket as Socket

TIMEOUT = 3  # seconds for connecting, and again for the worker's greeting
_ADDRESS = re.compile(r"(?:\[([0-9a-fA-F:.]+)\]|([\w.-]+)):([0-9]{1,5})")
# A machine that loses power closes no connection: probe after 10 idle seconds, and give up 15 later.
# The first two are one option, as Linux and macOS name it.
_KEEPALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPALIVE": 10, "TCP_KEEPINTVL": 3, "TCP_KEEPCNT": 5}
# No probe is sent while data is on its way, so its 15 retries must be as quick. TCP_USER_TIMEOUT would also
# give up on a worker that only computes for long.
_TCP_RTO_MAX_MS, _LONGEST_RETRY = 44, 1500

connecting = threading.Lock()


def addresses(given: Sequence[str]) -> list[str]:
    """`given`, once each is known to be a "host:port" of its own."""
    if isinstance(given, str):
        raise TypeError(f"rpc must be a sequence of addresses, such as [{given!r}]")
    if len({_split(address) for address in given}) < len(given):
        raise ValueError(f"name each RPC worker once, not {', '.join(given)}")
    return list(given)


def _split(address: str) -> tuple[str, int]:
    match = _ADDRESS.fullmatch(address)
    if not match or not 0 < int(match[3]) < 65536:
        raise ValueError(f'an RPC worker must be given as "host:port", not {address!r}')
    return match[1] or match[2], int(match[3])


def wants_relay() -> bool:
    return os.environ.get("LLAMAADDON_RPC_DIRECT", "0") in ("", "0")


def connect(address: str) -> Socket:
    """A blocking socket connected to the worker. Raises `BackendError` within seconds."""
    import socket

    try:
        worker = socket.create_connection(_split(address), TIMEOUT)
    except (OSError, UnicodeError) as error:
        raise unreachable(address, f"{error}. Is `llamaaddon rpc-server` running there?") from None
    worker.setblocking(True)
    worker.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    notice_silence(worker)
    return worker


def notice_silence(end: Socket) -> None:
    """Have a connection fail when its peer has vanished. A listener passes this on to what it accepts."""
    import socket

    end.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in _KEEPALIVE.items():
        if hasattr(socket, option):
            end.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # before 6.15
            end.setsockopt(socket.IPPROTO_TCP, _TCP_RTO_MAX_MS, _LONGEST_RETRY)


def listen() -> Socket:
    """A loopback socket on which a relay waits for llama.cpp."""
    import socket

    listener = socket.create_server(("127.0.0.1", 0))
    listener.setblocking(True)  # whatever `socket.setdefaulttimeout` says
    return listener


def unreachable(address: str, reason: str) -> BackendError:
    return BackendError(f"cannot use the RPC worker {address}: {reason}")

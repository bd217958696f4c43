"""Lends this machine's devices to a model that another machine runs."""

from __future__ import annotations

import contextlib
import ipaddress
import socket
import threading
import warnings
from collections.abc import Callable, Sequence

from llamaaddon._core import runtime
from llamaaddon._core.devices import local, serve, statuses
from llamaaddon._core.worker import Job, Worker
from llamaaddon._host import backends, rpc, system
from llamaaddon.errors import BackendError

_POLL_SECONDS = 0.5


def serve_rpc(
    host: str = "127.0.0.1",
    port: int = 50052,
    *,
    devices: Sequence[str] | None = None,
    threads: int | None = None,
    on_ready: Callable[[str, Sequence[str]], object] | None = None,
) -> None:
    """Serve the named devices, or the GPUs, or else the CPU, to one client at a time, until the process ends.

    Port 0 picks a free one. `on_ready` gets the "host:port" and the devices' names. The protocol has no
    authentication and no encryption.
    """
    names, count = devices or _default_devices(), system.math_cores() if threads is None else threads
    host, port = _free_address(host, port)
    _warn_if_exposed(host)
    server, ended = Job(lambda: serve(f"{host}:{port}", names, count)), threading.Event()
    server.notify = ended.set
    Worker().submit(server)
    if _comes_up(ended, host, port):
        _drop_vanished_clients(host, port)
        if on_ready:
            on_ready(f"{host}:{port}", names)
    while not ended.wait(_POLL_SECONDS):
        runtime.flush_log()
    runtime.flush_log()
    server.outcome()


def _default_devices() -> list[str]:
    gpus = backends.choose_devices(local(measure=True), None)
    if not gpus and backends.built_for_gpus(found := statuses()):
        warnings.warn(f"only the CPU is served: {backends.why_no_gpu(found)}", stacklevel=1)
    return [gpu["name"] for gpu in gpus] or ["CPU"]


def _free_address(host: str, port: int) -> tuple[str, int]:
    """The address in numbers. Trying it here gives a reason for a failure, which llama.cpp would not."""
    if not 0 <= port < 65536 or not host:
        raise ValueError(f"give a host and a port between 0 and 65535, not {host}:{port}")
    try:
        with socket.create_server((host, port)) as trial:
            return trial.getsockname()[0], trial.getsockname()[1]
    except OSError as error:
        raise BackendError(f"cannot listen on {host}:{port}: {error}") from None


def _warn_if_exposed(host: str) -> None:
    if not ipaddress.ip_address(host).is_loopback:
        warnings.warn(
            f"{host} is not a loopback address, and the protocol has no authentication: whoever reaches "
            "the port can take over this process. Use a trusted network or an SSH tunnel.",
            stacklevel=1,
        )


def _drop_vanished_clients(host: str, port: int) -> None:
    """llama.cpp would wait for ever for one whose link was cut, and serve no other."""
    import psutil

    for each in psutil.Process().net_connections("tcp4"):
        if each.status == psutil.CONN_LISTEN and each.laddr == (host, port) and each.fd >= 0:
            with socket.fromfd(each.fd, socket.AF_INET, socket.SOCK_STREAM) as listener:
                listener.setblocking(True)  # whatever `socket.setdefaulttimeout` says
                rpc.notice_silence(listener)


def _comes_up(ended: threading.Event, host: str, port: int) -> bool:
    target = "127.0.0.1" if ipaddress.ip_address(host).is_unspecified else host
    while not ended.wait(0.02):
        with contextlib.suppress(OSError), socket.create_connection((target, port), _POLL_SECONDS):
            return True
    return False

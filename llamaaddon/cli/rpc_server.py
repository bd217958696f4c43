"""`llamaaddon rpc-server`: lend this machine's devices to a model that another machine runs."""

from __future__ import annotations

import argparse
import contextlib
import ipaddress
import signal
import socket
import sys
import warnings
from concurrent.futures import Future, ThreadPoolExecutor, wait

from llamaaddon import _addon
from llamaaddon._host import backends, system
from llamaaddon.errors import BackendError

_POLL_SECONDS = 0.5


def add_commands(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    """Add the `rpc-server` command."""
    parser = commands.add_parser(
        "rpc-server",
        help="serve this machine's devices to another",
        description="Serve this machine's GPUs, or else its CPU, to one client at a time. "
        "The protocol has no authentication and no encryption.",
    )
    parser.add_argument(
        "--host", default="127.0.0.1", help="IPv4 address to listen on (default: %(default)s)"
    )
    parser.add_argument("--port", type=int, default=50052, help="0 picks a free one (default: %(default)s)")
    parser.add_argument("--threads", type=int, metavar="N", help="CPU threads (default: the physical cores)")
    parser.add_argument(
        "--device",
        action="append",
        metavar="NAME",
        help="serve this device, as `llamaaddon probe` names it; may be repeated",
    )
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> None:
    threads = system.math_cores() if args.threads is None else args.threads
    names = args.device or _default_devices()
    host, port = _free_address(args.host, args.port)
    _warn_if_exposed(host)
    _addon.setLogger(lambda _, text: print(text, end="", file=sys.stderr, flush=True))
    _addon.setLoggerLogLevel(2)
    # llama.cpp's server cannot be asked to stop, and holds nothing that needs saving.
    signal.signal(signal.SIGINT, signal.SIG_DFL)

    server = ThreadPoolExecutor(1).submit(_addon._serve_rpc, f"{host}:{port}", names, threads)
    if _comes_up(server, host, port):
        print(f"Serving {', '.join(names)} on {host}:{port}", flush=True)
    while not server.done():
        wait([server], _POLL_SECONDS)
        _addon._flush_log()
    server.result()


def _default_devices() -> list[str]:
    gpus = backends.choose_devices(_addon._devices(), None)
    if not gpus and backends.built_for_gpus(statuses := _addon._backends()):
        warnings.warn(f"only the CPU is served: {backends.why_no_gpu(statuses)}", stacklevel=1)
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


def _comes_up(server: Future[None], host: str, port: int) -> bool:
    target = "127.0.0.1" if ipaddress.ip_address(host).is_unspecified else host
    while not wait([server], 0.02).done:
        with contextlib.suppress(OSError), socket.create_connection((target, port), _POLL_SECONDS):
            return True
    return False

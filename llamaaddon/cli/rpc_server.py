"""`llamaaddon rpc-server`: lend this machine's devices to a model that another machine runs."""

from __future__ import annotations

import argparse
import signal
import sys
from collections.abc import Sequence

import llamaaddon
from llamaaddon.cli import terminal
from llamaaddon.devices import serve_rpc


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
    serve_rpc(args.host, args.port, devices=args.device, threads=args.threads, on_ready=_announce)


def _announce(address: str, devices: Sequence[str]) -> None:
    llamaaddon.setLogger(lambda _, text: terminal.write(text, sys.stderr))
    llamaaddon.setLoggerLogLevel(2)
    # llama.cpp's server cannot be asked to stop, and holds nothing that needs saving.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    print(f"Serving {', '.join(devices)} on {address}", flush=True)

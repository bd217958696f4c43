"""`llamaaddon serve`: models behind OpenAI's HTTP interface."""

from __future__ import annotations

import argparse
import importlib.util
import ipaddress
import os
import re
import socket
import warnings
from pathlib import Path
from typing import Any

import llamaaddon
from llamaaddon.cli import common
from llamaaddon.models import DEFAULT_MODEL

_KEY_VARIABLE = "LLAMAADDON_API_KEY"
_APP_OPTIONS = "allow_grammars max_body_size max_requests client_timeout"
_ENGINE_OPTIONS = "max_waiting speculate draft mmap chat_template cache_dir cache_size"


def add_commands(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    """Add the `serve` command."""
    parser = commands.add_parser("serve", help="serve models to OpenAI's clients")
    parser.set_defaults(run=_serve)
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (%(default)s)")
    add("--port", type=int, default=8080, help="0 picks a free one (%(default)s)")
    add("--api-key", metavar="KEY", help=f"what clients have to send; by default ${_KEY_VARIABLE}")
    repeated: dict[str, Any] = {"action": "append", "default": []}
    add("--allow-host", **repeated, metavar="NAME", help="a name by which clients reach the server, or *")
    add("--allow-origin", **repeated, metavar="URL", help="a web page that may call the server, or *")
    add("--allow-grammars", action="store_true", help="let requests bring GBNF, which can be slow for all")
    add("--max-body-size", type=int, metavar="BYTES", help="of one request (16 MiB)")
    add("--max-requests", type=int, metavar="N", help="held at once, over all models (512)")
    add("--client-timeout", type=float, default=60, metavar="SECONDS", help="for a client that stalls (60)")
    add("--shutdown-timeout", type=float, default=30, metavar="SECONDS", help="for running answers (30)")
    add("--access-log", action="store_true", help="print a line for each request")

    common.add_memory_flags(group := common.add_engine_flags(parser, DEFAULT_MODEL, several=True))
    add = group.add_argument
    add("--max-waiting", type=int, default=256, metavar="N", help="past these, a request gets 429 (256)")
    add("--speculate", action=argparse.BooleanOptionalAction, help="draft tokens (on where it can be)")
    add("--draft", metavar="MODEL", help="draft with a smaller model, or a head's file")
    add("--mmap", action=argparse.BooleanOptionalAction, help="map the weights, so that processes share them")
    add("--chat-template", type=Path, metavar="FILE", help="a Jinja template, in place of the model's")
    add("--cache-dir", metavar="FOLDER", help="keep what prompts evaluated to on disk")
    add("--cache-size", type=int, metavar="BYTES", help="of that folder (8 GiB)")
    common.add_image_flags(parser)


def _serve(args: argparse.Namespace) -> None:
    if not all(map(importlib.util.find_spec, ("starlette", "uvicorn"))):
        raise RuntimeError('serve needs an extra: run `pip install ".[server]"` in llamaaddon\'s checkout')
    from llamaaddon.cli.listening import run
    from llamaaddon.server import create_app

    if not 0 <= args.shutdown_timeout < float("inf"):
        raise ValueError(f"--shutdown-timeout must be 0 or more seconds, not {args.shutdown_timeout}")
    key = os.environ.get(_KEY_VARIABLE) if args.api_key is None else args.api_key
    family, address = _resolved(args.host, args.port)
    if key is None and not ipaddress.ip_address(address[0]).is_loopback:
        warnings.warn(
            f"{args.host} is not loopback and there is no key, so anyone who can reach it can use the models;"
            f" set {_KEY_VARIABLE} or --api-key",
            stacklevel=1,
        )
    options = common.engine_options(args) | _given(args, _ENGINE_OPTIONS)
    engines = {
        name: llamaaddon.Engine(model, cap_context_size=True, **options)
        for name, model in _named(args.model).items()
    }
    app = create_app(
        engines,
        api_key=key,
        allowed_hosts=[args.host, *args.allow_host],
        allowed_origins=args.allow_origin,
        **_given(args, _APP_OPTIONS),
    )
    run(app, engines, family, address, args.client_timeout, args.shutdown_timeout, args.access_log)


def _given(args: argparse.Namespace, names: str) -> dict[str, Any]:
    return {name: value for name in names.split() if (value := getattr(args, name)) is not None}


def _named(models: list[str] | None) -> dict[str, str]:
    """Each is served under the text that was typed for it, or as NAME in NAME=MODEL."""
    named: dict[str, str] = {}
    for text in models or [DEFAULT_MODEL]:
        pair = None if os.path.exists(text) else re.fullmatch(r"(?!hf:)(\w[\w.:/-]*)=(.+)", text)
        name, model = pair.groups() if pair else (text, text)
        if name in named:
            raise ValueError(f"two models are named {name}; tell them apart with -m NAME=MODEL")
        named[name] = model
    return named


def _resolved(host: str, port: int) -> tuple[socket.AddressFamily, tuple[Any, ...]]:
    if not 0 <= port < 65536:
        raise ValueError(f"--port must be from 0 to 65535, not {port}")
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise ValueError(f"--host {host!r} is no address: {error}") from None
    family, *_, address = min(found, key=lambda each: each[0])  # IPv4 first, which every client tries
    return family, address

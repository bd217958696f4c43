"""`llamaaddon serve`: models behind OpenAI's, Anthropic's and Ollama's HTTP interfaces."""

from __future__ import annotations

import argparse
import contextlib
import functools
import ipaddress
import os
import socket
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import llamaaddon
from llamaaddon.cli import common
from llamaaddon.models import DEFAULT_MODEL

if TYPE_CHECKING:
    from llamaaddon.server import Served

_KEY_VARIABLE = "LLAMAADDON_API_KEY"
_APP_OPTIONS = "idle_timeout max_loaded allow_grammars max_body_size max_requests client_timeout"
_ENGINE_OPTIONS = "max_waiting speculate draft mmap chat_template cache_dir cache_size"


def add_commands(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    """Add the `serve` command."""
    parser = commands.add_parser("serve", help="serve models to OpenAI's, Anthropic's and Ollama's clients")
    parser.set_defaults(run=_serve)
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (%(default)s)")
    add("--port", type=int, default=8080, help="0 picks a free one (%(default)s)")
    add_key = parser.add_mutually_exclusive_group().add_argument
    add_key("--api-key", metavar="KEY", help=f"what clients have to send; by default ${_KEY_VARIABLE}")
    add_key("--no-api-key", action="store_true", help="listen beyond loopback even if there is no key")
    repeated: dict[str, Any] = {"action": "append", "default": []}
    add("--allow-host", **repeated, metavar="NAME", help="a name by which clients reach the server, or *")
    add("--allow-origin", **repeated, metavar="URL", help="a web page that may call the server, or *")
    add("--allow-grammars", action="store_true", help="let requests bring GBNF, which can be slow for all")
    add("--max-body-size", type=int, metavar="BYTES", help="of one request (16 MiB)")
    add("--max-requests", type=int, metavar="N", help="held at once, over all models (512)")
    add("--client-timeout", type=float, default=60, metavar="SECONDS", help="for a client that stalls (60)")
    add("--shutdown-timeout", type=float, default=30, metavar="SECONDS", help="for running answers (30)")
    add("--access-log", action="store_true", help="print a line for each request")
    add("--replicas", type=int, metavar="N", help="run this many copies on Ray Serve")
    add(
        "--ray-address", metavar="HOST:PORT", help="of a cluster that this machine is in; else Ray is started"
    )

    common.add_memory_flags(group := common.add_engine_flags(parser, DEFAULT_MODEL, several=True))
    add = group.add_argument
    add("--pulled", action="store_true", help="offer every model that `llamaaddon list` shows, on demand")
    add("--config", type=Path, metavar="FILE", help="a TOML file of models, each with its own options")
    add("--lora", **repeated, metavar="NAME=ADAPTER", help="serve the model with an adapter, under this name")
    add("--idle-timeout", type=float, metavar="SECONDS", help="unload an idle model (300; for -m, never)")
    add("--max-loaded", type=int, metavar="N", help="models in memory at once (as many as fit)")
    add("--max-waiting", type=int, default=256, metavar="N", help="past these, a request gets 429 (256)")
    add("--speculate", action=argparse.BooleanOptionalAction, help="draft tokens (on where it can be)")
    add("--draft", metavar="MODEL", help="draft with a smaller model, or a head's file")
    add("--mmap", action=argparse.BooleanOptionalAction, help="map the weights, so that processes share them")
    add("--chat-template", type=Path, metavar="FILE", help="a Jinja template, in place of the model's")
    add("--cache-dir", metavar="FOLDER", help="keep what prompts evaluated to on disk")
    add("--cache-size", type=int, metavar="BYTES", help="of that folder (8 GiB)")
    common.add_image_flags(parser)


def _serve(args: argparse.Namespace) -> None:
    common.require_extra("serve", "server")
    from llamaaddon.cli.listening import bound, run
    from llamaaddon.server import create_app

    if not 0 <= args.shutdown_timeout < float("inf"):
        raise ValueError(f"--shutdown-timeout must be 0 or more seconds, not {args.shutdown_timeout}")
    if args.replicas is not None and args.replicas < 1:
        raise ValueError(f"--replicas must be 1 or more, not {args.replicas}")
    if args.ray_address is not None and args.replicas is None:
        raise ValueError("--ray-address needs --replicas")
    if args.replicas:
        common.require_extra("--replicas", "ray")
    key = os.environ.get(_KEY_VARIABLE) if args.api_key is None else args.api_key
    family, address = _resolved(args.host, args.port)
    if key is None and not (args.no_api_key or ipaddress.ip_address(address[0]).is_loopback):
        raise ValueError(
            f"{args.host} is not loopback, so anyone who can reach it could use the models:"
            f" set {_KEY_VARIABLE} or --api-key, or say that this is meant with --no-api-key"
        )
    options = {
        "api_key": key,
        "allowed_hosts": [args.host, *args.allow_host],
        "allowed_origins": args.allow_origin,
        **_given(args, _APP_OPTIONS),
    }
    create_app({"any": llamaaddon.Engine}, **options)  # refuses a bad option before anything is downloaded
    llamaaddon.Engine(**_engine_options(args))  # and this, before there is a socket
    with bound(family, address) as listener, contextlib.ExitStack() as stack:
        served = _served(args, {})
        kinds = {name: each.card.kind if each.card else "cannot be read" for name, each in served.items()}
        if args.replicas:
            from llamaaddon.server.ray import replicated

            name = f"llamaaddon-{socket.gethostname()}-{listener.getsockname()[1]}"
            models = functools.partial(_served, args)
            app = stack.enter_context(replicated(models, args.replicas, args.ray_address, name, options))
        else:
            app = create_app(served, **options)
        run(app, kinds, listener, args.client_timeout, args.shutdown_timeout, args.access_log)


def _served(args: argparse.Namespace, share: Mapping[str, int]) -> dict[str, Served]:
    """Each replica calls this too, on its own machine, with its share of it."""
    from llamaaddon.cli.catalogue import Catalogue

    catalogue = Catalogue({**share} | _engine_options(args))
    usual = [] if args.config or args.pulled else [DEFAULT_MODEL]
    catalogue.add_named(args.model or usual, stays=args.idle_timeout is None)
    if args.config:
        catalogue.add_configured(args.config)
    catalogue.add_adapters(args.lora)
    if args.pulled:
        catalogue.add_pulled()
    return catalogue.served


def _engine_options(args: argparse.Namespace) -> dict[str, Any]:
    return common.engine_options(args) | _given(args, _ENGINE_OPTIONS)


def _given(args: argparse.Namespace, names: str) -> dict[str, Any]:
    return {name: value for name in names.split() if (value := getattr(args, name)) is not None}


def _resolved(host: str, port: int) -> tuple[socket.AddressFamily, tuple[Any, ...]]:
    if not 0 <= port < 65536:
        raise ValueError(f"--port must be from 0 to 65535, not {port}")
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise ValueError(f"--host {host!r} is no address: {error}") from None
    family, *_, address = min(found, key=lambda each: each[0])  # IPv4 first, which every client tries
    return family, address

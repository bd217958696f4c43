"""What the commands that run a model share: the Engine's flags, and reading input."""

from __future__ import annotations

import argparse
import os
import stat
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import llamaaddon

if TYPE_CHECKING:
    from llamaaddon.engine import SyncEngine


def add_engine_flags(
    parser: argparse.ArgumentParser, default_model: str, several: bool = False
) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("model")
    add = group.add_argument
    meaning = f"a GGUF file, a folder or hf:org/repo ({default_model})"
    if several:
        add("-m", "--model", action="append", metavar="[NAME=]MODEL", help=f"{meaning}; may be repeated")
    else:
        add("-m", "--model", default=default_model, help=meaning)
    add("--context-size", type=int, metavar="N", help="tokens for the prompt and the answer")
    add("--threads", type=int, metavar="N")
    add("--kernels", default="auto", metavar="NAME", help="auto, llama.cpp, or one that `probe --json` lists")
    add("--gpu-layers", type=_layers, default="auto", metavar="N", help="a number, or auto (the default)")
    add("--devices", type=_list_of(str), metavar="NAME,...", help="as `llamaaddon probe` names them")
    add("--tensor-split", type=_list_of(float), metavar="SHARE,...", help="each device's share of the layers")
    add("--rpc", type=_list_of(str), action="extend", metavar="HOST:PORT,...", help="remote workers")
    return group


def add_image_flags(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("images")
    group.add_argument("--image-tokens", type=int, metavar="N", help="the most that one image may take")
    group.add_argument("--projector", metavar="FILE", help="the mmproj file, if it is not the model's own")
    return group


def engine_options(args: argparse.Namespace) -> dict[str, Any]:
    names = ("context_size", "threads", "kernels", "gpu_layers", "devices", "tensor_split", "rpc")
    options = {name: getattr(args, name) for name in names}
    return options | {name: getattr(args, name) for name in ("projector", "image_tokens") if name in args}


def engine_from(args: argparse.Namespace, **more: Any) -> SyncEngine:
    return llamaaddon.SyncEngine(args.model, **engine_options(args), **more)


def piped_input() -> str | None:
    """What a pipe or a redirected file holds; None if standard input is neither."""
    try:
        mode = os.fstat(sys.stdin.fileno()).st_mode
    except (AttributeError, OSError, ValueError):
        return None
    if not (stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode) or stat.S_ISREG(mode)):  # Node's pipes are sockets
        return None
    return llamaaddon.decode_text(sys.stdin.buffer.read(), "standard input")


def _layers(text: str) -> int | str:
    if text != "auto" and not text.lstrip("-").isdigit():
        raise argparse.ArgumentTypeError(f"expected a number or auto, not {text!r}")
    return text if text == "auto" else int(text)


def _list_of(kind: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    def comma_separated(text: str) -> list[Any]:
        return [kind(item.strip()) for item in text.split(",")]

    return comma_separated

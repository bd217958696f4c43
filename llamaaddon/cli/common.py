"""What the commands that run a model share: the Engine's flags, and reading input."""

from __future__ import annotations

import argparse
import importlib.util
import os
import stat
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import llamaaddon

if TYPE_CHECKING:
    from llamaaddon.engine import SyncEngine

_MOST_IMAGE_BYTES = 65 * 2**20  # the Engine refuses that many
_EXTRAS = {"server": ("starlette", "uvicorn", "prometheus_client", "tomli"), "ray": ("ray",)}
_ENGINE_OPTIONS = """context_size threads kernels gpu_layers devices tensor_split rpc projector image_tokens
    cpu_experts sequences kv_type flash_attention cache_ram"""
_SAMPLING: dict[str, tuple[Callable[[str], object], str, str | None]] = {
    "max_tokens": (int, "N", "the most that an answer may have"),
    "temperature": (float, "T", "0 always takes the likeliest token"),
    "top_k": (int, "N", "sample from this many tokens; 0 is off"),
    "top_p": (float, "P", "sample from this share of the probability; 1 is off"),
    "min_p": (float, "P", "drop tokens below this share of the likeliest; 0 is off"),
    "repeat_penalty": (float, "X", "above 1, makes recent tokens less likely"),
    "presence_penalty": (float, "X", "against each token that the answer has already"),
    "frequency_penalty": (float, "X", "the same, for each time that it occurs"),
    "seed": (int, "N", None),
}


def add_engine_flags(
    parser: argparse.ArgumentParser, default_model: str | None, several: bool = False
) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("model")
    add = group.add_argument
    meaning = "a GGUF file, a folder or hf:org/repo" + (f" ({default_model})" if default_model else "")
    if several:
        add("-m", "--model", action="append", metavar="[NAME=]MODEL", help=f"{meaning}; may be repeated")
    else:
        add("-m", "--model", default=default_model, help=meaning)
    add("--context-size", type=int, metavar="N", help="tokens for a prompt and its answer (as trained)")
    add("--threads", type=int, metavar="N")
    add("--kernels", default="auto", metavar="NAME", help="auto, llama.cpp, or one that `probe --json` lists")
    add("--gpu-layers", type=_layers, default="auto", metavar="N", help="a number, or auto (the default)")
    add("--cpu-experts", type=_layers, default="auto", metavar="N", help="layers whose experts stay in RAM")
    add("--devices", type=_list_of(str), metavar="NAME,...", help="as `llamaaddon probe` names them")
    add("--tensor-split", type=_list_of(float), metavar="SHARE,...", help="each device's share of the layers")
    add("--rpc", type=_list_of(str), action="extend", metavar="HOST:PORT,...", help="remote workers")
    return group


def require_extra(feature: str, extra: str) -> None:
    if not all(map(importlib.util.find_spec, _EXTRAS[extra])):
        raise RuntimeError(
            f'{feature} needs an extra: run `pip install ".[{extra}]"` in llamaaddon\'s checkout'
        )


def add_memory_flags(group: argparse._ArgumentGroup, cache_ram: str = "a quarter of what is free") -> None:
    """Those of `serve` that `probe` needs to know."""
    add = group.add_argument
    add("--sequences", type=int, metavar="N", help="requests that run at once (4)")
    add("--kv-type", metavar="TYPE", help="quantize the cache, for example q8_0")
    add("--flash-attention", action=argparse.BooleanOptionalAction)
    add("--cache-ram", type=int, metavar="BYTES", help=f"for parked conversations ({cache_ram})")


def add_image_flags(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("images")
    group.add_argument("--image-tokens", type=int, metavar="N", help="the most that one image may take")
    group.add_argument("--projector", metavar="FILE", help="the mmproj file, if it is not the model's own")
    return group


def add_sampling_flags(group: argparse._ArgumentGroup) -> None:
    for name, (kind, metavar, meaning) in _SAMPLING.items():
        group.add_argument(f"--{name.replace('_', '-')}", type=kind, metavar=metavar, help=meaning)
    group.add_argument("--stop", action="append", metavar="TEXT", help="ends the answer; may be repeated")


def sampling_options(args: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name in (*_SAMPLING, "stop") if (value := getattr(args, name)) is not None}


def engine_options(args: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name in _ENGINE_OPTIONS.split() if (value := vars(args).get(name)) is not None}


def engine_from(args: argparse.Namespace, **more: Any) -> SyncEngine:
    return llamaaddon.SyncEngine(args.model, **engine_options(args), **more)


def piped_input(keep_line_ends: bool = False) -> str | None:
    """What a pipe or a redirected file holds; None if standard input is neither."""
    try:
        mode = os.fstat(sys.stdin.fileno()).st_mode
    except (AttributeError, OSError, ValueError):
        return None
    if not (stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode) or stat.S_ISREG(mode)):  # Node's pipes are sockets
        return None
    return llamaaddon.decode_text(sys.stdin.buffer.read(), "standard input", keep_line_ends=keep_line_ends)


def image_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_MOST_IMAGE_BYTES)


def _layers(text: str) -> int | str:
    if text != "auto" and not text.lstrip("-").isdigit():
        raise argparse.ArgumentTypeError(f"expected a number or auto, not {text!r}")
    return text if text == "auto" else int(text)


def _list_of(kind: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    def comma_separated(text: str) -> list[Any]:
        return [kind(item.strip()) for item in text.split(",")]

    return comma_separated

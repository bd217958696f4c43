"""`llamaaddon pull`, `list` and `rm`: the models that are stored on this machine."""

from __future__ import annotations

import argparse
import dataclasses
import json

from llamaaddon.cli import terminal
from llamaaddon.models import list_models, pull_model, remove_model


def add_commands(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    """Add the `pull`, `list` and `rm` commands."""
    pull = commands.add_parser("pull", help="download and convert a model ahead of time, and print its file")
    pull.add_argument("names", nargs="+", metavar="NAME", help="hf:org/repo, or any other name of a model")
    pull.add_argument("--update", action="store_true", help="move to the repository's newest revision")
    pull.set_defaults(run=_pull)

    listing = commands.add_parser("list", help="show the models that have been downloaded or converted")
    listing.add_argument("--json", action="store_true", help="print JSON, with paths, and sizes in bytes")
    listing.set_defaults(run=_list)

    remove = commands.add_parser("rm", help="delete a model's conversions from the cache")
    remove.add_argument("names", nargs="+", metavar="NAME", help="as `llamaaddon list` shows it")
    remove.set_defaults(run=_remove)


def _pull(args: argparse.Namespace) -> None:
    for name in args.names:
        terminal.write(f"{pull_model(name, update=args.update)}\n")


def _list(args: argparse.Namespace) -> None:
    models = list_models()
    if args.json:
        print(json.dumps([*map(dataclasses.asdict, models)], indent=2, default=str))
        return
    rows = [("NAME", "KIND", "TYPE", "SIZE", "IN HUGGING FACE'S CACHE")]
    rows += [
        (_one_line(each.name), each.kind, each.type, _size(each.size), _size(each.shared_size))
        for each in models
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        terminal.write("  ".join(map(str.ljust, row, widths)).rstrip() + "\n")


def _remove(args: argparse.Namespace) -> None:
    for name in args.names:
        removal = remove_model(name)
        lines = [f"Removed {name}, which freed {_size(removal.freed, 'nothing')}."]
        if removal.kept_for:
            lines.append(f"Its file is kept for {', '.join(removal.kept_for)}.")
        if removal.shared_size:
            lines.append(
                f"{_size(removal.shared_size)} remain in Hugging Face's cache, which other programs share; "
                f"`hf cache rm model/{removal.repository}` frees them."
            )
        terminal.write("".join(f"{_one_line(line)}\n" for line in lines))


def _one_line(text: str) -> str:
    """A file's name may hold line breaks, which would pass for rows."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def _size(size: int, zero: str = "-") -> str:
    for unit, bits in ("GiB", 30), ("MiB", 20), ("KiB", 10):
        if size >> bits:
            return f"{size / 2**bits:.1f} {unit}"
    return f"{size} bytes" if size else zero

"""The `llamaaddon` command. Each module of this package adds its own subcommands."""

from __future__ import annotations

import argparse
import importlib
import logging
import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

import llamaaddon
from llamaaddon.cli import terminal
from llamaaddon.errors import LlamaError

__all__ = ["main"]

_MODULES = ("generate", "batch", "serve", "embed", "convert", "downloads", "probe", "rpc_server")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        terminal.write(f"{self.prog}: {message} (see --help)\n", sys.stderr)
        self.exit(2)


class _Version(argparse.Action):
    """Looking the version up takes a while, so it waits until it is asked for."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> NoReturn:
        print(parser.prog, llamaaddon.__version__)
        parser.exit()


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _report(f"warning: {record.getMessage()}")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line and return the exit status. An error is one line on stderr."""
    terminal.prepare_streams()
    parser = _Parser(prog="llamaaddon", description="Run local language models.")
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in _MODULES:
        importlib.import_module(f"{__name__}.{name}").add_commands(commands)
    usual, logging.lastResort = logging.lastResort, _Warnings(logging.WARNING)
    try:
        try:
            with warnings.catch_warnings():
                warnings.showwarning = lambda message, *_, **__: _report(f"warning: {message}")
                args = parser.parse_args(arguments)
                args.run(args)
        finally:
            logging.lastResort = usual
            sys.stdout.flush()
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the reader has seen enough, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (LlamaError, OSError, RuntimeError, TypeError, ValueError, MemoryError) as error:
        _report(str(error) or type(error).__name__)
        return 1
    return 0


def _report(message: str) -> None:
    terminal.write(f"llamaaddon: {' '.join(message.split())}\n", sys.stderr)

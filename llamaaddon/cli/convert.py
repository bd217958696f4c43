"""`llamaaddon convert`: write a model as a GGUF file."""

import argparse

from llamaaddon.cli import terminal
from llamaaddon.models import FILE_TYPE_NAMES, convert_model


def add_commands(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    """Add the `convert` command."""
    parser = commands.add_parser(
        "convert",
        help="convert or quantize a model to GGUF",
        description="Convert or quantize a model to GGUF, and print the path of the result.",
    )
    parser.add_argument(
        "source",
        metavar="SOURCE",
        help="hf:org/repo, a Hugging Face or PEFT folder, an RWKV .pth file or a GGUF file",
    )
    parser.add_argument(
        "-o", "--output", metavar="FILE", help="the file to write (default: in the model cache)"
    )
    parser.add_argument(
        "--type",
        metavar="TYPE",
        help=f"one of {', '.join(FILE_TYPE_NAMES)} (default: what loading it by name gives, or q8_0)",
    )
    parser.add_argument("--base", metavar="MODEL", help="an adapter's model, if not the one that it names")
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> None:
    terminal.write(f"{convert_model(args.source, args.output, args.type, base=args.base)}\n")

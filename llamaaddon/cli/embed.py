"""`llamaaddon embed`: print a unit vector for each text."""

from __future__ import annotations

import argparse

from llamaaddon.cli import common
from llamaaddon.errors import ContextFullError

_DEFAULT_MODEL = "hf:sentence-transformers/all-MiniLM-L6-v2"


def add_commands(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    """Add the `embed` command."""
    parser = commands.add_parser("embed", help="print a unit vector for each text, as one JSON array a line")
    parser.add_argument("texts", nargs="*", metavar="TEXT", help="by default, each line of piped input")
    parser.add_argument("--truncate", action="store_true", help="cut a text that is too long")
    prompts = parser.add_mutually_exclusive_group()
    prompts.add_argument(
        "--prompt-name", metavar="NAME", help="one of the model's prompts, such as query or document"
    )
    prompts.add_argument(
        "--prompt", metavar="TEXT", help="what to put before each text, instead of the model's own"
    )
    common.add_engine_flags(parser, _DEFAULT_MODEL)
    parser.set_defaults(run=_embed)


def _embed(args: argparse.Namespace) -> None:
    texts = args.texts
    if not texts:
        if not (piped := common.piped_input()):
            raise ValueError("there is no text: give some as arguments, or pipe in one on each line")
        texts = piped.removesuffix("\n").split("\n")  # blank ones too, so that the output lines up
    with common.engine_from(args) as engine:
        try:
            vectors = engine.embed(
                texts, truncate=args.truncate, prompt_name=args.prompt_name, prompt=args.prompt
            )
        except ContextFullError as error:
            raise ContextFullError(str(error).replace("truncate=True", "--truncate")) from None
    line = f"[{', '.join(['%.9g'] * vectors.shape[1])}]"  # as many digits as single precision needs
    for vector in vectors:
        print(line % tuple(vector.tolist()))

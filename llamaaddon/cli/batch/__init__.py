"""`llamaaddon batch`: answer a file of requests, or a table of prompts."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import llamaaddon
from llamaaddon.cli import common, terminal
from llamaaddon.models import DEFAULT_MODEL

if TYPE_CHECKING:
    from llamaaddon.cli.batch.reading import Row


def add_commands(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    """Add the `batch` command."""
    parser = commands.add_parser("batch", help="answer a file in OpenAI's batch format, or a CSV")
    add = parser.add_argument
    add("input", type=Path, metavar="FILE", help="a request on each line; with --prompt, a CSV")
    add("-o", "--output", type=Path, required=True, metavar="FILE", help="JSON lines; an earlier run resumes")
    add = (table := parser.add_argument_group("for a CSV")).add_argument
    add("--prompt", metavar="TEMPLATE", help='with columns in braces, as in "Summarise: {review}"')
    add("--system", metavar="TEXT", help="the system prompt")
    add("--id-column", metavar="NAME", help="where each row's custom_id is (row-N, as the sheet counts)")
    common.add_sampling_flags(table)
    common.add_memory_flags(common.add_engine_flags(parser, DEFAULT_MODEL), cache_ram="1 GiB")
    common.add_image_flags(parser)
    # The rows are in order, so only the latest are worth parking.
    parser.set_defaults(run=_batch, sequences=4, cache_ram=1 << 30)


def _batch(args: argparse.Namespace) -> None:
    common.require_extra("batch", "server")
    from llamaaddon.cli.batch.answering import answer_all
    from llamaaddon.cli.batch.ledger import opened

    if args.output.exists() and args.output.samefile(args.input):
        raise ValueError(f"{args.output} is the input: give -o another file")
    engine = llamaaddon.Engine(args.model, **common.engine_options(args))
    with opened(_rows(args), args.output, args.model) as ledger:
        if ledger.answered < ledger.total:
            answer_all(ledger, engine, args.model, args.sequences)
    summary = f"answered {ledger.answered:,} of {ledger.total:,} rows in {args.output}"
    if ledger.first_failure:
        raise ValueError(f"{summary}; the others have an error there, such as {ledger.first_failure}")
    terminal.notice(summary)


def _rows(args: argparse.Namespace) -> Iterator[Row]:
    from llamaaddon.cli.batch import reading

    sampling = common.sampling_options(args)
    if args.prompt is not None:
        return reading.table(args.input, args.prompt, args.system, args.id_column, sampling)
    if args.input.suffix.lower() in (".csv", ".tsv"):
        raise ValueError('a CSV needs --prompt, with its columns in braces, as in "Summarise: {review}"')
    if sampling or args.system or args.id_column:
        raise ValueError("--system, --id-column and sampling flags go with --prompt; a request has its own")
    return reading.requests(args.input)

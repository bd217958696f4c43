"""The README's figures. They are taken from a page's cells, so the two always agree."""

import re
from collections.abc import Iterator, Mapping

from benchmarks.environments import BARE
from benchmarks.report import RATIO, Line

_SHAPES = {
    "qwen3.5-0.8b": "Qwen3.5-0.8B, random weights",
    "qwen3.6": "Qwen3.6-35B-A3B, a few layers of random weights",
    "gpt-oss": "gpt-oss-20b, a few layers of random weights",
}
_HEADINGS = "| Model | Reading a prompt | Writing one stream | Writing eight streams |\n|---|---|---|---|"


def headline(tables: Mapping[str, Mapping[str, Line]]) -> Iterator[str]:
    """For each machine, a sentence and a table of our speed over the bare loop's."""
    rows: dict[str, list[str]] = {}
    for model, lines in _models(tables):
        for machine in dict.fromkeys(line.machine for line in lines if line):
            cells = [_gain(line) if line and line.machine == machine else "" for line in lines]
            if any(cells):
                rows.setdefault(machine, []).append(f"| {model} | {' | '.join(cells)} |")
    for machine, own in rows.items():
        *_, cpu, _, threads = machine.split("; ")
        cores = threads.partition(",")[0]
        yield f"Our speed over that of llama.cpp in a bare C++ loop, with **{cores}**. The CPU: {cpu}."
        yield "\n".join([_HEADINGS, *own])


def _models(tables: Mapping[str, Mapping[str, Line]]) -> Iterator[tuple[str, list[Line | None]]]:
    """Those that were measured with the default options, each with a line for each column."""
    for title, lines in tables.items():
        if "`" not in title:
            yield title, [lines.get(name) for name in ("prompt", "greedy", "streams")]
            for family, model in _SHAPES.items():
                yield model, [lines.get(f"{work}:{family}") for work in ("prompt", "stream", "streams")]


def _gain(line: Line) -> str:
    found = re.search(rf"([\d.]+)(?: \([^)]*\))? × {BARE}", line.cells.get(RATIO, ""))
    return f"{found[1]} ×" if found else ""

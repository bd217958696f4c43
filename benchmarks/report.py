"""A row as `measuring.measure` returns it, put into words: for the terminal, and as a table's cells."""

import re
import statistics
from collections.abc import Iterable
from typing import NamedTuple

from benchmarks.environments import BARE, OUR_SERVER, OURS
from benchmarks.measuring import FASTEST_PEER
from benchmarks.processes import Message

RATIO = "Ratio (95% interval)"


class Line(NamedTuple):
    """A published row, and how it was measured."""

    cells: dict[str, str]  # by heading
    machine: str
    options: str
    peers: str


def summary(row: Message) -> str:
    lines = [f"  {label}: {_spread(item)} {item['tuning'] or ''}" for label, item in row["subjects"].items()]
    lines += [f"  -> {_goal(target)}: {_outcome(target)}" for target in row["targets"]]
    return "\n".join([f"{row['title']} ({row['unit']}; {row['rounds']} rounds)", *lines])


def cells(row: Message, side_by_side: bool) -> dict[str, str]:
    """By their columns' headings. The subjects have a column each, or else share one.

    Targets are for contributors, so a page gets only the comparisons that they are about.
    """
    figures = {label: _spread(item) for label, item in row["subjects"].items()}
    if not side_by_side:
        figures = {"Measured": "<br>".join(f"{label}: {figure}" for label, figure in figures.items())}
    compared = [target for target in row["targets"] if target["against"] and target["median"] is not None]
    return {
        "Work": f"{row['title']} ({row['unit']})",
        **figures,
        "Rounds": str(row["rounds"]),
        RATIO: "<br>".join(map(_comparison, compared)),
    }


def peer_versions(rows: Iterable[Message]) -> str:
    subjects = [subject for row in rows for subject in row["subjects"].values()]
    versions = [_version(item) for item in subjects if item["subject"] not in (OURS, OUR_SERVER, BARE)]
    return "; ".join(dict.fromkeys(versions))


def _version(subject: Message) -> str:
    """With the widest instruction set that it was built for, if it says."""
    sets = re.findall(r"(AVX2|AVX_VNNI|AVX512|AVX512_VNNI) = 1", subject.get("system", ""))
    widest = f" with {max(sets, key=lambda name: ('512' in name, len(name)))}" if sets else ""
    return f"{subject['subject'].partition(',')[0]} {subject['version']}{widest}"


def _spread(subject: Message) -> str:
    """The median, and half the distance between the quartiles."""
    if len(subject["values"]) < 4:
        return _number(subject["median"])
    low, _, high = statistics.quantiles(subject["values"], method="inclusive")
    return f"{_number(subject['median'])} ±{_number((high - low) / 2, 2)}"


def _goal(target: Message) -> str:
    bound = f"{'≤' if target['at_most'] else '≥'} {target['bound']:g}"
    against = target["against"]
    if against == FASTEST_PEER and "opponent" in target:
        against = f"{against} ({target['opponent']})"
    return bound if against is None else f"{bound} {'over' if target['difference'] else '×'} {against}"


def _outcome(target: Message) -> str:
    if target["median"] is None:
        return "not run"
    if target["interval"] is None:
        return f"{_number(target['median'])}, too few rounds"
    verdict = {True: "met", False: "missed", None: "undecided"}[target["met"]]
    return f"{_estimate(target)} {verdict}"


def _comparison(target: Message) -> str:
    return f"{_estimate(target)} {'over' if target['difference'] else '×'} {target['opponent']}"


def _estimate(target: Message) -> str:
    """The median, with its interval if there were enough rounds for one."""
    interval = " ({} to {})".format(*map(_number, target["interval"])) if target["interval"] else ""
    return _number(target["median"]) + interval


def _number(value: float, digits: int = 3) -> str:
    return f"{value:,.0f}" if abs(value) >= 10 ** (digits - 1) else f"{value:#.{digits}g}".rstrip(".")

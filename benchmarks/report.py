"""Results on disk, and as Markdown tables and a chart.

A results file is JSON: tables by title, each with its rows by name, as `measuring.measure` returns them.
"""

import json
import re
import statistics
from collections.abc import Iterator
from html import escape
from pathlib import Path

from benchmarks.environments import BARE, OURS, PEERS, BenchmarkError
from benchmarks.measuring import FASTEST_PEER
from benchmarks.processes import Message
from benchmarks.rows import ROWS
from llamaaddon._host.files import replacing

Tables = dict[str, dict[str, Message]]

START, END = "<!-- benchmarks: start -->", "<!-- benchmarks: end -->"
_PALETTE = ("#0072b2", "#888888", "#444444", "#009e73", "#e69f00", "#cc79a7", "#d55e00")
_COLOURS = dict(zip((OURS, BARE, *PEERS), _PALETTE, strict=True))
_CHARTED = ("prompt", "greedy", "streams", "edit")


def load(path: Path) -> Tables:
    try:
        tables: Tables = json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError as error:
        raise BenchmarkError(f"{path} is not a results file: {error}") from None
    return tables


def save(path: Path, table: str, name: str, row: Message) -> None:
    """Add or replace one row, and keep all the others."""
    tables = load(path)
    rows = tables.get(table, {}) | {name: row}
    tables[table] = {known: rows[known] for known in ROWS if known in rows} | rows
    _write(path, json.dumps(json.loads(json.dumps(tables), parse_float=_rounded), indent=1) + "\n")


def publish(tables: Tables, page: Path) -> None:
    """Replace what lies between the page's markers, and write the chart beside it."""
    before, _, rest = (page.read_text("utf-8") if page.exists() else "").partition(START)
    _, marker, after = rest.partition(END)
    if not marker:
        raise BenchmarkError(f"{page} must have the lines {START} and {END}")
    picture, drawing = page.with_suffix(".svg"), chart(tables)
    image = ""
    if drawing:
        _write(picture, drawing)
        image = f"![Speed beside the other bindings]({picture.name})\n\n"
    _write(page, f"{before}{START}\n\n{image}{markdown(tables)}\n{END}{after}")


def markdown(tables: Tables) -> str:
    """Rows that were measured on different machines never share a table."""
    lines = []
    for title, rows in tables.items():
        lines.append(f"### {title}\n")
        for machine in dict.fromkeys(row["machine"] for row in rows.values()):
            lines += _table(machine, {name: row for name, row in rows.items() if row["machine"] == machine})
    return "\n".join(lines)


def summary(row: Message) -> str:
    """One row as plain lines, for the terminal."""
    lines = [f"  {label}: {_spread(item)} {item['tuning'] or ''}" for label, item in row["subjects"].items()]
    lines += [f"  -> {_goal(target)}: {_outcome(target)}".replace("**", "") for target in row["targets"]]
    return "\n".join([f"{row['title']} ({row['unit']}; {row['rounds']} rounds)", *lines])


def _table(machine: str, rows: dict[str, Message]) -> Iterator[str]:
    beside_peers = [row for name, row in rows.items() if name in ROWS and ROWS[name].group == "peers"]
    others = [row for row in rows.values() if row not in beside_peers]
    if beside_peers:
        labels = [*dict.fromkeys(label for row in beside_peers for label in row["subjects"])]
        yield from _header(labels)
        for row in beside_peers:
            yield _line(
                row, [_spread(row["subjects"][key]) if key in row["subjects"] else "" for key in labels]
            )
        yield ""
    if others:
        yield from _header(["Measured"])
        for row in others:
            yield _line(
                row, ["<br>".join(f"{key}: {_spread(item)}" for key, item in row["subjects"].items())]
            )
        yield ""
    subjects = [subject for row in rows.values() for subject in row["subjects"].values()]
    versions = dict.fromkeys(_version(item) for item in subjects if item["subject"] != BARE)
    peers = [name for name in versions if not name.startswith(OURS)]
    yield f"{'; '.join([machine, *peers])}.\n"
    yield "\n".join(["```sh", *dict.fromkeys(row["command"] for row in rows.values()), "```\n"])


def _version(subject: Message) -> str:
    """With the widest instruction set that it was built for, if it says."""
    sets = re.findall(r"(AVX2|AVX_VNNI|AVX512|AVX512_VNNI) = 1", subject.get("system", ""))
    widest = f" with {max(sets, key=lambda name: ('512' in name, len(name)))}" if sets else ""
    return f"{subject['subject'].partition(',')[0]} {subject['version']}{widest}"


def _header(labels: list[str]) -> list[str]:
    columns = ["Work", *labels, "Rounds", "Target", "Result (95% interval)"]
    return [f"| {' | '.join(columns)} |", "|---" * len(columns) + "|"]


def _line(row: Message, cells: list[str]) -> str:
    judged = [target for target in row["targets"] if target["median"] is not None]
    goals, outcomes = ("<br>".join(map(describe, judged)) for describe in (_goal, _outcome))
    columns = [f"{row['title']} ({row['unit']})", *cells, str(row["rounds"]), goals, outcomes]
    return f"| {' | '.join(columns)} |"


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
    low, high = map(_number, target["interval"])
    verdict = {True: "met", False: "**missed**", None: "undecided"}[target["met"]]
    return f"{_number(target['median'])} ({low} to {high}) {verdict}"


def _number(value: float, digits: int = 3) -> str:
    return f"{value:,.0f}" if abs(value) >= 10 ** (digits - 1) else f"{value:#.{digits}g}".rstrip(".")


def _rounded(text: str) -> float:
    return float(f"{float(text):.6g}")


def chart(tables: Tables) -> str:
    """A line of panels for each model that was measured with its default options; or nothing."""
    parts, y = [], 8
    for title, rows in tables.items():
        panels = [rows[name] for name in _CHARTED if name in rows]
        if not panels or "`" in title:
            continue
        labels = [label for label in _COLOURS if any(label in row["subjects"] for row in panels)]
        heading = f'<tspan font-weight="bold">{escape(title)}</tspan>, tokens a second'
        parts.append(f'<text x="12" y="{y + 16}" font-size="14">{heading}</text>')
        for index, label in enumerate(labels):
            name = "llama.cpp, bare loop" if label == BARE else label
            parts.append(f'<text x="126" y="{y + 54 + 15 * index}" text-anchor="end">{name}</text>')
        for column, row in enumerate(panels):
            bars = "".join(_bars(row, labels))
            parts.append(f'<g transform="translate({134 + 190 * column} {y + 26})">{bars}</g>')
        y += 56 + 15 * len(labels)
    if not parts:
        return ""
    size = f'width="900" height="{y}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="11">'
    return "\n".join([opening, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])


def _bars(row: Message, labels: list[str]) -> Iterator[str]:
    """Scaled to the row's fastest."""
    yield f'<text y="12">{escape(row["title"].partition(",")[0])}</text>'
    speeds = {label: row["subjects"][label]["median"] for label in labels if label in row["subjects"]}
    for label, speed in speeds.items():
        y, width = 18 + 15 * labels.index(label), round(135 * speed / max(speeds.values()))
        yield f'<rect y="{y}" width="{width}" height="12" fill="{_COLOURS[label]}"/>'
        yield f'<text x="{4 + width}" y="{y + 10}">{_number(speed)}</text>'


def _write(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_bytes(text.encode())

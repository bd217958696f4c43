"""A Markdown page of results, which is the only record of them: it is read, merged with a run, and written.

Between its markers, each model has a section for each machine: a heading, tables with a line for each
row, the machine, and the commands that measured those rows, each under the versions of its peers.
"""

import re
from collections.abc import Iterator
from pathlib import Path

from benchmarks import report
from benchmarks.chart import chart
from benchmarks.environments import BARE, OURS, PEERS, BenchmarkError
from benchmarks.headline import headline
from benchmarks.processes import Message
from benchmarks.report import Line
from benchmarks.rows import ROWS
from llamaaddon._host.files import replacing

_START, _END = "<!-- benchmarks: start -->", "<!-- benchmarks: end -->"
_COMMAND = re.compile(r"^(?:# Beside (.*)\n)?python -m benchmarks (.*?) (--.*)", re.MULTILINE)
_FIRST_COLUMNS = ("Work", OURS, BARE, *PEERS)
_LAST_COLUMNS = ("Rounds", report.RATIO)


class Page:
    """A file that does not exist yet is a page with no results."""

    def __init__(self, path: Path) -> None:
        if path.suffix != ".md" or not path.parent.is_dir():
            raise BenchmarkError(f"the report must be a .md file in a folder that exists, not {path}")
        self._path = path
        self._tables: dict[str, dict[str, Line]] = {}
        text = path.read_text("utf-8") if path.exists() else f"{_START}{_END}\n"
        try:
            self._before, block, self._after = re.split(f"{_START}|{_END}", text)
            for section in block.split("\n### ")[1:]:
                title, _, body = section.strip().partition("\n\n")
                self._tables.setdefault(title, {}).update(_read_section(body))
        except (KeyError, ValueError):
            raise BenchmarkError(f"{path} is not a report, with tables between {_START} and {_END}") from None

    def publish(self, run: Message) -> None:
        """Replace or add the rows of the run, keep all others, and draw the chart beside the page."""
        for title, rows in run["tables"].items():
            lines, peers = self._tables.get(title, {}), report.peer_versions(rows.values())
            for name, row in rows.items():
                cells = report.cells(row, side_by_side=ROWS[name].group == "peers")
                lines[name] = Line(cells, run["machine"], run["options"], peers)
            self._tables[title] = {name: lines[name] for name in ROWS if name in lines} | lines
        blocks = [*self._draw_chart(), *self._sections()]
        _write(self._path, "\n\n".join([self._before + _START, *blocks, _END + self._after]))

    def summarise(self, readme: Path) -> None:
        """Put the main figures between the markers of another file."""
        before, _, after = re.split(f"{_START}|{_END}", readme.read_text("utf-8"))
        _write(readme, "\n\n".join([before + _START, *headline(self._tables), _END + after]))

    def _draw_chart(self) -> Iterator[str]:
        """Yields its link, if there is anything to draw."""
        if drawing := chart(self._tables):
            _write(picture := self._path.with_suffix(".svg"), drawing)
            yield f"![Speed beside the other bindings]({picture.name})"

    def _sections(self) -> Iterator[str]:
        """Rows that were measured on different machines never share a table."""
        for title, lines in self._tables.items():
            for machine in dict.fromkeys(line.machine for line in lines.values()):
                own = {name: line for name, line in lines.items() if line.machine == machine}
                shared_column = {name: line for name, line in own.items() if "Measured" in line.cells}
                side_by_side = {name: line for name, line in own.items() if name not in shared_column}
                tables = [_table(some) for some in (side_by_side, shared_column) if some]
                yield from (f"### {title}", *tables, f"{machine}.", _commands(own))


def _read_section(body: str) -> Iterator[tuple[str, Line]]:
    *tables, machine, commands = body.split("\n\n")
    sources = {
        name: (machine.removesuffix("."), options, peers)
        for peers, names, options in _COMMAND.findall(commands)
        for name in names.split()
    }
    for table in tables:
        headings, _, *rows = ([cell.strip() for cell in row.split("|")[1:-1]] for row in table.splitlines())
        for row in rows:
            cells = {heading: cell for heading, cell in zip(headings, row, strict=True) if cell}
            name = cells.pop("Row").strip("`")
            yield name, Line(cells, *sources[name])


def _table(lines: dict[str, Line]) -> str:
    used = dict.fromkeys(heading for line in lines.values() for heading in line.cells)
    headings = [heading for heading in _FIRST_COLUMNS if heading in used]
    headings += [heading for heading in used if heading not in _FIRST_COLUMNS + _LAST_COLUMNS]
    headings += _LAST_COLUMNS
    rows = [f"| Row | {' | '.join(headings)} |", "|---" * (1 + len(headings)) + "|"]
    for name, line in lines.items():
        rows.append(f"| `{name}` | {' | '.join(line.cells.get(heading, '') for heading in headings)} |")
    return "\n".join(rows)


def _commands(lines: dict[str, Line]) -> str:
    runs: dict[tuple[str, str], list[str]] = {}
    for name, line in lines.items():
        runs.setdefault((line.peers, line.options), []).append(name)
    commands = [
        (f"# Beside {peers}\n" if peers else "") + f"python -m benchmarks {' '.join(names)} {options}"
        for (peers, options), names in runs.items()
    ]
    return "\n".join(["```sh", *commands, "```"])


def _write(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_bytes(text.encode())

"""The chart of a page's main rows, as SVG. It is drawn from the tables' cells, so the two always agree."""

from collections.abc import Iterator, Mapping
from html import escape

from benchmarks.environments import BARE, OURS, PEERS
from benchmarks.report import Line

_PALETTE = ("#0072b2", "#888888", "#444444", "#e69f00", "#cc79a7", "#d55e00")
_COLOURS = dict(zip((OURS, BARE, *PEERS), _PALETTE, strict=True))
_CHARTED = ("prompt", "greedy", "streams", "edit")


def chart(tables: Mapping[str, Mapping[str, Line]]) -> str:
    """A line of panels for each model that was measured with its default options; or nothing."""
    parts, y = [], 8
    for title, lines in tables.items():
        panels = [lines[name].cells for name in _CHARTED if name in lines]
        if not panels or "`" in title:
            continue
        labels = [label for label in _COLOURS if any(label in cells for cells in panels)]
        heading = f'<tspan font-weight="bold">{escape(title)}</tspan>, tokens a second'
        parts.append(f'<text x="12" y="{y + 16}" font-size="14">{heading}</text>')
        for index, label in enumerate(labels):
            name = "llama.cpp, bare loop" if label == BARE else label
            parts.append(f'<text x="126" y="{y + 54 + 15 * index}" text-anchor="end">{name}</text>')
        for column, cells in enumerate(panels):
            bars = "".join(_bars(cells, labels))
            parts.append(f'<g transform="translate({134 + 190 * column} {y + 26})">{bars}</g>')
        y += 56 + 15 * len(labels)
    if not parts:
        return ""
    size = f'width="900" height="{y}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="11">'
    return "\n".join([opening, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])


def _bars(cells: Mapping[str, str], labels: list[str]) -> Iterator[str]:
    """Scaled to the row's fastest."""
    work = cells["Work"].rpartition(" (")[0].partition(",")[0]
    yield f'<text y="12">{escape(work)}</text>'
    medians = {label: cells[label].partition(" ")[0] for label in labels if label in cells}
    speeds = {label: float(median.replace(",", "")) for label, median in medians.items()}
    for label, speed in speeds.items():
        y, width = 18 + 15 * labels.index(label), round(135 * speed / max(speeds.values()))
        yield f'<rect y="{y}" width="{width}" height="12" fill="{_COLOURS[label]}"/>'
        yield f'<text x="{4 + width}" y="{y + 10}">{medians[label]}</text>'

"""The rows of a batch, from OpenAI's format or from a table, one at a time."""

from __future__ import annotations

import csv
import io
import itertools
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from pydantic_core import from_json

from llamaaddon import decode_text

_CHAT = "/v1/chat/completions"
_ROUTES = (_CHAT, "/v1/completions", "/v1/responses", "/v1/embeddings", "/v1/rerank")
_PLACE = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")
_ONE_COLUMN = "\x1f"  # a delimiter that no sheet has, so that commas stay in the cell
_TITLE_ROWS = 50  # at most, above the header


class Row(NamedTuple):
    place: str  # as in "line 3"
    custom_id: str | None
    url: str = ""
    body: dict[str, Any] | None = None
    fault: str | None = None  # why there is no body


def requests(path: Path) -> Iterator[Row]:
    with _open(path) as file:
        for number, line in enumerate(file, 1):
            if line := line.lstrip("\ufeff").strip():  # joined files have a byte-order mark each
                yield _request(f"line {number}", line)


def _request(place: str, line: str) -> Row:
    try:
        given = from_json(line, allow_inf_nan=False, cache_strings="keys")
    except ValueError as error:
        return Row(place, None, fault=f"it is not valid JSON: {error}".replace("line 1 column", "column"))
    if not isinstance(given, dict) or not isinstance(name := given.get("custom_id"), str):
        return Row(place, None, fault="it must be an object whose custom_id is text")
    if given.get("method", "POST") != "POST":
        return Row(place, name, fault='method must be "POST"')
    if (url := given.get("url")) not in _ROUTES:
        return Row(place, name, fault=f"url must be one of {', '.join(_ROUTES)}")
    if not isinstance(body := given.get("body"), dict):
        return Row(place, name, fault="body must be an object")
    return Row(place, name, url, {key: item for key, item in body.items() if key not in ("model", "stream")})


def table(
    path: Path, template: str, system: str | None, id_column: str | None, options: dict[str, Any]
) -> Iterator[Row]:
    """Cells stay text, as they were saved. Rows are numbered as a spreadsheet shows them."""
    if not (used := [name for name in _PLACE.findall(template) if name]):
        raise ValueError('--prompt names no column: put one in braces, as in "Summarise: {review}"')
    wanted = [*used, *filter(None, [id_column])]
    opening = [] if system is None else [{"role": "system", "content": system}]
    csv.field_size_limit(2**31 - 1)
    with _open(path) as file:
        delimiter, above, header = _header(file, path, wanted)
        for number, cells in _records(file, path, delimiter, above):
            if not any(cells) or (len(header) > 1 and [*map(_plain, cells)] == header):
                continue
            padded = cells + [""] * len(header)  # Excel leaves out empty cells at the end of some rows
            cell = {name: padded[header.index(_plain(name))] for name in wanted}
            place, name = f"row {number}", cell[id_column] or None if id_column else f"row-{number}"
            if any(cells[len(header) :]):
                yield Row(place, name, fault=f"it has more cells than the header: quote its {delimiter!r}")
            elif name is None or not any(map(cell.get, used)):
                yield Row(place, name, fault=f"it has nothing under {used[0] if name else id_column!r}")
            else:
                messages = [*opening, {"role": "user", "content": _filled(template, cell)}]
                yield Row(place, name, _CHAT, {"messages": messages, **options})


def _filled(template: str, cell: dict[str, str]) -> str:
    return _PLACE.sub(lambda found: cell[found[1]] if found[1] else found[0][0], template)


def _header(file: TextIO, path: Path, wanted: list[str]) -> tuple[str, int, list[str]]:
    """The delimiter, number and names of the first row that has the wanted columns."""
    lines, names = list(itertools.islice(file, _TITLE_ROWS)), set(map(_plain, wanted))
    file.seek(0)
    rows = [
        (delimiter, number, [*map(_plain, cells)])
        for delimiter in (_ONE_COLUMN, *",;\t|")
        for number, cells in enumerate(csv.reader(lines, delimiter=delimiter, skipinitialspace=True), 1)
    ]
    if not (fitting := [row for row in rows if names <= set(row[2])]):
        seen = max((row[2] for row in rows if row[1] < 5), key=len, default=[])
        lacking = ", ".join(repr(name) for name in wanted if _plain(name) not in seen)
        raise ValueError(
            f"{path} has no column {lacking}; its header seems to be {seen!r:.300}."
            " For a brace itself, write {{ or }}"
        )
    found = min(fitting, key=lambda row: (row[1], -len(row[2])))
    if sum(map(bool, found[2])) == 1 and (wider := [row for row in fitting if sum(map(bool, row[2])) > 1]):
        raise ValueError(
            f"{path}: the header may be row {found[1]} or {wider[0][1]}; delete any title above it"
        )
    if twice := [name for name in names if found[2].count(name) > 1]:
        raise ValueError(f"{path} has several columns named {twice[0]!r}: rename one")
    return found


def _records(file: TextIO, path: Path, delimiter: str, above: int) -> Iterator[tuple[int, list[str]]]:
    reader, number = csv.reader(file, delimiter=delimiter, skipinitialspace=True, strict=True), 0
    try:
        for number, cells in enumerate(reader, 1):
            if number > above:
                yield number, [cell.strip() for cell in cells]
    except csv.Error as error:  # after which nobody can tell where the rows begin
        raise ValueError(f"{path}, row {number + 1}: a quotation mark is out of place ({error})") from None


def _plain(name: str) -> str:
    return " ".join(unicodedata.normalize("NFC", name).casefold().replace("_", " ").split())


def _open(path: Path) -> TextIO:
    """UTF-8 is read as it is needed. Any other encoding has to be found out from the whole file."""
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} must be a plain file, so that a later run can read it again")
    with path.open("rb") as file:
        if file.read(4) in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
            raise ValueError(f"{path} is a workbook or an archive: save it as CSV")
    with path.open(encoding="utf-8", errors="surrogateescape") as text:
        is_utf_8 = not any(re.search("[\0\udc80-\udcff]", line) for line in text)
    if is_utf_8:
        return path.open(encoding="utf-8-sig")
    return io.StringIO(decode_text(path.read_bytes(), str(path)))

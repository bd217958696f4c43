"""Which rows of a batch are left. They wait in a temporary database, so that memory does not grow with them.

The output is the only record that lasts. A line's `id` is a digest of the model and the row, by which a
later run knows what the line answers.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import shutil
import sqlite3
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import filelock
from pydantic_core import from_json, to_json

from llamaaddon.cli.batch.reading import Row

_ID = "batch_req_v1_"
_OPENING = b'{"id":"' + _ID.encode()
_PROMPT = "cache_salt user tools instructions messages prompt input query"  # as the model comes to them


class Pending(NamedTuple):
    id: str
    place: str
    custom_id: str | None
    url: str
    body: bytes
    fault: str | None


class Ledger:
    output: BinaryIO

    def __init__(self, database: sqlite3.Connection) -> None:
        self.total = self.answered = 0
        self.first_failure: str | None = None
        self._run = database.execute
        self._run("CREATE TABLE rows (id UNIQUE, place, custom_id, url, body, fault, prefix)")
        self._run("CREATE INDEX names ON rows (custom_id)")

    def add(self, row: Row, model: str) -> None:
        self.total += 1
        first = self._run("SELECT place FROM rows WHERE custom_id = ? LIMIT 1", [row.custom_id]).fetchone()
        fault = f"{first[0]} has the same custom_id" if first else row.fault
        asked = json.dumps([model, row.custom_id, row.url, row.body, fault and row.place], sort_keys=True)
        prefix = json.dumps([row.url, *map((row.body or {}).get, _PROMPT.split())], sort_keys=True)
        identity = _ID + hashlib.sha256(asked.encode()).hexdigest()[:32]
        values = (identity, row.place, row.custom_id, row.url, to_json(row.body), fault, prefix)
        self._run("INSERT INTO rows VALUES (?, ?, ?, ?, ?, ?, ?)", values)

    def resume(self, path: Path) -> None:
        """Keeps the answers. Failures, and a line that a kill cut short, are dropped to be tried again."""
        kept = path.with_name(f".{path.name}.resuming")
        try:
            with path.open("rb") as old, kept.open("wb") as new:
                shutil.copymode(path, kept)
                for number, line in enumerate(old, 1):
                    if self._settles(line, f"{path}, line {number},"):
                        new.write(line)
                new.flush()
                os.fsync(new.fileno())
            kept.replace(path)
        finally:
            kept.unlink(missing_ok=True)

    def _settles(self, line: bytes, place: str) -> bool:
        if not line.endswith(b"\n") and _OPENING.startswith(line[: len(_OPENING)]):
            return False
        try:
            record = from_json(line) if line.startswith(_OPENING) else {}
            identity, has_failed = record["id"], record["error"] is not None
        except (ValueError, KeyError):
            raise ValueError(f"{place} was not written by batch: give -o another file") from None
        if has_failed:
            return False
        if not self._run("DELETE FROM rows WHERE id = ?", [identity]).rowcount:
            raise ValueError(
                f"{place} answers another request or model than this run's, for"
                f" {record.get('custom_id')!r}: delete that line, or give -o another file"
            )
        self.answered += 1
        return True

    def left(self) -> Iterator[Pending]:
        """Rows that begin alike are neighbours, so that each finds the most in the Engine's cache."""
        return map(Pending._make, self._run(f"SELECT {', '.join(Pending._fields)} FROM rows ORDER BY prefix"))

    def record(self, row: Pending, status: int | None = None, body: Any = None) -> None:
        """Without a status, the row had a fault and was never sent."""
        response = status and {"status_code": status, "request_id": row.id, "body": body}
        error = None
        if status == 200:
            self.answered += 1
        else:
            cause = body["error"] if status else {"code": "invalid_row", "message": row.fault}
            error = {"code": cause["code"] or cause["type"], "message": f"{row.place}: {cause['message']}"}
            self.first_failure = self.first_failure or error["message"]
        line = {"id": row.id, "custom_id": row.custom_id, "response": response, "error": error}
        self.output.write(to_json(line) + b"\n")
        self.output.flush()


@contextlib.contextmanager
def opened(rows: Iterable[Row], output: Path, model: str) -> Iterator[Ledger]:
    """Nothing is written until the whole input has been read."""
    if output.exists() and not output.is_file():
        raise ValueError(f"{output} must be a plain file, so that a later run can resume from it")
    output = output.resolve()
    name = f"llamaaddon-batch-{hashlib.sha256(bytes(output)).hexdigest()[:32]}.lock"
    try:
        with (
            filelock.FileLock(Path(tempfile.gettempdir(), name), timeout=0),
            contextlib.closing(sqlite3.connect("")) as database,
        ):
            ledger = Ledger(database)
            for row in rows:
                ledger.add(row, model)
            if not ledger.total:
                raise ValueError("the input has no rows")
            if output.exists():
                ledger.resume(output)
            with output.open("ab") as ledger.output:
                yield ledger
    except sqlite3.OperationalError as error:
        raise OSError(f"the rows could not be kept in a temporary file ({error}); set TMPDIR") from None
    except filelock.Timeout as error:
        if not error.lock_file.endswith(name):
            raise
        raise RuntimeError(f"another batch is writing {output}") from None

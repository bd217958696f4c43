"""Keeps a committed file in step with what it is generated from."""

import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def write_or_check(path: Path, text: str) -> int:
    """Write the file; or with `--check` on the command line, only compare. Returns the exit status."""
    if "--check" not in sys.argv:
        path.write_text(text, "utf-8")
    elif text != path.read_text("utf-8"):
        print(f"{path.name} is out of date: run python {sys.argv[0]}")
        return 1
    return 0

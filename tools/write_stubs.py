"""Writes llamaaddon/_addon.pyi from the signatures and docstrings in src/addon. `--check` only compares."""

from __future__ import annotations

import re
import subprocess
import sys
from collections.abc import Iterator

from generated import ROOT, write_or_check

STUB = ROOT / "llamaaddon/_addon.pyi"

HEAD = """\
# Written by tools/write_stubs.py from src/addon; change those instead.
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from typing_extensions import Unpack, disjoint_base

from llamaaddon import types
from llamaaddon.types import Integer, Integers, Numbers, StrPath

__test__: dict[str, str]
"""
# Cython declares attributes with C types, so their Python types are given here.
C_TYPES = {"bint": "bool", "int": "int", "int64_t": "int", "str": "str"}
ATTRIBUTES = {
    "_grammar_state": "AddonGrammarEvaluationState | None",
    "_model": "AddonModel",
    "_staged": "_Load | None",
    "chosen": "list[types._Device]",
}
INTERNAL_CLASSES = {"_Lease", "_Report"}
WITHOUT_FIELDS = {"_EngineContext", "Sampler"}

DOCSTRING = r'(?:\n *"""(?s:.*?)""")?'
DECLARATION = re.compile(
    r'^include "(?P<file>.+)"'
    rf"|^cdef (?P<head>class (?P<name>\w+).*:{DOCSTRING})"
    r"|^    cdef (?:readonly|public) (?P<type>\w+) (?P<attributes>.+)"
    rf"|^(?P<function>(?: *@.+\n)* *def (?s:.*?)(?:\) -> [^\n]+|\)):$(?P<docstring>{DOCSTRING}))",
    re.MULTILINE,
)


def declarations(file: str) -> Iterator[str]:
    hidden = False
    for found in DECLARATION.finditer((ROOT / "src/addon" / file).read_text("utf-8")):
        if found["file"]:
            yield from declarations(found["file"])
        elif found["head"]:
            hidden = found["name"] in INTERNAL_CLASSES
            if not hidden:
                yield "@disjoint_base\n" * (found["name"] not in WITHOUT_FIELDS) + found["head"]
        elif found["attributes"] and not hidden:
            for name in found["attributes"].split(", "):
                yield f"    {name}: {ATTRIBUTES.get(name) or C_TYPES.get(found['type'], 'Any')}"
        elif found["function"] and not ((hidden and found["function"][0] == " ") or "__cinit__" in found[0]):
            # NumPy's integers are accepted wherever an int is.
            signature, arrow, rest = found["function"].partition(") -> ")
            yield (
                re.sub(r": int\b", ": Integer", signature) + arrow + rest + " ..." * (not found["docstring"])
            )


def main() -> int:
    command = [sys.executable, "-m", "ruff", "format", "--stdin-filename", str(STUB)]
    draft = "\n".join([HEAD, *declarations("addon.pyx")])
    text = subprocess.run(command, input=draft, stdout=subprocess.PIPE, encoding="utf-8", check=True).stdout
    return write_or_check(STUB, text)


if __name__ == "__main__":
    sys.exit(main())

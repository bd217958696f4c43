"""Reads what a docstring says of each parameter, in Google's, NumPy's or Sphinx's style."""

from __future__ import annotations

import re

_HEADING = r"^(?:Args|Arguments|Parameters|Keyword Args|Keyword Arguments)"
_BODY = r"(.*(?:\n+\1[ \t].*)*)"  # with the lines below it that are indented further

# For each style: a section about parameters, and an entry in it as its indentation, name and text.
_STYLES = [
    (_HEADING + r":[ \t]*((?:\n+[ \t].*)+)", r"^([ \t]+)\**(\w+)(?: *\(.*?\))? *:" + _BODY),
    (_HEADING + r"\n-{3,}\n((?:(?!.+\n-{3,}$).*(?:\n|\Z))+)", r"^()\**(\w+)(?: *:.*)?$" + _BODY),
    (r"^(:(?:param|type) .*(?:\n+[ \t].*)*)", r"^():param (?:[^:\n]* )?(\w+):" + _BODY),
]


def split(docstring: str) -> tuple[str, dict[str, str]]:
    """The docstring without its sections about parameters, and each parameter's description."""
    described = {}
    for section, entry in _STYLES:
        for body in re.findall(section, docstring, re.MULTILINE):
            for _, name, text in re.findall(entry, body, re.MULTILINE):
                described[name] = " ".join(text.split())
        docstring = re.sub(section, "", docstring, flags=re.MULTILINE)
    return re.sub(r"\n{3,}", "\n\n", docstring).strip(), {
        name: text for name, text in described.items() if text
    }

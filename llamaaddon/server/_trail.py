"""Recognises a conversation with no help from its client: a later request begins with an earlier one."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Mapping
from typing import Any

from llamaaddon.server._protocols.anthropic.reading import BILLING

_LONGEST = 4096  # steps; those before them count as one


def trail_of(body: Mapping[str, Any]) -> list[int]:
    """A checksum of the request up to each message, or each word of a plain prompt. The last is of it all.

    The body has not been checked, so any shape is taken. A collision costs only some cache.
    """
    steps = body.get("messages") or body.get("context") or body.get("input") or body.get("prompt")
    if isinstance(steps, str):
        steps = [{"content": steps}] if "input" in body else steps.rsplit(" ", _LONGEST)
    if not isinstance(steps, list):
        return []
    opening = [body.get(name) for name in ("model", "cache_salt", "user", "system", "instructions")]
    checksum, trail = _add([opening, steps[:-_LONGEST]], 0), []
    for step in steps[-_LONGEST:]:
        trail.append(checksum := _add(step, checksum))
    return trail


def _add(value: object, checksum: int) -> int:
    for part in _parts(value):
        checksum = zlib.crc32(f" {part}".encode(), checksum)  # words add up to their text
    return checksum


def _parts(value: object) -> Iterator[object]:
    """Without what changes from turn to turn: a text or its block, cache marks, and Claude Code's stamp."""
    if isinstance(value, dict):
        value = [value[name] for name in sorted(value.keys() - {"role", "type", "cache_control"})]
    if isinstance(value, list):
        for each in value:
            yield from _parts(each)
    else:
        yield BILLING.sub("", value) if isinstance(value, str) else value

"""State files: llama.cpp's sequence format with a trailer of ours. docs/state-files.md gives the layout."""

from __future__ import annotations

import json
import os
import struct
import zlib
from typing import TYPE_CHECKING, Any, NamedTuple

from llamaaddon import _addon
from llamaaddon._support.files import replacing
from llamaaddon.errors import ContextFullError, StateFileError
from llamaaddon.types import Integer, Integers

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

_HEADER = struct.Struct("=III")  # llama.cpp's: magic, version of the cell format, token count
_LLAMA_MAGIC = 0x67677371
_FOOTER = struct.Struct("<QIII8s")  # body length, details length, CRC-32 of both, format version, magic
_MAGIC = b"LLADDON\n"
_FORMAT_VERSION = 1
_MEMORY_PREFIX = 8  # a state in memory starts with a magic number and a sequence id; a file has neither


class _Contents(NamedTuple):
    cell_format: int
    tokens: NDArray[np.uint32]
    cells: memoryview
    details: dict[str, Any]  # empty for a file from another program


def save(context: _addon.AddonContext, path: str, sequence: Integer, tokens: Integers) -> int:
    ids, reproducible = context._describe_tokens(sequence, tokens)
    head = _HEADER.pack(_LLAMA_MAGIC, _addon._state_version(), len(ids)) + struct.pack(f"={len(ids)}i", *ids)
    cells = memoryview(context._get_state(sequence))[_MEMORY_PREFIX:]
    details = json.dumps(
        {"model": context._model._fingerprint, "llama": _addon._llama_version(), "reproducible": reproducible}
    ).encode()
    checksum = zlib.crc32(details, zlib.crc32(cells, zlib.crc32(head)))
    footer = _FOOTER.pack(len(head) + len(cells), len(details), checksum, _FORMAT_VERSION, _MAGIC)
    with replacing(path) as file:
        return sum(file.write(part) for part in (head, cells, details, footer))


def load(
    context: _addon.AddonContext, path: str, sequence: Integer, limit: Integer, snapshot: bytes
) -> NDArray[np.uint32]:
    """Replace the sequence, whose present state is `snapshot`, and return the file's tokens."""
    limit = _addon._checked_integer(limit, "maxContextSize", 0, 2**32 - 1)
    tokens = None
    try:
        contents = _read(path)
        if contents.details.get("model", context._model._fingerprint) != context._model._fingerprint:
            raise StateFileError("it was saved with another model, or with other metadata overrides")
        if len(contents.tokens) and contents.tokens.max() >= context._model.getVocabularySize():
            raise StateFileError("its tokens are not in this model's vocabulary")
        tokens = contents.tokens
        if len(tokens) > limit:
            raise StateFileError(f"it holds {len(tokens)} tokens, more than maxContextSize ({limit})")
        _restore(context, sequence, contents, snapshot)
    except StateFileError as error:
        stored = None if tokens is None else tokens.tolist()
        raise StateFileError(f"cannot load {path}: {error}", stored) from None
    return tokens


def _read(path: str) -> _Contents:
    import numpy as np

    if os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path)):
        raise StateFileError("it is not a regular file")
    with open(path, "rb") as file:
        head = file.read(_HEADER.size)
        if len(head) < _HEADER.size:
            raise StateFileError(f"it is truncated: it has {len(head)} bytes")
        magic, cell_format, count = _HEADER.unpack(head)
        if magic != _LLAMA_MAGIC:
            raise StateFileError("it is not a sequence state file")
        file.seek(0)
        body, details = _split_trailer(memoryview(file.read()))
    cells_start = _HEADER.size + 4 * count
    if len(body) < cells_start:
        raise StateFileError(f"it is truncated: it ends inside its {count} tokens")
    tokens = np.frombuffer(body[_HEADER.size : cells_start], np.uint32).copy()
    return _Contents(cell_format, tokens, body[cells_start:], details)


def _split_trailer(data: memoryview) -> tuple[memoryview, dict[str, Any]]:
    if len(data) < _FOOTER.size or data[-len(_MAGIC) :] != _MAGIC:
        return data, {}
    body_size, details_size, checksum, version, _ = _FOOTER.unpack(data[-_FOOTER.size :])
    if version != _FORMAT_VERSION:
        raise StateFileError(f"its format is version {version}: it is damaged, or from a newer llamaaddon")
    covered = data[: -_FOOTER.size]
    if body_size + details_size != len(covered) or zlib.crc32(covered) != checksum:
        raise StateFileError("it is damaged: its length or checksum is wrong")
    try:
        return covered[:body_size], dict(json.loads(bytes(covered[body_size:])))
    except (TypeError, ValueError):
        raise StateFileError("it is damaged: its trailer cannot be read") from None


def _restore(context: _addon.AddonContext, sequence: Integer, contents: _Contents, snapshot: bytes) -> None:
    reproducible = contents.details.get("reproducible") is True
    if contents.cell_format == _addon._state_version():
        try:
            state = snapshot[:_MEMORY_PREFIX] + contents.cells
            return context._set_state(sequence, state, contents.tokens if reproducible else None)
        except StateFileError:
            # llama.cpp may change its cells without changing their version number.
            if not reproducible or contents.details.get("llama") == _addon._llama_version():
                raise
    if not reproducible or context._has_adapters():
        obstacle = (
            "this context has an adapter" if reproducible else "its tokens alone may not reproduce them"
        )
        raise StateFileError(
            f"its cells are in another llama.cpp's format (version {contents.cell_format}), and {obstacle}; "
            "the tokens are on this exception"
        )
    try:
        context._replay(sequence, contents.tokens)
    except BaseException as error:
        context._set_state(sequence, snapshot)
        if isinstance(error, ContextFullError):
            raise StateFileError("it is longer than a sequence of this context") from None
        raise

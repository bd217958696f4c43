"""Saved states: llama.cpp's sequence format with a trailer. See docs/contributors/file-formats.md."""

from __future__ import annotations

import json
import os
import struct
import sys
import zlib
from typing import TYPE_CHECKING, Any, NamedTuple

from llamaaddon import _addon
from llamaaddon._core import state_streams
from llamaaddon._core.context import set_state
from llamaaddon._host import system
from llamaaddon._host.files import replacing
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
_MAX_DETAILS_BYTES = 16 * 2**20
_SURELY_FITS = 2**30
_MEMORY_PREFIX = 8  # a state in memory starts with a magic number and a sequence id; a file has neither


class _Contents(NamedTuple):
    cell_format: int
    tokens: NDArray[np.uint32]
    cells: memoryview
    details: dict[str, Any]  # empty for a file from another program


class Snapshot(NamedTuple):
    """A sequence as it is now, to go back to."""

    context: _addon.AddonContext
    sequence: Integer
    state: bytes
    source: list[int] | None

    @classmethod
    def take(cls, context: _addon.AddonContext, sequence: Integer) -> Snapshot:
        return cls(context, sequence, context._get_state(sequence), context._get_source(sequence))

    def put_back(self) -> None:
        set_state(self.context, self.sequence, self.state, self.source)


def save(context: _addon.AddonContext, path: str, sequence: Integer, tokens: Integers) -> int:
    parts = _parts(context, sequence, *context._describe_tokens(sequence, tokens))
    with replacing(path) as partial, partial.open("wb") as file:
        return sum(file.write(part) for part in parts)


def to_bytes(context: _addon.AddonContext, sequence: Integer) -> bytes:
    """What `save` would write, with the tokens only if they are known to reproduce the cells."""
    source = context._get_source(sequence)
    return b"".join(_parts(context, sequence, source or [], source is not None))


def load(target: Snapshot, path: str, limit: Integer) -> NDArray[np.uint32]:
    """Replace the sequence that `target` was just taken of, and return the file's tokens."""
    limit = _addon._checked_integer(limit, "maxContextSize", 0, 2**32 - 1)
    failure = f"cannot load {path}"
    if os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path)):
        raise StateFileError(f"{failure}: it is not a regular file")
    with open(path, "rb") as file:
        data = file.read(_HEADER.size)
        if int.from_bytes(data[:4], sys.byteorder) == _LLAMA_MAGIC:  # anything else may be huge
            size = os.fstat(file.fileno()).st_size
            if size > _SURELY_FITS and size > system.memory()["free"] // 2:  # it is copied once
                raise StateFileError(f"{failure}: its {size:,} bytes are more than half of the free memory")
            file.seek(0)
            data = file.read()
    return _replace(target, memoryview(data), limit, failure)


def from_bytes(target: Snapshot, state: object) -> None:
    """Like `load`, from memory. It also takes what llama.cpp's `llama_state_seq_get_data` gives."""
    if not isinstance(state, bytes | bytearray | memoryview):
        raise TypeError(f"state must be the bytes that getSequenceState returned, not {type(state).__name__}")
    data = memoryview(bytes(state))
    if data[:4] == target.state[:4]:
        head = _HEADER.pack(_LLAMA_MAGIC, _addon._state_version(), 0)
        data = memoryview(head + data[_MEMORY_PREFIX:])
    _replace(target, data, sys.maxsize, "cannot restore the state")


def _parts(
    context: _addon.AddonContext, sequence: Integer, tokens: list[int], reproducible: bool
) -> list[bytes | memoryview]:
    head = _HEADER.pack(_LLAMA_MAGIC, _addon._state_version(), len(tokens))
    head += struct.pack(f"={len(tokens)}i", *tokens)
    cells = memoryview(context._get_state(sequence))[_MEMORY_PREFIX:]
    facts = {
        "model": context._model._fingerprint,
        "llama": _addon._llama_version(),
        "reproducible": reproducible,
    }
    encoded = context._encoder_input(sequence)
    if encoded and context.getSequenceKvCacheMaxPosition(sequence) >= 0:
        facts["encoded"] = encoded
    details = json.dumps(facts).encode()
    checksum = zlib.crc32(details, zlib.crc32(cells, zlib.crc32(head)))
    footer = _FOOTER.pack(len(head) + len(cells), len(details), checksum, _FORMAT_VERSION, _MAGIC)
    return [head, cells, details, footer]


def _replace(target: Snapshot, data: memoryview, limit: int, failure: str) -> NDArray[np.uint32]:
    model = target.context._model
    tokens = None
    try:
        contents = _parse(data)
        if contents.details.get("model", model._fingerprint) != model._fingerprint:
            raise StateFileError("it was saved with another model, or with other metadata overrides")
        if len(contents.tokens) and contents.tokens.max() >= model.getVocabularySize():
            raise StateFileError("its tokens are not in this model's vocabulary")
        tokens = contents.tokens
        if len(tokens) > limit:
            raise StateFileError(f"it holds {len(tokens)} tokens, more than maxContextSize ({limit})")
        encoded = target.context._encoder_input(target.sequence)
        if contents.details.get("encoded", encoded) != encoded:
            raise StateFileError("it answers another input: first give this sequence that input to encode")
        _restore(target, contents)
    except StateFileError as error:
        raise StateFileError(f"{failure}: {error}", None if tokens is None else tokens.tolist()) from None
    return tokens


def _parse(data: memoryview) -> _Contents:
    import numpy as np

    if len(data) < _HEADER.size:
        raise StateFileError(f"it is truncated: it has {len(data)} bytes")
    magic, cell_format, count = _HEADER.unpack_from(data)
    if magic != _LLAMA_MAGIC:
        raise StateFileError("it is not a sequence state")
    body, details = _split_trailer(data)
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
    if details_size > _MAX_DETAILS_BYTES:
        raise StateFileError(f"its trailer is larger than {_MAX_DETAILS_BYTES >> 20} MiB, which is the limit")
    try:
        return covered[:body_size], dict(json.loads(bytes(covered[body_size:])))
    except (TypeError, ValueError, RecursionError):
        raise StateFileError("it is damaged: its trailer cannot be read") from None


def _restore(target: Snapshot, contents: _Contents) -> None:
    context, sequence = target.context, target.sequence
    same_llama = contents.details.get("llama") == _addon._llama_version()
    reproducible = contents.details.get("reproducible") is True
    if contents.cell_format == _addon._state_version():
        cells: bytes | memoryview = contents.cells
        if context._model._memory_kind().has_cells:
            cells = state_streams.fitted(contents.cells, memoryview(target.state)[_MEMORY_PREFIX:])
        try:
            state = target.state[:_MEMORY_PREFIX] + cells
            source = contents.tokens if reproducible else None
            return set_state(context, sequence, state, source, suspect=not same_llama)
        except StateFileError:
            # llama.cpp may change its cells without changing their version number.
            if same_llama or not reproducible:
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
        context.disposeSequence(sequence)
        context._prefill(sequence, contents.tokens.tolist())
    except BaseException as error:
        target.put_back()
        if isinstance(error, ContextFullError):
            raise StateFileError("it is longer than a sequence of this context") from None
        raise

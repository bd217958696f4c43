"""Prompts' cells on disk, where they outlive the Engine. See docs/contributors/file-formats.md.

Whatever goes wrong here is a miss. Only `Store`'s own threads touch the disk.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import struct
import time
import zlib
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from llamaaddon._host import digests
from llamaaddon._host.files import replacing
from llamaaddon._host.logger import logger
from llamaaddon.engine._cache import headroom
from llamaaddon.engine._requests import Adapter, common_length

WORTH_STORING = 32  # tokens
_LOAD_COST = 1 / 50  # of evaluating the same tokens
_MOST_UNWRITTEN = 1 << 30  # bytes
_ABANDONED_AFTER = 600  # seconds

_MAGIC, _VERSION = b"LLAPROMT", 2
_READABLE = (1, 2)  # the second adds negative words, for pictures and callers
_HEADER = struct.Struct("<8sI32sIIQI")  # magic, version, key, tokens, floor, bytes of state, CRC-32
_NAME = re.compile(r"[0-9a-f]{16}-[0-9a-f]{32}\.prompt|[0-9a-f]{32}\.digest")


class Owner(NamedTuple):
    adapter: Hashable
    salt: str | None


class _Entry(NamedTuple):
    tokens: bytes  # words of four bytes
    floor: int

    def usable(self, prefix: bytes) -> int:
        length = common_length(self.tokens, prefix) // 4
        return length if length >= self.floor else 0


class Found(NamedTuple):
    """Its lengths count words."""

    state: bytes = b""  # if it is worth loading
    size: int = 0  # of that, which has no more cells
    usable: int = 0  # how much of the prompt it gives
    stored: int = 0  # how much the disk has, or is about to
    seen: int = 0  # the same, usable or not


class _Unwritten(NamedTuple):
    owner: Owner
    entry: _Entry
    state: bytes | memoryview


class Store:
    def __init__(self, folder: Path, size: int, identity: str) -> None:
        """`identity` tells apart all that changes the cells, except the `Owner`."""
        self._folder, self._size, self._identity = folder, size, identity
        self._reader = ThreadPoolExecutor(1, "llamaaddon-cache")
        self._writer = ThreadPoolExecutor(1, "llamaaddon-cache")
        self._entries: dict[str, _Entry] = {}  # by file name; what is missing is read again
        self._unwritten: dict[int, _Unwritten] = {}

    def close(self) -> None:
        """Waits for what is being written."""
        self._reader.shutdown(cancel_futures=True)
        self._writer.shutdown()

    def find(self, words: Callable[[], bytes], owner: Owner, cached: int) -> Future[Found]:
        """The longest stored beginning of the words, of which memory has `cached`."""
        try:
            return self._reader.submit(lambda: self._find(words(), owner, cached))
        except RuntimeError:  # the Engine is closing, or the interpreter is ending
            (nothing := Future[Found]()).set_result(Found())
            return nothing

    def room(self) -> int:
        """The bytes of the largest state that it takes now."""
        unwritten = sum(len(each.state) for each in list(self._unwritten.values()))
        return self._size if unwritten < _MOST_UNWRITTEN else 0

    def add(self, words: bytes, owner: Owner, floor: int, state: memoryview) -> None:
        """`floor` is the shortest beginning that can be continued, or 0 for any."""
        unwritten = _Unwritten(owner, _Entry(words, floor), state)
        self._unwritten[id(unwritten)] = unwritten
        with contextlib.suppress(RuntimeError):
            self._writer.submit(self._write, unwritten)

    def digest(self, loaded: object) -> str:
        """Of an adapter's or a projector's file. Raises `OSError` if that has changed since."""
        if (digest := digests.of(digests.stamp_of(loaded), self._folder)) is None:
            raise FileNotFoundError("an adapter's or a projector's file has changed since it was loaded")
        return digest

    def _key(self, owner: Owner) -> bytes:
        facts = ["1", self._identity]
        if isinstance(owner.adapter, Adapter):
            facts += [self.digest(owner.adapter.lora), repr(float(owner.adapter.scale))]
        facts += [] if owner.salt is None else ["salt", ascii(owner.salt)]
        return hashlib.sha256(" ".join(facts).encode()).digest()

    def _find(self, prefix: bytes, owner: Owner, cached: int) -> Found:
        unwritten = [each.entry for each in list(self._unwritten.values()) if each.owner == owner]
        key, start = self._key(owner), prefix[: 4 * WORTH_STORING]
        related = {name: entry for name, entry in self._scan(key).items() if entry.tokens.startswith(start)}
        seen = max((common_length(entry.tokens, prefix) // 4 for entry in related.values()), default=0)
        coming = max((entry.usable(prefix) for entry in unwritten), default=0)
        for name in sorted(
            related, key=lambda name: (-related[name].usable(prefix), len(related[name].tokens))
        ):
            entry, path = related[name], self._folder / name
            usable, count = entry.usable(prefix), len(entry.tokens) // 4
            try:
                state = _read(path, key, with_state=usable - cached > _LOAD_COST * count)[1]
            except (OSError, ValueError, MemoryError) as error:
                self._discard(path, error)
                continue
            if usable > _LOAD_COST * count:
                with contextlib.suppress(OSError):
                    _touch(path)
            return Found(state, count, usable, max(usable, coming), seen)
        return Found(stored=coming, seen=seen)

    def _scan(self, key: bytes) -> dict[str, _Entry]:
        """The files for this key, of which other processes may have added or removed some."""
        try:
            names = os.listdir(self._folder)
        except OSError:
            names = []
        known = self._entries
        entries = {name: known[name] for name in names if name in known}
        ours = [name for name in names if name.startswith(f"{key[:8].hex()}-") and _NAME.fullmatch(name)]
        for name in set(ours) - entries.keys():
            try:
                entries[name] = _read(self._folder / name, key, with_state=False)[0]
            except (OSError, ValueError) as error:
                self._discard(self._folder / name, error)
        self._entries = entries
        return {name: entries[name] for name in ours if name in entries}

    def _discard(self, path: Path, error: Exception) -> None:
        if isinstance(error, ValueError):
            logger.warning("removing %s from the prompt cache: %s", path, error)
            with contextlib.suppress(OSError):
                path.unlink()

    def _write(self, unwritten: _Unwritten) -> None:
        owner, entry, state = unwritten
        size = _HEADER.size + len(entry.tokens) + len(state)
        try:
            if size > self._size:
                return
            key = self._key(owner)
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            self._make_room(size)
            facts = _MAGIC, _VERSION, key, len(entry.tokens) // 4, entry.floor, len(state)
            header = _HEADER.pack(*facts, _checksum(_HEADER.pack(*facts, 0), entry.tokens, state))
            path = self._folder / _name(key, entry.tokens)
            with replacing(path) as partial, partial.open("wb") as file:
                partial.chmod(0o600)
                file.writelines([header, entry.tokens, state])
            _touch(path)
            self._entries = self._entries | {path.name: entry}
            for name, older in self._entries.items():
                is_within = older.tokens != entry.tokens and entry.tokens.startswith(older.tokens)
                if is_within and entry.floor == 0 and name == _name(key, older.tokens):
                    (self._folder / name).unlink(missing_ok=True)
            self._make_room(0)  # another process may have written meanwhile
        except OSError as error:
            logger.warning("cannot store a prompt in %s: %s", self._folder, error)
        finally:
            del self._unwritten[id(unwritten)]

    def _make_room(self, size: int) -> None:
        """Remove the least recently used files, and what killed processes left. Others' files stay."""
        import shutil

        files = []
        for path in self._folder.iterdir():
            name, is_partial, _ = path.name.partition(".partial-")
            with contextlib.suppress(FileNotFoundError):
                status = path.lstat()
                if _NAME.fullmatch(name) and not is_partial:
                    files.append((name.endswith(".digest"), status.st_mtime_ns, status.st_size, path))
                elif _NAME.fullmatch(name) and time.time() - status.st_mtime > _ABANDONED_AFTER:
                    shutil.rmtree(path, ignore_errors=True)
        excess = size + sum(taken for _, _, taken, _ in files) - self._size
        for _, _, taken, path in sorted(files):
            if excess > 0:
                path.unlink(missing_ok=True)
                excess -= taken


def _name(key: bytes, tokens: bytes) -> str:
    return f"{key[:8].hex()}-{hashlib.sha256(tokens).hexdigest()[:32]}.prompt"


def _touch(path: Path) -> None:
    os.utime(path, ns=(time.time_ns(),) * 2)  # the file system's own clock is coarse


def _checksum(header: bytes, tokens: bytes, state: bytes | memoryview) -> int:
    return zlib.crc32(state, zlib.crc32(tokens, zlib.crc32(header[:-4])))


def _read(path: Path, key: bytes, with_state: bool) -> tuple[_Entry, bytes]:
    """Raises `ValueError` if the file is damaged, and `OSError` if it is not ours to read."""
    with digests.open_our_own(path) as file:
        header = file.read(_HEADER.size).ljust(_HEADER.size)
        magic, version, its_key, count, floor, size, checksum = _HEADER.unpack(header)
        if (magic, its_key) != (_MAGIC, key) or version not in _READABLE:
            raise ValueError("it is not a prompt for this model")
        if _HEADER.size + 4 * count + size != os.fstat(file.fileno()).st_size:
            raise ValueError("its length is wrong")
        if with_state and size > headroom.spare():
            raise MemoryError
        tokens, state = file.read(4 * count), file.read(size if with_state else 0)
    if path.name != _name(key, tokens) or (with_state and checksum != _checksum(header, tokens, state)):
        raise ValueError("its checksum is wrong")
    return _Entry(tokens, floor), state

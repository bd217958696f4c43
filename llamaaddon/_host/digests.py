"""The SHA-256 of the files that were loaded, remembered in a folder since reading them takes seconds."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import stat
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

from llamaaddon._host.cancellation import stop_if_cancelled
from llamaaddon._host.files import replacing

_stamps: weakref.WeakKeyDictionary[object, Stamp] = weakref.WeakKeyDictionary()
_known: dict[Stamp, str] = {}


class Stamp(NamedTuple):
    """Differs once any of the files has been changed or replaced."""

    paths: tuple[str, ...]
    facts: str

    @classmethod
    def take(cls, paths: Sequence[str]) -> Stamp:
        facts = [(s.st_dev, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in map(os.stat, paths)]
        return cls(tuple(paths), repr(facts))


def note(owner: object, paths: Sequence[str]) -> None:
    """Call it just before `owner` reads the files."""
    _stamps[owner] = Stamp.take(paths)


def stamp_of(owner: object) -> Stamp:
    return _stamps[owner]


def of(stamp: Stamp, folder: Path) -> str | None:
    """None if the files are no longer as they were."""
    if stamp not in _known:
        name = hashlib.sha256(repr(stamp).encode(errors="backslashreplace")).hexdigest()[:32]
        try:
            _known[stamp] = _recalled(folder / f"{name}.digest") or _computed(
                stamp, folder / f"{name}.digest"
            )
        except OSError:
            return None
    return _known[stamp]


def _recalled(memo: Path) -> str | None:
    with contextlib.suppress(OSError), open_our_own(memo) as file:
        found = re.fullmatch(rb"1 %s ([0-9a-f]{64})" % memo.stem.encode(), file.read(200))
        return found[1].decode() if found else None
    return None


def _computed(stamp: Stamp, memo: Path) -> str:
    digest = hashlib.sha256()
    for path in stamp.paths:
        with open(path, "rb") as file:
            while block := file.read(1 << 22):
                digest.update(block)
                stop_if_cancelled()
    if Stamp.take(stamp.paths) != stamp:
        raise OSError("the file has changed")
    with contextlib.suppress(OSError), replacing(memo) as partial:
        partial.touch(0o600)
        partial.write_text(f"1 {memo.stem} {digest.hexdigest()}")
    return digest.hexdigest()


def open_our_own(path: Path) -> BinaryIO:
    """For reading. In a shared folder, another user's file could say anything, and a pipe could block."""
    status = path.lstat()
    if not stat.S_ISREG(status.st_mode) or status.st_uid != getattr(os, "geteuid", lambda: status.st_uid)():
        raise PermissionError(f"{path} is not a regular file of this user's")
    return path.open("rb")

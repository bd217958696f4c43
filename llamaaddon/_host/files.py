"""Writing files: so that a full disk or a kill leaves the old one intact, or so that they take no room."""

from __future__ import annotations

import contextlib
import errno
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from llamaaddon.types import StrPath

_FSCTL_SET_SPARSE = 0x900C4


def extend_with_a_hole(file: BinaryIO, size: int) -> None:
    if sys.platform != "win32":
        file.truncate(size)
    elif size > file.tell():  # there `truncate` writes every zero, and a file has holes only on request
        import ctypes
        import msvcrt

        handle, returned = (
            ctypes.c_void_p(msvcrt.get_osfhandle(file.fileno())),
            ctypes.byref(ctypes.c_ulong()),
        )
        ctypes.windll.kernel32.DeviceIoControl(handle, _FSCTL_SET_SPARSE, None, 0, None, 0, returned, None)
        file.seek(size - 1)
        file.write(b"\0")


@contextlib.contextmanager
def replacing(path: StrPath) -> Iterator[Path]:
    """A path in a scratch folder. Once the block ends without an error, what was written there takes the
    place of `path`, with its permissions. An error about the scratch folder names `path` instead."""
    import shutil  # here, so that importing llamaaddon stays quick

    target = Path(os.path.realpath(path))  # a link stays a link
    if target.exists() and not target.is_file():
        raise OSError(
            errno.EISDIR if target.is_dir() else errno.EINVAL, "Not a regular file", os.fspath(path)
        )
    prefix = f"{os.fsencode(target.name)[:200].decode(errors='ignore')}.partial-"
    try:
        _remove_abandoned(target, prefix)
        with _scratch_folder(target.parent, prefix) as scratch:
            partial = Path(scratch, target.name)
            yield partial
            with partial.open("r+b") as file:
                os.fsync(file.fileno())
            with contextlib.suppress(FileNotFoundError):
                shutil.copymode(target, partial)
            partial.replace(target)
    except OSError as error:
        if error.errno is None or prefix not in str(error.filename or prefix):
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None


@contextlib.contextmanager
def _scratch_folder(parent: Path, prefix: str) -> Iterator[str]:
    """A folder that is locked for as long as it is in use. A kill ends the lock too."""
    import tempfile

    while True:
        with tempfile.TemporaryDirectory(prefix=prefix, dir=parent) as scratch, _locked(scratch, wait=True):
            if os.path.isdir(scratch):  # before it was locked, it could pass for abandoned
                yield scratch
                return


def _remove_abandoned(target: Path, prefix: str) -> None:
    """Delete the scratch folders of killed writers of `target`, and nothing that only looks like one."""
    with contextlib.suppress(OSError):
        for folder in [target.parent / name for name in os.listdir(target.parent) if name.startswith(prefix)]:
            with contextlib.suppress(OSError), _locked(folder, wait=False) as is_ours:
                files = list(folder.iterdir()) if is_ours else []
                if is_ours and all(file.name.startswith(target.name) for file in files):
                    for file in files:
                        file.unlink()
                    folder.rmdir()


@contextlib.contextmanager
def _locked(folder: StrPath, wait: bool) -> Iterator[bool]:
    """Yields False if another has the lock, the folder has gone, or the system cannot lock folders."""
    is_held = False
    with contextlib.ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            with contextlib.suppress(OSError):
                descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
                is_held = True
        yield is_held

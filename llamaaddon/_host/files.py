"""Writing a file so that a full disk or a kill leaves the old one intact."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path

from llamaaddon.types import StrPath


@contextlib.contextmanager
def replacing(path: StrPath) -> Iterator[Path]:
    """A path in a scratch folder. Once the block ends without an error, what was written there takes the
    place of `path`, with its permissions. An error about the scratch folder names `path` instead."""
    import shutil  # here, so that importing llamaaddon stays quick
    import tempfile

    target = Path(os.path.realpath(path))  # a link stays a link
    if target.exists() and not target.is_file():
        raise OSError(
            errno.EISDIR if target.is_dir() else errno.EINVAL, "Not a regular file", os.fspath(path)
        )
    prefix = f"{os.fsencode(target.name)[:200].decode(errors='ignore')}.partial-"
    try:
        with tempfile.TemporaryDirectory(prefix=prefix, dir=target.parent) as scratch:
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

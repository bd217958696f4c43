"""Opening a zip archive of arrays, such as a `.pth` or an `.npz` file, that may be damaged."""

from __future__ import annotations

import contextlib
import os
import zipfile
import zlib
from collections.abc import Iterator

from llamaaddon.types import StrPath


@contextlib.contextmanager
def open_archive(path: StrPath) -> Iterator[zipfile.ZipFile]:
    """Damage raises `BadZipFile`, also in the block. No member gives more bytes than its `file_size`."""
    size = os.path.getsize(path)
    try:
        with zipfile.ZipFile(path) as archive:
            for member in archive.infolist():
                if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                    raise zipfile.BadZipFile(f"{member.filename!r} is compressed in an unusual way")
                if member.flag_bits & 1:
                    raise zipfile.BadZipFile(f"{member.filename!r} is encrypted")
                if not 0 <= member.header_offset <= size - member.compress_size:
                    raise zipfile.BadZipFile(f"{member.filename!r} lies outside the file")
            yield archive
    except (zlib.error, EOFError, NotImplementedError, UnicodeDecodeError) as error:
        raise zipfile.BadZipFile(str(error) or "it ends too soon") from error

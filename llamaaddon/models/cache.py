"""The per-user cache of converted models, and of what each `hf:` name came to."""

import contextlib
import glob
import hashlib
import json
import os
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, get_args

from llamaaddon._host.cancellation import stop_if_cancelled
from llamaaddon._host.files import replacing
from llamaaddon.models.file_types import FLOAT_TYPES
from llamaaddon.models.files import SideFile, source_files

_FORMAT = 1  # of the names of files and records
# Raise this when a converter's metadata changes. Each cached file is then checked once more.
_CONVERTER_VERSION = 2
# The model's name, the type, and digests of the source's place and of its state.
_CONVERSION = re.compile(r"(?s)(?P<stem>.*-(?P<type>\w+)-(?P<source>[0-9a-f]{12}))-[0-9a-f]{12}\.gguf")
_SIDE_FILES = ("MMPROJ_", "MTP_")  # before the type


class Record(NamedTuple):
    """What `remember` was given. A key is a word, a space and a name.

    "files" and "weights" have an `hf:` name's download, and "converted" its conversion. "source" has the
    place that a conversion was made from. "projector" and "mtp" have where a download's side file is, or
    will be, and the download itself if it has no draft head.
    """

    key: str
    path: Path
    files: list[Path]


class Conversion(NamedTuple):
    path: Path
    type: str
    source: str  # as `source_id` gives it


def directory() -> Path:
    """Where converted models are kept. It may not exist yet."""
    root = os.environ.get("LLAMAADDON_CACHE") or Path(
        os.environ.get("XDG_CACHE_HOME") or "~/.cache", "llamaaddon"
    )
    return Path(root).expanduser().absolute() / "models"


def model_name(source: Path) -> str:
    """A readable name for a local source. huggingface_hub names its folders by commit, so look above."""
    if not source.is_dir():
        return source.stem
    folder = source.resolve()
    return folder.parents[1].name.split("--")[-1] if folder.parent.name == "snapshots" else folder.name


def converted(
    source: Path,
    file_type: str,
    convert: Callable[[Path], None],
    is_right: Callable[[Path], bool],
    also: Sequence[Path] = (),
) -> Path:
    """Return the cached file for `source` as it is now. If there is none, `convert` writes it atomically.

    `also` are the files outside `source` that it reads.
    """
    stats = [
        (file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in [*source_files(source), *also]
    ]
    stem = f"{model_name(source)[:100]}-{file_type.upper()}-{source_id(source)}"
    target = directory() / f"{stem}-{_digest([_FORMAT, stats])}.gguf"
    if is_usable(target, is_right):
        return target

    with _holding(stem):
        if not (target.exists() and _check_mark(target).exists()):  # or else another process has made it
            convert(target)
            _remove_others(stem, target)
            remember(f"source {source.resolve()}", source, [])
            _check_mark(target).touch()
    return target


def is_usable(path: Path, is_right: Callable[[Path], bool]) -> bool:
    """A conversion that another version made, or whose size has changed, is put to `is_right` once."""
    if not path.is_file():
        return False
    mark = _check_mark(path)
    if mark.exists() or not os.access(mark.parent, os.W_OK):  # a read-only cache can only be used as it is
        return True
    if is_usable := is_right(path):
        mark.touch()
    return is_usable


def _check_mark(path: Path) -> Path:
    folder = directory() / "checked"
    with contextlib.suppress(OSError):
        folder.mkdir(exist_ok=True)
    return folder / _digest([_CONVERTER_VERSION, path.name, path.stat().st_size])


def source_id(source: Path) -> str:
    """What the names of a source's conversions have in common. The source need not exist any more."""
    return _digest(os.path.realpath(source))


def conversions() -> list[Conversion]:
    """The models that `converted` made, and no other files that a user may keep beside them."""
    return [each for each in _made() if not each.type.startswith(_SIDE_FILES)]


def source_folder(conversion: Path) -> Path | None:
    """The folder that a cached file was converted from, if it is still there."""
    source = next((each.source for each in conversions() if each.path == conversion), None)
    folders = (record.path for record in records().values() if record.path.is_dir())
    return next((folder for folder in folders if source_id(folder) == source), None)


def side_type(file_type: str) -> str:
    """What the side files of a model of this type are stored as."""
    return file_type.lower() if file_type.lower() in FLOAT_TYPES else "q8_0"


def side_file_of(model: Conversion, kind: SideFile) -> Path | None:
    wanted = f"{kind}_{side_type(model.type)}".upper(), model.source
    return next((each.path for each in _made() if each[1:] == wanted), None)


def unused_side_files(source: str) -> list[Path]:
    models = [each for each in conversions() if each.source == source]
    used = {side_file_of(model, kind) for model in models for kind in get_args(SideFile)}
    theirs = (each for each in _made() if each.source == source and each.type.startswith(_SIDE_FILES))
    return [each.path for each in theirs if each.path not in used]


def _made() -> list[Conversion]:
    matches = ((path, _CONVERSION.fullmatch(path.name)) for path in sorted(directory().glob("*.gguf")))
    return [
        Conversion(path, found["type"], found["source"])
        for path, found in matches
        if found and path.is_file()
    ]


def remove_unfinished(source: str) -> int:
    """Delete what killed conversions of a source left, once any that runs has ended. Returns the bytes."""
    size = 0
    for folder in directory().glob(f"*-{source}-*.gguf.partial-*"):
        if found := _CONVERSION.match(folder.name):
            with _holding(found["stem"]):
                size += sum(file.lstat().st_size for file in folder.glob("*"))
                shutil.rmtree(folder, ignore_errors=True)
    return size


@contextlib.contextmanager
def _holding(stem: str) -> Iterator[None]:
    from filelock import FileLock, Timeout

    locks = directory() / "locks"
    locks.mkdir(parents=True, exist_ok=True)
    lock = FileLock(locks / stem)
    while not lock.is_locked:
        stop_if_cancelled()
        with contextlib.suppress(Timeout):
            lock.acquire(timeout=0.05, poll_interval=0.025)
    try:
        yield
    finally:
        lock.release()


def remember(key: str, path: Path, files: list[Path]) -> None:
    """Record that `key` came to `path`, for as long as all of `files` exist."""
    record = _record(key)
    record.parent.mkdir(parents=True, exist_ok=True)
    content = {"key": key, "path": str(path.absolute()), "files": [str(file.absolute()) for file in files]}
    with replacing(record) as partial:
        partial.write_text(json.dumps(content, indent=1), encoding="utf-8")


def recall(key: str) -> Path | None:
    """The path that was remembered for `key`, or None if there is none or a file has gone."""
    record = _read(_record(key))
    return record.path if record and all(map(os.path.isfile, record.files)) else None


def forget(key: str) -> None:
    if _record(key).exists():  # on a read-only disk, even removing nothing fails
        _record(key).unlink(missing_ok=True)


def records() -> dict[str, Record]:
    """All that is remembered, in the order of the keys, also where files have gone."""
    found = filter(None, map(_read, (directory() / "names").glob("*.json")))
    return {record.key: record for record in sorted(found)}


def _read(file: Path) -> Record | None:
    try:
        content = json.loads(file.read_bytes())
        record = Record(content["key"], Path(content["path"]), [*map(Path, content["files"])])
        source_id(record.path)  # which fails for a path that cannot exist
    except (OSError, ValueError, KeyError, TypeError):
        return None
    return record if isinstance(record.key, str) and file == _record(record.key) else None


def _record(key: str) -> Path:
    return directory() / "names" / f"{_digest([_FORMAT, key])}.json"


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:12]


def _remove_others(stem: str, keep: Path) -> None:
    """Delete conversions of the source's earlier states, whose names move on to `keep`, and what killed
    processes left behind."""
    for path in keep.parent.glob(f"{glob.escape(stem)}-*.gguf.partial-*"):
        shutil.rmtree(path, ignore_errors=True)
    for path in keep.parent.glob(f"{glob.escape(stem)}-*.gguf"):
        if path != keep and _CONVERSION.fullmatch(path.name):
            for key, record in records().items():
                if key.startswith("converted ") and record.path == path:
                    remember(key, keep, [keep])
            with contextlib.suppress(OSError):
                path.unlink()

"""The per-user cache of converted models, and of what each `hf:` name came to."""

import contextlib
import glob
import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from llamaaddon._host.cancellation import stop_if_cancelled
from llamaaddon._host.files import replacing
from llamaaddon.models.files import source_files

# Raise this when a converter's output changes, so that users' cached files are made again.
_CONVERTER_VERSION = 1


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


def converted(source: Path, file_type: str, convert: Callable[[Path], None]) -> Path:
    """Return the cached file for `source` as it is now. If there is none, `convert` writes it atomically."""
    stats = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in source_files(source)]
    stem = f"{model_name(source)[:100]}-{file_type.upper()}-{_digest(str(source.resolve()))}"
    target = directory() / f"{stem}-{_digest([_CONVERTER_VERSION, stats])}.gguf"
    if target.exists():
        return target

    locks = directory() / "locks"
    locks.mkdir(parents=True, exist_ok=True)
    with _holding(locks / stem):
        if not target.exists():
            convert(target)
            _remove_others(stem, target)
    return target


@contextlib.contextmanager
def _holding(path: Path) -> Iterator[None]:
    from filelock import FileLock, Timeout

    lock = FileLock(path)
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
    try:
        content = json.loads(_record(key).read_bytes())
        return Path(content["path"]) if all(map(os.path.isfile, content["files"])) else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def downloaded_source(path: Path) -> Path | None:
    """Where the download lay that the cached file `path` was converted from. It may have gone since."""
    if path.parent == directory():
        for record in (directory() / "names").glob("*.json"):
            with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
                source = Path(json.loads(record.read_bytes())["path"])
                if f"-{_digest(str(source.resolve()))}-" in path.name:
                    return source
    return None


def _record(key: str) -> Path:
    return directory() / "names" / f"{_digest([_CONVERTER_VERSION, key])}.json"


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:12]


def _remove_others(stem: str, keep: Path) -> None:
    """Delete conversions of the source's earlier states, and what killed processes left behind."""
    for path in keep.parent.glob(f"{glob.escape(stem)}-*"):
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        elif path != keep:
            with contextlib.suppress(OSError):
                path.unlink()

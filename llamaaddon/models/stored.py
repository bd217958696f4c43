"""Fetching models ahead of time, listing those that are stored, and removing them."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from llamaaddon.errors import ModelLoadError
from llamaaddon.models import cache, hub
from llamaaddon.models.files import is_gguf, locate
from llamaaddon.models.resolve import finish, resolve_model
from llamaaddon.models.short_names import full_name
from llamaaddon.models.side_files import find_draft_head, find_projector

_DOWNLOADS = ("weights", "files")  # the first words of their records' keys


@dataclass(frozen=True)
class StoredModel:
    """One file of a name. Sizes are in bytes, and names that share a file each count it."""

    name: str
    kind: str
    """As `Engine.kind`; or "adapter", "unconverted" for a download alone, or "unknown" for a damaged file."""
    type: str
    """Such as "Q8_0"."""
    size: int
    """In the model cache."""
    shared_size: int
    """Of its download, in `huggingface_hub`'s cache."""
    path: Path
    projector: Path | None = None
    """The file that encodes its images, if that is here. The sizes include it."""


@dataclass(frozen=True)
class Removal:
    """What `remove_model` did. Sizes are in bytes."""

    freed: int
    kept_for: list[str]
    """The other names for which a file was kept."""
    repository: str | None
    shared_size: int
    """What remains of the repository in `huggingface_hub`'s cache."""


class _Entry(NamedTuple):
    name: str
    path: Path
    is_ours: bool  # or else it is a download
    type: str | None = None
    source: str | None = None


def pull_model(name: str | os.PathLike[str], *, update: bool = False) -> Path:
    """Download and convert a model as `resolve_model` does, and return its GGUF file. The call blocks.

    Its projector and its draft head are fetched too, if it has them.
    With `update`, an `hf:` name moves to the repository's newest revision, in the type that it had, and its
    older conversions are deleted. If that fails, as without a network, the name keeps its conversion.
    """
    reference = hub.parse(name := full_name(name))
    path = _updated(reference) if reference and update else resolve_model(name)
    if f"projector {reference}" in cache.records():
        find_projector(name, path)
    elif path.parent == cache.directory():
        with contextlib.suppress(ModelLoadError):  # the conversion has logged why it has none
            find_projector(name, path)
    find_draft_head(name, path)
    return path


def _updated(reference: hub.Reference) -> Path:
    before = [entry for entry in _entries() if entry.name == str(reference)]
    converted, earlier = (cache.recall(f"{word} {reference}") for word in ("converted", "files"))
    had = next((entry.type for entry in before if entry.path == converted), None)
    download = hub.fetch(reference, update=True)
    path = finish(reference, download, reference.quantization or had)
    if download != earlier:
        cache.forget(f"weights {reference}")
    outdated = (entry for entry in before if download != earlier or entry.path == converted)
    _delete(entry for entry in outdated if entry.source != cache.source_id(download))
    return path


def list_models() -> list[StoredModel]:
    """What has been downloaded or converted into the cache, in order of name. Makes no network request.

    A conversion of a local source has that source's path for its name, or its own if that is not known.
    """
    from llamaaddon.models.gguf_reader import kind_and_type

    records, models = cache.records(), []
    for name, path, is_ours, file_type, source in sorted(_entries(), key=lambda entry: entry[:2]):
        if is_ours or is_gguf(path):
            kind, stated = kind_and_type(path)
        else:
            kind, stated = "unconverted", "safetensors" if path.is_dir() else "pth"
        downloads = [records[key] for word in _DOWNLOADS if (key := f"{word} {name}") in records]
        ours, theirs = [path] * is_ours, {file for record in downloads for file in record.files}
        if file_type and source:
            conversion = cache.Conversion(path, file_type, source)
            projector = cache.side_file_of(conversion, "mmproj")
            ours += filter(None, [projector, cache.side_file_of(conversion, "mtp")])
        else:
            projector = cache.recall(f"projector {name}")
            theirs.update(filter(None, [projector, cache.recall(f"mtp {name}")]))
        models.append(
            StoredModel(name, kind, file_type or stated, _size(ours), _size(theirs), path, projector)
        )
    return models


def remove_model(name: str | os.PathLike[str]) -> Removal:
    """Delete the conversions that are stored for a name, and forget its revision.

    `name` is as `list_models` gives it or as it was given to `resolve_model`, or the path of a conversion.
    A file that another name uses is kept. Downloads in `huggingface_hub`'s cache, local sources and files
    written with `output` are never touched. Raises `FileNotFoundError` if nothing is stored for the name.
    """
    reference, entries, records = hub.parse(name), list(_entries()), cache.records()
    if reference is None:
        sources = _local_sources(name)
        chosen = [
            each for each in entries if each.is_ours and sources & {each.source, cache.source_id(each.path)}
        ]
        keys = [f"converted {entry.name}" for entry in chosen]
    else:
        keys = [key for word in ("converted", *_DOWNLOADS) if (key := f"{word} {reference}") in records]
        sources = {cache.source_id(records[key].path) for key in keys}
        # A type also picks one of the files that are listed under the bare name.
        wanted = f"hf:{reference.repository}", reference.quantization
        chosen = [entry for entry in entries if entry.name == str(reference)]
        if not keys and reference.quantization:
            chosen = [entry for entry in entries if (entry.name, entry.type) == wanted]
            keys = [
                f"converted {each.name}"
                for each in chosen
                if cache.recall(f"converted {each.name}") == each.path
            ]
        if f"files {reference}" in keys:
            cache.forget(f"projector {reference}")
            cache.forget(f"mtp {reference}")

    unfinished = sum(map(cache.remove_unfinished, sources))
    if not (chosen or keys or unfinished):
        raise FileNotFoundError(f"nothing is stored for {os.fspath(name)}{_advice(name, reference, entries)}")
    for key in keys:
        cache.forget(key)
    freed, kept_for = _delete(chosen)
    freed += _delete_side_files(sources)  # also of a conversion that was interrupted
    references = [reference, *(hub.parse(entry.name) for entry in chosen)]
    repository = next((each.repository for each in references if each), None)
    return Removal(freed + unfinished, kept_for, repository, hub.shared_size(repository) if repository else 0)


def _entries() -> Iterator[_Entry]:
    """A conversion goes by the names that come to it, or else by a name of its source."""
    records, unclaimed = cache.records(), {each.path: each for each in cache.conversions()}
    conversions, listed = dict(unclaimed), set()

    def named(*words: str) -> Iterator[tuple[str, cache.Record]]:
        for word in words:
            for key, record in records.items():
                if key.startswith(f"{word} "):
                    yield key.removeprefix(f"{word} "), record

    for name, (_, path, _) in named("converted"):
        if path.is_file():
            # A cache that was copied names files in its old place, which are not this one's to delete.
            is_ours = cache.source_id(path.parent) == cache.source_id(cache.directory())
            found = conversions.get(cache.directory() / path.name) if is_ours else None
            yield _Entry(name, found.path, True, *found[1:]) if found else _Entry(name, path, is_ours)
            unclaimed.pop(found.path if found else path, None)
            listed.add(name)
    names: dict[str, str] = {}
    for name, record in named(*_DOWNLOADS, "source"):
        names.setdefault(cache.source_id(record.path), name)
    for path, file_type, source in unclaimed.values():
        yield _Entry(names.get(source, str(path)), path, True, file_type, source)
        listed.add(names.get(source, ""))
    for name, record in named(*reversed(_DOWNLOADS)):
        is_what_runs = record.key.startswith("files ") and is_gguf(record.path)
        if (is_what_runs or name not in listed) and cache.recall(record.key):
            yield _Entry(name, record.path, False)
            listed.add(name)


def _delete(entries: Iterable[_Entry]) -> tuple[int, list[str]]:
    """Delete those of their files that no name comes to. Returns the bytes, and the names that do."""
    ours, freed, kept_for = {entry.path: entry.source for entry in entries if entry.is_ours}, 0, []
    claims = [each for each in cache.records().values() if each.key.startswith("converted ")]
    for path in ours:
        users = [
            each.key.partition(" ")[2]
            for each in claims
            if cache.source_id(each.path) == cache.source_id(path)
        ]
        kept_for += users
        if not users:
            freed += _size([path])
            path.unlink(missing_ok=True)
    freed += _delete_side_files(filter(None, ours.values()))
    in_use = {each.source for each in cache.conversions()}
    for key, record in cache.records().items():
        if key.startswith("source ") and cache.source_id(record.path) not in in_use:
            cache.forget(key)
    return freed, sorted(kept_for)


def _delete_side_files(sources: Iterable[str]) -> int:
    """Delete those that no conversion needs any more. Returns the bytes."""
    unused = {path for source in sources for path in cache.unused_side_files(source)}
    freed = _size(unused)
    for path in unused:
        path.unlink(missing_ok=True)
    return freed


def _local_sources(name: str | os.PathLike[str]) -> set[str]:
    """What a local name may have been converted from: itself, which may have gone, or a model inside it."""
    if not os.fspath(name):
        raise ValueError("the model name is empty")
    paths = [Path(name).expanduser()]
    with contextlib.suppress(OSError, ValueError, ModelLoadError):
        paths.append(locate(name))
    return set(map(cache.source_id, paths))


def _advice(name: str | os.PathLike[str], reference: hub.Reference | None, entries: list[_Entry]) -> str:
    stem = f"hf:{reference.repository if reference else os.fspath(name)}"
    similar = {each.name for each in entries if f"{each.name}:".startswith((f"{stem}:", f"{stem}/"))}
    if similar:
        return f"; there is {', '.join(sorted(similar))}"
    return "" if reference else "; files of your own are never removed"


def _size(files: Iterable[Path]) -> int:
    return sum(file.stat().st_size for file in files if file.is_file())

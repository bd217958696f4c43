"""Finding the files that come with a model: the projector that encodes its images, and its draft head."""

import contextlib
import os
from pathlib import Path

from llamaaddon.errors import ModelLoadError
from llamaaddon.models import cache, files, hub
from llamaaddon.models.convert import is_whole, side_file_once
from llamaaddon.models.short_names import full_name


def find_projector(name: str | os.PathLike[str], model: Path) -> Path | None:
    """The projector that comes with `name`, which has been resolved to `model`. It may be downloaded."""
    try:
        return _find(name, model, "mmproj")
    except ValueError as error:
        raise ValueError(f"{error}; give one as projector=") from None


def find_draft_head(name: str | os.PathLike[str], path: Path) -> Path | None:
    """The side file with the multi-token-prediction head of `name`, which has been resolved to `path`.

    It may be downloaded. None if the head is in the model's own file, if there is none, or if it cannot be
    had or told from another model's: the model runs without it. The hub is asked once for each name.
    """
    with contextlib.suppress(ModelLoadError, FileNotFoundError, ValueError):
        return _find(name, path, "mtp")
    return None


def _find(name: str | os.PathLike[str], model: Path, kind: files.SideFile) -> Path | None:
    if conversion := next((each for each in cache.conversions() if each.path == model), None):
        found = cache.side_file_of(conversion, kind)
        if found and cache.is_usable(found, is_whole):
            return found
        source = cache.source_folder(model)  # anything in the cache may have been deleted or damaged
        has_weights = source and files.weight_files(files.listing(source))
        return side_file_once(source, conversion.type.lower(), kind) if source and has_weights else None
    if reference := hub.parse(name := full_name(name)):
        return hub.fetch_side_file(reference, model, kind)
    given = Path(name).expanduser().absolute()
    folder = given if given.is_dir() and model.parent.parent == given else model.parent
    names = files.listing(folder) if given.is_dir() else [path.name for path in folder.iterdir()]
    chosen = files.local_side_file(names, model.name, kind, f"the folder {folder}")
    return folder / chosen if chosen else None


def named_projector(name: str | os.PathLike[str]) -> Path:
    """A path, or `hf:org/repo/file.gguf`."""
    reference = hub.parse(name)
    if reference is None:
        return Path(name).expanduser().absolute()
    if reference.file is None:
        raise ValueError(f"projector must name a file, as in hf:org/repo/mmproj.gguf, not {reference}")
    return hub.fetch(reference)

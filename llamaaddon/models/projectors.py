"""Finding the file that encodes a model's images, which llama.cpp calls its mmproj."""

import os
from pathlib import Path

from llamaaddon.models import cache, files, hub
from llamaaddon.models.convert import is_whole, projector_once


def find_projector(name: str | os.PathLike[str], model: Path) -> Path | None:
    """The projector that comes with `name`, which has been resolved to `model`. It may be downloaded."""
    if conversion := next((each for each in cache.conversions() if each.path == model), None):
        projector = cache.projector_of(conversion)
        return (
            projector if projector and cache.is_usable(projector, is_whole) else _converted_again(conversion)
        )
    if reference := hub.parse(name):
        return hub.fetch_projector(reference, model)
    given = Path(name).expanduser().absolute()
    folder = given if given.is_dir() and model.parent.parent == given else model.parent
    names = files.listing(folder) if given.is_dir() else [path.name for path in folder.iterdir()]
    try:
        chosen = files.local_side_file(names, model.name, "mmproj", f"the folder {folder}")
    except ValueError as error:
        raise ValueError(f"{error}; give one as projector=") from None
    return folder / chosen if chosen else None


def _converted_again(model: cache.Conversion) -> Path | None:
    """Anything in the cache may have been deleted or damaged."""
    for record in cache.records().values():
        if cache.source_id(record.path) == model.source and files.weight_files(files.listing(record.path)):
            return projector_once(record.path, model.type.lower())
    return None


def named_projector(name: str | os.PathLike[str]) -> Path:
    """A path, or `hf:org/repo/file.gguf`."""
    reference = hub.parse(name)
    if reference is None:
        return Path(name).expanduser().absolute()
    if reference.file is None:
        raise ValueError(f"projector must name a file, as in hf:org/repo/mmproj.gguf, not {reference}")
    return hub.fetch(reference)

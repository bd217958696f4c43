"""From any name of a model to a GGUF file on this machine."""

import os
from pathlib import Path

from llamaaddon._host.logger import logger
from llamaaddon.errors import ModelLoadError
from llamaaddon.models import cache, hub
from llamaaddon.models.convert import UnknownBaseError, convert_once, is_right, is_whole
from llamaaddon.models.files import is_gguf, locate
from llamaaddon.models.short_names import full_name


def resolve_model(name: str | os.PathLike[str]) -> Path:
    """Return the local GGUF file of a model, downloading or converting it the first time.

    `name` is a GGUF file, a folder, an RWKV `.pth` checkpoint, `hf:org/repo`, `hf:org/repo:QUANT`,
    `hf:org/repo/file.gguf`, or the short name of a pulled model. A PEFT adapter gives a GGUF adapter. Of a
    split model, the first part is returned. The call blocks. A name that has been resolved before makes
    no network request.

    Raises `ValueError` for a malformed or ambiguous name, `FileNotFoundError` when there is no such
    model, and `ModelLoadError` when it cannot be downloaded or converted exactly.
    """
    reference = hub.parse(name := full_name(name))
    if reference is None:
        path = locate(name)
        return path if is_gguf(path) else convert_once(path, None)

    # The result is remembered apart from its source, so the downloaded weights may be deleted.
    known = cache.recall(f"converted {reference}")
    if known is None:
        return finish(reference, hub.fetch(reference), reference.quantization)
    if cache.is_usable(known, lambda path: is_right(hub.restore_settings(reference), path)):
        return known
    return _converted_again(reference, known)


def resolve_adapter(name: str, model: Path) -> Path:
    """An adapter may name its base by a path on another machine. The source of `model` then stands in."""
    source = hub.parse(name := os.fspath(full_name(name))) or locate(name, "adapter")
    try:
        return resolve_model(name)
    except UnknownBaseError:
        if (base := cache.source_folder(model)) is None:
            raise
    return convert_once(source if isinstance(source, Path) else hub.fetch(source), None, base)


def _converted_again(reference: hub.Reference, old: Path) -> Path:
    try:
        download = hub.fetch(reference)
    except (ModelLoadError, FileNotFoundError) as error:
        if not is_whole(old):
            raise
        logger.warning("%s needs converting again, but its old file has to serve: %s", reference, error)
        return old
    had = cache.conversion_at(old)
    return finish(reference, download, reference.quantization or (had.type if had else None))


def finish(reference: hub.Reference, download: Path, file_type: str | None) -> Path:
    """Convert a name's download if it needs that, and make the result what the name comes to."""
    key = f"converted {reference}"
    if is_gguf(download):
        cache.forget(key)
        return download
    converted = convert_once(download, file_type)
    cache.remember(key, converted, [converted])
    return converted

"""From any name of a model to a GGUF file on this machine."""

import contextlib
import os
from pathlib import Path

from llamaaddon.models import cache, hub
from llamaaddon.models.convert import convert_once
from llamaaddon.models.files import is_gguf, locate


def resolve_model(name: str | os.PathLike[str]) -> Path:
    """Return the local GGUF file of a model, downloading or converting it the first time.

    `name` is a GGUF file, a folder, an RWKV `.pth` checkpoint, `hf:org/repo`, `hf:org/repo:QUANT` or
    `hf:org/repo/file.gguf`. Of a split model, the first part is returned. The call blocks. A name that
    has been resolved before makes no network request.

    Raises `ValueError` for a malformed or ambiguous name, `FileNotFoundError` when there is no such
    model, and `ModelLoadError` when it cannot be downloaded or converted exactly.
    """
    reference = hub.parse(name)
    if reference is None:
        path = locate(name)
        return path if is_gguf(path) else convert_once(path, None)

    # The result is remembered apart from its source, so the downloaded weights may be deleted.
    if known := cache.recall(f"converted {reference}"):
        return known
    return finish(reference, hub.fetch(reference), reference.quantization)


def finish(reference: hub.Reference, download: Path, file_type: str | None) -> Path:
    """Convert a name's download if it needs that, and make the result what the name comes to."""
    key = f"converted {reference}"
    if is_gguf(download):
        cache.forget(key)
        return download
    converted = convert_once(download, file_type)
    cache.remember(key, converted, [converted])
    return converted


def source_of(name: str | os.PathLike[str], path: Path) -> Path | None:
    """What the GGUF file that `name` came to was made from, if that is still there."""
    with contextlib.suppress(OSError, ValueError):
        return cache.downloaded_source(path) or (None if hub.parse(name) else locate(name))
    return None

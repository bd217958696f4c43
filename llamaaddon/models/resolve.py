"""From any name of a model to a GGUF file on this machine."""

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
    key = f"converted {reference}"
    if known := cache.recall(key):
        return known
    path = hub.fetch(reference)
    if is_gguf(path):
        return path
    converted = convert_once(path, reference.quantization)
    cache.remember(key, converted, [converted])
    return converted

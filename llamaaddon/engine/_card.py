"""What a model's file says about it, read without loading it."""

from __future__ import annotations

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llamaaddon._host import model_file
from llamaaddon.engine._planning import Settings
from llamaaddon.errors import ModelLoadError
from llamaaddon.models import resolve_model
from llamaaddon.models.side_files import stored_projector


@dataclass(frozen=True)
class ModelCard:
    """The result of `Engine.describe`."""

    path: Path
    kind: str
    """As `Engine.kind`."""
    type: str
    """Such as "Q8_0"."""
    size: int
    """In bytes."""
    modified: float
    parameters: int
    context_size: int
    """The most that `Engine.context_size` will be, or 0 if the file does not say."""
    reads_images: bool
    """Whether a projector was named, or is on this machine."""
    metadata: dict[str, Any]
    """Without the lists, such as the vocabulary."""


def card_of(settings: Settings) -> ModelCard:
    from llamaaddon.models.gguf_reader import DAMAGE, QuickReader, kind_and_type

    path = resolve_model(settings.model)
    files = model_file.check(str(path))
    try:
        readers = [*map(QuickReader, files)]
        fields = (field for field in readers[0].fields.values() if field.types[0].name != "ARRAY")
        metadata = {field.name: field.contents() for field in fields if not field.name.startswith("GGUF.")}
    except (OverflowError, *DAMAGE) as error:
        raise ModelLoadError(f"{path} is damaged: {error}") from None
    trained = int(metadata.get(f"{metadata.get('general.architecture')}.context_length", 0))
    asked = settings.context_size or trained
    projector = settings.projector
    with contextlib.suppress(ValueError):  # several might be its own
        projector = projector or stored_projector(path)
    return ModelCard(
        path,
        *kind_and_type(path),
        size=sum(map(os.path.getsize, files)),
        modified=path.stat().st_mtime,
        parameters=sum(int(tensor.n_elements) for reader in readers for tensor in reader.tensors),
        context_size=min(asked, trained or asked) if settings.caps_context_size else asked,
        reads_images=projector is not None,
        metadata=metadata,
    )

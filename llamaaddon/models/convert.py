"""Converting and quantizing a model into one GGUF file."""

import os
from pathlib import Path

from llamaaddon._host.files import replacing
from llamaaddon.models import cache, hub
from llamaaddon.models.file_types import FILE_TYPES, FLOAT_TYPES, MIXTURES, file_type_name
from llamaaddon.models.files import is_gguf, locate, source_files
from llamaaddon.models.progress import progress
from llamaaddon.models.quantizer import quantize


def convert_model(
    source: str | os.PathLike[str], output: str | os.PathLike[str] | None = None, type: str | None = None
) -> Path:
    """Write `source` as a GGUF file of the given `type`, such as "f16" or "q4_k_m", and return its path.

    `source` is any name that `resolve_model` takes, and the default type is the one that it would give. A
    GGUF source is quantized, by default to "q8_0". With no `output`, the file goes to the model cache,
    where an earlier conversion is reused. An existing `output` is replaced only by a complete file. The
    call blocks. A model that reads images also gets its projector, which is written beside `output`, with
    "mmproj-" before the name.

    Raises `ValueError` for an unknown type or an `output` that is part of the source,
    `FileNotFoundError` for a missing source or output folder, `OSError` when the file cannot be written,
    and `ModelLoadError` when the model cannot be converted exactly.
    """
    file_type = None if type is None else file_type_name(type)
    target = None if output is None else _output_path(output)
    reference = hub.parse(source)
    path = locate(source) if reference is None else hub.fetch(reference, prefer_weights=True)
    named = reference.quantization if reference and not is_gguf(path) else None
    file_type = file_type_name(file_type or named or _default_type(path))
    if target is None:
        return convert_once(path, file_type)
    if target.exists() and any(target.samefile(file) for file in source_files(path)):
        raise ValueError(f"the output {target} would overwrite the source")
    _convert(path, target, file_type)
    if _has_projector(path):
        _convert_projector(path, target.with_name(f"mmproj-{target.name}"), file_type)
    return target


def convert_once(source: Path, type: str | None) -> Path:
    """Return the cached conversion of a local `source`, making it if needed. None is the default type."""
    file_type = file_type_name(type or _default_type(source))

    def convert(target: Path) -> None:
        projector_once(source, file_type)  # first, so that an interruption leaves no model without it
        _convert(source, target, file_type)

    return cache.converted(source, file_type, convert, lambda path: is_right(source, path))


def is_right(source: Path | None, conversion: Path) -> bool:
    """Whether a conversion is whole, and is what its source, if that is known, would give today."""
    if not is_whole(conversion):
        return False
    from llamaaddon.models.conversion.converters import has_todays_settings

    return source is None or not source.is_dir() or has_todays_settings(source, conversion)


def is_whole(conversion: Path) -> bool:
    from llamaaddon.models import gguf_reader

    return gguf_reader.is_whole(conversion)


def projector_once(source: Path, file_type: str) -> Path | None:
    """The cached projector for a conversion of `source` to this type, if the model has one."""
    if not _has_projector(source):
        return None
    kind = cache.projector_type(file_type)
    return cache.converted(
        source, kind, lambda target: _convert_projector(source, target, file_type), is_whole
    )


def _output_path(output: str | os.PathLike[str]) -> Path:
    target = Path(output).expanduser()
    if os.fspath(output).endswith(os.sep) or (target.exists() and not target.is_file()):
        raise ValueError(f"the output {target} must be a file name, not a folder or device")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"the output folder {target.parent} does not exist")
    return target


def _default_type(source: Path) -> str:
    if not source.is_dir():
        return "q8_0"
    from llamaaddon.models.conversion.converters import default_type

    return default_type(source)


def _convert(source: Path, target: Path, file_type: str) -> None:
    with replacing(target) as partial:
        if is_gguf(source):
            _quantize(source, partial, file_type)
            return
        from llamaaddon.models.conversion.converters import write_gguf

        if file_type in FLOAT_TYPES:
            write_gguf(source, partial, file_type)
        else:
            floats = partial.with_name(f"{partial.name}.f16")
            write_gguf(source, floats, "f16")
            _quantize(floats, partial, file_type)


def _has_projector(source: Path) -> bool:
    if not source.is_dir():
        return False
    from llamaaddon.models.conversion.converters import has_projector

    return has_projector(source)


def _convert_projector(source: Path, target: Path, file_type: str) -> None:
    from llamaaddon.models.conversion.converters import write_projector

    with replacing(target) as partial:
        write_projector(source, partial, file_type if file_type in FLOAT_TYPES else "q8_0")


def _quantize(source: Path, target: Path, file_type: str) -> None:
    plain, kept = MIXTURES.get(file_type, (file_type, ""))
    with progress(f"Quantizing to {file_type.upper()}", total=None):
        quantize(source, target, FILE_TYPES[plain], kept)

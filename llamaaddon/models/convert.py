"""Converting and quantizing a model into one GGUF file."""

import contextlib
import functools
import os
from collections.abc import Iterator
from pathlib import Path

from llamaaddon._host.files import replacing
from llamaaddon._host.logger import logger
from llamaaddon.errors import ModelLoadError
from llamaaddon.models import cache, hub
from llamaaddon.models.file_types import FILE_TYPES, MIXTURES, file_type_name
from llamaaddon.models.files import SideFile, is_adapter, is_gguf, locate, source_files
from llamaaddon.models.progress import progress
from llamaaddon.models.quantizer import quantize
from llamaaddon.models.short_names import full_name


class UnknownBaseError(ModelLoadError):
    """The settings of the model that an adapter was trained on cannot be found."""


def convert_model(
    source: str | os.PathLike[str],
    output: str | os.PathLike[str] | None = None,
    type: str | None = None,
    *,
    base: str | os.PathLike[str] | None = None,
) -> Path:
    """Write `source` as a GGUF file of the given `type`, such as "f16" or "q4_k_m", and return its path.

    `source` is any name that `resolve_model` takes, and the default type is the one that it would give. A
    GGUF source is quantized, by default to "q8_0". With no `output`, the file goes to the model cache,
    where an earlier conversion is reused. An existing `output` is replaced only by a complete file. The
    call blocks. A projector or a separate draft head is written beside `output`, with "mmproj-" or "mtp-"
    before the name. `base` is the folder or `hf:` name of a PEFT adapter's model, if not the one it names.

    Raises `ValueError` for an unknown type or an `output` that is part of the source,
    `FileNotFoundError` for a missing source or output folder, `OSError` when the file cannot be written,
    and `ModelLoadError` when the model cannot be converted exactly.
    """
    file_type = None if type is None else file_type_name(type)
    target = None if output is None else _output_path(output)
    reference = hub.parse(source := full_name(source))
    path = locate(source) if reference is None else hub.fetch(reference, prefer_weights=True)
    if base is not None and not is_adapter(path):
        raise ValueError(f"base is for a PEFT adapter, and {os.fspath(source)} is not one")
    settings = None if base is None else _settings_of(base)
    named = reference.quantization if reference and not is_gguf(path) else None
    file_type = file_type_name(file_type or named or _default_type(path))
    if target is None:
        return convert_once(path, file_type, settings)
    if target.exists() and any(target.samefile(file) for file in source_files(path)):
        raise ValueError(f"the output {target} would overwrite the source")
    _convert(path, target, file_type, settings)
    with _optional():
        for kind in _side_files(path):
            _convert_side_file(path, target.with_name(f"{kind}-{target.name}"), file_type, kind)
    return target


def convert_once(source: Path, type: str | None, base: Path | None = None) -> Path:
    """Return the cached conversion of a local `source`, making it if needed. None is the default type."""
    file_type = file_type_name(type or _default_type(source))

    def convert(target: Path) -> None:
        _convert(source, target, file_type, base)
        with _optional():  # if this is interrupted, they are made when they are looked for
            for kind in _side_files(source):
                side_file_once(source, file_type, kind)

    also = [base / "config.json"] if base else []
    return cache.converted(source, file_type, convert, lambda path: is_right(source, path), also)


def is_right(source: Path | None, conversion: Path) -> bool:
    """Whether a conversion is whole, and is what its source, if that is known, would give today."""
    if not is_whole(conversion):
        return False
    from llamaaddon.models.conversion.converters import has_todays_settings

    return source is None or not source.is_dir() or has_todays_settings(source, conversion)


def is_whole(conversion: Path) -> bool:
    from llamaaddon.models import gguf_reader

    return gguf_reader.is_whole(conversion)


def side_file_once(source: Path, file_type: str, kind: SideFile) -> Path | None:
    """The cached side file for a conversion of `source` to this type, if the model has one."""
    if kind not in _side_files(source):
        return None
    convert = functools.partial(_convert_side_file, source, file_type=file_type, kind=kind)
    return cache.converted(source, f"{kind}_{cache.side_type(file_type)}", convert, is_whole)


def _output_path(output: str | os.PathLike[str]) -> Path:
    target = Path(output).expanduser()
    if os.fspath(output).endswith(("/", os.sep)) or (target.exists() and not target.is_file()):
        raise ValueError(f"the output {target} must be a file name, not a folder or device")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"the output folder {target.parent} does not exist")
    return target


def _default_type(source: Path) -> str:
    if not source.is_dir():
        return "q8_0"
    from llamaaddon.models.conversion.converters import default_type

    return default_type(source)


def _convert(source: Path, target: Path, file_type: str, base: Path | None) -> None:
    with replacing(target) as partial:
        if is_gguf(source):
            _quantize(source, partial, file_type)
            return
        from llamaaddon.models.conversion.converters import write_adapter, write_gguf

        if is_adapter(source):
            write_adapter(source, base or _named_base(source), partial, file_type)
        elif write_gguf(source, partial, file_type) != file_type:
            _quantize(partial.rename(partial.with_name(f"{partial.name}.f16")), partial, file_type)


def _named_base(adapter: Path) -> Path:
    from llamaaddon.models.conversion.converters import base_of

    name = base_of(adapter)
    try:
        return _settings_of(name if name and os.path.isdir(name) else f"hf:{name}")
    except (ModelLoadError, FileNotFoundError, ValueError) as error:
        raise UnknownBaseError(
            f"cannot convert {cache.model_name(adapter)}: its base model {name!r} cannot be found or read. "
            "Name it with `llamaaddon convert ADAPTER --base MODEL -o FILE`"
        ) from error


def _settings_of(model: str | os.PathLike[str]) -> Path:
    """A folder with a model's config.json."""
    if reference := hub.parse(model := full_name(model)):
        return hub.fetch_config(reference.repository)
    if not (folder := Path(model).expanduser().absolute()).joinpath("config.json").is_file():
        raise FileNotFoundError(f"{os.fspath(model)} is not a folder with config.json")
    return folder


def _side_files(source: Path) -> list[SideFile]:
    if not source.is_dir():
        return []
    from llamaaddon.models.conversion.companions import side_files

    return side_files(source)


def _convert_side_file(source: Path, target: Path, file_type: str, kind: SideFile) -> None:
    from llamaaddon.models.conversion.converters import write_side_file

    with replacing(target) as partial:
        write_side_file(source, partial, cache.side_type(file_type), kind)


@contextlib.contextmanager
def _optional() -> Iterator[None]:
    """A model reads text without its side files. The first picture raises this error again."""
    try:
        yield
    except ModelLoadError as error:
        logger.warning("%s", error)


def _quantize(source: Path, target: Path, file_type: str) -> None:
    plain, kept = MIXTURES.get(file_type, (file_type, ""))
    with progress(f"Quantizing to {file_type.upper()}", total=None):
        quantize(source, target, FILE_TYPES[plain], kept)

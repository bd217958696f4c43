"""The images among a message's parts, as the caller gave them. Pillow is not needed to recognize one."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

MOST_IMAGES = 1000
MOST_PIXELS = 2**26

_KINDS = ("image", "image_url", "input_image")
_FORMS = "a Path, bytes, a Pillow image, a NumPy array or a data: URL"


class Unfit(ValueError):
    """An image that is sound, and yet cannot be taken."""


class Image(NamedTuple):
    source: Any  # a Path, bytes, a data: URL, or our own copy of a Pillow image or an array
    name: str


def image_in(part: object, name: str) -> object | None:
    """What a part shows, unless it is text."""
    if not isinstance(part, Mapping):
        return part if _is_image(part) else None
    if part.get("type") not in _KINDS:
        return None
    source = part.get("image", part.get("image_url", part.get("url")))
    source = source.get("url") if isinstance(source, Mapping) else source
    if isinstance(source, str) and source[:5].lower() != "data:":
        raise ValueError(f"{name} is not a data: URL. Nothing is fetched, and a file is given as a Path")
    if not (isinstance(source, str) or _is_image(source)):
        raise ValueError(f"{name} must be {_FORMS}, not {type(source).__name__}")
    return source


def kept(source: Any, name: str) -> Image:
    """As it is now. A file is read later, off the caller's thread."""
    if isinstance(source, os.PathLike):
        source = Path(os.fsdecode(source)).absolute()
    elif isinstance(source, (bytearray, memoryview)):
        source = bytes(source)
    elif _is_a(source, "numpy", "ndarray"):
        shape = source.shape
        if source.dtype != "uint8" or not (len(shape) == 2 or (len(shape) == 3 and shape[2] in (1, 3, 4))):
            raise ValueError(
                f"{name} must be an array of uint8 with the shape (height, width) or (height, width, 1, 3 "
                f"or 4), not of {source.dtype} with {shape}"
            )
        check_size(shape[1], shape[0], name)
        source = (source[:, :, 0] if shape[2:] == (1,) else source).copy()
    elif is_pillows(source):
        check_size(source.width, source.height, name)
        try:
            source = source.copy()
        except Exception as error:
            raise ValueError(f"{name} is damaged, or its file has been closed: {error}") from None
    return Image(source, name)


def check_size(width: int, height: int, name: str) -> None:
    if not 0 < width * height <= MOST_PIXELS:
        raise Unfit(f"{name} has {width} x {height} pixels, and must have from 1 to {MOST_PIXELS:,}")


def is_pillows(value: object) -> bool:
    return _is_a(value, "PIL.Image", "Image")


def _is_image(value: object) -> bool:
    is_plain = isinstance(value, (os.PathLike, bytes, bytearray, memoryview))
    return is_plain or is_pillows(value) or _is_a(value, "numpy", "ndarray")


def _is_a(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))

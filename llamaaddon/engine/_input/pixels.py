"""From an image as people save it to upright RGB pixels, with Pillow."""

from __future__ import annotations

import base64
import io
import urllib.parse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from llamaaddon.engine._input.chat.images import MOST_PIXELS, Image, WrongSize, check_size

if TYPE_CHECKING:
    import PIL.Image

MOST_FILE_BYTES = 64 * 2**20

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")  # some of Pillow's others start programs


def require_pillow() -> None:
    try:
        import PIL.Image  # noqa: F401
    except ImportError:
        raise ValueError("images need Pillow: pip install 'llamaaddon[images]'") from None


def read(image: Image) -> Image:
    """With the bytes that a path or a URL stands for."""
    source, name = image
    if isinstance(source, Path):
        name = f"{name} ({source})"
        if source.exists() and not source.is_file():
            raise ValueError(f"{name} is not a regular file")
        with source.open("rb") as file:
            source = file.read(min(source.stat().st_size, MOST_FILE_BYTES) + 1)
    elif isinstance(source, str):
        source = _inline(source, name) if len(source) <= 2 * MOST_FILE_BYTES else None
    if source is None or (isinstance(source, bytes) and len(source) > MOST_FILE_BYTES):
        raise ValueError(f"{name} is larger than the limit of {MOST_FILE_BYTES >> 20} MiB")
    return Image(source, name)


def _inline(url: str, name: str) -> bytes:
    head, _, data = url.partition(",")
    try:
        if head.lower().endswith(";base64"):
            text = "".join(urllib.parse.unquote(data).split())
            return base64.b64decode(text + "=" * (-len(text) % 4), b"-_", validate=True)
    except ValueError:
        pass
    raise ValueError(f"{name} is not a valid URL of the form data:image/png;base64,...")


def decoded(image: Image) -> PIL.Image.Image:
    """Of an image that has been `read`."""
    import PIL.Image

    source, name = image
    try:
        if isinstance(source, bytes):
            source = PIL.Image.open(io.BytesIO(source), formats=_FORMATS)
        elif not isinstance(source, PIL.Image.Image):
            source = PIL.Image.fromarray(source)
        check_size(source.width, source.height, name)
        return _in_rgb(source)
    except (WrongSize, MemoryError):
        raise
    except PIL.UnidentifiedImageError:
        raise ValueError(f"{name} is damaged, or is not one of {', '.join(_FORMATS)}") from None
    except (PIL.Image.DecompressionBombError, PIL.Image.DecompressionBombWarning):
        raise ValueError(f"{name} has too many pixels, and must have from 1 to {MOST_PIXELS:,}") from None
    except Exception as error:  # Pillow's decoders raise all kinds
        raise ValueError(f"{name} is damaged: {error}") from None


def _in_rgb(image: Any) -> PIL.Image.Image:
    from PIL import Image, ImageOps

    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # Pillow would clip it, not scale it
        image = image.convert("I").point(lambda value: value / 257 + 0.5).convert("L")
    if not image.has_transparency_data:
        return image.convert("RGB")  # type: ignore[no-any-return]
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")

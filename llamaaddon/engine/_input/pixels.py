"""From an image as people save it to upright RGB pixels, with Pillow."""

from __future__ import annotations

import base64
import binascii
import contextlib
import io
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from llamaaddon._chat import MOST_PIXELS, Image, WrongSize, check_size

if TYPE_CHECKING:
    import PIL.Image

MOST_FILE_BYTES = 64 * 2**20

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")  # some of Pillow's others start programs
_ORIENTATION = 0x0112  # EXIF's tag
_TURNS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}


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
            # Quoted-printable is the same escaping, and `unquote` would take 70 times the URL's memory.
            text = binascii.a2b_qp(data.replace("=", "%3D").replace("%", "=")).translate(None, b" \t\r\n")
            return base64.b64decode(text + b"=" * (-len(text) % 4), b"-_", validate=True)
    except ValueError:
        pass
    raise ValueError(f"{name} is not a valid URL of the form data:image/png;base64,...")


def size_of(image: Image) -> tuple[int, int]:
    """Of an image that has been `read`, from its header alone, so perhaps before it is turned."""
    with _opened(image) as opened:
        return opened.size


def image_size(url: str, name: str = "the image") -> tuple[int, int]:
    """The width and height of the image in a `data:` URL. It blocks, and decodes no pixel."""
    return size_of(read(Image(url, name)))


def decoded(image: Image) -> PIL.Image.Image:
    """Of an image that has been `read`."""
    with _opened(image) as opened:
        return _in_rgb(_upright(opened))


def resized(image: Image, size: tuple[int, int]) -> bytes:
    """Its rows of RGB bytes."""
    from PIL.Image import Resampling

    return decoded(image).resize(size, Resampling.LANCZOS).tobytes()


@contextlib.contextmanager
def _opened(image: Image) -> Iterator[PIL.Image.Image]:
    try:
        import PIL.Image
    except ImportError:
        raise ValueError("images need Pillow: pip install 'llamaaddon[images]'") from None

    source, name = image
    try:
        if isinstance(source, bytes):
            source = PIL.Image.open(io.BytesIO(source), formats=_FORMATS)
        elif not isinstance(source, PIL.Image.Image):
            source = PIL.Image.fromarray(source)
        check_size(source.width, source.height, name)
        yield source
    except (WrongSize, MemoryError):
        raise
    except PIL.UnidentifiedImageError:
        raise ValueError(f"{name} is damaged, or is not one of {', '.join(_FORMATS)}") from None
    except (PIL.Image.DecompressionBombError, PIL.Image.DecompressionBombWarning):
        raise ValueError(f"{name} has too many pixels, and must have from 1 to {MOST_PIXELS:,}") from None
    except Exception as error:  # Pillow's decoders raise all kinds
        raise ValueError(f"{name} is damaged: {error}") from None


def _upright(image: PIL.Image.Image) -> PIL.Image.Image:
    """Pillow's `exif_transpose` writes all the tags anew, and fails on odd ones that a viewer ignores."""
    from PIL.Image import Transpose

    image.load()  # which turns a TIFF, and removes its tag
    try:
        turn = _TURNS[image.getexif()[_ORIENTATION]]
    except Exception:
        return image
    return image.transpose(Transpose[turn])


def _in_rgb(image: PIL.Image.Image) -> PIL.Image.Image:
    from PIL import Image

    if image.mode.startswith("I;16"):  # Pillow would clip it, not scale it
        image = image.convert("I").point(lambda value: value / 257 + 0.5).convert("L")
    if not image.has_transparency_data:
        return image.convert("RGB")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")

"""From an image as people save it to upright RGB pixels, with Pillow."""

from __future__ import annotations

import base64
import binascii
import contextlib
import io
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from llamaaddon._chat import MOST_PIXELS, Image, Unfit, check_size
from llamaaddon._host import extras

if TYPE_CHECKING:
    import PIL.Image

MOST_FILE_BYTES = 64 * 2**20

# EPS starts Ghostscript, and Windows draws a metafile. IPTC holds a picture in any format, those too.
_RUN_PROGRAMS = ("EPS", "WMF", "IPTC")
_ONE_PICTURE = ("MPO", "PSD")  # their further frames are previews, depth maps or layers
_SUBFILE_TYPE, _THUMBNAIL_OR_MASK = 254, 0b101  # a TIFF's tag, and bits of it
_MOST_THUMBNAILS = 32
_SAMPLE_FORMAT = 339  # a TIFF's tag; 1 is unsigned
_WHITES = 1, 2**8 - 1, 2**16 - 1, 2**31 - 1, 2**32 - 1
_OVERSHOOT = 0.1  # filters leave floats a little outside their range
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
        raise ValueError(extras.needs("reading a picture with Pillow", "images")) from None

    source, name = image
    try:
        if isinstance(source, bytes):
            source = PIL.Image.open(io.BytesIO(source), formats=_formats())
            _refuse_further_frames(source, name)
        elif not isinstance(source, PIL.Image.Image):
            source = PIL.Image.fromarray(source)
        check_size(source.width, source.height, name)
        yield source
    except (Unfit, MemoryError):
        raise
    except PIL.UnidentifiedImageError:
        raise ValueError(f"{name} is damaged, or is in no format that Pillow reads by itself") from None
    except (PIL.Image.DecompressionBombError, PIL.Image.DecompressionBombWarning):
        raise ValueError(f"{name} has too many pixels, and must have from 1 to {MOST_PIXELS:,}") from None
    except Exception as error:  # Pillow's decoders raise all kinds
        raise ValueError(f"{name} is damaged: {error}") from None


def _formats() -> list[str]:
    """With those of any plug-in that the program has registered."""
    import PIL.Image

    PIL.Image.init()
    return [name for name in PIL.Image.ID if name not in _RUN_PROGRAMS]


def _refuse_further_frames(image: PIL.Image.Image, name: str) -> None:
    if image.format in _ONE_PICTURE or not getattr(image, "is_animated", False):
        return
    with contextlib.suppress(EOFError):
        for frame in range(1, _MOST_THUMBNAILS):
            image.seek(frame)
            if not getattr(image, "tag_v2", {}).get(_SUBFILE_TYPE, 0) & _THUMBNAIL_OR_MASK:
                raise Unfit(
                    f"{name} has several pages or frames: give each that matters as an image of its own"
                )
    image.seek(0)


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

    profile = image.info.get("icc_profile")
    if image.mode[0] in "IF":
        image = _in_8_bits(image)
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    colours = _in_srgb(image, profile) if profile else image.convert("RGB")
    return Image.composite(colours, Image.new("RGB", image.size, "white"), alpha) if alpha else colours


def _in_8_bits(image: PIL.Image.Image) -> PIL.Image.Image:
    """Pillow would clip it. Values that fill much of a usual range keep it, and others are stretched."""
    from PIL import Image

    values = np.asarray(image)
    if image.mode == "I" and getattr(image, "tag_v2", {}).get(_SAMPLE_FORMAT, (1,)) == (1,) and image.format:
        values = values.view(np.uint32)  # Pillow reads it as signed
    values = np.nan_to_num(values.astype(np.float32), copy=False, posinf=0, neginf=0)
    low, high = float(values.min()), float(values.max())
    whites = _WHITES[{"F": 0, "I": 1}.get(image.mode, 2) :]
    white = next((white for white in whites if high <= white * (1 + _OVERSHOOT)), high)
    if low == high or (low >= -white * _OVERSHOOT and (white == whites[0] or high >= white / 4)):
        low, high = 0, white
    return Image.fromarray(np.clip((values - low) * (255 / (high - low)) + 0.5, 0, 255).astype(np.uint8))


def _in_srgb(image: PIL.Image.Image, profile: bytes) -> PIL.Image.Image:
    """As a viewer shows it, which also passes over a profile that is damaged or is for another mode."""
    from PIL import ImageCms

    base = image.convert({"CMYK": "CMYK", "L": "L", "LA": "L"}.get(image.mode, "RGB"))
    with contextlib.suppress(ImageCms.PyCMSError):
        srgb = ImageCms.createProfile("sRGB")
        base = ImageCms.profileToProfile(base, io.BytesIO(profile), srgb, outputMode="RGB") or base
    return base.convert("RGB")

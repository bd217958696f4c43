"""A model's vision encoder, for code that may block."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator
from typing import TYPE_CHECKING, NamedTuple

from llamaaddon import _addon
from llamaaddon._addon import _Tiles as Tiles
from llamaaddon._core.model import tensor_sizes
from llamaaddon._host import digests, model_file
from llamaaddon.errors import BackendError, DecodeError, LlamaError, ModelLoadError

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

__all__ = ["Projector", "Tiles", "Tiling", "require_mtmd"]

_DIVISORS = (".patch_size", ".scale_factor", ".spatial_merge_size")


def require_mtmd() -> None:
    if not _addon._reads_images():
        raise BackendError(
            "images need llama.cpp's mtmd library, which this build lacks: build your llama.cpp with "
            "-DLLAMA_BUILD_MTMD=ON, and install llamaaddon again"
        )


class Tiling(NamedTuple):
    """How SmolVLM reads a picture: stretched over a grid of square tiles, and then whole as one more."""

    side: int  # of a tile, in pixels
    cells: int  # of a tile
    longest: int  # the pixels that a picture's longer side is scaled to; 0 if it is left as it is


class Projector(_addon._Projector):
    tiling: Tiling | None = None

    def load(self, path: str, threads: int, most_tokens: int | None) -> None:
        """Raises `ModelLoadError` if the file is not a projector that fits the model."""
        require_mtmd()
        model_file.read_head(path)
        digests.note(self, [path])
        with _raising(ModelLoadError, f"{path} is not a projector for this model"):
            _check_settings(settings := _addon._settings_of(path))
            _check_tensors(settings.get("clip.projector_type", ""), tensor_sizes([path]))
            self.tiling = _tiling(settings)
            # mtmd's cap would replace a family's own bounds, so it is set only for tiles, less the overview.
            cells = self.tiling.cells if self.tiling else 0
            self._read(
                path, threads, max(most_tokens // cells - 1, 1) * cells if cells and most_tokens else 0
            )
            pieces = self._cut(512, 512, None).pieces()  # which also finds out how it lays out positions
            if any(token < 0 for piece in pieces for token in piece.tokens):
                raise RuntimeError("the model's vocabulary lacks the tokens that it puts around an image")

    def cut(self, width: int, height: int, pixels: bytes | None = None) -> Tiles:
        """`pixels` are rows of RGB bytes. Without them, the tiles can be counted but not encoded."""
        with _raising(ValueError, f"this model cannot read an image of {width} x {height} pixels"):
            return self._cut(width, height, pixels)

    def numbered(self, tokens: list[int], number: int) -> list[int]:
        """What comes before a picture's first tile, if it follows `number` others. MiniCPM-V is told that."""
        first, its = (self._model.tokenize(f"<image_id>{n}</image_id>", True).tolist() for n in (0, number))
        return its + tokens[len(first) :] if tokens[: len(first)] == first else tokens

    def encode(self, tiles: Tiles, piece: int) -> NDArray[np.float32]:
        import numpy as np

        with _raising(lambda text: DecodeError(text, -3), "the projector could not encode an image"):
            if not np.isfinite(rows := self._encode(tiles, piece)).all():
                raise RuntimeError("its embeddings are not finite")
        return rows


@contextlib.contextmanager
def _raising(kind: Callable[[str], Exception], failure: str) -> Iterator[None]:
    try:
        yield
    except LlamaError:
        raise
    except RuntimeError as error:
        raise kind(f"{failure}: {' '.join(str(error).replace('error: ', '').split())}") from None


def _tiling(settings: dict[str, str]) -> Tiling | None:
    if settings.get("clip.projector_type") != "idefics3":
        return None
    keys = "image_size", "patch_size", "projector.scale_factor", "preproc_image_size"
    texts = (settings.get(f"clip.vision.{key}", "") for key in keys)
    side, patch, scale, longest = (int(text) if text.isdecimal() else 0 for text in texts)
    if not 0 < patch * max(scale, 1) <= side:
        raise RuntimeError("its tiles are smaller than one token")
    return Tiling(side, (side // patch // max(scale, 1)) ** 2, longest)


def _check_settings(settings: dict[str, str]) -> None:
    """mtmd divides by some of these, and ggml asserts others as it computes."""
    if (architecture := settings.get("general.architecture")) != "clip":
        raise RuntimeError(f"its architecture is {architecture!r:.60}, and that of an mmproj file is 'clip'")
    for key, value in settings.items():
        is_divisor = key.startswith("clip.vision.") and key.endswith(_DIVISORS)
        if is_divisor and not (value.isdecimal() and 0 < int(value) <= 1024):
            raise RuntimeError(f"its {key} must be from 1 to 1024, not {value!r:.60}")
    model_file.check_constants(settings)


def _check_tensors(family: str, names: Collection[str]) -> None:
    """mtmd takes these to be optional when it loads, and follows a null pointer when it uses them."""
    is_qwen = family.startswith("qwen")
    needed = ["v.patch_embd.weight"] if is_qwen or family in ("idefics3", "gemma3") else []
    needed += ["v.patch_embd.weight.1"] * is_qwen
    for name in names:
        if name.startswith("v.blk.") and (block := name.removesuffix("attn_out.weight")) != name:
            parts = ["qkv"] if f"{block}attn_qkv.weight" in names else ["q", "k", "v"]
            needed += [
                f"{block}attn_{part}.{kind}" for part in parts for kind in ("weight", "bias")[: 1 + is_qwen]
            ]
    if missing := [name for name in needed if name not in names]:
        raise RuntimeError(f"it lacks the tensor {missing[0]}")

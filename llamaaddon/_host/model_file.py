"""Says what is wrong with a model file, and tells one model from another."""

from __future__ import annotations

import errno
import hashlib
import os
import re
import struct
from collections.abc import Mapping, Sequence

from llamaaddon.errors import ModelLoadError
from llamaaddon.types import StrPath

_SPLIT = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")
HEAD_SIZE = 1 << 16
_ADAPTER_KEY = struct.pack("<Q12sI", 12, b"adapter.type", 8)  # the key, as the header spells it
_FAILED_DOWNLOADS = (
    (rb"version https://git-lfs", "is a Git LFS pointer, not the file itself: run `git lfs pull`"),
    (rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml)", "is an HTML page: the download failed"),
)
_IMPOSTORS = (
    *_FAILED_DOWNLOADS,
    (rb"(?s)\s*\{", "is JSON, not a GGUF file; a failed download often leaves such an error message"),
    (rb"(?s)(?!GGUF).{8}\{\"", "is a safetensors file: name the folder that holds it, or convert that"),
    (rb"PK\x03\x04", "is a zip archive or a PyTorch checkpoint, not a GGUF file"),
    (rb"lmgg|fmgg|tjgg", "is in the old GGML format, which llama.cpp no longer reads"),
)
# Some architectures have tables of integers, or unusual norms, so only the common names are held to a type.
_MATRIX = re.compile(
    r"(token_embd|output|blk\.\d+\.(attn_(q|k|v|qkv|output)|ffn_(gate|up|down)(_exps)?))\.weight|.*\.lora_[ab]"
)
_NORM = re.compile(r"(output|blk\.\d+\.(attn|ffn))_norm\.(weight|bias)")


def parts(name: str) -> list[str]:
    """Every part of the split model that `name` belongs to, in order; just `name` if it is not split."""
    match = _SPLIT.search(name)
    if match is None or not 1 <= int(match[1]) <= int(match[2]):
        return [name]
    stem, count = name[: match.start()], int(match[2])
    return [f"{stem}-{number:05}-of-{count:05}.gguf" for number in range(1, count + 1)]


def check(path: str, adapter: bool = False) -> list[str]:
    """Raise if `path` is plainly not a GGUF model (or adapter). Returns the files that make it up."""
    head = read_head(path)
    if _ADAPTER_KEY in head and not adapter:
        raise ModelLoadError(
            f"{path} is a LoRA adapter, not a model: load it with AddonModelLora, or pass it as lora="
        )
    files = [path] if adapter else parts(path)
    if path != files[0]:
        raise ModelLoadError(f"{path} is a later part of a split model: give the first, {files[0]}")
    for part in files[1:]:
        if not os.path.exists(part):
            raise ModelLoadError(f"a part of the split model is missing: {part}")
        read_head(part)
    return files


def check_download(path: os.PathLike[str]) -> None:
    """Raise if a file of weights, in any format, is what a failed download leaves in their place."""
    _refuse(_FAILED_DOWNLOADS, _head(path), path)


def read_head(path: str) -> bytes:
    """The start of a GGUF file. For anything else, raises an error that says what it is."""
    if not os.path.exists(path):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
    if os.path.isdir(path):
        raise ModelLoadError(
            f"{path} is a folder, not a GGUF file; llamaaddon.resolve_model converts a Hugging Face folder"
        )
    if not os.path.isfile(path):
        raise ModelLoadError(f"{path} is not a regular file")
    return check_head(_head(path), path)


def check_head(head: bytes, path: str) -> bytes:
    """Returns it, if a GGUF file can start so."""
    _refuse(_IMPOSTORS, head, path)
    if head.startswith(b"GGUF"):
        return head
    if b"GGUF".startswith(head):
        raise ModelLoadError(f"{path} is empty or truncated: it has {len(head)} bytes")
    raise ModelLoadError(f"{path} is not a GGUF file: it starts with {head[:4]!r}, not the magic b'GGUF'")


def _head(path: StrPath) -> bytes:
    with open(path, "rb") as file:
        return file.read(HEAD_SIZE)


def _refuse(impostors: Sequence[tuple[bytes, str]], head: bytes, path: StrPath) -> None:
    for pattern, meaning in impostors:
        if re.match(pattern, head):
            raise ModelLoadError(f"{path} {meaning}")


def check_tensor(path: str, name: str, kind: str) -> None:
    """Raise if nothing can be computed with this tensor, whose type ggml calls `kind`."""
    integers = kind in ("i8", "i16", "i32", "i64") and _MATRIX.fullmatch(name)
    if integers or kind in ("q8_1", "q8_K", "f64") or (kind != "f32" and _NORM.fullmatch(name)):
        raise ModelLoadError(f"{path} is damaged: its tensor {name} cannot have the type {kind}")


def check_constants(metadata: Mapping[str, str]) -> None:
    """Raise for a value that llama.cpp accepts when it loads, and aborts on when it computes."""
    for key, value in metadata.items():
        if key.endswith("_epsilon") and value.startswith(("-", "nan")):
            raise ModelLoadError(f"the model cannot be evaluated: {key} must be 0 or more, not {value}")
    # ggml's recurrence reads and writes up to 64 values at a time, whatever is left of a head.
    size = metadata.get("rwkv7.wkv.head_size") or metadata.get("arwkv7.wkv.head_size", "")
    if size.isdecimal() and int(size) % 64:
        raise ModelLoadError(f"the model cannot be evaluated: the head size {size} is not a multiple of 64")


def fingerprint(parts: Sequence[str], overrides: Mapping[str, str]) -> str:
    """A hash of each file's size, start and 256 even samples, and of the overrides.

    State files store it, so it must never change for the same inputs.
    """
    digest = hashlib.sha256(repr(sorted(overrides.items())).encode())
    for part in parts:
        with open(part, "rb", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            digest.update(struct.pack("<Q", size) + file.read(HEAD_SIZE))
            for sample in range(1, 257):
                file.seek(max(size * sample // 256 - 1024, 0))
                digest.update(file.read(1024))
    return digest.hexdigest()

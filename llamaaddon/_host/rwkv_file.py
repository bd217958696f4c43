"""The keys that a converted RWKV model has beyond llama.cpp's. All their values are strings."""

import re
import struct
from typing import NamedTuple

from llamaaddon._host.model_file import read_head
from llamaaddon.errors import ModelLoadError

FORMAT = "llamaaddon.rwkv.format"
VERSION = "llamaaddon.rwkv.version"
TOKENIZER = "llamaaddon.rwkv.tokenizer"  # what `tokenizer.ggml.model` would be without a notice
TUNED_STATE = "llamaaddon.rwkv.tuned_state"  # base64 of little-endian float32 (layers, heads, size, size)

PRESENT_FORMAT = "1"
OWN_GRAPHS = ("4", "5.0", "7a")  # llama.cpp has no architecture for these


class Identity(NamedTuple):
    version: str
    tokenizer: str


def notice(what: str) -> str:
    """A name for the tokenizer of a file that llama.cpp cannot run, or would run wrongly.

    Every program on llama.cpp then refuses the file, and quotes these words.
    """
    return f"{what} runs only in llamaaddon.rwkv"


def identify(path: str) -> Identity | None:
    """None for a GGUF file from another converter or an earlier release."""
    head = read_head(path)
    if (found := _text(head, FORMAT)) is None:
        return None
    if found != PRESENT_FORMAT:
        raise ModelLoadError(f"{path} has RWKV format {found!r}, and this release reads {PRESENT_FORMAT}")
    version, tokenizer = _text(head, VERSION), _text(head, TOKENIZER)
    if version not in (*OWN_GRAPHS, "5.1", "5.2", "6", "7") or tokenizer not in ("rwkv", "none"):
        raise ModelLoadError(
            f"{path} is damaged: its RWKV version is {version!r} and its tokenizer {tokenizer!r}"
        )
    return Identity(version, tokenizer)


def _text(head: bytes, key: str) -> str | None:
    """A short value. They are needed before llama.cpp can open the file."""
    spelled = struct.pack(f"<Q{len(key)}sI", len(key), key.encode(), 8)
    found = re.search(re.escape(spelled) + rb"(?s:(.))\0{7}", head)
    return found and head[found.end() :][: ord(found[1])].decode(errors="replace")

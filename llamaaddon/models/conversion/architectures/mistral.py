"""Mistral: Llama, with a sliding window in some models."""

from gguf import GGUFWriter

from llamaaddon.models.conversion.architectures import llama
from llamaaddon.models.conversion.folder import Folder
from llamaaddon.models.conversion.refusal import require

default_type, tensors = llama.default_type, llama.tensors


def metadata(folder: Folder) -> GGUFWriter:
    """llama.cpp's Llama has no window, so the context ends where the window would start to matter."""
    require("layer_types", folder.config.get("layer_types"), None)
    positions = folder.config.get("max_position_embeddings", 131072)
    window = folder.json("config.json").get("sliding_window", 4096)  # here null means none, not the default
    return llama.metadata(folder, min(positions, window or positions))

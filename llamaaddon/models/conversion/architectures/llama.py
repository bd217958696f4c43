"""The Llama architecture: Llama 2 and 3, TinyLlama, SmolLM2 and their kin."""

import numpy as np
from gguf import MODEL_ARCH, GGUFWriter

from llamaaddon.models.conversion import decoder
from llamaaddon.models.conversion.folder import Folder, Json
from llamaaddon.models.conversion.modules import Named
from llamaaddon.models.conversion.tensors import Tensor, Weights

default_type = decoder.default_type


def metadata(
    folder: Folder, positions: int | None = None, architecture: MODEL_ARCH = MODEL_ARCH.LLAMA
) -> GGUFWriter:
    config = folder.config
    decoder.require_silu(config)
    positions = positions or config.get("max_position_embeddings", 2048)
    return decoder.metadata(folder, architecture, config | {"max_position_embeddings": positions}, "llama3")


def tensors(folder: Folder, weights: Weights) -> Named:
    rope, (*_, head_size) = decoder.rope(folder.config), decoder.attention_heads(folder.config)
    if rope["rope_type"] == "llama3":
        yield "rope_freqs.weight", _llama3_slowdowns(rope, head_size)
    for name, tensor in decoder.tensors(weights, MODEL_ARCH.LLAMA, folder.config):
        is_rotated = ".attn_q." in name or ".attn_k." in name
        yield name, _pair_up(tensor, head_size) if is_rotated else tensor


def _pair_up(projection: Tensor, head_size: int) -> Tensor:
    """Reorder each head's rows: transformers rotates row i with i + half, llama.cpp rotates neighbours."""
    within_head = np.arange(head_size).reshape(2, -1).T.ravel()
    order = (np.arange(0, projection.shape[0], head_size)[:, None] + within_head).ravel()
    return projection.map(lambda rows: rows[order])


def _llama3_slowdowns(rope: Json, head_size: int) -> Tensor:
    """What each frequency is divided by: 1 for fast ones, the factor for slow ones, a blend between."""
    frequencies = float(rope["rope_theta"]) ** (-np.arange(0, head_size, 2) / head_size)
    turns = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
    speed = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [1 / rope["factor"], 1])
    return Tensor.of(1 / speed)

"""Qwen2 and Qwen2.5: Llama with biases on queries, keys and values."""

from gguf import MODEL_ARCH, GGUFWriter

from llamaaddon.models.conversion import decoder
from llamaaddon.models.conversion.folder import Folder, Json
from llamaaddon.models.conversion.modules import Named
from llamaaddon.models.conversion.refusal import require
from llamaaddon.models.conversion.tensors import Weights

default_type = decoder.default_type


def metadata(folder: Folder) -> GGUFWriter:
    config = settings(folder)
    heads, _, head_size = decoder.attention_heads(config)
    require("head_dim", head_size, config["hidden_size"] / heads)
    return decoder.metadata(folder, MODEL_ARCH.QWEN2, config)


def tensors(folder: Folder, weights: Weights) -> Named:
    return decoder.tensors(weights, MODEL_ARCH.QWEN2, settings(folder))


def settings(folder: Folder) -> Json:
    config = {"max_position_embeddings": 32768} | folder.config
    decoder.require_silu(config)
    require("use_sliding_window", config.get("use_sliding_window", False), False)
    return config

"""Qwen3 without experts: Llama with a norm on each head's queries and keys."""

from gguf import MODEL_ARCH, GGUFWriter

from llamaaddon.models.conversion import decoder
from llamaaddon.models.conversion.architectures import qwen2
from llamaaddon.models.conversion.folder import Folder, Json
from llamaaddon.models.conversion.modules import Named
from llamaaddon.models.conversion.refusal import require
from llamaaddon.models.conversion.tensors import Weights

default_type = decoder.default_type


def metadata(folder: Folder) -> GGUFWriter:
    require("attention_bias", folder.config.get("attention_bias", False), False)
    return decoder.metadata(folder, MODEL_ARCH.QWEN3, _settings(folder))


def tensors(folder: Folder, weights: Weights) -> Named:
    config = _settings(folder)
    norms = dict.fromkeys(("self_attn.q_norm", "self_attn.k_norm"), (config["head_dim"],))
    return decoder.tensors(weights, MODEL_ARCH.QWEN3, config, norms)


def _settings(folder: Folder) -> Json:
    return {"head_dim": 128} | qwen2.settings(folder)

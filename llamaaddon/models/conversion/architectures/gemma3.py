"""Gemma 3's text model. Of the sizes that also read pictures, that part is left out."""

import re

from gguf import MODEL_ARCH, GGUFWriter

from llamaaddon.models.conversion import decoder
from llamaaddon.models.conversion.folder import Folder, Json
from llamaaddon.models.conversion.modules import Named
from llamaaddon.models.conversion.refusal import require
from llamaaddon.models.conversion.tensors import Tensor, Weights

# transformers' own: the published text_config gives only what differs from them.
_DEFAULTS = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
}
_LAYERS_OF_27B = 62

default_type = decoder.default_type


def metadata(folder: Folder) -> GGUFWriter:
    config = _settings(folder)
    require("the activation", config.get("hidden_activation", "gelu_new"), "gelu_new", "gelu_pytorch_tanh")
    for option in ("attention_bias", "attn_logit_softcapping", "use_bidirectional_attention"):
        require(option, config.get(option, False), False)
    local = folder.config.get("rope_parameters", {}).get("sliding_attention") or {}
    require("the local layers' RoPE scaling", local.get("rope_type", "default"), "default")

    writer = decoder.metadata(folder, MODEL_ARCH.GEMMA3, config)
    writer.add_sliding_window(config["sliding_window"])
    writer.add_sliding_window_pattern(_window_pattern(config))
    writer.add_rope_freq_base_swa(local.get("rope_theta") or config["rope_local_base_freq"])
    if "final_logit_softcapping" in config:
        writer.add_final_logit_softcapping(config["final_logit_softcapping"])
    return writer


def tensors(folder: Folder, weights: Weights) -> Named:
    config = _settings(folder)
    width, (heads, _, head_size) = config["hidden_size"], decoder.attention_heads(config)
    weights.drop("*vision_tower.*", "*multi_modal_projector.*")
    weights.rename(lambda name: re.sub(r"language_model\.", "", name))
    norms = dict.fromkeys(("self_attn.q_norm", "self_attn.k_norm"), (head_size,))
    norms |= dict.fromkeys(("pre_feedforward_layernorm", "post_feedforward_layernorm"), (width,))
    # llama.cpp has the queries' scale built in, so their norm makes up for any other.
    built_in = width // heads if config["num_hidden_layers"] == _LAYERS_OF_27B else head_size
    scale = (built_in / config["query_pre_attn_scalar"]) ** 0.5
    for name, tensor in decoder.tensors(weights, MODEL_ARCH.GEMMA3, config, norms):
        is_norm = name.endswith("norm.weight")
        yield name, _multiplier(tensor, scale if ".attn_q_norm." in name else 1) if is_norm else tensor


def _multiplier(norm: Tensor, scale: float) -> Tensor:
    """Gemma stores a norm's weights as their difference from 1."""
    return norm.map(lambda values: (values + 1) * scale)


def _settings(folder: Folder) -> Json:
    config: Json = _DEFAULTS | folder.config
    rope = config.get("rope_parameters", {}).get("full_attention") or {}
    return config | {"rope_scaling": rope | config.get("rope_scaling", {}), "rope_parameters": {}}


def _window_pattern(config: Json) -> int | list[bool]:
    """One layer in how many sees the whole context; or, for each layer, whether it has the window."""
    kinds = config.get("layer_types")
    if kinds is None:
        return int(config.get("sliding_window_pattern", 6))
    if len(kinds) != config["num_hidden_layers"]:
        raise ValueError(f"layer_types in config.json has {len(kinds)} entries, not one for each layer")
    for kind in kinds:
        require("the layer type", kind, "sliding_attention", "full_attention")
    return [kind == "sliding_attention" for kind in kinds]

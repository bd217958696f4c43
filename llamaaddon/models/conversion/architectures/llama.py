"""The Llama architecture with a byte-level BPE tokenizer: Llama 3, SmolLM2 and their kin."""

from collections.abc import Iterator

import numpy as np
from gguf import GGUFWriter, RopeScalingType

from llamaaddon.models.conversion.folder import Folder, Json
from llamaaddon.models.conversion.generation import add_generation_settings
from llamaaddon.models.conversion.refusal import require
from llamaaddon.models.conversion.tensors import Tensor, Weights
from llamaaddon.models.conversion.vocabulary import add_byte_level_bpe


def default_type(folder: Folder) -> str:
    return "q8_0"


def metadata(folder: Folder) -> GGUFWriter:
    config, rope = folder.config, _rope(folder.config)
    require("the activation", config.get("hidden_act", "silu"), "silu", "swish")
    require("the RoPE scaling", rope["rope_type"], "default", "linear", "llama3")
    require("partial_rotary_factor", rope["partial_rotary_factor"], 1)
    require("rope_interleaved", config.get("rope_interleaved", False), False)
    heads, shared_heads, head_size = _heads(config)

    writer = GGUFWriter(None, "llama")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config.get("max_position_embeddings", 2048))
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(shared_heads)
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_layer_norm_rms_eps(config.get("rms_norm_eps", 1e-6))
    writer.add_rope_dimension_count(head_size)
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] == "linear":
        writer.add_rope_scaling_type(RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(rope["factor"])
    add_byte_level_bpe(writer, folder)
    add_generation_settings(writer, folder)
    return writer


def tensors(folder: Folder, weights: Weights) -> Iterator[tuple[str, Tensor]]:
    config, rope = folder.config, _rope(folder.config)
    width, hidden, vocabulary = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    heads, shared_heads, head_size = _heads(config)

    weights.drop("*.rotary_emb.inv_freq")
    if rope["rope_type"] == "llama3":
        yield "rope_freqs.weight", _llama3_slowdowns(rope, head_size)
    yield "token_embd.weight", weights.take("model.embed_tokens.weight", vocabulary, width)
    yield "output_norm.weight", weights.take("model.norm.weight", width)
    if config.get("tie_word_embeddings", False):
        weights.drop("lm_head.weight")
    else:
        yield "output.weight", weights.take("lm_head.weight", vocabulary, width)

    modules: dict[str, tuple[str, tuple[int, ...]]] = {
        "attn_norm": ("input_layernorm", (width,)),
        "attn_q": ("self_attn.q_proj", (heads * head_size, width)),
        "attn_k": ("self_attn.k_proj", (shared_heads * head_size, width)),
        "attn_v": ("self_attn.v_proj", (shared_heads * head_size, width)),
        "attn_output": ("self_attn.o_proj", (width, heads * head_size)),
        "ffn_norm": ("post_attention_layernorm", (width,)),
        "ffn_gate": ("mlp.gate_proj", (hidden, width)),
        "ffn_up": ("mlp.up_proj", (hidden, width)),
        "ffn_down": ("mlp.down_proj", (width, hidden)),
    }
    for layer in range(config["num_hidden_layers"]):
        for name, (module, shape) in modules.items():
            source = f"model.layers.{layer}.{module}"
            found = {"weight": weights.take(f"{source}.weight", *shape)}
            if len(shape) == 2 and f"{source}.bias" in weights:
                found["bias"] = weights.take(f"{source}.bias", shape[0])
            for suffix, tensor in found.items():
                rotated = name in ("attn_q", "attn_k")
                yield f"blk.{layer}.{name}.{suffix}", _pair_up(tensor, head_size) if rotated else tensor


def _heads(config: Json) -> tuple[int, int, int]:
    """The number of query heads, the number of key-value heads, and the size of each."""
    heads: int = config["num_attention_heads"]
    return (
        heads,
        config.get("num_key_value_heads", heads),
        config.get("head_dim", config["hidden_size"] // heads),
    )


def _rope(config: Json) -> Json:
    """The RoPE settings, which transformers has spelled in three ways."""
    given: Json = config.get("rope_scaling") or config.get("rope_parameters") or {}
    return {
        "rope_type": given.get("type", "default"),
        "rope_theta": config.get("rope_theta", 10000.0),
        "partial_rotary_factor": config.get("partial_rotary_factor", 1),
        **given,
    }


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

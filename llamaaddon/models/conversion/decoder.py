"""What Llama and its descendants share: RoPE, RMS norms and a gated feed-forward, under Llama's names."""

from gguf import MODEL_ARCH, MODEL_ARCH_NAMES, GGUFWriter, RopeScalingType

from llamaaddon.models.conversion.embedder import add_embedder_settings, pooling_settings
from llamaaddon.models.conversion.folder import Folder, Json
from llamaaddon.models.conversion.generation import add_generation_settings
from llamaaddon.models.conversion.modules import Named, Shapes, take_modules
from llamaaddon.models.conversion.refusal import Uncovered, Unsupported, require
from llamaaddon.models.conversion.tensors import Weights
from llamaaddon.models.conversion.vocabulary import add_tokenizer


def default_type(folder: Folder) -> str:
    return "q8_0" if pooling_settings(folder) is None else "f16"


def metadata(folder: Folder, architecture: MODEL_ARCH, config: Json, *scalings: str) -> GGUFWriter:
    """`config` is the folder's, over the family's defaults. `scalings` are RoPE's that the caller applies."""
    rotation, (heads, shared_heads, head_size) = rope(config), attention_heads(config)
    if rotation["rope_type"] in ("yarn", "longrope"):
        raise Uncovered(f"the RoPE scaling {rotation['rope_type']!r}")
    require("the RoPE scaling", rotation["rope_type"], "default", "linear", *scalings)
    require("partial_rotary_factor", rotation["partial_rotary_factor"], 1)
    require("rope_interleaved", config.get("rope_interleaved", False), False)

    writer = GGUFWriter(None, MODEL_ARCH_NAMES[architecture])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(shared_heads)
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_layer_norm_rms_eps(config.get("rms_norm_eps", 1e-6))
    writer.add_rope_dimension_count(head_size)
    writer.add_rope_freq_base(rotation["rope_theta"])
    if rotation["rope_type"] == "linear":
        writer.add_rope_scaling_type(RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(rotation["factor"])
    add_tokenizer(writer, folder, config["vocab_size"], "byte-level BPE", "SentencePiece BPE")
    if pooling_settings(folder) is not None:
        if not config.get("is_causal", True):
            raise Unsupported("an embedder whose attention is its own (is_causal)")
        add_embedder_settings(writer, folder)
    elif _is_headless(config):
        raise Unsupported(f"{config['architectures'][0]} with no Pooling module")
    else:
        add_generation_settings(writer, folder)
    return writer


def tensors(weights: Weights, architecture: MODEL_ARCH, config: Json, more: Shapes | None = None) -> Named:
    """`more` are the modules that each layer has besides Llama's."""
    width, hidden, vocabulary = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    heads, shared_heads, head_size = attention_heads(config)
    weights.rename(
        lambda name: f"model.{name}" if name.startswith(("embed_tokens.", "layers.", "norm.")) else name
    )
    weights.drop("*.rotary_emb.inv_freq")

    ends: dict[str, tuple[int, ...]] = {"model.embed_tokens": (vocabulary, width), "model.norm": (width,)}
    if config.get("tie_word_embeddings", False) or _is_headless(config):
        weights.drop("lm_head.weight")
    else:
        ends["lm_head"] = vocabulary, width
    yield from take_modules(weights, architecture, ends)
    modules = {
        "input_layernorm": (width,),
        "self_attn.q_proj": (heads * head_size, width),
        "self_attn.k_proj": (shared_heads * head_size, width),
        "self_attn.v_proj": (shared_heads * head_size, width),
        "self_attn.o_proj": (width, heads * head_size),
        "post_attention_layernorm": (width,),
        "mlp.gate_proj": (hidden, width),
        "mlp.up_proj": (hidden, width),
        "mlp.down_proj": (width, hidden),
        **(more or {}),
    }
    layer = {f"model.layers.{{}}.{name}": shape for name, shape in modules.items()}
    yield from take_modules(weights, architecture, layer, config["num_hidden_layers"])


def attention_heads(config: Json) -> tuple[int, int, int]:
    """The number of query heads, the number of key-value heads, and the size of each."""
    heads: int = config["num_attention_heads"]
    return (
        heads,
        config.get("num_key_value_heads", heads),
        config.get("head_dim", config["hidden_size"] // heads),
    )


def rope(config: Json) -> Json:
    """The RoPE settings, which transformers has spelled in three ways."""
    given: Json = config.get("rope_scaling") or config.get("rope_parameters") or {}
    return {
        "rope_type": given.get("type", "default"),
        "rope_theta": config.get("rope_theta", 10000.0),
        "partial_rotary_factor": config.get("partial_rotary_factor", 1),
        **given,
    }


def require_silu(config: Json) -> None:
    require("the activation", config.get("hidden_act", "silu"), "silu", "swish")


def _is_headless(config: Json) -> bool:
    return bool(config["architectures"][0].endswith("Model"))

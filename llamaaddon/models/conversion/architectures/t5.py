"""T5 and Flan-T5 encoder-decoders."""

from collections.abc import Iterator

from gguf import GGUFWriter

from llamaaddon.models.conversion.embedder import pooling_settings
from llamaaddon.models.conversion.folder import Folder
from llamaaddon.models.conversion.generation import add_generation_settings
from llamaaddon.models.conversion.refusal import require
from llamaaddon.models.conversion.tensors import Tensor, Weights
from llamaaddon.models.conversion.vocabulary import add_tokenizer


def default_type(folder: Folder) -> str:
    return "f16"


def metadata(folder: Folder) -> GGUFWriter:
    config = folder.config
    # Neither of these has a key in GGUF: llama.cpp has them built in.
    require("the feed-forward", config.get("feed_forward_proj", "relu"), "relu", "gated-gelu")
    require("relative_attention_max_distance", config.get("relative_attention_max_distance", 128), 128)
    require("T5 with the pooling", pooling_settings(folder), None)

    writer = GGUFWriter(None, "t5")
    writer.add_context_length(config.get("n_positions", 512))
    writer.add_embedding_length(config["d_model"])
    writer.add_feed_forward_length(config["d_ff"])
    writer.add_block_count(config["num_layers"])
    writer.add_decoder_block_count(config.get("num_decoder_layers") or config["num_layers"])
    writer.add_head_count(config["num_heads"])
    writer.add_key_length(config["d_kv"])
    writer.add_value_length(config["d_kv"])
    writer.add_layer_norm_rms_eps(config.get("layer_norm_epsilon", 1e-6))
    writer.add_relative_attn_buckets_count(config.get("relative_attention_num_buckets", 32))
    writer.add_decoder_start_token_id(config.get("decoder_start_token_id", 0))
    add_tokenizer(writer, folder, config["vocab_size"], "Unigram")
    add_generation_settings(writer, folder)
    return writer


def tensors(folder: Folder, weights: Weights) -> Iterator[tuple[str, Tensor]]:
    config = folder.config
    width, vocabulary = config["d_model"], config["vocab_size"]
    tied = config.get("tie_word_embeddings", True)
    weights.drop("*coder.embed_tokens.weight", "*.EncDecAttention.relative_attention_bias.weight")

    yield "token_embd.weight", weights.take("shared.weight", vocabulary, width)
    if not tied or "lm_head.weight" in weights:
        yield "output.weight", weights.take("lm_head.weight", vocabulary, width)
    yield from _stack(folder, weights, "encoder", config["num_layers"])
    yield "enc.output_norm.weight", weights.take("encoder.final_layer_norm.weight", width)
    yield from _stack(folder, weights, "decoder", config.get("num_decoder_layers") or config["num_layers"])
    # The original T5 scales the decoder's output down. llama.cpp does not, so the last norm does it.
    scale = width**-0.5 if config.get("scale_decoder_outputs", tied) else 1.0
    final_norm = weights.take("decoder.final_layer_norm.weight", width)
    yield "dec.output_norm.weight", final_norm.map(lambda values: values * scale)


def _stack(folder: Folder, weights: Weights, side: str, layers: int) -> Iterator[tuple[str, Tensor]]:
    config = folder.config
    width, hidden, heads = config["d_model"], config["d_ff"], config["num_heads"]
    inner = heads * config["d_kv"]

    attentions = [("attn", "SelfAttention")] + [("cross_attn", "EncDecAttention")] * (side == "decoder")
    modules: dict[str, tuple[str, tuple[int, ...]]] = {}
    for index, (name, source) in enumerate(attentions):
        modules[f"{name}_norm"] = f"{index}.layer_norm", (width,)
        for part in "qkv":
            modules[f"{name}_{part}"] = f"{index}.{source}.{part}", (inner, width)
        modules[f"{name}_o"] = f"{index}.{source}.o", (width, inner)
    last = len(attentions)
    modules["ffn_norm"] = f"{last}.layer_norm", (width,)
    if config.get("feed_forward_proj") == "gated-gelu":
        modules["ffn_gate"] = f"{last}.DenseReluDense.wi_0", (hidden, width)
        modules["ffn_up"] = f"{last}.DenseReluDense.wi_1", (hidden, width)
    else:
        modules["ffn_up"] = f"{last}.DenseReluDense.wi", (hidden, width)
    modules["ffn_down"] = f"{last}.DenseReluDense.wo", (width, hidden)

    buckets = config.get("relative_attention_num_buckets", 32)
    bias = weights.take(
        f"{side}.block.0.layer.0.SelfAttention.relative_attention_bias.weight", buckets, heads
    )
    yield f"{side[:3]}.blk.0.attn_rel_b.weight", bias.as_f32()
    for layer in range(layers):
        for name, (source, shape) in modules.items():
            tensor = weights.take(f"{side}.block.{layer}.layer.{source}.weight", *shape)
            # ggml rounds a product's input to the matrix's type, and here T5's can exceed F16's range.
            yield f"{side[:3]}.blk.{layer}.{name}.weight", tensor.as_f32() if name == "ffn_down" else tensor

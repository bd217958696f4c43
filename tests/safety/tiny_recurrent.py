"""A tiny random recurrent model (RWKV-7's architecture) with a byte-level tokenizer."""

import gguf
from tiny_swa import END, add_byte_tokenizer, write_gguf

WIDTH, HIDDEN, RANK = 64, 96, 8


def write_recurrent_model(path, layers=2):
    writer = gguf.GGUFWriter(path, "rwkv7")
    writer.add_context_length(4096)
    writer.add_block_count(layers)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(HIDDEN)
    writer.add_head_count(0)
    writer.add_layer_norm_eps(1e-5)
    writer.add_wkv_head_size(WIDTH)
    for name in ("decay", "iclr", "value_residual_mix", "gate"):
        writer.add_uint32(f"rwkv7.attention.{name}_lora_rank", RANK)
    add_byte_tokenizer(writer)

    def norms(*names):
        return {f"{name}.{part}": (WIDTH,) for name in names for part in ("weight", "bias")}

    weights = {
        **{f"time_mix_{name}": (WIDTH,) for name in ("w0", "a0", "v0", "k_k", "k_a", "r_k")},
        **{f"time_mix_{letter}1": (RANK, WIDTH) for letter in "wavg"},
        **{f"time_mix_{letter}2": (WIDTH, RANK) for letter in "wavg"},
        **{f"time_mix_{name}": (WIDTH, WIDTH) for name in ("key", "value", "receptance", "output")},
        "time_mix_lerp_fused": (6, 1, 1, WIDTH),
        "channel_mix_lerp_k": (1, 1, WIDTH),
        "channel_mix_key": (HIDDEN, WIDTH),
        "channel_mix_value": (WIDTH, HIDDEN),
    }
    block = norms("attn_norm", "attn_norm_2", "time_mix_ln")
    block |= {f"{name}.weight": shape for name, shape in weights.items()}
    shapes = norms("token_embd_norm", "output_norm")
    shapes |= dict.fromkeys(["token_embd.weight", "output.weight"], (END + 1, WIDTH))
    shapes |= {f"blk.{layer}.{name}": shape for layer in range(layers) for name, shape in block.items()}
    write_gguf(writer, shapes, seed=0)
    return path

"""A tiny random sliding-window model (Gemma 3's architecture) with a byte-level tokenizer."""

import gguf
import numpy as np
from shapes import add_byte_tokenizer as add_tokens

WINDOW = 16
WIDTH, HEADS, HEAD_SIZE, HIDDEN = 64, 2, 32, 96
START, END = 256, 257  # a byte's token is its value; these follow


def add_byte_tokenizer(writer, controls=()):
    add_tokens(writer, ["<start>", "<end>", *controls], [])


def write_gguf(writer, shapes, seed):
    """Finish the file with random float32 tensors: vectors near 1, matrices that keep the scale."""
    random = np.random.default_rng(seed)
    for name, shape in shapes.items():
        writer.add_tensor(name, random.normal(len(shape) == 1, shape[-1] ** -0.5, shape).astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_swa_model(path, seed=0, layers=2, window=WINDOW, context_length=4096):
    """Write a model in which every other layer sees only `window` tokens (0 for all). Returns `path`."""
    writer = gguf.GGUFWriter(path, "gemma3")
    writer.add_context_length(context_length)
    writer.add_block_count(layers)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(HIDDEN)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(HEADS)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_sliding_window(window)
    writer.add_uint32("gemma3.attention.sliding_window_pattern", 2)
    add_byte_tokenizer(writer)

    shapes = {"token_embd": (END + 1, WIDTH), "output_norm": (WIDTH,), "output": (END + 1, WIDTH)}
    block = {
        **dict.fromkeys(["attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm"], (WIDTH,)),
        **dict.fromkeys(["attn_q", "attn_k", "attn_v", "attn_output"], (WIDTH, WIDTH)),
        **dict.fromkeys(["attn_q_norm", "attn_k_norm"], (HEAD_SIZE,)),
        **dict.fromkeys(["ffn_gate", "ffn_up"], (HIDDEN, WIDTH)),
        "ffn_down": (WIDTH, HIDDEN),
    }
    shapes |= {f"blk.{layer}.{name}": shape for layer in range(layers) for name, shape in block.items()}
    write_gguf(writer, {f"{name}.weight": shape for name, shape in shapes.items()}, seed)
    return path

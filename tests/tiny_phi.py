"""A tiny random model whose RoPE depends on the context's size, with a byte-level tokenizer."""

import gguf
import numpy as np
from tiny_swa import END, HEAD_SIZE, HEADS, HIDDEN, WIDTH, add_byte_tokenizer, write_gguf


def write_phi(path, controls=(), suppressed=(), short=256):
    """Phi-3's architecture, whose RoPE has other factors past `short` tokens."""
    writer, size = gguf.GGUFWriter(path, "phi3"), END + 1 + len(controls)
    writer.add_context_length(4096)
    writer.add_rope_scaling_orig_ctx_len(short)
    writer.add_block_count(1)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(HIDDEN)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(HEADS)
    writer.add_layer_norm_rms_eps(1e-6)
    add_byte_tokenizer(writer, controls)
    if suppressed:
        writer.add_array("tokenizer.ggml.suppress_tokens", list(suppressed))
    for name, factor in ("short", 1), ("long", 9):
        writer.add_tensor(f"rope_factors_{name}.weight", np.full(HEAD_SIZE // 2, factor, np.float32))
    shapes = {"token_embd": (size, WIDTH), "output_norm": (WIDTH,), "output": (size, WIDTH)}
    shapes |= {"blk.0.attn_norm": (WIDTH,), "blk.0.ffn_norm": (WIDTH,), "blk.0.attn_output": (WIDTH, WIDTH)}
    shapes |= {"blk.0.attn_qkv": (3 * WIDTH, WIDTH), "blk.0.ffn_up": (2 * HIDDEN, WIDTH)}
    shapes |= {"blk.0.ffn_down": (WIDTH, HIDDEN)}
    write_gguf(writer, {f"{name}.weight": shape for name, shape in shapes.items()}, seed=0)
    return path

"""A tiny random hybrid model (Qwen3.5's architecture) with a byte-level tokenizer."""

import gguf
import numpy as np
from tiny_swa import END, add_byte_tokenizer, write_gguf

WIDTH, HIDDEN, HEAD_SIZE, STATE_SIZE, HEADS = 64, 96, 64, 32, 2


def write_hybrid_model(path, seed=0, layers=4, context_length=4096):
    """Every other layer attends, and the rest are Gated DeltaNet. Returns `path`."""
    writer = gguf.GGUFWriter(path, "qwen35")
    writer.add_context_length(context_length)
    writer.add_block_count(layers)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(HIDDEN)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(1)
    writer.add_key_length(HEAD_SIZE)
    writer.add_value_length(HEAD_SIZE)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_dimension_count(32)
    writer.add_rope_dimension_sections([6, 5, 5, 0])
    writer.add_uint32("qwen35.full_attention_interval", 2)
    writer.add_ssm_conv_kernel(4)
    writer.add_ssm_inner_size(inner := HEADS * STATE_SIZE)
    writer.add_ssm_state_size(STATE_SIZE)
    writer.add_ssm_time_step_rank(HEADS)
    writer.add_ssm_group_count(HEADS)
    add_byte_tokenizer(writer)

    shared = {
        **dict.fromkeys(["attn_norm", "post_attention_norm"], (WIDTH,)),
        **dict.fromkeys(["ffn_gate", "ffn_up"], (HIDDEN, WIDTH)),
        "ffn_down": (WIDTH, HIDDEN),
    }
    attention = {
        "attn_q": (2 * HEADS * HEAD_SIZE, WIDTH),  # with a gate for each head
        **dict.fromkeys(["attn_k", "attn_v"], (HEAD_SIZE, WIDTH)),
        **dict.fromkeys(["attn_q_norm", "attn_k_norm"], (HEAD_SIZE,)),
        "attn_output": (WIDTH, HEADS * HEAD_SIZE),
    }
    recurrence = {
        "attn_qkv": (3 * inner, WIDTH),
        "attn_gate": (inner, WIDTH),
        **dict.fromkeys(["ssm_alpha", "ssm_beta"], (HEADS, WIDTH)),
        "ssm_conv1d": (3 * inner, 4),
        "ssm_norm": (STATE_SIZE,),
        "ssm_out": (WIDTH, inner),
    }
    shapes = {"token_embd": (END + 1, WIDTH), "output_norm": (WIDTH,), "output": (END + 1, WIDTH)}
    for layer in range(layers):
        block = shared | (attention if layer % 2 else recurrence)
        shapes |= {f"blk.{layer}.{name}": shape for name, shape in block.items()}
        if not layer % 2:  # one head forgets slowly, so that a wrong state shows for long
            writer.add_tensor(f"blk.{layer}.ssm_a", np.array([-0.002, -0.2], np.float32))
            writer.add_tensor(f"blk.{layer}.ssm_dt.bias", np.zeros(HEADS, np.float32))
    write_gguf(writer, {f"{name}.weight": shape for name, shape in shapes.items()}, seed)
    return path

"""Tiny random models with projectors: Gemma 3's non-causal tiles, and Qwen-VL's M-RoPE."""

import gguf
import numpy as np
from tiny_swa import add_byte_tokenizer

WIDTH, HIDDEN, VISION, PATCH = 64, 96, 32, 4
WINDOW = 32

SIGNS = {
    "gemma3": ["<start_of_image>", "<end_of_image>"],
    "qwen2vl": ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"],
}
_TEMPLATE = """{% for message in messages %}<start>{{ message.role }}:
{%- if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}
{%- if part.type == 'image' %}SIGN{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}<end>
{%- endfor %}<start>ai:"""


def _finish(writer, shapes, changes):
    """`changes` replace settings and tensors by name; None removes one."""
    random = np.random.default_rng(len(shapes))
    for name, shape in shapes.items():
        is_scale = len(shape) == 1 and name.endswith("weight")
        values = random.normal(is_scale, np.prod(shape[1:] or shape) ** -0.5, shape).astype(np.float32)
        if (values := changes.get(name, values)) is not None:
            writer.add_tensor(name, values)
    for key in changes.keys() - shapes.keys():
        writer.kv_data[0][key].value = changes[key]
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_model(path, family):
    writer = gguf.GGUFWriter(path, family)
    writer.add_context_length(2048)
    writer.add_block_count(2)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(HIDDEN)
    writer.add_head_count(2)
    writer.add_head_count_kv(2)
    writer.add_layer_norm_rms_eps(1e-6)
    add_byte_tokenizer(writer, SIGNS[family])
    size = 258 + len(SIGNS[family])
    block = dict.fromkeys(["attn_q", "attn_k", "attn_v", "attn_output"], (WIDTH, WIDTH))
    block |= {"ffn_gate": (HIDDEN, WIDTH), "ffn_up": (HIDDEN, WIDTH), "ffn_down": (WIDTH, HIDDEN)}
    block |= dict.fromkeys(["attn_norm", "ffn_norm"], (WIDTH,))
    if family == "gemma3":
        writer.add_chat_template(_TEMPLATE.replace("SIGN", SIGNS[family][0]))
        writer.add_sliding_window(WINDOW)
        writer.add_uint32("gemma3.attention.sliding_window_pattern", 2)
        block |= dict.fromkeys(["post_attention_norm", "post_ffw_norm"], (WIDTH,))
        block |= dict.fromkeys(["attn_q_norm", "attn_k_norm"], (WIDTH // 2,))
    else:
        writer.add_chat_template(_TEMPLATE.replace("SIGN", "".join(SIGNS[family])))
        writer.add_rope_dimension_sections([4, 6, 6, 0])
        writer.add_rope_freq_base(20.0)  # so that rows and columns turn enough to matter
    shapes = {"token_embd": (size, WIDTH), "output_norm": (WIDTH,), "output": (size, WIDTH)}
    shapes |= {f"blk.{layer}.{name}": shape for layer in range(2) for name, shape in block.items()}
    _finish(writer, {f"{name}.weight": shape for name, shape in shapes.items()}, {})
    return path


def write_projector(path, family, width=WIDTH, changes=None):
    """Gemma's makes 16 cells of any picture, and Qwen's one of each 8 by 8 pixels."""
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_clip_projector_type("gemma3" if family == "gemma3" else "qwen2vl_merger")
    writer.add_clip_has_vision_encoder(True)
    writer.add_vision_use_gelu(True)
    writer.add_vision_image_size(8 * PATCH)
    writer.add_vision_patch_size(PATCH)
    writer.add_vision_embedding_length(VISION)
    writer.add_vision_feed_forward_length(HIDDEN)
    writer.add_vision_block_count(2)
    writer.add_vision_head_count(2)
    writer.add_vision_attention_layernorm_eps(1e-6)
    writer.add_vision_projection_dim(width)
    writer.add_vision_image_mean([0.5] * 3)
    writer.add_vision_image_std([0.5] * 3)
    block = dict.fromkeys(["attn_q", "attn_k", "attn_v", "attn_out"], (VISION, VISION))
    block |= {"ln1": (VISION,), "ln2": (VISION,), "ffn_up": (HIDDEN, VISION), "ffn_down": (VISION, HIDDEN)}
    modules = {f"v.blk.{layer}.{name}": shape for layer in range(2) for name, shape in block.items()}
    modules["v.post_ln"] = (VISION,)
    shapes = {"v.patch_embd.weight": (VISION, 3, PATCH, PATCH)}
    if family == "gemma3":
        writer.add_vision_projector_scale_factor(2)
        shapes |= {"v.patch_embd.bias": (VISION,), "v.position_embd.weight": (64, VISION)}
        shapes |= {"mm.input_projection.weight": (VISION, width), "mm.soft_emb_norm.weight": (VISION,)}
    else:
        shapes["v.patch_embd.weight.1"] = VISION, 3, PATCH, PATCH
        modules |= {"mm.0": (4 * VISION, 4 * VISION), "mm.2": (width, 4 * VISION)}
    for name, shape in modules.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    _finish(writer, shapes, changes or {})
    return path

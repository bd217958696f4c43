"""Tiny random models with projectors: Gemma 3's non-causal tiles, and Qwen-VL's M-RoPE."""

import gguf
import numpy as np
from tiny_swa import add_byte_tokenizer

WIDTH, HIDDEN, VISION, PATCH = 64, 96, 32, 4
WINDOW = 32

# Qwen2.5-VL's encoder has windows, Qwen3-VL's feeds several layers, and Qwen3.5 is partly recurrent.
PROJECTORS = {
    "gemma3": "gemma3",
    "qwen2vl": "qwen2vl_merger",
    "qwen25vl": "qwen2.5vl_merger",
    "qwen3vl": "qwen3vl_merger",
    "qwen35": "qwen3vl_merger",
}
SIGNS = dict.fromkeys(PROJECTORS, ("<|vision_start|>", "<|image_pad|>", "<|vision_end|>"))
SIGNS["gemma3"] = "<start_of_image>", "<end_of_image>"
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


def write_model(path, family, more_signs=()):
    writer = gguf.GGUFWriter(path, family.replace("25", "2"))
    writer.add_context_length(2048)
    writer.add_block_count(2)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(HIDDEN)
    writer.add_head_count(2)
    writer.add_head_count_kv(2)
    writer.add_layer_norm_rms_eps(1e-6)
    add_byte_tokenizer(writer, [*SIGNS[family], *more_signs])
    size = 258 + len(SIGNS[family]) + len(more_signs)
    block = dict.fromkeys(["attn_q", "attn_k", "attn_v", "attn_output"], (WIDTH, WIDTH))
    block |= {"ffn_gate": (HIDDEN, WIDTH), "ffn_up": (HIDDEN, WIDTH), "ffn_down": (WIDTH, HIDDEN)}
    block |= dict.fromkeys(["attn_norm", "ffn_norm"], (WIDTH,))
    if family == "gemma3":
        writer.add_chat_template(_TEMPLATE.replace("SIGN", SIGNS[family][0]))
        writer.add_sliding_window(WINDOW)
        writer.add_uint32("gemma3.attention.sliding_window_pattern", 2)
        block |= dict.fromkeys(["post_attention_norm", "post_ffw_norm"], (WIDTH,))
    else:
        writer.add_chat_template(_TEMPLATE.replace("SIGN", "".join(SIGNS[family])))
        writer.add_rope_dimension_sections([4, 6, 6, 0])
        writer.add_rope_freq_base(20.0)  # so that rows and columns turn enough to matter
    if family in ("gemma3", "qwen3vl", "qwen35"):
        block |= dict.fromkeys(["attn_q_norm", "attn_k_norm"], (WIDTH // 2,))
    if family == "qwen3vl":
        writer.add_num_deepstack_layers(1)
    shapes = {"token_embd": (size, WIDTH), "output_norm": (WIDTH,), "output": (size, WIDTH)}
    shapes |= {f"blk.{layer}.{name}": shape for layer in range(2) for name, shape in block.items()}
    shapes = {f"{name}.weight": shape for name, shape in shapes.items()}
    _finish(writer, shapes, _make_hybrid(writer, shapes) if family == "qwen35" else {})
    return path


def _make_hybrid(writer, shapes):
    """The first layer becomes a gated delta net. Returns its rates of forgetting, which are slow."""
    writer.add_ssm_conv_kernel(4)
    writer.add_ssm_inner_size(WIDTH)
    writer.add_ssm_state_size(WIDTH // 2)
    writer.add_ssm_time_step_rank(2)
    writer.add_ssm_group_count(2)
    writer.add_uint32("qwen35.full_attention_interval", 2)
    for layer in range(2):
        shapes[f"blk.{layer}.post_attention_norm.weight"] = shapes.pop(f"blk.{layer}.ffn_norm.weight")
    for name in ("q", "k", "v", "output", "q_norm", "k_norm"):
        del shapes[f"blk.0.attn_{name}.weight"]
    net = {"attn_qkv": (3 * WIDTH, WIDTH), "attn_gate": (WIDTH, WIDTH), "ssm_conv1d": (3 * WIDTH, 4)}
    net |= {"ssm_beta": (2, WIDTH), "ssm_alpha": (2, WIDTH), "ssm_norm": (WIDTH // 2,)}
    shapes |= {f"blk.0.{name}.weight": shape for name, shape in (net | {"ssm_out": (WIDTH, WIDTH)}).items()}
    shapes |= {"blk.0.ssm_dt.bias": (2,), "blk.0.ssm_a": (2,), "blk.1.attn_q.weight": (2 * WIDTH, WIDTH)}
    return {"blk.0.ssm_a": np.full(2, -0.05, np.float32)}


def _projector_writer(path, kind, side, patch, layers, width=WIDTH):
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_clip_projector_type(kind)
    writer.add_clip_has_vision_encoder(True)
    writer.add_vision_use_gelu(True)
    writer.add_vision_image_size(side)
    writer.add_vision_patch_size(patch)
    writer.add_vision_embedding_length(VISION)
    writer.add_vision_feed_forward_length(HIDDEN)
    writer.add_vision_block_count(layers)
    writer.add_vision_head_count(2)
    writer.add_vision_attention_layernorm_eps(1e-6)
    writer.add_vision_projection_dim(width)
    writer.add_vision_image_mean([0.5] * 3)
    writer.add_vision_image_std([0.5] * 3)
    return writer


def write_projector(path, family, width=WIDTH, changes=None):
    """Gemma's makes 16 cells of any picture, and Qwen's one of each 8 by 8 pixels."""
    writer = _projector_writer(path, PROJECTORS[family], 8 * PATCH, PATCH, 2, width)
    is_qwen3 = PROJECTORS[family] == "qwen3vl_merger"
    block = dict.fromkeys(["attn_q", "attn_k", "attn_v", "attn_out"], (VISION, VISION))
    if is_qwen3:
        block = {"attn_qkv": (3 * VISION, VISION), "attn_out": (VISION, VISION)}
    block |= {"ln1": (VISION,), "ln2": (VISION,), "ffn_up": (HIDDEN, VISION), "ffn_down": (VISION, HIDDEN)}
    modules = {f"v.blk.{layer}.{name}": shape for layer in range(2) for name, shape in block.items()}
    modules["v.post_ln"] = (VISION,)
    shapes = {"v.patch_embd.weight": (VISION, 3, PATCH, PATCH)}
    if family == "gemma3":
        writer.add_vision_projector_scale_factor(2)
        shapes |= {"mm.input_projection.weight": (VISION, width), "mm.soft_emb_norm.weight": (VISION,)}
    else:
        shapes["v.patch_embd.weight.1"] = VISION, 3, PATCH, PATCH
        modules |= {"mm.0": (4 * VISION, 4 * VISION), "mm.2": (width, 4 * VISION)}
    if family == "gemma3" or is_qwen3:
        shapes |= {"v.patch_embd.bias": (VISION,), "v.position_embd.weight": (64, VISION)}
    if family == "qwen25vl":
        writer.add_vision_n_wa_pattern(2)
    if family == "qwen3vl":
        stack = {"norm": (4 * VISION,), "fc1": modules["mm.0"], "fc2": modules["mm.2"]}
        modules |= {f"v.deepstack.0.{name}": shape for name, shape in stack.items()}
    for name, shape in modules.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    _finish(writer, shapes, changes or {})
    return path


def write_shallow_projector(path, kind):
    """Gemma 4's or MiniCPM-V's, with no layers: enough for mtmd to cut a picture as that family does."""
    writer = _projector_writer(path, kind, 448, 16, 0)
    shapes = {"v.patch_embd.weight": (VISION, 3, 16, 16)}
    if kind == "gemma4v":
        shapes |= {"v.position_embd.weight": (2, 1024, VISION), "mm.input_projection.weight": (WIDTH, VISION)}
    else:
        writer.add_vision_projector_scale_factor(2)
        shapes |= {"v.position_embd.weight": (4900, VISION), "mm.input_norm.weight": (4 * VISION,)}
        shapes |= {"mm.up.weight": (HIDDEN, 4 * VISION), "mm.down.weight": (WIDTH, HIDDEN)}
    _finish(writer, shapes, {})
    return path

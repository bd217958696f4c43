"""Random models in the shapes of popular ones, for the tests and the benchmarks. Token N is the byte N.

A large model keeps a few of its layers and that share of its vocabulary, so each operation keeps its share
of the time.
"""

from __future__ import annotations

import ctypes
import functools
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

import llamaaddon

Sizes = dict[str, tuple[int, ...]]
CONTROLS = ("<|im_start|>", "<|im_end|>")
_CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_SAMPLE = 1 << 19  # weights that are really quantized; a tensor is drawn from their blocks
# What stays in single precision, with its mean and its spread.
_FLOATS = {
    r"_[qk]_norm": (0.3, 0.02),
    r"norm|rope_freqs|[._]scale": (1, 0.05),
    r"ssm_a$": (-0.03, 0.005),
    r"ssm_conv1d|ssm_d$|sinks": (0, 0.5),
    r"ffn_gate_inp": (0, 0.05),
    r"\.bias": (0, 0.02),
}


class Shape(NamedTuple):
    architecture: str
    vocabulary: int
    facts: dict[str, Any]
    layers: list[Sizes]
    is_tied: bool = False
    others: Sizes | None = None
    given: dict[str, tuple[NDArray[np.uint8], Type]] | None = None  # weights that are not to be random


def _facts(width: int, hidden: int, heads: int, kv_heads: int | list[int], head: int) -> dict[str, Any]:
    return {
        "context_length": 131072,
        "embedding_length": width,
        "feed_forward_length": hidden,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": head,
        "attention.value_length": head,
        "attention.layer_norm_rms_epsilon": 1e-6,
    }


def _experts(count: int, used: int, hidden: int) -> dict[str, Any]:
    return {"expert_count": count, "expert_used_count": used, "expert_feed_forward_length": hidden}


def _vectors(size: int, names: str) -> Sizes:
    return dict.fromkeys(names.split(), (size,))


def _attention(width: int, queries: int, keys: int, is_gated: bool = False) -> Sizes:
    sizes = {"q": (queries * (1 + is_gated), width), "k": (keys, width), "v": (keys, width)}
    return {f"attn_{name}": size for name, size in (sizes | {"output": (width, queries)}).items()}


def _gated(width: int, hidden: int, suffix: str = "") -> Sizes:
    sizes = {"gate": (hidden, width), "up": (hidden, width), "down": (width, hidden)}
    return {f"ffn_{name}{suffix}": size for name, size in sizes.items()}


def _mixture(width: int, hidden: int, experts: int) -> Sizes:
    stacks: Sizes = {name: (experts, *size) for name, size in _gated(width, hidden, "_exps").items()}
    return stacks | {"ffn_gate_inp": (experts, width)}


def llama(vocabulary: int, layers: int, width: int, hidden: int, heads: int, kv_heads: int) -> Shape:
    layer = _vectors(width, "attn_norm ffn_norm") | _attention(width, 128 * heads, 128 * kv_heads)
    facts = _facts(width, hidden, heads, kv_heads, 128)
    return Shape("llama", vocabulary, facts, [layer | _gated(width, hidden)] * layers)


def qwen35(
    vocabulary: int,
    layers: int,
    width: int,
    hidden: int,
    heads: tuple[int, int],
    delta_heads: tuple[int, int],
    experts: int = 0,
    state: int = 128,
) -> Shape:
    """Three layers of four are Gated DeltaNet. Each pair of counts is for queries or values, then keys."""
    inner, mixed = state * delta_heads[0], state * (delta_heads[0] + 2 * delta_heads[1])
    facts = _facts(width, hidden, *heads, 256) | {
        "rope.dimension_count": 64,
        "rope.dimension_sections": [11, 11, 10, 0],
        "rope.freq_base": 1e7,
        "full_attention_interval": 4,
        "ssm.conv_kernel": 4,
        "ssm.inner_size": inner,
        "ssm.state_size": state,
        "ssm.time_step_rank": delta_heads[0],
        "ssm.group_count": delta_heads[1],
    }
    rest = _vectors(width, "attn_norm post_attention_norm")
    if experts:
        facts |= _experts(experts, min(8, experts // 2), hidden)
        facts["expert_shared_feed_forward_length"] = hidden
        rest |= _mixture(width, hidden, experts) | _gated(width, hidden, "_shexp")
        rest |= _vectors(width, "ffn_gate_inp_shexp")
    else:
        rest |= _gated(width, hidden)
    attends = _attention(width, 256 * heads[0], 256 * heads[1], True) | _vectors(
        256, "attn_q_norm attn_k_norm"
    )
    recurs: Sizes = {"attn_qkv": (mixed, width), "attn_gate": (inner, width), "ssm_out": (width, inner)}
    recurs |= dict.fromkeys(["ssm_alpha", "ssm_beta"], (delta_heads[0], width)) | {"ssm_conv1d": (mixed, 4)}
    recurs |= _vectors(delta_heads[0], "ssm_a ssm_dt.bias") | _vectors(state, "ssm_norm")
    blocks = [rest | (attends if layer % 4 == 3 else recurs) for layer in range(layers)]
    return Shape("qwen35moe" if experts else "qwen35", vocabulary, facts, blocks, is_tied=not experts)


def gemma4(
    vocabulary: int, width: int, hidden: int, heads: int, experts: int, expert_hidden: int, window: int = 1024
) -> Shape:
    """Five layers with a window, and one without."""
    kinds = [(256, heads // 2)] * 5 + [(512, max(heads // 8, 1))]
    facts = _facts(width, hidden, heads, [count for _, count in kinds], 512) | {
        **_experts(experts, min(8, experts // 2), expert_hidden),
        "attention.sliding_window": window,
        "attention.sliding_window_pattern": [head == 256 for head, _ in kinds],
        "attention.shared_kv_layers": 0,
        "attention.key_length_swa": 256,
        "attention.value_length_swa": 256,
        "embedding_length_per_layer_input": 0,
        "rope.dimension_count": 512,
        "rope.dimension_count_swa": 256,
        "rope.freq_base": 1e6,
        "rope.freq_base_swa": 1e4,
        "final_logit_softcapping": 30.0,
    }
    rest = _vectors(width, "attn_norm post_attention_norm ffn_norm post_ffw_norm ffn_gate_inp.scale")
    rest |= _vectors(width, "pre_ffw_norm_2 post_ffw_norm_1 post_ffw_norm_2") | _gated(width, hidden)
    rest |= {"ffn_gate_inp": (experts, width), "ffn_gate_up_exps": (experts, 2 * expert_hidden, width)}
    rest |= {"ffn_down_exps": (experts, width, expert_hidden), "ffn_down_exps.scale": (experts,)}
    blocks = [
        rest | _attention(width, heads * head, count * head) | _vectors(head, "attn_q_norm attn_k_norm")
        for head, count in kinds
    ]
    return Shape("gemma4", vocabulary, facts, blocks, others={"rope_freqs": (256,)})


def gpt_oss(vocabulary: int, width: int, heads: int, experts: int, window: int = 128) -> Shape:
    """A layer with a window, and one without. Only the experts take the file's type."""
    facts = _facts(width, width, heads, heads // 8, 64) | _experts(experts, 4, width)
    facts |= {"attention.sliding_window": window, "rope.freq_base": 15e4}
    layer = _attention(width, 64 * heads, 8 * heads) | _mixture(width, width, experts)
    layer |= {f"{name}.bias": size[:-1] for name, size in layer.items()}
    layer |= _vectors(width, "attn_norm post_attention_norm") | _vectors(heads, "attn_sinks")
    return Shape("gpt-oss", vocabulary, facts, [layer] * 2)


def mamba2(vocabulary: int, layers: int, width: int, groups: int, state: int = 128) -> Shape:
    inner, heads = 2 * width, width // 32
    mixed = inner + 2 * groups * state
    facts = _facts(width, 0, 0, 0, 0) | {
        "ssm.conv_kernel": 4,
        "ssm.inner_size": inner,
        "ssm.state_size": state,
    }
    facts |= {"ssm.time_step_rank": heads, "ssm.group_count": groups}
    layer: Sizes = {
        "ssm_in": (inner + mixed + heads, width),
        "ssm_out": (width, inner),
        "ssm_conv1d": (mixed, 4),
    }
    layer |= {"ssm_conv1d.bias": (mixed,), "ssm_dt.bias": (heads,), "ssm_a": (heads, 1), "ssm_d": (heads, 1)}
    layer |= {"attn_norm": (width,), "ssm_norm": (groups, inner // groups)}
    return Shape("mamba2", vocabulary, facts, [layer] * layers)


def with_head(shape: Shape) -> Shape:
    """A Qwen3.5 with a head in its file."""
    width = shape.facts["embedding_length"]
    own: Sizes = {"nextn.eh_proj": (width, 2 * width), "nextn.enorm": (width,), "nextn.hnorm": (width,)}
    facts = shape.facts | {"nextn_predict_layers": 1}
    return shape._replace(facts=facts, layers=[*shape.layers, shape.layers[3] | own])


def head_alone(shape: Shape) -> Shape:
    """The side file of a model that has its head."""
    return shape._replace(layers=[*[Sizes()] * (len(shape.layers) - 1), shape.layers[-1]])


def assistant(gemma: Shape, width: int = 128) -> Shape:
    """Gemma 4's side file, whose two layers read the cells of the model's last two."""
    outer, heads = gemma.facts["embedding_length"], gemma.facts["attention.head_count"]
    facts = {key: value for key, value in gemma.facts.items() if "expert" not in key and "softcap" not in key}
    facts = {key: value[-2:] if isinstance(value, list) else value for key, value in facts.items()}
    facts |= {"embedding_length": width, "embedding_length_out": outer, "feed_forward_length": width}
    rest: Sizes = dict.fromkeys(["attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm"], (width,))
    rest |= dict.fromkeys(["ffn_gate", "ffn_up", "ffn_down"], (width, width)) | {"layer_output_scale": (1,)}
    layers = [
        rest | {"attn_q": (heads * size, width), "attn_output": (width, heads * size), "attn_q_norm": (size,)}
        for size in (256, 512)
    ]
    others: Sizes = {"nextn.pre_projection": (width, 2 * outer), "nextn.post_projection": (outer, width)}
    facts["nextn_predict_layers"] = len(layers)
    return Shape("gemma4-assistant", gemma.vocabulary, facts, layers, True, others | {"rope_freqs": (256,)})


def counting(shape: Shape, accuracy: float | None, words: int | None = None) -> Shape:
    """A Qwen3.5 whose next token depends almost only on its last, and a head that is right this often.

    It goes round so many `words`, or all. At first one in twelve lies past the vocabulary's first eighth,
    and one in thirty past its first quarter. As many are new and lie there in English, with Qwen's tokens.
    """
    random, width = np.random.default_rng(0), shape.facts["embedding_length"]
    every = np.arange(256 + len(CONTROLS), shape.vocabulary)
    order = every[np.argsort(random.exponential(size=len(every)) * (every + shape.vocabulary / 80) ** 2)][
        :words
    ]
    table = drawn((shape.vocabulary, width), Type.Q6_K, 1, random)
    table[: every[0]] = table[order[-1]]  # any text starts it off
    given = {"token_embd": table, "output": np.zeros_like(table)}
    given["output"][order] = table[np.roll(order, 1)]
    if accuracy is not None:
        draws = random.permuted(np.tile(np.arange(20) / 20, (len(order), 1)), axis=1).ravel()[: len(order)]
        head, wrong = f"blk.{len(shape.layers)}.nextn", order[draws >= accuracy]  # so in every 20 words
        shape, given[f"{head}.embed_tokens"] = with_head(shape), table.copy()
        given[f"{head}.embed_tokens"][wrong] = table[np.roll(wrong, -7)]
        given[f"{head}.eh_proj"] = quantize(np.eye(width, 2 * width), Type.Q6_K)
    return shape._replace(is_tied=False, given={name: (data, Type.Q6_K) for name, data in given.items()})


SHAPES: dict[str, Callable[[], Shape]] = {
    "llama-8b": lambda: llama(16384, 4, 4096, 14336, 32, 8),  # 4 layers of 32
    "llama-8b-whole": lambda: llama(128256, 32, 4096, 14336, 32, 8),
    "qwen3.5-0.8b": lambda: qwen35(248320, 24, 1024, 3584, (8, 2), (16, 16)),  # whole
    "qwen3.5-4b": lambda: qwen35(62080, 8, 2560, 9216, (16, 4), (32, 16)),  # 8 of 32
    "qwen3.5-4b+loop": lambda: counting(SHAPES["qwen3.5-4b"](), None, words=16),
    "qwen3.5-4b+head": lambda: counting(SHAPES["qwen3.5-4b"](), 0.8),
    "qwen3.5-4b+wrong-head": lambda: counting(SHAPES["qwen3.5-4b"](), 0),
    "qwen3.6-35b-a3b": lambda: qwen35(24832, 4, 2048, 512, (16, 2), (32, 16), 256),  # 4 of 40
    "qwen3.6-35b-a3b-whole": lambda: qwen35(248320, 40, 2048, 512, (16, 2), (32, 16), 256),
    "gemma4-26b-a4b": lambda: gemma4(52416, 2816, 2112, 16, 128, 704),  # 6 of 30
    "gpt-oss-20b": lambda: gpt_oss(16768, 2880, 64, 32),  # 2 of 24
    "mamba2-2.7b": lambda: mamba2(6272, 8, 2560, 1),  # 8 of 64
    "tiny-plain": lambda: llama(2048, 2, 256, 512, 2, 1),
    "tiny-hybrid": lambda: qwen35(2048, 4, 256, 512, (2, 1), (2, 2)),
    "tiny-window": lambda: gemma4(2048, 256, 256, 2, 8, 256),
}


def write(shape: Shape, path: Path, kind: Type = Type.Q4_K, seed: int = 0) -> Path:
    """With Q4_K the types are mixed as in Q4_K_M."""
    writer, random = gguf.GGUFWriter(path, shape.architecture), np.random.default_rng(seed)
    for key, value in (shape.facts | {"block_count": len(shape.layers)}).items():
        adders: dict[type, Any] = {int: writer.add_uint32, float: writer.add_float32, list: writer.add_array}
        adders[type(value)](f"{shape.architecture}.{key}", value)
    writer.add_file_type(next(each for each in gguf.LlamaFileType if f"_{kind.name}" in each.name))
    _add_vocabulary(writer, shape.vocabulary)
    width, head = shape.facts["embedding_length"], "token_embd" if shape.is_tied else "output"
    tensors = dict.fromkeys(["token_embd", head], (shape.vocabulary, width)) | _vectors(width, "output_norm")
    tensors |= shape.others or {}
    tensors |= {
        f"blk.{at}.{name}": size for at, layer in enumerate(shape.layers) for name, size in layer.items()
    }
    for name, (data, chosen) in (shape.given or {}).items():
        writer.add_tensor(f"{name}.weight", data, raw_dtype=chosen)
        tensors.pop(name, None)
    for name, size in tensors.items():
        name += "" if re.search(r"ssm_[ad]$|\.(bias|scale)$", name) else ".weight"
        if moments := next((pair for pattern, pair in _FLOATS.items() if re.search(pattern, name)), None):
            writer.add_tensor(name, random.normal(*moments, size).astype(np.float32))
            continue
        is_head = name == f"{head}.weight"
        # Layers add little to the embedding, so a token decides its experts, and all are used alike.
        gain = 3 if is_head else width**0.5 if "embd" in name else 0.2 if re.search("_out|_down", name) else 1
        chosen = _type_of(name, size[-1], is_head, kind, shape)
        data = drawn(size, chosen, gain / math.sqrt(size[-1]), random)
        if is_head:
            data[128:256] = 0  # so that half a character is never likely
        writer.add_tensor(name, data, raw_dtype=chosen)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _type_of(name: str, columns: int, is_head: bool, kind: Type, shape: Shape) -> Type:
    if gguf.GGML_QUANT_SIZES[kind][0] == 1:
        return kind
    if shape.architecture == "gpt-oss" and "_exps" not in name:
        return Type.Q8_0
    if is_head or (kind == Type.Q4_K and re.search(r"[13579]\.ffn_down(_exps)?\.", name)):
        kind = Type.Q6_K
    if columns % gguf.GGML_QUANT_SIZES[kind][0]:  # llama.cpp's quantizer falls back in the same way
        return Type.Q8_0 if kind == Type.Q6_K else Type.Q5_0
    return kind


def drawn(size: tuple[int, ...], kind: Type, spread: float, random: np.random.Generator) -> NDArray[np.uint8]:
    blocks = _blocks(kind, spread)
    rows = random.integers(len(blocks), size=(*size[:-1], size[-1] * len(blocks) // _SAMPLE))
    return blocks[rows].reshape(*size[:-1], -1)


@functools.cache
def _blocks(kind: Type, spread: float) -> NDArray[np.uint8]:
    values = np.random.default_rng(kind).normal(0, spread, (_SAMPLE // 256, 256)).astype(np.float32)
    return quantize(values, kind).reshape(-1, gguf.GGML_QUANT_SIZES[kind][1])


def quantize(values: NDArray[np.floating[Any]], kind: Type) -> NDArray[np.uint8]:
    """By ggml itself, since the `gguf` package cannot write most types."""
    ggml = ctypes.CDLL(str(next(Path(llamaaddon._addon.__file__).with_name("lib").glob("*ggml-base.*"))))
    rows, columns = np.ascontiguousarray(values, np.float32), values.shape[-1]
    result = np.empty(gguf.quant_shape_to_byte_shape(rows.shape, kind), np.uint8)
    importance = np.ones(columns, np.float32).ctypes if "IQ2" in kind.name or "IQ1" in kind.name else None
    counts = map(ctypes.c_int64, (0, rows.size // columns, columns))
    ggml.ggml_quantize_chunk(int(kind), rows.ctypes, result.ctypes, *counts, importance)
    return result


def add_byte_tokenizer(writer: gguf.GGUFWriter, controls: list[str], words: list[str]) -> None:
    """The first two `controls` start and end a text. No text is split into the `words`."""
    visible = [byte for byte in range(256) if 33 <= byte <= 126 or (byte >= 161 and byte != 173)]
    hidden = [byte for byte in range(256) if byte not in visible]
    letters = [chr(byte if byte in visible else 256 + hidden.index(byte)) for byte in range(256)]
    normal, control = gguf.TokenType.NORMAL, gguf.TokenType.CONTROL
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([*letters, *controls, *words])
    writer.add_token_types([normal] * 256 + [control] * len(controls) + [normal] * len(words))
    writer.add_token_merges([" ".join(controls[:2])])  # llama.cpp wants one; no text can reach it
    writer.add_bos_token_id(256)
    writer.add_eos_token_id(257)
    writer.add_add_bos_token(False)


def _add_vocabulary(writer: gguf.GGUFWriter, size: int) -> None:
    add_byte_tokenizer(writer, [*CONTROLS], [f"w{number}" for number in range(256 + len(CONTROLS), size)])
    writer.add_chat_template(_CHATML)

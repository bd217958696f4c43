"""Random models with draft heads, for the tests and the benchmarks."""

from __future__ import annotations

import numpy as np
from gguf import GGMLQuantizationType as Type
from shapes import Shape, Sizes, drawn, quantize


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


def counting(shape: Shape, accuracy: float) -> Shape:
    """A Qwen3.5 whose next token depends almost only on its last, with a head that is right this often.

    It writes each word once. As in a text, one comes the sooner the nearer it is to the vocabulary's start.
    """
    shape, random = with_head(shape), np.random.default_rng(0)
    width, size = shape.facts["embedding_length"], shape.vocabulary
    words = np.arange(258, size)
    order = words[np.argsort(random.exponential(size=len(words)) * words)]
    table = drawn((size, width), Type.Q6_K, 1, random)
    following, guessing = np.zeros_like(table), table.copy()
    table[:258] = guessing[:258] = table[order[-1]]  # any prompt starts it off
    following[order] = table[np.roll(order, 1)]
    wrong = order[random.random(len(order)) >= accuracy]
    guessing[wrong] = guessing[np.roll(wrong, 1)]
    last = f"blk.{len(shape.layers) - 1}.nextn"
    given = {"token_embd": table, "output": following, f"{last}.embed_tokens": guessing}
    given[f"{last}.eh_proj"] = quantize(np.eye(width, 2 * width), Type.Q6_K)
    return shape._replace(is_tied=False, given={name: (data, Type.Q6_K) for name, data in given.items()})

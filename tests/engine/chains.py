"""A model over the pinned templates' markers, whose next token follows from the last one alone."""

import contextlib
import itertools

import numpy as np
from format_support import WORDS, pieces, specials, templates, vocabulary_writer
from tiny_swa import END

from llamaaddon import SyncEngine

# Qwen's, at the end of the generation prompt. It thinks, speaks, and calls a tool.
CHAIN = "\n<think>abc</think>XYZ<tool_call>"


def ids(text):
    return [token for _, token in pieces(text)]


def write_chain_model(path, chain=CHAIN, context_length=8192):
    """Off the chain it prefers to end, and then to close what is open."""
    size = END + 1 + len(WORDS) + len(specials())
    width = -(-size // 64) * 64
    writer = vocabulary_writer(path, lambda marker: marker.startswith(("[", "<|im_")))
    writer.add_context_length(context_length)
    writer.add_chat_template(templates()["Qwen-Qwen3-0.6B"])
    writer.add_block_count(1)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(32)
    writer.add_head_count(1)
    writer.add_key_length(32)
    writer.add_value_length(32)
    writer.add_layer_norm_rms_eps(1e-6)
    follows = np.zeros((size, width), np.float32)
    for rank, token in enumerate([END, *ids('</tool_call>}]"1')]):
        follows[token] = 0.8 - rank / 10
    for token, following in itertools.pairwise(ids(chain)):
        follows[following, token] = 2
    tensors = {"token_embd": np.eye(size, width), "output": follows, "output_norm": np.ones(width)}
    tensors |= {f"blk.0.{name}": np.ones(width) for name in ("attn_norm", "ffn_norm")}
    tensors |= {
        f"blk.0.{name}": np.zeros((32, width))
        for name in ("attn_q", "attn_k", "attn_v", "ffn_up", "ffn_gate")
    }
    tensors |= {f"blk.0.{name}": np.zeros((width, 32)) for name in ("attn_output", "ffn_down")}
    for name, tensor in tensors.items():
        writer.add_tensor(f"{name}.weight", tensor.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@contextlib.contextmanager
def speaking(path, template, **options):
    """With a pinned template. This vocabulary has `<think>`, so a remark keeps that from those without it."""
    source = templates()[template] + "{# </think> #}" * ("think>" not in templates()[template])
    options = {"context_size": 8192, "sequences": 2, "threads": 1, "gpu_layers": 0} | options
    with SyncEngine(path, **{"chat_template": source} | options) as engine:
        yield engine


def dictating(*texts):
    """Options under which each request writes the next of the texts, as far as its constraints allow."""
    scripts, state = iter(texts), {}

    def processor(tokens, logits):
        seen = state.get("seen", ())
        if seen != tokens[: len(seen)] or ids("<|im_end|>")[0] in tokens[len(seen) :]:
            state.update(script=ids(next(scripts)), seen=tokens)
        script = state["script"]
        for token in tokens[len(state["seen"]) :]:  # what was forced on it need not be said again
            script[:] = script[1:] if script[:1] == [token] else script
        state["seen"] = tokens
        logits[script[0] if script else END] += 1000

    return {"logits_processor": processor, "temperature": 0, "max_tokens": 400}

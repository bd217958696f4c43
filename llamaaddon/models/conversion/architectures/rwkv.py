"""RWKV checkpoints, from version 4 to 7a.

Every file names llama.cpp's nearest architecture, so that llama.cpp can quantize it and read its vocabulary.
"""

import base64

import numpy as np
from gguf import GGUFWriter

from llamaaddon._host import rwkv_file
from llamaaddon.models.conversion.architectures.rwkv_layers import Layer
from llamaaddon.models.conversion.architectures.rwkv_vocabulary import WORLD_SIZE, add_world_vocabulary
from llamaaddon.models.conversion.refusal import Unsupported
from llamaaddon.models.conversion.tensors import Floats, Tensor, Weights

# A recurrent model has no limit, but llama.cpp wants a number.
_CONTEXT_LENGTH = 1 << 20
# The rank of the all-zero matrices that stand in for version 6's additions.
_UNUSED_RANK = 32
_EPSILON = 1e-5


def convert(weights: Weights) -> tuple[GGUFWriter, dict[str, Tensor]]:
    """Take a checkpoint's tensors. Returns a writer with the metadata, and the file's tensors."""
    version = _version(weights)
    vocabulary, width = weights.shape("emb.weight")
    layers = len(weights.matching("blocks.*.ln1.weight"))
    hidden = weights.shape("blocks.0.ffn.key.weight")[0]
    head_size = _head_size(weights, version, width)
    is_tuned = version != "4" and bool(weights.matching("*.att.time_state"))

    writer = GGUFWriter(None, "rwkv7" if version in ("7", "7a") else "rwkv6")
    _add_identity(writer, version, vocabulary, is_tuned)
    writer.add_context_length(_CONTEXT_LENGTH)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(hidden)
    writer.add_block_count(layers)
    writer.add_head_count(0)
    writer.add_layer_norm_eps(_EPSILON)
    writer.add_wkv_head_size(head_size)
    ranks = _add_ranks(writer, weights, version, layers)

    tensors = {
        "token_embd.weight": weights.take("emb.weight", vocabulary, width),
        "output.weight": weights.take("head.weight", vocabulary, width),
    }
    for name, source in (("token_embd_norm", "blocks.0.ln0"), ("output_norm", "ln_out")):
        for suffix in ("weight", "bias"):
            tensors[f"{name}.{suffix}"] = weights.take(f"{source}.{suffix}", width)
    for index in range(layers):
        layer = Layer(weights, index, version, width, hidden, head_size, ranks)
        deep = layer.deep_embedding(_normed_embeddings(tensors)) if version == "7a" else ()
        tensors |= {f"blk.{index}.{name}": tensor for name, tensor in (*layer.tensors(), *deep)}
    if is_tuned:  # llama.cpp refuses a tensor that it does not know
        matrices = tuned_state(weights, (layers, width // head_size, head_size), version)
        writer.add_string(rwkv_file.TUNED_STATE, base64.b64encode(matrices.astype("<f4").tobytes()).decode())
    if vocabulary == WORLD_SIZE:
        add_world_vocabulary(writer)
    return writer, tensors


def tuned_state(weights: Weights, sizes: tuple[int, int, int], version: str) -> Floats:
    """Take the matrices for so many layers and heads of such a size, oriented as in a `State`."""
    layers, heads, size = sizes
    if (found := len(weights.matching("blocks.*.att.time_state"))) != layers:
        raise ValueError(
            f"it has a tuned state (att.time_state) for {found} layers, and the model has {layers}"
        )
    names = [f"blocks.{layer}.att.time_state" for layer in range(layers)]
    matrices = np.stack([weights.take(name, heads, size, size).load() for name in names])
    # A file has a row for each value, as the states of version 7 do. The earlier ones have one for each key.
    return matrices if version in ("7", "7a") else matrices.swapaxes(2, 3)


def _version(weights: Weights) -> str:
    if "emb.weight" not in weights and weights.matching("*.att.time_state"):
        raise ValueError("it is a tuned state, not a model: give it to the model's load_tuned_state")
    if "emb.weight" not in weights or "blocks.0.att.key.weight" not in weights:
        raise Unsupported("a .pth file that is not an RWKV checkpoint")
    if "blocks.0.att.key.weight_mx" in weights:
        raise Unsupported("a checkpoint that was already converted for an int8 strategy")
    if "blocks.0.att.r_k" in weights:
        return "7a" if "blocks.0.ffn.s_emb.weight" in weights else "7"
    if "blocks.0.att.time_maa_x" in weights:
        return "6"
    if "blocks.0.att.ln_x.weight" not in weights:
        return "4"
    if "blocks.0.att.gate.weight" not in weights:
        return "5.0"
    return "5.1" if weights.shape("blocks.0.att.time_decay")[1:2] in ((), (1,)) else "5.2"


def _head_size(weights: Weights, version: str, width: int) -> int:
    if version == "4":
        return 1  # each channel is on its own
    name = {"6": "time_faaaa", "7": "r_k", "7a": "r_k"}.get(version, "time_decay")
    heads = weights.shape(f"blocks.0.att.{name}")[0]
    if width % heads:
        raise ValueError(f"its {heads} heads do not divide its width of {width}")
    return width // heads


def _add_identity(writer: GGUFWriter, version: str, vocabulary: int, is_tuned: bool) -> None:
    """These keys come first, because they are looked for in the start of the file."""
    tokenizer = "rwkv" if vocabulary == WORLD_SIZE else "none"
    writer.add_string(rwkv_file.FORMAT, rwkv_file.PRESENT_FORMAT)
    writer.add_string(rwkv_file.VERSION, version)
    writer.add_string(rwkv_file.TOKENIZER, tokenizer)
    if version in rwkv_file.OWN_GRAPHS:
        tokenizer = rwkv_file.notice(f"RWKV-{version}")
    elif vocabulary != WORLD_SIZE:
        writer.add_vocab_size(vocabulary)
        tokenizer = rwkv_file.notice("RWKV without the World vocabulary")
    elif is_tuned:
        tokenizer = rwkv_file.notice("RWKV with a tuned initial state")
    writer.add_tokenizer_model(tokenizer)


def _add_ranks(writer: GGUFWriter, weights: Weights, version: str, layers: int) -> dict[str, int]:
    """Record and return the inner sizes of the low-rank matrices."""
    if version in ("7", "7a"):
        last = f"blocks.{layers - 1}.att"
        ranks = {name: weights.shape(f"{last}.{name}1")[1] for name in "wag"}
        ranks["v"] = weights.shape(f"{last}.v1")[1] if layers > 1 else ranks["a"]
        writer.add_decay_lora_rank(ranks["w"])
        writer.add_iclr_lora_rank(ranks["a"])
        writer.add_value_residual_mix_lora_rank(ranks["v"])
        writer.add_gate_lora_rank(ranks["g"])
        return ranks
    ranks = {"mix": _UNUSED_RANK, "decay": _UNUSED_RANK}
    if version == "6":
        ranks["mix"] = weights.shape("blocks.0.att.time_maa_w2")[1]
        ranks["decay"] = weights.shape("blocks.0.att.time_decay_w1")[1]
    writer.add_time_mix_extra_dim(ranks["mix"])
    writer.add_time_decay_extra_dim(ranks["decay"])
    return ranks


def _normed_embeddings(tensors: dict[str, Tensor]) -> Tensor:
    gain, bias = tensors["token_embd_norm.weight"], tensors["token_embd_norm.bias"]

    def normed(raw: Floats) -> Floats:
        rows: Floats = raw - raw.mean(axis=1, keepdims=True)
        rows /= np.sqrt(np.einsum("ij,ij->i", rows, rows)[:, None] / rows.shape[1] + _EPSILON)
        rows *= gain.load()
        rows += bias.load()
        return rows

    return tensors["token_embd.weight"].map(normed)

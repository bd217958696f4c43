"""RWKV 5.2, 6 and 7 checkpoints. Version 5.2 is written as a version 6 whose additions are zero."""

import ast
import importlib.util
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from gguf import GGUFWriter, TokenType

from llamaaddon.models.conversion.refusal import Unsupported
from llamaaddon.models.conversion.tensors import Tensor, Weights

_Named = Iterator[tuple[str, Tensor]]

_VOCABULARY_FILE = "rwkv_vocab_v20230424.txt"
_VOCABULARY_SIZE = 65536
_BLANK_LINE = 261
# A recurrent model has no limit, but llama.cpp wants a number.
_CONTEXT_LENGTH = 1 << 20
# The rank of the all-zero matrices that stand in for version 6's additions.
_UNUSED_RANK = 32

# The World models' dialogue format. A blank line ends a turn, so a message must not contain one.
_CHAT_TEMPLATE = (
    "{# rwkv-world #}{% for message in messages %}"
    "{{ message['role'] | capitalize }}: "
    "{{ message['content'].replace('\\r\\n', '\\n').strip().split('\\n') | select | join('\\n') }}"
    "{{ '\\n\\n' }}{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)


def convert(weights: Weights) -> tuple[GGUFWriter, dict[str, Tensor]]:
    """Take a checkpoint's tensors. Returns a writer with the metadata, and llama.cpp's tensors."""
    version = _version(weights)
    vocabulary, width = weights.shape("emb.weight")
    if vocabulary != _VOCABULARY_SIZE:
        raise Unsupported(f"a vocabulary of {vocabulary} tokens, which is not the World vocabulary,")
    layers = len(weights.matching("blocks.*.ln1.weight"))
    hidden = weights.shape("blocks.0.ffn.key.weight")[0]
    head_size = weights.shape("blocks.0.att.r_k" if version == "7" else "blocks.0.att.time_faaaa")[1]

    writer = GGUFWriter(None, "rwkv7" if version == "7" else "rwkv6")
    writer.add_context_length(_CONTEXT_LENGTH)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(hidden)
    writer.add_block_count(layers)
    writer.add_head_count(0)
    writer.add_layer_norm_eps(1e-5)
    writer.add_wkv_head_size(head_size)
    ranks = _add_ranks(writer, weights, version, layers)

    tensors = {
        "token_embd.weight": weights.take("emb.weight", vocabulary, width),
        "output.weight": weights.take("head.weight", vocabulary, width),
    }
    norms = {"token_embd_norm": "blocks.0.ln0", "output_norm": "ln_out"}
    for layer in range(layers):
        block = _Block(weights, layer, width)
        for name, tensor in block.projections(hidden, gated=version != "7"):
            tensors[f"blk.{layer}.{name}.weight"] = tensor
        small = (
            block.version_7(ranks, head_size)
            if version == "7"
            else block.version_6(ranks, head_size, version)
        )
        for name, tensor in small:
            tensors[f"blk.{layer}.{name}.weight"] = tensor.as_f32()
        for name, source in (("attn_norm", "ln1"), ("attn_norm_2", "ln2"), ("time_mix_ln", "att.ln_x")):
            norms[f"blk.{layer}.{name}"] = f"blocks.{layer}.{source}"
    for name, source in norms.items():
        for suffix in ("weight", "bias"):
            tensors[f"{name}.{suffix}"] = weights.take(f"{source}.{suffix}", width)
    _add_world_vocabulary(writer)
    return writer, tensors


def _version(weights: Weights) -> str:
    """Tell the version from the tensors, and refuse those that llama.cpp cannot run."""
    if "emb.weight" not in weights or "blocks.0.att.key.weight" not in weights:
        raise Unsupported("a .pth file that is not an RWKV checkpoint")
    if "blocks.0.att.key.weight_mx" in weights:
        raise Unsupported("a checkpoint that was already converted for an int8 strategy")
    if weights.matching("*.ffn.s_emb*"):
        raise Unsupported("RWKV-7a (DeepEmbed), which llama.cpp cannot run,")
    if weights.matching("*.att.time_state"):
        raise Unsupported("a tuned initial state (time_state)")
    if "blocks.0.att.r_k" in weights:
        return "7"
    if "blocks.0.att.time_maa_x" in weights:
        return "6"
    if "blocks.0.att.ln_x.weight" not in weights:
        raise Unsupported("RWKV-4, which llama.cpp cannot run,")
    if "blocks.0.att.gate.weight" not in weights:
        raise Unsupported("RWKV-5.0")
    if weights.shape("blocks.0.att.time_decay")[1:2] in ((), (1,)):
        raise Unsupported("RWKV-5.1")
    return "5.2"


def _add_ranks(writer: GGUFWriter, weights: Weights, version: str, layers: int) -> dict[str, int]:
    """Record and return the inner sizes of the low-rank matrices."""
    if version == "7":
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


class _Block:
    """The tensors of one layer, under llama.cpp's names."""

    def __init__(self, weights: Weights, layer: int, width: int) -> None:
        self._weights = weights
        self._layer = layer
        self._width = width

    def projections(self, hidden: int, gated: bool) -> _Named:
        width = self._width
        for name in ("receptance", "key", "value", "output"):
            yield f"time_mix_{name}", self._take(f"att.{name}.weight", width, width)
        yield "channel_mix_key", self._take("ffn.key.weight", hidden, width)
        yield "channel_mix_value", self._take("ffn.value.weight", width, hidden)
        if gated:
            yield "time_mix_gate", self._take("att.gate.weight", width, width)
            yield "channel_mix_receptance", self._take("ffn.receptance.weight", width, width)

    def version_7(self, ranks: dict[str, int], head_size: int) -> _Named:
        width = self._width
        yield "time_mix_lerp_fused", _fuse([self._take(f"att.x_{name}", width) for name in "rwkvag"])
        for name, rank in ranks.items():
            if name == "v" and self._layer == 0:
                # The first layer has no earlier values to mix in, but llama.cpp still loads these.
                self._weights.drop("blocks.0.att.v[012]")
                yield "time_mix_v0", _zeros(width)
                yield "time_mix_v1", _zeros(ranks["a"], width)
                yield "time_mix_v2", _zeros(width, ranks["a"])
                continue
            if name != "g":
                yield f"time_mix_{name}0", self._take(f"att.{name}0", width)
            yield f"time_mix_{name}1", self._take(f"att.{name}1", width, rank).transpose()
            yield f"time_mix_{name}2", self._take(f"att.{name}2", rank, width).transpose()
        yield "time_mix_k_k", self._take("att.k_k", width)
        yield "time_mix_k_a", self._take("att.k_a", width)
        yield "time_mix_r_k", self._take("att.r_k", width // head_size, head_size).reshape(width)
        yield "channel_mix_lerp_k", self._take("ffn.x_k", width)

    def version_6(self, ranks: dict[str, int], head_size: int, version: str) -> _Named:
        width, heads = self._width, self._width // head_size

        def added(name: str, *shape: int) -> Tensor:
            return self._take(f"att.{name}", *shape) if version == "6" else _zeros(*shape)

        def mix(part: str, name: str) -> Tensor:
            if version == "6":
                return self._take(f"{part}.time_maa_{name}", width)
            # Version 5 stores the weight of this token, and version 6 that of the one before.
            return self._take(f"{part}.time_mix_{name}", width).map(lambda share: 1 - share)

        yield "time_mix_lerp_x", added("time_maa_x", width)
        yield (
            "time_mix_lerp_fused",
            _fuse([added("time_maa_w", width), *(mix("att", name) for name in "kvrg")]),
        )
        yield "time_mix_w1", added("time_maa_w1", width, 5 * ranks["mix"]).transpose()
        yield "time_mix_w2", added("time_maa_w2", 5, ranks["mix"], width).transpose()
        yield "time_mix_decay_w1", added("time_decay_w1", width, ranks["decay"]).transpose()
        yield "time_mix_decay_w2", added("time_decay_w2", ranks["decay"], width).transpose()
        decay_shape = (width,) if version == "6" else (heads, head_size)
        yield "time_mix_decay", self._take("att.time_decay", *decay_shape).reshape(width)
        yield "time_mix_first", self._take("att.time_faaaa", heads, head_size)
        yield "channel_mix_lerp_k", mix("ffn", "k")
        yield "channel_mix_lerp_r", mix("ffn", "r")

    def _take(self, name: str, *shape: int) -> Tensor:
        return self._weights.take(f"blocks.{self._layer}.{name}", *shape)


def _zeros(*shape: int) -> Tensor:
    return Tensor(shape, lambda: np.zeros(shape, np.float32))


def _fuse(vectors: list[Tensor]) -> Tensor:
    shape = (len(vectors), 1, 1, *vectors[0].shape)
    return Tensor(shape, lambda: np.stack([vector.load() for vector in vectors]).reshape(shape))


def _add_world_vocabulary(writer: GGUFWriter) -> None:
    # llama.cpp matches reserved names in plain text too. No UTF-8 has the byte 0xFF, so these never match.
    tokens = [f"\\xff<reserved {index}>" for index in range(_VOCABULARY_SIZE)]
    kinds = [TokenType.CONTROL] + [TokenType.UNUSED] * (_VOCABULARY_SIZE - 1)
    escapes = {byte: f"\\x{byte:02x}" for byte in range(256) if not 32 <= byte < 127}
    escapes |= {ord("\\"): "\\\\", ord("\t"): "\\t", ord("\n"): "\\n", ord("\r"): "\\r"}
    with _vocabulary_path().open(encoding="utf-8") as lines:
        for line in lines:
            index, rest = line.split(" ", 1)
            literal = ast.literal_eval(rest.rsplit(" ", 1)[0])
            spelling = literal.encode() if isinstance(literal, str) else literal
            tokens[int(index)] = spelling.decode("latin-1").translate(escapes)
            kinds[int(index)] = TokenType.NORMAL

    writer.add_tokenizer_model("rwkv")
    writer.add_token_list(tokens)
    writer.add_token_types([int(kind) for kind in kinds])
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(0)
    writer.add_eot_token_id(_BLANK_LINE)
    writer.add_add_bos_token(False)
    writer.add_chat_template(_CHAT_TEMPLATE)


def _vocabulary_path() -> Path:
    """Find the file in the `rwkv` package without importing it, since its modules need PyTorch."""
    package = importlib.util.find_spec("rwkv")
    for folder in (package and package.submodule_search_locations) or []:
        if (path := Path(folder, _VOCABULARY_FILE)).is_file():
            return path
    raise ValueError("the World vocabulary comes from the rwkv package: pip install 'llamaaddon[rwkv]'")

"""The tensors of one RWKV layer, for llama.cpp's graphs or for those in src/addon/rwkv.

llama.cpp's quantizer passes over its own small matrices by name, and over any whose name lacks `.weight`.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from llamaaddon.models.conversion.tensors import Floats, Tensor, Weights

_Named = Iterator[tuple[str, Tensor]]

_DEEP_RANK = 32
_ROWS_AT_ONCE = 4096


@dataclass
class Layer:
    weights: Weights
    index: int
    version: str
    width: int
    hidden: int
    head_size: int
    ranks: dict[str, int]

    def tensors(self) -> _Named:
        for name, tensor in self._projections():
            yield f"{name}.weight", tensor
        small = {"4": self._version_4, "5.0": self._version_5_0, "7": self._version_7, "7a": self._version_7a}
        for name, tensor in small.get(self.version, self._version_6)():
            yield f"{name}.weight", tensor.as_f32()
        norms = {"attn_norm": "ln1", "attn_norm_2": "ln2"}
        for name, source in (norms if self.version == "4" else norms | {"time_mix_ln": "att.ln_x"}).items():
            for suffix in ("weight", "bias"):
                yield f"{name}.{suffix}", self._take(f"{source}.{suffix}", self.width)
        if self.version == "7a":
            yield "time_mix_r_k", self._by_head("att.r_k").as_f32()

    def deep_embedding(self, embeddings: Tensor) -> _Named:
        """Version 7a's tensors. `embeddings` are the tokens' inputs to the first layer."""
        yield "channel_mix_s0", self._take("ffn.s0", self.hidden)
        yield "channel_mix_s1", self._take("ffn.s1", self.width, _DEEP_RANK).transpose().as_f32()
        yield "channel_mix_s2", self._take("ffn.s2", _DEEP_RANK, self.hidden).transpose().as_f32()
        learned = self._take("ffn.s_emb.weight", embeddings.shape[0], _DEEP_RANK**2)
        projection = self._take("ffn.s_emb_x.weight", _DEEP_RANK**2, self.width)

        def merged() -> Floats:
            """Part of a token's matrix follows from its embedding. ggml wants the sum transposed."""
            inputs, matrix = embeddings.load(), projection.load().T
            table = np.require(learned.load(), requirements=["C", "W"])
            for start in range(0, len(table), _ROWS_AT_ONCE):
                rows = slice(start, start + _ROWS_AT_ONCE)
                squares = (table[rows] + inputs[rows] @ matrix).reshape(-1, _DEEP_RANK, _DEEP_RANK)
                table[rows] = squares.swapaxes(1, 2).reshape(len(squares), -1)
            return table

        yield "channel_mix_embd.weight", Tensor(learned.shape, merged)

    def _projections(self) -> _Named:
        width = self.width
        for name in ("receptance", "key", "value", "output"):
            yield f"time_mix_{name}", self._take(f"att.{name}.weight", width, width)
        yield "channel_mix_key", self._take("ffn.key.weight", self.hidden, width)
        yield "channel_mix_value", self._take("ffn.value.weight", width, self.hidden)
        if self.version in ("5.1", "5.2", "6"):
            yield "time_mix_gate", self._take("att.gate.weight", width, width)
        if self.version not in ("7", "7a"):
            yield "channel_mix_receptance", self._take("ffn.receptance.weight", width, width)

    def _version_4(self) -> _Named:
        yield from self._separate_mixes()
        yield "time_mix_decay", self._take("att.time_decay", self.width).map(lambda values: -np.exp(values))
        yield "time_mix_first", self._take("att.time_first", self.width)

    def _version_5_0(self) -> _Named:
        yield from self._separate_mixes()
        decay = self._by_head("att.time_decay").reshape(self.width)
        yield "time_mix_decay", decay.map(lambda values: np.exp(-np.exp(values)))
        yield "time_mix_first", self._bonus()

    def _version_6(self) -> _Named:
        """Also 5.1 and 5.2, as a version 6 whose additions are zero."""
        width, ranks, is_6 = self.width, self.ranks, self.version == "6"

        def added(name: str, *shape: int) -> Tensor:
            return self._take(f"att.{name}", *shape) if is_6 else _zeros(*shape)

        mixes = [added("time_maa_w", width), *(self._mix("att", name) for name in "kvrg")]
        yield "time_mix_lerp_x", added("time_maa_x", width)
        yield "time_mix_lerp_fused", _fuse(mixes)
        yield "time_mix_w1", added("time_maa_w1", width, 5 * ranks["mix"]).transpose()
        yield "time_mix_w2", added("time_maa_w2", 5, ranks["mix"], width).transpose()
        yield "time_mix_decay_w1", added("time_decay_w1", width, ranks["decay"]).transpose()
        yield "time_mix_decay_w2", added("time_decay_w2", ranks["decay"], width).transpose()
        decay = self._take("att.time_decay", width) if is_6 else self._by_head("att.time_decay")
        yield "time_mix_decay", decay.reshape(width)
        yield "time_mix_first", self._bonus()
        yield from ((f"channel_mix_lerp_{name}", self._mix("ffn", name)) for name in "kr")

    def _version_7(self) -> _Named:
        yield "time_mix_lerp_fused", _fuse([self._mix("att", name) for name in "rwkvag"])
        yield from self._common_to_7()
        yield "time_mix_r_k", self._by_head("att.r_k").reshape(self.width)
        if self.index == 0:  # llama.cpp loads these without using them
            yield "time_mix_v0", _zeros(self.width)
            yield "time_mix_v1", _zeros(self.ranks["a"], self.width)
            yield "time_mix_v2", _zeros(self.width, self.ranks["a"])

    def _version_7a(self) -> _Named:
        yield from ((f"time_mix_lerp_{name}", self._mix("att", name)) for name in "rwkvag")
        yield from self._common_to_7()

    def _common_to_7(self) -> _Named:
        width = self.width
        for name, rank in self.ranks.items():
            if name == "v" and self.index == 0:  # there are no earlier values to mix in
                self.weights.drop("blocks.0.att.v[012]")
                continue
            if name != "g":
                yield f"time_mix_{name}0", self._take(f"att.{name}0", width)
            yield f"time_mix_{name}1", self._take(f"att.{name}1", width, rank).transpose()
            yield f"time_mix_{name}2", self._take(f"att.{name}2", rank, width).transpose()
        yield "time_mix_k_k", self._take("att.k_k", width)
        yield "time_mix_k_a", self._take("att.k_a", width)
        yield "channel_mix_lerp_k", self._mix("ffn", "k")

    def _separate_mixes(self) -> _Named:
        yield from ((f"time_mix_lerp_{name}", self._mix("att", name)) for name in "kvr")
        yield from ((f"channel_mix_lerp_{name}", self._mix("ffn", name)) for name in "kr")

    def _mix(self, part: str, name: str) -> Tensor:
        """The share of the token before. Versions 4 and 5 store that of this token."""
        if self.version in ("6", "7", "7a"):
            return self._take(f"{part}.{'time_maa' if self.version == '6' else 'x'}_{name}", self.width)
        return self._take(f"{part}.time_mix_{name}", self.width).map(lambda share: 1 - share)

    def _bonus(self) -> Tensor:
        """The weight of the present token. Early checkpoints store its logarithm, under another name."""
        if f"blocks.{self.index}.att.time_first" in self.weights:
            return self._by_head("att.time_first").map(np.exp)
        return self._by_head("att.time_faaaa")

    def _by_head(self, name: str) -> Tensor:
        """A row for each head, where 5.0 and 5.1 store one value."""
        heads, size = self.width // self.head_size, self.head_size
        if self.version in ("5.0", "5.1"):
            return self._take(name, heads, 1).map(lambda values: values.repeat(size, 1), (heads, size))
        return self._take(name, heads, size)

    def _take(self, name: str, *shape: int) -> Tensor:
        return self.weights.take(f"blocks.{self.index}.{name}", *shape)


def _zeros(*shape: int) -> Tensor:
    return Tensor(shape, lambda: np.zeros(shape, np.float32))


def _fuse(vectors: list[Tensor]) -> Tensor:
    shape = (len(vectors), 1, 1, *vectors[0].shape)
    return Tensor(shape, lambda: np.stack([vector.load() for vector in vectors]).reshape(shape))

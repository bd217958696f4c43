"""Models with seeded random weights, which cost as much to run as trained ones of their size."""

import functools
import itertools
import math
import string
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from gguf import GGMLQuantizationType, GGUFWriter, LlamaFileType, TokenType
from numpy.typing import NDArray

from benchmarks.environments import work_folder
from llamaaddon._host.files import replacing
from tests.models.rwkv_checkpoints import write_checkpoint


class Shape(NamedTuple):
    vocabulary: int
    layers: int = 1
    width: int = 64
    hidden: int = 128
    heads: int = 1
    kv_heads: int = 1


# The first has the dimensions of Llama 3.2 1B. The second leaves little to time but the binding itself.
NAMED = {"random-1b": Shape(128_000, 16, 2048, 8192, 32, 8), "random-tiny": Shape(2048)}


def llama(name: str) -> Path:
    """A Q4_0 Llama from `NAMED`."""
    return _once(f"{name}-Q4_0.gguf", lambda path: _write_llama(path, name, NAMED[name]))


def vocabulary(size: int) -> Path:
    """A GGUF file with a tokenizer and no weights."""
    name = f"vocabulary-{size}"
    return _once(f"{name}.gguf", lambda path: _write_llama(path, name, Shape(size), weights=False))


def logits(size: int, rows: int, flat: bool) -> Path:
    """Raw float32 rows. Unless they are `flat`, a few tokens hold most of the mass, as after a real model."""

    def write(path: Path) -> None:
        random = np.random.default_rng(0)
        values = random.normal(0, 0.5 if flat else 2, (rows, size))
        for row in values[: 0 if flat else rows]:
            row[random.choice(size, 20, replace=False)] = random.normal(13, 2, 20)
        values.astype(np.float32).tofile(path)

    return _once(f"logits-{size}x{rows}{'-flat' * flat}.f32", write)


def rwkv(version: str = "7") -> Path:
    """A bfloat16 checkpoint with the dimensions of RWKV-7 0.1B, of version 4, 5.0, 5.1, 7 or 7a."""
    return _once(
        f"random-rwkv{version}-0.1b.pth",
        lambda path: write_checkpoint(path, _rwkv_tensors(version), bfloat16=True),
    )


def _once(name: str, write: Callable[[Path], object]) -> Path:
    path = work_folder() / name
    if not path.exists():
        with replacing(path) as partial:
            write(partial)
    return path


def _write_llama(path: Path, name: str, shape: Shape, weights: bool = True) -> None:
    writer = GGUFWriter(path, "llama")
    writer.add_name(name)
    writer.add_file_type(LlamaFileType.MOSTLY_Q4_0)
    writer.add_context_length(16384)
    writer.add_block_count(shape.layers)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.hidden)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_layer_norm_rms_eps(1e-5)
    _add_vocabulary(writer, shape.vocabulary)
    if weights:
        _add_weights(writer, shape)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_vocabulary(writer: GGUFWriter, size: int) -> None:
    """Byte-level BPE: the bytes, ever longer runs of letters and spaces, and a token that ends the text."""
    shifted = itertools.count(256)
    visible = {*range(33, 127), *range(161, 256)} - {173}
    tokens = [chr(byte if byte in visible else next(shifted)) for byte in range(256)]
    letters = string.ascii_lowercase + tokens[ord(" ")]
    runs = (
        "".join(run) for length in itertools.count(2) for run in itertools.product(letters, repeat=length)
    )
    tokens += itertools.islice(runs, size - 257)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_merges([f"{token[:-1]} {token[-1]}" for token in tokens[256:]])
    writer.add_token_list([*tokens, "<|endoftext|>"])
    writer.add_token_types([int(TokenType.NORMAL)] * len(tokens) + [int(TokenType.CONTROL)])
    writer.add_bos_token_id(size - 1)
    writer.add_eos_token_id(size - 1)
    writer.add_add_bos_token(False)


def _add_weights(writer: GGUFWriter, shape: Shape) -> None:
    random = np.random.default_rng(0)

    def matrix(name: str, rows: int, columns: int) -> NDArray[np.uint8]:
        """A Q4_0 block is a half-precision scale and 32 nibbles, whose standard deviation is 4.6."""
        count = rows * columns // 32
        blocks = random.bit_generator.random_raw(count * 18 // 8).view(np.float16).reshape(count, 9)
        blocks[:, 0] = np.copysign(np.float16(1 / (4.6 * math.sqrt(columns))), blocks[:, 0])
        raw = blocks.view(np.uint8).reshape(rows, -1)
        writer.add_tensor(f"{name}.weight", raw, raw_dtype=GGMLQuantizationType.Q4_0)
        return raw

    def norm(name: str, gain: float = 1) -> None:
        writer.add_tensor(f"{name}.weight", np.full(shape.width, gain, np.float32))

    # The head shares these rows. With a logit of 0, half a character is never among the likely tokens.
    matrix("token_embd", shape.vocabulary, shape.width)[128:256] = 0
    norm("output_norm", 3)
    width, hidden, kv_width = shape.width, shape.hidden, shape.width // shape.heads * shape.kv_heads
    for layer in range(shape.layers):
        norm(f"blk.{layer}.attn_norm")
        norm(f"blk.{layer}.ffn_norm")
        for name, rows in (("q", width), ("k", kv_width), ("v", kv_width), ("output", width)):
            matrix(f"blk.{layer}.attn_{name}", rows, width)
        matrix(f"blk.{layer}.ffn_gate", hidden, width)
        matrix(f"blk.{layer}.ffn_up", hidden, width)
        matrix(f"blk.{layer}.ffn_down", width, hidden)


def _rwkv_tensors(version: str, layers: int = 12, width: int = 768) -> dict[str, NDArray[np.float32]]:
    random = np.random.default_rng(0)

    @functools.cache  # each is still written, and so read, on its own
    def matrix(*shape: int) -> NDArray[np.float32]:
        return (random.random(shape, np.float32) - 0.5) / 8

    square, heads, hidden = (width, width), width // 64, 4 * width
    matrices = {f"att.{name}.weight": square for name in ("receptance", "key", "value", "output")}
    matrices |= {"ffn.key.weight": (hidden, width), "ffn.value.weight": (width, hidden)}
    vectors: dict[str, tuple[int, ...]] = {}
    if version in ("7", "7a"):
        mixes = [f"att.{name}" for name in ("w0", "a0", "v0", "k_k", "k_a")]
        mixes += [*(f"att.x_{letter}" for letter in "rwkvag"), "ffn.x_k"]
        for letter, rank in {"w": 64, "a": 64, "v": 32, "g": 128}.items():
            matrices |= {f"att.{letter}1": (width, rank), f"att.{letter}2": (rank, width)}
        matrices["att.r_k"] = heads, 64
    else:
        mixes = [*(f"att.time_mix_{letter}" for letter in "kvr"), "ffn.time_mix_k", "ffn.time_mix_r"]
        matrices["ffn.receptance.weight"] = square
        vectors = dict.fromkeys(("att.time_decay", "att.time_first"), (width if version == "4" else heads,))
    if version == "5.1":
        mixes.append("att.time_mix_g")
        matrices["att.gate.weight"] = square
    if version == "7a":
        vectors["ffn.s0"] = 1, 1, hidden
        matrices |= {"ffn.s1": (width, 32), "ffn.s2": (32, hidden)}
        matrices |= {"ffn.s_emb.weight": (65536, 1024), "ffn.s_emb_x.weight": (1024, width)}
    vectors |= dict.fromkeys(mixes, (1, 1, width))

    tensors = {"emb.weight": matrix(65536, width), "head.weight": matrix(65536, width)[::-1].copy()}
    blocks = [f"blocks.{layer}" for layer in range(layers)]
    norms = ("ln1", "ln2") if version == "4" else ("ln1", "ln2", "att.ln_x")
    # The norms come first, because the package must know the version by the time that it meets a decay.
    for name in ("blocks.0.ln0", "ln_out", *(f"{block}.{norm}" for block in blocks for norm in norms)):
        tensors |= {f"{name}.weight": np.ones(width, np.float32), f"{name}.bias": np.zeros(width, np.float32)}
    for block in blocks:
        tensors |= {f"{block}.{name}": matrix(*shape) for name, shape in matrices.items()}
        tensors |= {f"{block}.{name}": random.random(shape, np.float32) for name, shape in vectors.items()}
    return tensors

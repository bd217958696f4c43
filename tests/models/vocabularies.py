"""Real vocabularies, from llama.cpp's source, in the forms that their publishers give tokenizer.json."""

import io
import json
import struct

import gguf
import numpy as np
from models import tiny_llama
from models.families import added_token, template
from pinned_source import pinned_source

AWKWARD = [
    "Naïve café, Ærø, straße; İstanbul",
    "猫が座った。我想吃苹果 한국어 ไทย नमस्ते مرحبا",
    "🦙 👩‍👩‍👧 ❤️ 🇫🇮 𝔘 \U0010fffd",
    "a  b   c" + " " * 40 + "d",
    " leading, and\ttabs\t\t\tend",
    "one\ntwo\n\n\nthree\r\n    four" + "\n" * 9 + "five",
    "It's 3.14159, I'LL pay $1,234,567!!! x=f(y)[0];",
]
_MARK = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
_METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def _split(pattern, behavior):
    return {"type": "Split", "pattern": pattern, "behavior": behavior, "invert": False}


_QWEN_STEPS = [_split({"Regex": _QWEN_WORDS}, "Isolated"), tiny_llama.BYTE_LEVEL | {"use_regex": False}]
# The vocabulary, the normalizer, the pre-tokenizer, and a text with added tokens.
FORMS = {
    "llama 2": (
        "llama-spm",
        {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, _MARK]},
        None,
        "<s>[INST] Hi [/INST] Yes</s>\n<s> Go",
    ),
    "mistral": ("llama-spm", None, _METASPACE, "<s>[INST] Hi [/INST] Yes</s>\n<s> Go"),
    "gemma": (
        "gemma-4",
        _MARK,
        _split({"String": " "}, "MergedWithPrevious"),
        "<bos>user\nHi <eos>\n\n x<mask>",
    ),
    "qwen": (
        "qwen2",
        {"type": "NFC"},
        {"type": "Sequence", "pretokenizers": _QWEN_STEPS},
        "<|im_start|>user\n Hi <|im_end|>\n",
    ),
}
_UNKNOWN, _CONTROL, _USER_DEFINED = 2, 3, 4


def texts(form):
    return [*AWKWARD, FORMS[form][-1]]


def source(form):
    return pinned_source() / f"models/ggml-vocab-{FORMS[form][0]}.gguf"


def tokenizer(form, vocabulary=None):
    """`vocabulary` has the "tokens", their "token_type", and their "merges" or "scores"."""
    vocabulary = vocabulary or read(FORMS[form][0])
    ids = {text: index for index, text in enumerate(vocabulary["tokens"])}
    added = [
        added_token(ids[text], text, kind != _USER_DEFINED)
        for text, kind in zip(ids, vocabulary["token_type"], strict=True)
        if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED) and not text.startswith("[PAD")
    ]
    if form == "gemma":
        runs = [letter * count for letter in "\n▁\t" for count in range(1 + (letter == "▁"), 32)]
        added += [added_token(ids[run], run, False) for run in runs]
    pairs = vocabulary.get("merges") or _merges(ids, vocabulary["scores"])
    model = {"type": "BPE", "vocab": ids, "merges": [pair.split(" ") for pair in pairs]}
    model |= {} if form == "qwen" else {"byte_fallback": True, "unk_token": "<unk>"}
    _, normalizer, pre_tokenizer, _ = FORMS[form]
    return {"added_tokens": added, "normalizer": normalizer, "pre_tokenizer": pre_tokenizer, "model": model}


def write_folder(folder, tokenizer):
    """The smallest Llama that has this tokenizer."""
    size = len(tokenizer["model"]["vocab"])
    shapes = {key: (2,) * values.ndim for key, values in tiny_llama.weights().items() if ".1." not in key}
    shapes["model.embed_tokens.weight"] = size, 2
    config = dict.fromkeys(["hidden_size", "intermediate_size", "head_dim"], 2)
    config |= dict.fromkeys(["num_hidden_layers", "num_attention_heads", "num_key_value_heads"], 1)
    config |= {"vocab_size": size, "tie_word_embeddings": True}
    config["eos_token_id"] = next(each["id"] for each in tokenizer["added_tokens"][1:] if each["special"])
    tiny_llama.write_folder(
        folder, config, tensors={key: np.ones(shape, "f") for key, shape in shapes.items()}
    )
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


def write_llama_2(folder):
    """A tiny seeded Llama with Llama 2's whole tokenizer, which opens a text with <s>."""
    content = tokenizer("llama 2") | {"post_processor": template("<s> A", "<s> A <s> B", {"<s>": 1})}
    size, random = len(content["model"]["vocab"]), np.random.RandomState(0)
    shapes = {key: values.shape for key, values in tiny_llama.weights().items()}
    shapes["model.embed_tokens.weight"] = shapes["lm_head.weight"] = size, 64
    tensors = {
        key: random.normal(len(shape) == 1, shape[-1] ** -0.5, shape).astype("f")
        for key, shape in shapes.items()
    }
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    files = {"tokenizer.json": content, "tokenizer_config.json": settings}
    return tiny_llama.write_folder(folder, {"vocab_size": size}, tensors=tensors, files=files)


def write_gguf(folder, name, texts):
    """One of llama.cpp's vocabularies, with other `texts` under `tokenizer.ggml`."""
    vocabulary, writer = read(name), gguf.GGUFWriter(path := folder / "vocabulary.gguf", "llama")
    for key, text in ({"model": vocabulary["model"]} | texts).items():
        writer.add_string(f"tokenizer.ggml.{key}", text)
    for key in "tokens", "token_type", "merges", "scores":
        writer.add_array(f"tokenizer.ggml.{key}", vocabulary.get(key, []))
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.close()
    return path


def _merges(ids, scores):
    """Every way to join two pieces into a third, the likeliest result first."""
    pairs = [
        (piece[:cut], piece[cut:])
        for piece in ids
        for cut in range(1, len(piece))
        if piece[:cut] in ids and piece[cut:] in ids
    ]
    pairs.sort(key=lambda pair: (scores[ids["".join(pair)]], *map(len, pair)), reverse=True)
    return [" ".join(pair) for pair in pairs]


def read(name):
    """A vocabulary's keys by their last word. `gguf.GGUFReader` takes ten times as long."""
    file = io.BytesIO((pinned_source() / f"models/ggml-vocab-{name}.gguf").read_bytes())

    def number(code):
        return struct.unpack(code, file.read(struct.calcsize(code)))[0]

    def value(kind):
        if kind == 8:
            return file.read(int.from_bytes(file.read(8), "little")).decode()
        if kind == 9:
            kind = number("<I")
            return [value(kind) for _ in range(number("<Q"))]
        return number("<" + "BbHhIif?..Qqd"[kind])

    file.seek(16)
    return {value(8).rpartition(".")[2]: value(number("<I")) for _ in range(number("<Q"))}

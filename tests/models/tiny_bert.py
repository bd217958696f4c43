"""A tiny random BERT embedder as a sentence-transformers folder. Its words are single letters."""

import json
import string

import numpy as np
from models.tiny_llama import write_safetensors

WIDTH, POSITIONS, MAX_SEQ_LENGTH = 32, 64, 16
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", ",", *string.ascii_lowercase, "##a"]


def write_folder(folder):
    config = {"architectures": ["BertModel"], "vocab_size": len(WORDS), "max_position_embeddings": POSITIONS}
    config |= {"hidden_size": WIDTH, "intermediate_size": WIDTH}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 1}
    options = dict.fromkeys(["clean_text", "handle_chinese_chars", "lowercase"], True)
    tokenizer = {
        "added_tokens": [{"id": index, "content": WORDS[index], "special": True} for index in range(4)],
        "normalizer": {"type": "BertNormalizer", **options},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 2], "sep": ["[SEP]", 3]},
        "model": {
            "type": "WordPiece",
            "unk_token": "[UNK]",
            "continuing_subword_prefix": "##",
            "vocab": {word: index for index, word in enumerate(WORDS)},
        },
    }
    (folder / "1_Pooling").mkdir(parents=True)
    for name, content in {
        "config": config,
        "tokenizer": tokenizer,
        "modules": [{"type": "sentence_transformers.models.Pooling", "path": "1_Pooling"}],
        "1_Pooling/config": {"pooling_mode_mean_tokens": True},
        "sentence_bert_config": {"max_seq_length": MAX_SEQ_LENGTH, "do_lower_case": False},
    }.items():
        (folder / f"{name}.json").write_text(json.dumps(content))

    tables = {"word": len(WORDS), "token_type": 2, "position": POSITIONS}
    shapes = {f"embeddings.{name}_embeddings.weight": (rows, WIDTH) for name, rows in tables.items()}
    modules = ["attention.self.query", "attention.self.key", "attention.self.value", "intermediate.dense"]
    modules += [f"{part}output.{name}" for part in ("attention.", "") for name in ("dense", "LayerNorm")]
    for name in ["embeddings.LayerNorm", *(f"encoder.layer.0.{module}" for module in modules)]:
        shapes |= {f"{name}.weight": (WIDTH,) * (1 if "Norm" in name else 2), f"{name}.bias": (WIDTH,)}
    random = np.random.default_rng(0)
    tensors = {
        name: random.normal("Norm.weight" in name, 0.1, shape).astype(np.float32)
        for name, shape in shapes.items()
    }
    write_safetensors(folder / "model.safetensors", tensors)
    return folder

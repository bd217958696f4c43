"""A tiny seeded model of each family, as a folder that transformers and the converter both read."""

import json
import string

import numpy as np
from models import tiny_bert, tiny_llama

TOKENS = list(range(40, 220, 5))
QUERY = "which cat"
TEXTS = ["the cat sat, and so did a dog", "a 猫", " two  spaces and a line\n"]
PROMPTS = {"query": "query, ", "document": "passage, ", "topic": "on "}

_LLAMA = tiny_llama.CONFIG | {"pad_token_id": None, "bos_token_id": 260, "eos_token_id": 261}
_GEMMA = {key: value for key, value in _LLAMA.items() if key not in ("architectures", "tie_word_embeddings")}
_GEMMA |= {"model_type": "gemma3_text", "num_hidden_layers": 3, "sliding_window": 8}
_GEMMA |= {"query_pre_attn_scalar": 20}
_LINEAR = {"rope_type": "linear", "factor": 4.0}
_BERT = {"vocab_size": 272, "hidden_size": 32, "intermediate_size": 48, "max_position_embeddings": 66}
_BERT |= {"num_hidden_layers": 2, "num_attention_heads": 2, "type_vocab_size": 1, "pad_token_id": 1}
_DISTILBERT = {"vocab_size": 272, "dim": 32, "hidden_dim": 48, "n_layers": 2, "n_heads": 2}
_ONE_LABEL = {"id2label": {"0": "LABEL_0"}}
_SIGLIP = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}


def _config(architecture, model_type, base, **changes):
    return base | {"architectures": [architecture], "model_type": model_type} | changes


DECODERS = {
    "mistral": _config("MistralForCausalLM", "mistral", _LLAMA, sliding_window=None),
    "qwen2": _config("Qwen2ForCausalLM", "qwen2", _LLAMA, head_dim=16, tie_word_embeddings=True),
    "qwen3": _config("Qwen3ForCausalLM", "qwen3", _LLAMA),
    "smollm3": _config("SmolLM3ForCausalLM", "smollm3", _LLAMA, num_hidden_layers=5),
    "gemma3": _config(
        "Gemma3ForCausalLM", "gemma3_text", _GEMMA, sliding_window_pattern=2, rope_local_base_freq=50.0
    ),
    "gemma3 in transformers 5's words": _config(
        "Gemma3ForCausalLM",
        "gemma3_text",
        _GEMMA,
        layer_types=["full_attention", "sliding_attention", "sliding_attention"],
        final_logit_softcapping=3.0,
        rope_parameters={
            "full_attention": _LINEAR | {"rope_theta": 300.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 20.0},
        },
    ),
    "gemma3 with a vision tower": {
        "architectures": ["Gemma3ForConditionalGeneration"],
        "model_type": "gemma3",
        "text_config": _GEMMA | {"num_hidden_layers": 6, "rope_scaling": _LINEAR},
        "vision_config": _SIGLIP | {"image_size": 8, "patch_size": 4},
        "mm_tokens_per_image": 4,
    },
}
EMBEDDERS = {
    "roberta": _config("RobertaModel", "roberta", _BERT),
    "xlm-roberta": _config("XLMRobertaModel", "xlm-roberta", _BERT),
    "distilbert": _config("DistilBertModel", "distilbert", _DISTILBERT, max_position_embeddings=64),
    "qwen3 embedder": _config("Qwen3ForCausalLM", "qwen3", _LLAMA, tie_word_embeddings=True),
}
RERANKERS = {
    "roberta reranker": _config("RobertaForSequenceClassification", "roberta", _BERT | _ONE_LABEL),
    "xlm-roberta reranker": _config("XLMRobertaForSequenceClassification", "xlm-roberta", _BERT | _ONE_LABEL),
}
_POOLING = {"roberta": "mean_tokens", "xlm-roberta": "cls_token", "distilbert": "mean_tokens"}


def write_folder(folder, name, config=None, files=None):
    """Write the model, with changes to config.json and to other JSON `files`."""
    settings = (DECODERS | EMBEDDERS | RERANKERS)[name]
    contents = {
        "config.json": settings | (config or {}),
        "tokenizer.json": _tokenizer(settings["model_type"], name in EMBEDDERS),
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast"},
    }
    contents["tokenizer_config.json"]["pad_token"] = contents["tokenizer.json"]["added_tokens"][1]["content"]
    if name in EMBEDDERS:
        modules = enumerate({"Transformer": "", "Pooling": "1_Pooling"}.items())
        pooling = {"pooling_mode_mean_tokens": False, f"pooling_mode_{_POOLING.get(name, 'lasttoken')}": True}
        contents |= {
            "modules.json": [
                {
                    "idx": index,
                    "name": str(index),
                    "path": path,
                    "type": f"sentence_transformers.models.{kind}",
                }
                for index, (kind, path) in modules
            ],
            "1_Pooling/config.json": {"word_embedding_dimension": settings.get("hidden_size", 32), **pooling},
            "sentence_bert_config.json": {"max_seq_length": 24, "do_lower_case": False},
            "config_sentence_transformers.json": {"prompts": PROMPTS, "default_prompt_name": "topic"},
        }
    for file, content in (contents | (files or {})).items():
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / file).write_text(json.dumps(content, indent=1))

    random = np.random.RandomState(0)  # whose numbers, unlike a Generator's, never change
    tensors = {}
    for key, shape in _shapes(name, settings, contents["config.json"].get("vocab_size")).items():
        is_gain = len(shape) == 1 and key.endswith("weight") and "gemma" not in name
        spread = shape[-1] ** -0.5 if len(shape) > 1 else 0.2
        tensors[key] = random.normal(is_gain, spread, shape).astype(np.float32)
    tiny_llama.write_safetensors(folder / "model.safetensors", tensors)
    return folder


def _shapes(name, config, words):
    if "bert" not in name:
        shapes = _decoder_shapes(name, config.get("text_config", config))
        if "vision" in name:
            shapes = {f"language_model.{key}": shape for key, shape in shapes.items()}
            return shapes | {"vision_tower.vision_model.post_layernorm.bias": (8,)}
        return {key.removeprefix("model." * (name in EMBEDDERS)): shape for key, shape in shapes.items()}

    tables = {"word": words, "position": config["max_position_embeddings"]}
    if name == "distilbert":
        stack, square = "transformer", [f"attention.{part}_lin" for part in ("q", "k", "v", "out")]
        norms, up, down = ["sa_layer_norm", "output_layer_norm"], "ffn.lin1", "ffn.lin2"
    else:
        tables["token_type"] = 1
        stack, square = "encoder", [f"attention.self.{part}" for part in ("query", "key", "value")]
        square.append("attention.output.dense")
        norms, up, down = (
            ["attention.output.LayerNorm", "output.LayerNorm"],
            "intermediate.dense",
            "output.dense",
        )
    layer = dict.fromkeys(square, (32, 32)) | dict.fromkeys(norms, (32,)) | {up: (48, 32), down: (32, 48)}
    modules = {f"{stack}.layer.{index}.{key}": shape for index in range(2) for key, shape in layer.items()}
    modules["embeddings.LayerNorm"] = (32,)
    shapes = {f"embeddings.{key}_embeddings.weight": (rows, 32) for key, rows in tables.items()}
    shapes |= _with_biases(modules)
    if name in EMBEDDERS:
        return shapes
    head = _with_biases({"classifier.dense": (32, 32), "classifier.out_proj": (1, 32)})
    return {f"roberta.{key}": shape for key, shape in shapes.items()} | head


def _with_biases(modules):
    weights = {f"{key}.weight": shape for key, shape in modules.items()}
    return weights | {f"{key}.bias": shape[:1] for key, shape in modules.items()}


def _decoder_shapes(name, config):
    head = config["head_dim"]
    norms = ["input_layernorm", "post_attention_layernorm"]
    norms += ["pre_feedforward_layernorm", "post_feedforward_layernorm"] * ("gemma" in name)
    layer = {f"{norm}.weight": (64,) for norm in norms}
    for part, rows in {"q": 4 * head, "k": 2 * head, "v": 2 * head}.items():
        layer[f"self_attn.{part}_proj.weight"] = rows, 64
        if name == "qwen2":
            layer[f"self_attn.{part}_proj.bias"] = (rows,)
        elif name not in ("mistral", "smollm3") and part != "v":
            layer[f"self_attn.{part}_norm.weight"] = (head,)
    layer |= {"self_attn.o_proj.weight": (64, 4 * head), "mlp.down_proj.weight": (64, 96)}
    layer |= {"mlp.gate_proj.weight": (96, 64), "mlp.up_proj.weight": (96, 64)}
    shapes = {"model.embed_tokens.weight": (272, 64), "model.norm.weight": (64,)}
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{key}": shape for key, shape in layer.items()}
    return shapes if config.get("tie_word_embeddings", True) else shapes | {"lm_head.weight": (272, 64)}


def added_token(index, content, special=True):
    plain = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return {"id": index, "content": content, "special": special, **plain}


def template(single, pair, ids):
    def items(layout):
        kinds = (("Sequence" if word in "AB" else "SpecialToken", word) for word in layout.split())
        return [{kind: {"id": word, "type_id": 0}} for kind, word in kinds]

    specials = {text: {"id": text, "ids": [index], "tokens": [text]} for text, index in ids.items()}
    return {
        "type": "TemplateProcessing",
        "single": items(single),
        "pair": items(pair),
        "special_tokens": specials,
    }


def _tokenizer(model_type, embeds):
    if model_type == "distilbert":
        specials = [added_token(index, text) for index, text in enumerate(tiny_bert.WORDS[:4])]
        words = [*tiny_bert.WORDS[:-1], *(f"##{letter}" for letter in string.ascii_lowercase)]
        model = {"type": "WordPiece", "unk_token": "[UNK]", "continuing_subword_prefix": "##"}
        options = dict.fromkeys(["clean_text", "handle_chinese_chars", "lowercase"], True)
        return {
            "added_tokens": specials,
            "normalizer": {"type": "BertNormalizer", **options},
            "pre_tokenizer": {"type": "BertPreTokenizer"},
            "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 2], "sep": ["[SEP]", 3]},
            "model": model | {"max_input_chars_per_word": 100, "vocab": {w: i for i, w in enumerate(words)}},
        }
    if model_type == "xlm-roberta":
        pieces = ["<s>", "<pad>", "</s>", "<unk>", *"▁,", *string.ascii_lowercase, "▁a", "at", "▁the"]
        metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}
        return {
            "added_tokens": [added_token(index, text) for index, text in enumerate(pieces[:4])],
            "normalizer": None,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, metaspace]},
            "post_processor": template("<s> A </s>", "<s> A </s> </s> B </s>", {"<s>": 0, "</s>": 2}),
            "model": {"type": "Unigram", "unk_id": 3, "vocab": [[piece, -1.0] for piece in pieces]},
        }
    tokenizer = tiny_llama.tokenizer()
    if model_type == "roberta":
        frame = {"cls": ["<start>", tiny_llama.START], "sep": ["<end>", tiny_llama.END]}
        options = {"trim_offsets": True, "add_prefix_space": False}
        tokenizer["post_processor"] = {"type": "RobertaProcessing", **frame, **options}
    elif embeds:
        tokenizer["post_processor"] = template("A <end>", "A B <end>", {"<end>": tiny_llama.END})
    return tokenizer

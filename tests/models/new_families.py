"""Tiny seeded models that only llama.cpp's converters take, saved by transformers, and PEFT adapters.

In the tests folder, `python -m models.new_families FOLDER` writes the models. With `record` after it, which
needs `pip install peft`, it also writes what transformers predicts to data/new-family-results.json.
"""

import json
import shutil
import sys
import zlib
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from models import families, tiny_llama, vocabularies

RESULTS = Path(__file__).parents[1] / "data/new-family-results.json"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PYTHIA = "EleutherAI/pythia-70m"
TOKENS = families.TOKENS
TEXTS = ["A cat sat on the mat.", "Berlin has 3.7 million people."]
ADAPTERS = {"adapter": {}, "rank-stabilized adapter": {"use_rslora": True}}

_TEXT = {"vocab_size": 49152, "hidden_size": 64, "intermediate_size": 96, "max_position_embeddings": 256}
_TEXT |= {"num_hidden_layers": 4, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
_QWEN = _TEXT | {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "mtp_num_hidden_layers": 1}
_QWEN |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
_QWEN["rope_parameters"] = {"rope_type": "default", "rope_theta": 1000.0, "partial_rotary_factor": 0.5}
_QWEN["rope_parameters"] |= {"mrope_section": [3, 3, 2], "mrope_interleaved": True}
_EYES = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
_SEEING = {"text_config": _QWEN | {"vocab_size": 151936}, "vision_config": _EYES, "tie_word_embeddings": True}
_GEMMA = _TEXT | {"vocab_size": 272, "vocab_size_per_layer_input": 272, "hidden_size_per_layer_input": 32}
_GEMMA |= {"layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 8}
_GEMMA |= {"global_head_dim": 64, "num_kv_shared_layers": 2, "final_logit_softcapping": 30.0}
_EXPERTS = {"num_hidden_layers": 2, "num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 8}
_BERT = {key: _TEXT[key] for key in _TEXT if "head_dim" not in key and "key_value" not in key}
_BERT |= {"vocab_size": 50265, "local_attention": 8, "layer_norm_eps": 1e-5, "pad_token_id": 1}
_BERT |= {"bos_token_id": 0, "cls_token_id": 0, "eos_token_id": 2, "sep_token_id": 2}
MODELS = {
    "qwen3.5": ("Qwen3_5ForConditionalGeneration", _SEEING),
    "qwen3.5 without its head": ("Qwen3_5ForCausalLM", _QWEN),
    "gemma 4": ("Gemma4ForCausalLM", _GEMMA),
    "gpt-oss": ("GptOssForCausalLM", _TEXT | _EXPERTS | {"max_position_embeddings": 131072}),
    "modernbert": ("ModernBertModel", _BERT),
}


def seeded(name, shape, mean=0):
    random = np.random.RandomState(zlib.crc32(name.encode()))  # whose numbers never change
    return random.normal(mean, shape[-1] ** -0.5 if len(shape) > 1 else 0.2, shape).astype(np.float32)


def write_adapter(folder, base=SMOL, width=576, shared=192, layers=30, more=None, **settings):
    """For a Llama's queries, keys and values, in PEFT's layout."""
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": str(base)}
    config |= {"r": 4, "lora_alpha": 2, "target_modules": ["q_proj", "k_proj", "v_proj"]}
    shapes = {}
    for layer in range(layers):
        for module, rows in {
            "q_proj": 128 if width == 64 else width,
            "k_proj": shared,
            "v_proj": shared,
        }.items():
            name = f"base_model.model.model.layers.{layer}.self_attn.{module}"
            shapes |= {f"{name}.lora_A.weight": (4, width), f"{name}.lora_B.weight": (rows, 4)}
    tensors = {name: seeded(name, shape) / 2 for name, shape in (shapes | (more or {})).items()}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(config | settings))
    tiny_llama.write_safetensors(folder / "adapter_model.safetensors", tensors)
    return folder


def _write_model(folder, name):
    import torch
    import transformers
    from safetensors.torch import load_file, save_file

    architecture, settings = MODELS[name]
    kind = getattr(transformers, architecture)
    model = kind(kind.config_class(**settings, attn_implementation="eager")).eval()
    for key, values in model.named_parameters():
        is_gain = values.ndim == 1 and key.endswith("weight") and bool((values == 1).all())
        values.data = torch.from_numpy(seeded(key, values.shape, is_gain))
    model.save_pretrained(folder)
    _write_tokenizer(folder, name)
    tensors = load_file(folder / "model.safetensors")
    if name == "qwen3.5":
        tensors |= {key: torch.from_numpy(values) for key, values in draft_head(tensors).items()}
        sizes = {"size": {"shortest_edge": 1024, "longest_edge": 4096}, "patch_size": 16, "merge_size": 2}
        _write_json(folder, "preprocessor_config", sizes | {"image_mean": [0.5] * 3, "image_std": [0.5] * 3})
    if name == "gpt-oss":
        _pack_experts(folder, model, tensors)
    if name == "modernbert":
        kinds = [{"type": "sentence_transformers.models.Pooling", "path": "1_Pooling"}]
        _write_json(folder, "modules", kinds)
        _write_json(folder, "1_Pooling/config", {"pooling_mode_mean_tokens": True})
        _write_json(folder, "config_sentence_transformers", {"prompts": {"query": "Query: "}})
    save_file({key: values.clone() for key, values in tensors.items()}, folder / "model.safetensors")
    return model


def _write_json(folder, name, content):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / f"{name}.json").write_text(json.dumps(content))


def _write_tokenizer(folder, name):
    """llama.cpp takes only the byte-level tokenizers that it knows, so those are real ones."""
    if name == "gemma 4":
        pieces = ["<pad>", "<eos>", "<bos>", "<unk>", *(f"<0x{byte:02X}>" for byte in range(256))]
        pieces += [*"▁abcdefghij", "▁a"]
        model = {"type": "BPE", "byte_fallback": True, "unk_token": "<unk>", "merges": [["▁", "a"]]}
        tokenizer = {
            "added_tokens": [families.added_token(index, text) for index, text in enumerate(pieces[:4])],
            "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
            "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}]},
            "model": model | {"vocab": {text: index for index, text in enumerate(pieces)}},
        }
        roles = {"bos_token": "<bos>", "eos_token": "<eos>"}
    elif name == "qwen3.5":  # for which transformers insists on Qwen's pattern
        vocabulary = vocabularies.read("qwen35")
        vocabulary["tokens"][151652:151654] = "<|vision_start|>", "<|vision_end|>"
        tokenizer, roles = vocabularies.tokenizer("qwen", vocabulary), {"eos_token": "<|im_end|>"}
    else:
        source = "FacebookAI/roberta-base" if name == "modernbert" else SMOL
        tokenizer = json.loads(Path(hf_hub_download(source, "tokenizer.json")).read_bytes())
        roles = (
            {"bos_token": "<s>", "eos_token": "</s>"} if name == "modernbert" else {"eos_token": "<|im_end|>"}
        )
    _write_json(folder, "tokenizer", tokenizer)
    _write_json(folder, "tokenizer_config", {"tokenizer_class": "PreTrainedTokenizerFast", **roles})


def draft_head(tensors):
    """transformers has none, so it is shaped after the last layer."""
    last = {key.partition(".layers.3.")[2]: values for key, values in tensors.items() if ".layers.3." in key}
    shapes = {f"layers.0.{key}": values.shape for key, values in last.items()} | {"fc.weight": (64, 128)}
    shapes |= {f"{key}.weight": (64,) for key in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
    return {f"mtp.{key}": seeded(key, shape) for key, shape in shapes.items()}


def _pack_experts(folder, model, tensors):
    """As OpenAI publishes them: two four-bit numbers in a byte, and a power of two for each 32."""
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    for key in [key for key in tensors if key.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, columns, rows = tensors.pop(key).shape
        random, shape = np.random.RandomState(zlib.crc32(key.encode())), (experts, rows, columns // 32)
        blocks = tensors[f"{key}_blocks"] = torch.from_numpy(random.randint(0, 256, (*shape, 16), np.uint8))
        scales = tensors[f"{key}_scales"] = torch.from_numpy(random.randint(121, 123, shape, np.uint8))
        model.get_parameter(key).data = convert_moe_packed_tensors(blocks, scales).float()
    config = json.loads((folder / "config.json").read_bytes())
    _write_json(folder, "config", config | {"quantization_config": {"quant_method": "mxfp4"}})


def _write_old_layouts(folder):
    """A Llama in two shards of pickles, and a trained reranker with only vocab.txt."""
    import torch

    llama, tensors = tiny_llama.write_folder(folder / "pickled"), tiny_llama.weights()
    (llama / "model.safetensors").unlink()
    places = {name: f"pytorch_model-0000{1 + index % 2}-of-00002.bin" for index, name in enumerate(tensors)}
    for shard in set(places.values()):
        torch.save(
            {key: torch.from_numpy(tensors[key]) for key in tensors if places[key] == shard}, llama / shard
        )
    _write_json(llama, "pytorch_model.bin.index", {"weight_map": places})
    (folder / "vocab.txt alone").mkdir()
    for name in "config.json", "model.safetensors", "tokenizer_config.json", "vocab.txt":
        shutil.copyfile(
            hf_hub_download("cross-encoder/ms-marco-MiniLM-L6-v2", name), folder / "vocab.txt alone" / name
        )


def _record(folder, models):
    import peft
    import torch
    import transformers
    from models.record_transformers import likeliest, rounded

    results = {"source": f"transformers {transformers.__version__}, peft {peft.__version__}, float32, CPU"}
    models[PYTHIA] = transformers.AutoModelForCausalLM.from_pretrained(PYTHIA, dtype=torch.float32)
    for name, settings in ADAPTERS.items():
        base = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
        models[name] = peft.PeftModel.from_pretrained(base, write_adapter(folder / name, **settings))
    with torch.no_grad():
        embedder, tokenizer = (
            models.pop("modernbert"),
            transformers.AutoTokenizer.from_pretrained(folder / "modernbert"),
        )
        states = (
            embedder(**tokenizer(f"Query: {text}", return_tensors="pt"))[0][0].mean(0) for text in TEXTS
        )
        results["modernbert"] = [rounded(state / state.norm()) for state in states]
        for name, model in models.items():
            results[name] = likeliest(model(torch.tensor([TOKENS])).logits[0].log_softmax(-1).numpy())
    lines = [f" {json.dumps(key)}: {json.dumps(value)}" for key, value in results.items()]
    RESULTS.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    root = Path(sys.argv[1])
    written = {name: _write_model(root / name, name) for name in MODELS}
    _write_old_layouts(root)
    if sys.argv[2:] == ["record"]:
        _record(root, written)

"""A tiny random Llama as a Hugging Face folder, and its forward pass in NumPy as transformers defines it."""

import json

import numpy as np

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 272,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1000.0,
    "tie_word_embeddings": False,
}
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
MERGES = [["1", "2"], ["12", "3"], ["123", "4"]]
# A byte's token is its value; these follow.
T12, T123, T1234, AB, START, END, HALT, TOOL = range(256, 264)


def tokenizer():
    visible = [byte for byte in range(256) if 33 <= byte <= 126 or (byte >= 161 and byte != 173)]
    hidden = [byte for byte in range(256) if byte not in visible]
    letters = [chr(byte if byte in visible else 256 + hidden.index(byte)) for byte in range(256)]
    # No merge leads to "ab", so only a tokenizer that ignores merges finds it.
    vocabulary = {text: index for index, text in enumerate([*letters, "12", "123", "1234", "ab"])}
    plain = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    added = {START: "<start>", END: "<end>", HALT: "<halt>", TOOL: "<tool>"}
    return {
        "added_tokens": [
            {"id": index, "content": text, "special": index != TOOL, **plain} for index, text in added.items()
        ],
        "normalizer": None,
        "pre_tokenizer": BYTE_LEVEL,
        "post_processor": None,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": MERGES},
    }


def weights(seed=0, biases=False):
    """Float32 tensors whose values bfloat16 holds exactly."""
    width, hidden, vocabulary = 64, 96, CONFIG["vocab_size"]
    shapes = {
        "model.embed_tokens": (vocabulary, width),
        "model.norm": (width,),
        "lm_head": (vocabulary, width),
    }
    for layer in range(2):
        for name, shape in {
            "input_layernorm": (width,),
            "post_attention_layernorm": (width,),
            "self_attn.q_proj": (128, width),
            "self_attn.k_proj": (64, width),
            "self_attn.v_proj": (64, width),
            "self_attn.o_proj": (width, 128),
            "mlp.gate_proj": (hidden, width),
            "mlp.up_proj": (hidden, width),
            "mlp.down_proj": (width, hidden),
        }.items():
            shapes[f"model.layers.{layer}.{name}"] = shape
    random = np.random.default_rng(seed)
    tensors = {}
    for name, shape in shapes.items():
        tensors[f"{name}.weight"] = random.normal(len(shape) == 1, shape[-1] ** -0.5, shape)
        if biases and name.endswith("_proj"):
            tensors[f"{name}.bias"] = random.normal(0, 0.3, shape[0])
    bits = {name: values.astype(np.float32).view(np.uint32) for name, values in tensors.items()}
    return {name: (values >> 16 << 16).view(np.float32) for name, values in bits.items()}


def write_safetensors(path, tensors, dtype="F32"):
    header, data = {}, b""
    for name, values in tensors.items():
        stored = values.view("<u2")[..., 1::2] if dtype == "BF16" else values
        header[name] = {
            "dtype": dtype,
            "shape": values.shape,
            "data_offsets": [len(data), len(data) + stored.nbytes],
        }
        data += stored.tobytes()
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def write_folder(
    folder, config=None, tokenizer_changes=None, tensors=None, dtype="F32", shards=1, files=None
):
    """Write the model, with changes to config.json and tokenizer.json, and further JSON `files`."""
    folder.mkdir(exist_ok=True)
    tensors = tensors or weights()
    contents = {
        "config.json": CONFIG | (config or {}),
        "tokenizer.json": tokenizer() | (tokenizer_changes or {}),
        "tokenizer_config.json": {"bos_token": "<start>", "eos_token": {"content": "<end>"}},
    }
    places = dict.fromkeys(tensors, "model.safetensors")
    if shards > 1:
        places = {
            name: f"model-{i % shards + 1:05}-of-{shards:05}.safetensors" for i, name in enumerate(tensors)
        }
        contents["model.safetensors.index.json"] = {"weight_map": places}
    for shard in set(places.values()):
        write_safetensors(
            folder / shard, {name: tensors[name] for name in tensors if places[name] == shard}, dtype
        )
    for name, content in (contents | (files or {})).items():
        (folder / name).write_text(json.dumps(content, indent=1))
    return folder


def frequencies(scaling=None):
    plain = CONFIG["rope_theta"] ** -(np.arange(16) / 16)
    if scaling is None:
        return plain
    slowed = plain / scaling["factor"]
    if "low_freq_factor" not in scaling:
        return slowed
    low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
    wavelengths = 2 * np.pi / plain
    share = np.clip((scaling["original_max_position_embeddings"] / wavelengths - low) / (high - low), 0, 1)
    return share * plain + (1 - share) * slowed


def forward(tensors, tokens, scaling=None):
    """One row of logits per token."""
    count = len(tokens)
    angles = np.outer(np.arange(count), frequencies(scaling))

    def linear(x, name):
        return x @ tensors[f"{name}.weight"].T + tensors.get(f"{name}.bias", 0)

    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * tensors[f"{name}.weight"]

    def heads(x):
        split = x.reshape(count, -1, 32).swapaxes(0, 1)
        return np.repeat(split, 4 // len(split), axis=0)

    def rotate(x):
        turned = (x[..., :16] + 1j * x[..., 16:]) * np.exp(1j * angles)
        return np.concatenate([turned.real, turned.imag], axis=-1)

    x = tensors["model.embed_tokens.weight"][tokens].astype(np.float64)
    for layer in ("model.layers.0", "model.layers.1"):
        h = norm(x, f"{layer}.input_layernorm")
        q, k, v = (heads(linear(h, f"{layer}.self_attn.{part}_proj")) for part in "qkv")
        attention = np.tril(np.exp(rotate(q) @ rotate(k).swapaxes(1, 2) / np.sqrt(32)))
        mixed = attention / attention.sum(-1, keepdims=True) @ v
        x = x + linear(mixed.swapaxes(0, 1).reshape(count, -1), f"{layer}.self_attn.o_proj")
        h = norm(x, f"{layer}.post_attention_layernorm")
        gate = linear(h, f"{layer}.mlp.gate_proj")
        x = x + linear(
            gate / (1 + np.exp(-gate)) * linear(h, f"{layer}.mlp.up_proj"), f"{layer}.mlp.down_proj"
        )
    return linear(norm(x, "model.norm"), "lm_head" if "lm_head.weight" in tensors else "model.embed_tokens")

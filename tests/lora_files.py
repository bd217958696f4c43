"""Seeded random LoRA adapters, written for any GGUF model."""

import gguf
import numpy as np

RANK = 4
ADAPTED = ("attn_q.weight", "attn_v.weight", "ffn_down.weight")


def lora_tensors(model_path, seed=0):
    """For each adapted weight of the model, the `(a, b)` whose product `b @ a` is added to it at scale 1."""
    random = np.random.default_rng(seed)
    pairs = {}
    for tensor in gguf.GGUFReader(model_path).tensors:
        if tensor.name.endswith(ADAPTED):
            inputs, outputs = map(int, tensor.shape)
            pairs[tensor.name] = (
                random.normal(0, inputs**-0.5, (RANK, inputs)).astype(np.float32),
                random.normal(0, 0.2, (outputs, RANK)).astype(np.float32),
            )
    return pairs


def write_lora(path, model_path, seed=0, invocation=()):
    """Write an adapter that visibly changes the model's logits. Returns `path`."""
    architecture = gguf.GGUFReader(model_path).get_field("general.architecture").contents()
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, RANK)
    if invocation:
        kinds = gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.UINT32
        writer.add_key_value("adapter.alora.invocation_tokens", invocation, *kinds)
    for name, (a, b) in lora_tensors(model_path, seed).items():
        writer.add_tensor(f"{name}.lora_a", a)
        writer.add_tensor(f"{name}.lora_b", b)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path

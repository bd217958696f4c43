"""BERT: sentence embedders, and rerankers with a classification head."""

import re
from collections.abc import Iterator

from gguf import GGUFWriter, PoolingType

from llamaaddon._core import arguments, devices
from llamaaddon._host.backends import built_for_gpus
from llamaaddon.models import text_length
from llamaaddon.models.conversion.folder import Folder, Json
from llamaaddon.models.conversion.refusal import Unsupported, require
from llamaaddon.models.conversion.tensors import Tensor, Weights
from llamaaddon.models.conversion.vocabulary import add_word_piece

_POOLING = {
    "mean": PoolingType.MEAN,
    "mean_tokens": PoolingType.MEAN,
    "cls": PoolingType.CLS,
    "cls_token": PoolingType.CLS,
    "lasttoken": PoolingType.LAST,
}


def default_type(folder: Folder) -> str:
    """Eight bits are twice as fast, but close enough only for a trained embedder, and only on our kernels."""
    has_kernels = arguments.kernels(None) != "llama.cpp"
    is_embedder = bool(folder.json("modules.json", [])) and not _labels(folder.config)
    return "q8_0_l" if is_embedder and has_kernels and not built_for_gpus(devices.statuses()) else "f16"


def metadata(folder: Folder) -> GGUFWriter:
    config = folder.config
    require("the activation", config.get("hidden_act", "gelu"), "gelu", "gelu_new", "gelu_pytorch_tanh")
    require("the position embedding", config.get("position_embedding_type", "absolute"), "absolute")
    require("is_decoder", config.get("is_decoder", False), False)

    writer = GGUFWriter(None, "bert")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_layer_norm_eps(config.get("layer_norm_eps", 1e-12))
    writer.add_causal_attention(False)
    writer.add_token_type_count(config.get("type_vocab_size", 2))
    if labels := _labels(config):
        writer.add_pooling_type(PoolingType.RANK)
        writer.add_classifier_output_labels(labels)
    else:
        writer.add_pooling_type(_pooling(folder))
    if length := text_length.in_settings(lambda name: folder.json(name, {})):
        writer.add_uint32(text_length.KEY, length)
    add_word_piece(writer, folder)
    return writer


def tensors(folder: Folder, weights: Weights) -> Iterator[tuple[str, Tensor]]:
    config = folder.config
    width, hidden = config["hidden_size"], config["intermediate_size"]
    weights.rename(_modern_name)
    weights.drop("embeddings.position_ids", "embeddings.token_type_ids", "cls.*")

    def table(name: str, rows: int) -> Tensor:
        return weights.take(f"embeddings.{name}_embeddings.weight", rows, width)

    def module(name: str, source: str, *shape: int) -> Iterator[tuple[str, Tensor]]:
        yield f"{name}.weight", weights.take(f"{source}.weight", *shape)
        yield f"{name}.bias", weights.take(f"{source}.bias", shape[0])

    yield "token_embd.weight", table("word", config["vocab_size"])
    yield "token_types.weight", table("token_type", config.get("type_vocab_size", 2)).as_f32()
    yield "position_embd.weight", table("position", config["max_position_embeddings"]).as_f32()
    yield from module("token_embd_norm", "embeddings.LayerNorm", width)
    for layer in range(config["num_hidden_layers"]):
        block, source = f"blk.{layer}", f"encoder.layer.{layer}"
        yield from module(f"{block}.attn_q", f"{source}.attention.self.query", width, width)
        yield from module(f"{block}.attn_k", f"{source}.attention.self.key", width, width)
        yield from module(f"{block}.attn_v", f"{source}.attention.self.value", width, width)
        yield from module(f"{block}.attn_output", f"{source}.attention.output.dense", width, width)
        yield from module(f"{block}.attn_output_norm", f"{source}.attention.output.LayerNorm", width)
        yield from module(f"{block}.ffn_up", f"{source}.intermediate.dense", hidden, width)
        yield from module(f"{block}.ffn_down", f"{source}.output.dense", width, hidden)
        yield from module(f"{block}.layer_output_norm", f"{source}.output.LayerNorm", width)

    if labels := _labels(config):
        # llama.cpp's head is dense, tanh, dense: BERT's pooler followed by its classifier.
        yield from module("cls", "pooler.dense", width, width)
        yield from module("cls.output", "classifier", len(labels), width)
    else:
        weights.drop("pooler.*")


def _modern_name(name: str) -> str:
    return re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", name.removeprefix("bert.")))


def _labels(config: Json) -> list[str]:
    """The classifier's outputs, in order. An embedder has none."""
    if config["architectures"][0] != "BertForSequenceClassification":
        return []
    if names := config.get("id2label"):
        return [str(names[str(index)]) for index in range(len(names))]
    return [f"LABEL_{index}" for index in range(config.get("num_labels", 2))]


def _pooling(folder: Folder) -> PoolingType:
    """The pooling that sentence-transformers would use, which is the mean if the folder does not say."""
    pooling = PoolingType.MEAN
    for module in folder.json("modules.json", []):
        kind = module["type"].rpartition(".")[2]
        require("the sentence-transformers module", kind, "Transformer", "Pooling", "Normalize")
        if kind == "Pooling":
            settings = folder.json(f"{module['path']}/config.json")
            flags = [key for key, chosen in settings.items() if key.startswith("pooling_mode_") and chosen]
            modes = settings.get("pooling_mode") or [flag.removeprefix("pooling_mode_") for flag in flags]
            mode = modes if isinstance(modes, str) else " + ".join(modes)
            if mode not in _POOLING:
                raise Unsupported(f"the pooling {mode!r}")
            pooling = _POOLING[mode]
    return pooling

"""What BERT and its descendants share: embedders, and rerankers with a classification head."""

import re

from gguf import MODEL_ARCH, GGUFWriter, PoolingType

from llamaaddon.models.conversion.embedder import add_embedder_settings, add_text_length, pooling_settings
from llamaaddon.models.conversion.folder import Folder, Json
from llamaaddon.models.conversion.modules import Named, Shapes, take_modules
from llamaaddon.models.conversion.refusal import require
from llamaaddon.models.conversion.tensors import Weights
from llamaaddon.models.conversion.vocabulary import add_tokenizer, tokenizer_kind
from llamaaddon.models.conversion.vocabulary.pipeline import framing, pair_layout


def metadata(folder: Folder, config: Json, first_position: int = 0) -> GGUFWriter:
    """`config` is the folder's, in BERT's words. A text starts at row `first_position` of its table."""
    require("the activation", config.get("hidden_act", "gelu"), "gelu", "gelu_new", "gelu_pytorch_tanh")
    require("the position embedding", config.get("position_embedding_type", "absolute"), "absolute")
    require("is_decoder", config.get("is_decoder", False), False)
    if config["hidden_size"] % config["num_attention_heads"]:
        raise ValueError("its width is not a multiple of its number of heads")

    writer = GGUFWriter(None, "bert")
    writer.add_context_length(config["max_position_embeddings"] - first_position)
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_layer_norm_eps(config.get("layer_norm_eps", 1e-12))
    writer.add_causal_attention(False)
    writer.add_token_type_count(_segments(folder, config))
    if names := labels(config):
        require("a classifier with the pooling", pooling_settings(folder), None)
        prompt = folder.json("config_sentence_transformers.json", {}).get("default_prompt_name")
        require("a classifier with the default_prompt_name", prompt, None)
        writer.add_pooling_type(PoolingType.RANK)
        writer.add_classifier_output_labels(names)
        add_text_length(writer, folder)
    else:
        add_embedder_settings(writer, folder)
    add_tokenizer(writer, folder, config["vocab_size"], "WordPiece", "Unigram", "byte-level BPE")
    if names and not _has_word_pieces(folder):
        require("the layout of a pair", pair_layout(folder.tokenizer), "cls A sep sep B sep")
        writer.add_sep_token_id(framing(folder.tokenizer)[1] or 0)
        writer.add_add_sep_token(True)
    return writer


def tensors(
    folder: Folder, weights: Weights, config: Json, first_position: int = 0, layer: Shapes | None = None
) -> Named:
    """`layer` gives a layer's modules, where their names are not BERT's. The head has RoBERTa's names."""
    width, positions = config["hidden_size"], config["max_position_embeddings"]
    weights.rename(lambda name: re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", name)))
    weights.drop("embeddings.position_ids", "embeddings.token_type_ids")

    def rows(name: str, count: int, start: int, stop: int) -> Named:
        for key, table in take_modules(weights, MODEL_ARCH.BERT, {f"embeddings.{name}": (count, width)}):
            yield key, table.map(lambda values: values[start:stop], (stop - start, width)).as_f32()

    words = {"embeddings.word_embeddings": (config["vocab_size"], width)}
    yield from take_modules(weights, MODEL_ARCH.BERT, words)
    if types := config.get("type_vocab_size", 2):
        yield from rows("token_type_embeddings", types, 0, _segments(folder, config))
    yield from rows("position_embeddings", positions, first_position, positions)
    yield from take_modules(weights, MODEL_ARCH.BERT, {"embeddings.LayerNorm": (width,)}, biased=True)
    layers = config["num_hidden_layers"]
    yield from take_modules(weights, MODEL_ARCH.BERT, layer or _layer(config), layers, biased=True)
    if names := labels(config):
        head = {"classifier.dense": (width, width), "classifier.out_proj": (len(names), width)}
        yield from take_modules(weights, MODEL_ARCH.BERT, head, biased=True)
    weights.drop("pooler.*")


def labels(config: Json) -> list[str]:
    """The classifier's outputs, in order. An embedder has none."""
    if not config["architectures"][0].endswith("ForSequenceClassification"):
        return []
    if names := config.get("id2label"):
        return [str(names[str(index)]) for index in range(len(names))]
    return [f"LABEL_{index}" for index in range(config.get("num_labels", 2))]


def _layer(config: Json) -> Shapes:
    width, hidden = config["hidden_size"], config["intermediate_size"]
    modules = {
        "attention.self.query": (width, width),
        "attention.self.key": (width, width),
        "attention.self.value": (width, width),
        "attention.output.dense": (width, width),
        "attention.output.LayerNorm": (width,),
        "intermediate.dense": (hidden, width),
        "output.dense": (width, hidden),
        "output.LayerNorm": (width,),
    }
    return {f"encoder.layer.{{}}.{name}": shape for name, shape in modules.items()}


def _segments(folder: Folder, config: Json) -> int:
    """How many are kept. `rank` uses a second if there is one, and only WordPiece's pairs have it."""
    return int(config.get("type_vocab_size", 2) or 1) if _has_word_pieces(folder) else 1


def _has_word_pieces(folder: Folder) -> bool:
    return tokenizer_kind(folder.tokenizer) == "WordPiece"

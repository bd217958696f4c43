"""GPT-2 and DistilGPT2."""

from gguf import MODEL_ARCH, GGUFWriter

from llamaaddon.models.conversion.embedder import pooling_settings
from llamaaddon.models.conversion.folder import Folder
from llamaaddon.models.conversion.generation import add_generation_settings
from llamaaddon.models.conversion.modules import Named, take_modules
from llamaaddon.models.conversion.refusal import require
from llamaaddon.models.conversion.tensors import Weights
from llamaaddon.models.conversion.vocabulary import add_tokenizer


def default_type(folder: Folder) -> str:
    """Eight bits move its log-probabilities by up to 0.6."""
    return "f16"


def metadata(folder: Folder) -> GGUFWriter:
    config = folder.config
    require("the activation", config.get("activation_function", "gelu_new"), "gelu_new", "gelu_pytorch_tanh")
    require("scale_attn_weights", config.get("scale_attn_weights", True), True)
    for option in ("scale_attn_by_inverse_layer_idx", "add_cross_attention"):
        require(option, config.get(option, False), False)
    require("GPT-2 with the pooling", pooling_settings(folder), None)
    if config["n_embd"] % config["n_head"]:
        raise ValueError("n_embd is not a multiple of n_head")

    writer = GGUFWriter(None, "gpt2")
    writer.add_context_length(config["n_positions"])
    writer.add_embedding_length(config["n_embd"])
    writer.add_feed_forward_length(config.get("n_inner", 4 * config["n_embd"]))
    writer.add_block_count(config["n_layer"])
    writer.add_head_count(config["n_head"])
    writer.add_layer_norm_eps(config.get("layer_norm_epsilon", 1e-5))
    add_tokenizer(writer, folder, config["vocab_size"], "byte-level BPE", "SentencePiece BPE")
    add_generation_settings(writer, folder)
    return writer


def tensors(folder: Folder, weights: Weights) -> Named:
    config = folder.config
    width, hidden = config["n_embd"], config.get("n_inner", 4 * config["n_embd"])
    weights.rename(
        lambda name: name if name.startswith(("transformer.", "lm_head.")) else f"transformer.{name}"
    )
    weights.drop("*.attn.bias", "*.attn.masked_bias")  # the causal mask
    weights.transpose("*.c_*.weight")  # a Conv1D is a Linear, stored the other way round

    tables = {"transformer.wte": (config["vocab_size"], width)}
    if config.get("tie_word_embeddings", True):
        weights.drop("lm_head.weight")
    else:
        tables["lm_head"] = config["vocab_size"], width
    yield from take_modules(weights, MODEL_ARCH.GPT2, tables)
    for name, table in take_modules(
        weights, MODEL_ARCH.GPT2, {"transformer.wpe": (config["n_positions"], width)}
    ):
        yield name, table.as_f32()
    yield from take_modules(weights, MODEL_ARCH.GPT2, {"transformer.ln_f": (width,)}, biased=True)
    modules = {
        "ln_1": (width,),
        "attn.c_attn": (3 * width, width),
        "attn.c_proj": (width, width),
        "ln_2": (width,),
        "mlp.c_fc": (hidden, width),
        "mlp.c_proj": (width, hidden),
    }
    layer = {f"transformer.h.{{}}.{name}": shape for name, shape in modules.items()}
    yield from take_modules(weights, MODEL_ARCH.GPT2, layer, config["n_layer"], biased=True)

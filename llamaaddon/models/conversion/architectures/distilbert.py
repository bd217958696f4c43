"""DistilBERT: BERT under other names, with no segments."""

from gguf import GGUFWriter

from llamaaddon.models.conversion import encoder
from llamaaddon.models.conversion.folder import Folder, Json
from llamaaddon.models.conversion.modules import Named
from llamaaddon.models.conversion.tensors import Weights


def default_type(folder: Folder) -> str:
    return "f16"


def metadata(folder: Folder) -> GGUFWriter:
    return encoder.metadata(folder, _as_bert(folder.config))


def tensors(folder: Folder, weights: Weights) -> Named:
    width, hidden = folder.config["dim"], folder.config["hidden_dim"]
    weights.rename(lambda name: name.removeprefix("distilbert."))
    weights.drop("vocab_transform.*", "vocab_layer_norm.*", "vocab_projector.*")
    modules = {
        **{f"attention.{part}_lin": (width, width) for part in ("q", "k", "v", "out")},
        "sa_layer_norm": (width,),
        "ffn.lin1": (hidden, width),
        "ffn.lin2": (width, hidden),
        "output_layer_norm": (width,),
    }
    layer = {f"transformer.layer.{{}}.{name}": shape for name, shape in modules.items()}
    return encoder.tensors(folder, weights, _as_bert(folder.config), layer=layer)


def _as_bert(config: Json) -> Json:
    return config | {
        "hidden_size": config["dim"],
        "intermediate_size": config["hidden_dim"],
        "num_hidden_layers": config["n_layers"],
        "num_attention_heads": config["n_heads"],
        "hidden_act": config.get("activation", "gelu"),
        "layer_norm_eps": 1e-12,
        "type_vocab_size": 0,
    }

"""RoBERTa and XLM-RoBERTa: BERT, with positions that are counted from after the padding token's number."""

from gguf import GGUFWriter

from llamaaddon.models.conversion import encoder
from llamaaddon.models.conversion.folder import Folder, Json
from llamaaddon.models.conversion.modules import Named
from llamaaddon.models.conversion.tensors import Weights


def default_type(folder: Folder) -> str:
    return "f16"


def metadata(folder: Folder) -> GGUFWriter:
    return encoder.metadata(folder, folder.config, _first_position(folder.config))


def tensors(folder: Folder, weights: Weights) -> Named:
    weights.rename(lambda name: name.removeprefix("roberta."))
    weights.drop("lm_head.*")
    return encoder.tensors(folder, weights, folder.config, _first_position(folder.config))


def _first_position(config: Json) -> int:
    padding = config.get("pad_token_id", 1)
    if type(padding) is not int or not 0 <= padding < config["max_position_embeddings"] - 1:
        raise ValueError(
            f"pad_token_id in config.json must be an integer that leaves a position, not {padding!r}"
        )
    return padding + 1

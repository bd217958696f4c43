"""BERT, with its own tokenizer or, in multilingual models, XLM-RoBERTa's."""

import re

from gguf import GGUFWriter

from llamaaddon._core import arguments, devices
from llamaaddon._host.backends import built_for_gpus
from llamaaddon.models.conversion import encoder
from llamaaddon.models.conversion.folder import Folder
from llamaaddon.models.conversion.modules import Named
from llamaaddon.models.conversion.tensors import Weights


def default_type(folder: Folder) -> str:
    """Eight bits are twice as fast, but close enough only for a trained embedder, and only on our kernels."""
    has_kernels = arguments.kernels(None) != "llama.cpp"
    is_embedder = bool(folder.json("modules.json", [])) and not encoder.labels(folder.config)
    return "q8_0_l" if is_embedder and has_kernels and not built_for_gpus(devices.statuses()) else "f16"


def metadata(folder: Folder) -> GGUFWriter:
    return encoder.metadata(folder, folder.config)


def tensors(folder: Folder, weights: Weights) -> Named:
    weights.rename(lambda name: name.removeprefix("bert."))
    weights.drop("cls.*")
    if encoder.labels(folder.config):  # BERT's pooler and classifier together are RoBERTa's head
        weights.rename(lambda name: re.sub(r"^classifier\.", "classifier.out_proj.", name))
        weights.rename(lambda name: re.sub(r"^pooler\.", "classifier.", name))
    return encoder.tensors(folder, weights, folder.config)

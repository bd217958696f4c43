"""SmolLM3: Llama, with no rotation in every fourth layer."""

from gguf import MODEL_ARCH, GGUFWriter

from llamaaddon.models.conversion import decoder
from llamaaddon.models.conversion.architectures import llama
from llamaaddon.models.conversion.folder import Folder
from llamaaddon.models.conversion.refusal import require

default_type, tensors = llama.default_type, llama.tensors


def metadata(folder: Folder) -> GGUFWriter:
    """llama.cpp has that pattern built in, and no window."""
    config = folder.config
    rotated = [int(layer % 4 != 3) for layer in range(config["num_hidden_layers"])]
    require("no_rope_layers", config.get("no_rope_layers", rotated), rotated)
    require("no_rope_layer_interval", config.get("no_rope_layer_interval", 4), 4)
    require("use_sliding_window", config.get("use_sliding_window", False), False)
    require("the RoPE scaling", decoder.rope(config)["rope_type"], "default", "linear")
    return llama.metadata(folder, architecture=MODEL_ARCH.SMOLLM3)

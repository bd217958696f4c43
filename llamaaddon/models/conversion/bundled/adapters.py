"""A PEFT adapter, through `convert_lora_to_gguf.py`, which ignores the settings that are checked here."""

import re
from pathlib import Path

from llamaaddon.models.conversion.bundled import jobs, scripts
from llamaaddon.models.conversion.folder import Folder, Json
from llamaaddon.models.conversion.refusal import Unsupported, require

_UNSUPPORTED = """alora_invocation_tokens alpha_pattern arrow_config fan_in_fan_out invocation_string
    layer_replication lora_bias modules_to_save target_parameters trainable_token_indices use_dora
    use_qalora"""
_PLAIN = re.compile(r".*\.(lora_[AB]\.weight|lora_embedding_[AB]|base_layer\.weight)")


def settings(folder: Folder) -> Json:
    """adapter_config.json, with the `lora_alpha` that gives its scale when divided by the rank."""
    config: Json = folder.json("adapter_config.json")
    require("the kind of adapter", config.get("peft_type", "LORA"), "LORA")
    require("bias", config.get("bias", "none"), "none")
    for key in _UNSUPPORTED.split():
        require(key, config.get(key) or None, None)
    start = config.get("init_lora_weights")
    if isinstance(start, str) and start not in ("gaussian", "eva", "orthogonal"):  # it changed the base too
        raise Unsupported(f"init_lora_weights {start!r}")
    if config.get("use_rslora"):
        require("use_rslora with the rank_pattern", config.get("rank_pattern") or None, None)
        config = config | {"lora_alpha": config["lora_alpha"] * config["r"] ** 0.5}
    jobs.require_extra("it is a LoRA adapter, to pass as lora=, which")
    return config


def write(folder: Folder, base: Folder, target: Path, file_type: str) -> None:
    """As one of the float types or "q8_0". Of `base`, only config.json is read."""
    config = base.json("config.json")
    config.pop("quantization_config", None)  # an adapter is no different for a base that was loaded in 4 bits
    replaced = {"adapter_config.json": settings(folder), "config.json": config}
    with folder.weights() as weights:
        for name in weights.matching("*"):
            is_for_images = re.search(r"vis(ion|ual).*lora_B", name)  # the script would drop it
            if not _PLAIN.fullmatch(name) or (
                is_for_images and weights.take(name, *weights.shape(name)).load().any()
            ):
                raise Unsupported(f"the tensor {name}")
    with jobs.view(folder.path, replaced) as view:
        arguments = (
            "convert_lora_to_gguf.py",
            ["--outtype", file_type, "--base", str(view)],
            target.absolute(),
        )
        jobs.run(folder.path, "Converting", scripts.convert, view, *arguments, {}, False)

"""sentence-transformers' settings: how a model's states become one vector, and what a text is given first."""

from gguf import GGUFWriter, PoolingType

from llamaaddon.models import text_length, text_prompts
from llamaaddon.models.conversion.folder import Folder, Json
from llamaaddon.models.conversion.refusal import Unsupported, require

_POOLING = {
    "mean": PoolingType.MEAN,
    "mean_tokens": PoolingType.MEAN,
    "cls": PoolingType.CLS,
    "cls_token": PoolingType.CLS,
    "lasttoken": PoolingType.LAST,
}


def pooling_settings(folder: Folder, *kept: str) -> Json | None:
    """The Pooling module's settings, if there is one. Refuses the other modules that are not `kept`."""
    settings = None
    for module in folder.json("modules.json", []):
        kind = module["type"]
        if kind.startswith("sentence_transformers."):  # any other is the repository's own code
            kind = kind.rpartition(".")[2]
        require("the sentence-transformers module", kind, "Transformer", "Pooling", "Normalize", *kept)
        if kind == "Pooling":
            settings = folder.json(f"{module['path']}/config.json")
    return settings


def add_embedder_settings(writer: GGUFWriter, folder: Folder, *kept: str) -> None:
    """Add the pooling, which is the mean if the folder does not say, the length and the prompts."""
    settings = pooling_settings(folder, *kept) or {"pooling_mode": "mean"}
    flags = [key for key, chosen in settings.items() if key.startswith("pooling_mode_") and chosen]
    modes = settings.get("pooling_mode") or [flag.removeprefix("pooling_mode_") for flag in flags]
    mode = modes if isinstance(modes, str) else " + ".join(modes)
    require("the pooling", mode, *_POOLING)
    writer.add_pooling_type(_POOLING[mode])
    add_text_length(writer, folder)

    if model := folder.json("config_sentence_transformers.json", {}):
        require("truncate_dim", model.get("truncate_dim"), None)
        prompts = text_prompts.in_settings(model)
        if any(prompts.named.values()) and mode != "lasttoken" and not settings.get("include_prompt", True):
            raise Unsupported("pooling that leaves out the prompt (include_prompt)")
        writer.add_string(text_prompts.KEY, prompts.as_json())


def add_text_length(writer: GGUFWriter, folder: Folder) -> None:
    for key in ("query_length", "document_length", "processing_kwargs"):
        require(key, folder.sentence_config.get(key) or None, None)
    if length := text_length.in_settings(folder.sentence_config, folder.tokenizer_config):
        writer.add_uint32(text_length.KEY, length)

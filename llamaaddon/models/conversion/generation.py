"""A model's advice on generating: its chat template and its sampling defaults."""

from gguf import GGUFWriter

from llamaaddon.models.conversion.folder import Folder


def add_generation_settings(writer: GGUFWriter, folder: Folder) -> None:
    """Add the chat template, and generation_config.json's sampling settings as `general.sampling.*`."""
    template = (
        folder.text("chat_template.jinja")
        or folder.json("chat_template.json", {}).get("chat_template")
        or folder.json("tokenizer_config.json", {}).get("chat_template")
    )
    if template:
        writer.add_chat_template(template)

    settings = folder.json("generation_config.json", {})
    if settings.get("do_sample") is False:
        settings["temperature"] = 0
    if settings.get("top_k") is not None:
        writer.add_sampling_top_k(int(settings["top_k"]))
    for key, add in (
        ("temperature", writer.add_sampling_temp),
        ("top_p", writer.add_sampling_top_p),
        ("min_p", writer.add_sampling_min_p),
        ("repetition_penalty", writer.add_sampling_penalty_repeat),
    ):
        if settings.get(key) is not None:
            add(float(settings[key]))

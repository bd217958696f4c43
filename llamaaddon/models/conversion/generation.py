"""A model's advice on generating: its chat templates and its sampling defaults."""

from gguf import GGUFWriter

from llamaaddon.models.conversion.folder import Folder


def add_generation_settings(writer: GGUFWriter, folder: Folder) -> None:
    if templates := _chat_templates(folder):
        writer.add_chat_template([{"name": name, "template": text} for name, text in templates.items()])
    add_sampling_defaults(writer, folder)


def add_sampling_defaults(writer: GGUFWriter, folder: Folder) -> None:
    """generation_config.json's, as `general.sampling.*`."""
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


def _chat_templates(folder: Folder) -> dict[str, str]:
    """The templates by name, such as "default" and "tool_use". A file of its own wins over the settings."""
    given = folder.json("chat_template.json", {}).get("chat_template")
    given = given or folder.tokenizer_config.get("chat_template")
    if isinstance(given, list):
        given = {each["name"]: each["template"] for each in given}
    templates = given if isinstance(given, dict) else {"default": given}
    paths = {path.stem: path for path in sorted(folder.path.glob("additional_chat_templates/*.jinja"))}
    for name, path in (paths | {"default": folder.path / "chat_template.jinja"}).items():
        templates[name] = folder.text(path.relative_to(folder.path).as_posix()) or templates.get(name)
    for name, text in templates.items():
        if not isinstance(text, str | None):
            raise ValueError(f"the chat template {name!r} must be text, not {type(text).__name__}")
    return {name: text for name, text in templates.items() if text}

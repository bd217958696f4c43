"""The prompts that sentence-transformers puts before a model's texts, such as "query: "."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

KEY = "llamaaddon.prompts.v1"


class Prompts(NamedTuple):
    named: dict[str, str]
    default_name: str | None

    def as_json(self) -> str:
        return json.dumps({"prompts": self.named, "default_prompt_name": self.default_name})

    def choose(self, name: str | None) -> str:
        """The prompt of this name, or the default one. "query" and "document" exist, if only empty."""
        document = self.named.get("passage") or self.named.get("corpus", "")
        known = {"query": "", "document": document} | self.named
        name = self.default_name if name is None else name
        if name is not None and name not in known:
            raise ValueError(f"there is no prompt {name!r}; the model has {', '.join(map(repr, known))}")
        return "" if name is None else known[name]


def in_settings(settings: Mapping[str, Any]) -> Prompts:
    """What config_sentence_transformers.json says. Raises `ValueError` if that makes no sense."""
    named = settings.get("prompts") or {}
    if not isinstance(named, dict) or not all(isinstance(text, str | None) for text in named.values()):
        raise ValueError("prompts in config_sentence_transformers.json must give a text for each name")
    prompts = Prompts({name: text or "" for name, text in named.items()}, settings.get("default_prompt_name"))
    if prompts.default_name not in (None, "query", "document", *named):
        key = "default_prompt_name in config_sentence_transformers.json"
        raise ValueError(f"{key} is {prompts.default_name!r}, which is not one of its prompts")
    return prompts


def in_metadata(metadata: Mapping[str, str]) -> Prompts | None:
    """The prompts in a GGUF file; None if it does not say, as files from elsewhere do not."""
    try:
        return in_settings(json.loads(metadata[KEY])) if KEY in metadata else None
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"the model's {KEY} is damaged: {error}") from None

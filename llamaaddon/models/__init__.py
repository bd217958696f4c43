"""Finding, downloading and converting model files."""

from llamaaddon.models.convert import convert_model
from llamaaddon.models.file_types import NAMES as FILE_TYPE_NAMES
from llamaaddon.models.resolve import resolve_model
from llamaaddon.models.stored import Removal, StoredModel, list_models, pull_model, remove_model

DEFAULT_MODEL = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"

__all__ = [
    "DEFAULT_MODEL",
    "FILE_TYPE_NAMES",
    "Removal",
    "StoredModel",
    "convert_model",
    "list_models",
    "pull_model",
    "remove_model",
    "resolve_model",
]

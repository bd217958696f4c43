"""Finding, downloading and converting model files."""

from llamaaddon.models.convert import convert_model
from llamaaddon.models.resolve import resolve_model

DEFAULT_MODEL = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"

__all__ = ["DEFAULT_MODEL", "convert_model", "resolve_model"]

"""ChatRWKV's interface on llama.cpp. `model` and `utils` mirror the modules of the `rwkv` package."""

from llamaaddon.rwkv.model import RWKV, Logits
from llamaaddon.rwkv.state import State
from llamaaddon.rwkv.utils import PIPELINE, PIPELINE_ARGS

__all__ = ["PIPELINE", "PIPELINE_ARGS", "RWKV", "Logits", "State"]

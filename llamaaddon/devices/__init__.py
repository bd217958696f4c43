"""What this machine and its RPC workers offer, and whether a model fits. Every function here blocks."""

from llamaaddon.devices.memory import choose_gpu_layers, estimate_memory
from llamaaddon.devices.report import probe

__all__ = ["choose_gpu_layers", "estimate_memory", "probe"]

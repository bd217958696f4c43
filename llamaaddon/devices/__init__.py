"""What this machine and its RPC workers offer, and whether a model fits. Every function here blocks."""

from llamaaddon.devices.memory import choose_gpu_layers, estimate_memory
from llamaaddon.devices.placement import estimate_offloaded
from llamaaddon.devices.report import probe
from llamaaddon.devices.serving import serve_rpc

__all__ = ["choose_gpu_layers", "estimate_memory", "estimate_offloaded", "probe", "serve_rpc"]

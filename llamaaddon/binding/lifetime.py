"""The module's awaitable functions, and disposing of objects."""

from __future__ import annotations

from collections.abc import Sequence

from llamaaddon._addon import _Resource
from llamaaddon._core import lifetime, runtime
from llamaaddon._host import system
from llamaaddon.binding.worker import complete
from llamaaddon.types import SystemMemoryInfo


async def init() -> None:
    """Load the back ends and start llama.cpp. Optional: the first use does the same, but blocks."""
    await complete(runtime.start)


async def getSystemMemoryInfo() -> SystemMemoryInfo:
    """The machine's RAM in bytes, within the container's limit."""
    memory, wired = await complete(lambda: (system.memory(), system.wired_memory()))
    return {"total": memory["total"], "wired": wired and min(wired, memory["total"]), "free": memory["free"]}


async def dispose() -> None:
    """Dispose of every live model, with all that depends on it. New objects can be made afterwards."""
    await dispose_of(lifetime.live_models())


async def dispose_of(resources: Sequence[_Resource]) -> None:
    """Refuse new work, fail queued work, abort and await running work, then free. Survives a cancel."""
    lifetime.abort(resources)
    await complete(lambda: lifetime.free(resources))

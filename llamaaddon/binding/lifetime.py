"""Starting llama.cpp, and disposing of objects: one at a time, all at once, and at exit."""

from __future__ import annotations

import atexit
from collections.abc import Sequence

from llamaaddon import _addon
from llamaaddon._addon import _Resource
from llamaaddon.binding.worker import Worker


async def init() -> None:
    """Load the back ends and start llama.cpp. Optional: the first use does the same, but blocks."""
    await Worker().complete(_addon._start)


async def dispose() -> None:
    """Dispose of every live model, with all that depends on it. New objects can be made afterwards."""
    await dispose_of(_addon._live_models())


async def dispose_of(resources: Sequence[_Resource]) -> None:
    """Refuse new work, fail queued work, abort and await running work, then free. Survives a cancel."""
    for resource in resources:
        resource._dispose()
    await Worker().complete(lambda: _free(resources))


def _free(resources: Sequence[_Resource]) -> None:
    for resource in resources:
        _free(resource._live_dependants())
        if not resource._is_inherited():  # a forked child has none of its parent's threads
            if worker := getattr(resource, "_worker", None):
                worker.join()
            resource._collect()


@atexit.register
def _stop_at_exit() -> None:
    """A daemon thread that is still computing when the libraries unload would crash the process."""
    Worker.exiting = True
    models = _addon._live_models()
    for model in models:
        model._dispose()
    _free(models)

"""Engines that several test files share. Each is opened once, and used from every test's own event loop."""

import asyncio
import contextlib

from llamaaddon import Engine

GREEDY = {"temperature": 0}


@contextlib.contextmanager
def opened(model, **options):
    engine = asyncio.run(Engine(model, gpu_layers=0, **options).open())
    try:
        yield engine
    finally:
        asyncio.run(engine.close())


def spy_on_steps(engine, monkeypatch):
    """Record each batch as {request: number of tokens}. The real step still runs."""
    runner, steps = engine._loaded.service._runner, []
    step = runner._step

    def recording(chunks):
        steps.append({chunk.task: chunk.end - chunk.start for chunk in chunks})
        step(chunks)

    monkeypatch.setattr(runner, "_step", recording)
    return steps

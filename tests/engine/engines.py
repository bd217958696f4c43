"""Engines that several test files share. Each is opened once, and used from every test's own event loop."""

import asyncio
import contextlib
import threading

from llamaaddon import Engine

GREEDY = {"temperature": 0}


@contextlib.contextmanager
def opened(model, **options):
    engine = asyncio.run(Engine(model, gpu_layers=0, **options).open())
    try:
        yield engine
    finally:
        asyncio.run(engine.close())


class Gate:
    """A logits processor that holds the Engine's step until it is opened."""

    def __init__(self):
        self.reached, self.opened = threading.Event(), threading.Event()

    def __call__(self, tokens, logits):
        self.reached.set()
        assert self.opened.wait(60)


async def until(condition):
    while not condition():
        await asyncio.sleep(0.001)


def spy_on_steps(engine, monkeypatch):
    """Record each batch as {request: number of tokens}. The real step still runs."""
    runner, steps = engine._loaded.runner, []
    step = runner._step

    def recording(chunks):
        steps.append({chunk.task: chunk.end - chunk.start for chunk in chunks})
        step(chunks)

    monkeypatch.setattr(runner, "_step", recording)
    return steps


def spy_on_pooling(engine, monkeypatch):
    """Record each batch as the sizes of its texts."""
    context, batches = engine._loaded.runner._context, []
    pool = context.pool
    monkeypatch.setattr(context, "pool", lambda texts: batches.append([*map(len, texts)]) or pool(texts))
    return batches

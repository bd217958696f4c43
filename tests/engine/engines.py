"""Engines that several test files share. Each is opened once, and used from every test's own event loop."""

import asyncio
import contextlib
import threading
import time

from llamaaddon import Engine
from llamaaddon._core.context import Context
from llamaaddon._core.lifetime import dispose
from llamaaddon._core.model import MemoryKind, Model, load
from llamaaddon.engine._cache.cache import Cache, Layout
from llamaaddon.engine._loop.scheduler import Limits, Scheduler
from llamaaddon.errors import ContextBusyError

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


@contextlib.contextmanager
def scheduling(path):
    """Gives a function that makes a scheduler, over an empty cache of a real context."""
    load(model := Model(path, gpuLayers=0))
    (context := Context(model, contextSize=256, sequences=8, unifiedCache=True)).create()

    def make(sequences, batch, scored_rows, mixes=True, least_chunk=8, **kind):
        cache = Cache(context, Layout(MemoryKind(**kind), sequences, 10**6, 0, 10**6))
        return Scheduler(cache, Limits(sequences, batch, scored_rows, least_chunk, mixes))

    yield make
    dispose([model])


def wait_until_idle(engine):
    """Until it has also read ahead."""
    runner = engine._loaded.runner
    while True:
        with contextlib.suppress(ContextBusyError):
            if runner.read_ahead.is_idle:
                runner._context.getSequenceKvCacheMaxPosition(0)
                return
        time.sleep(0.005)

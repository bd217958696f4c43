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
    """A logits processor that holds the Engine's step until it is opened, `after` that many tokens."""

    def __init__(self, after=0):
        self.reached, self.opened, self._after = threading.Event(), threading.Event(), after

    def __call__(self, tokens=(), logits=None):
        if len(tokens) >= self._after:
            self.reached.set()
            assert self.opened.wait(60)


async def until(condition):
    while not condition():
        await asyncio.sleep(0.001)


@contextlib.asynccontextmanager
async def held(engine):
    """The requests that are accepted meanwhile reach the loop together."""
    holding = asyncio.create_task(engine.complete([1], max_tokens=1, logits_processor=(gate := Gate())))
    await until(gate.reached.is_set)
    try:
        yield
    finally:
        gate.opened.set()
    await holding


async def together(engine, *generations):
    """Tasks for requests that reach the loop together."""
    async with held(engine):
        for generation in generations:
            await generation.accepted()
    return [*map(asyncio.ensure_future, generations)]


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

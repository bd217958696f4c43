"""Tiny models, and the objects and checks that the tests of safety and of the context share."""

import asyncio
import contextlib
import functools
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest
from lora_files import write_lora
from models import tiny_llama
from safety.tiny_recurrent import write_recurrent_model
from support import feed
from tiny_hybrid import write_hybrid_model
from tiny_swa import write_swa_model

import llamaaddon
from llamaaddon import AddonContext, AddonModel, AddonModelLora, AddonSampler, ContextBusyError

VOCABULARY = tiny_llama.CONFIG["vocab_size"]
PROMPT = list(b"Hello")
BYSTANDER = list(b"Leave me alone")
KINDS = ["attention", "window", "recurrent"]


def write_files(folder):
    """`llama` has a reference in NumPy. There is a model of each of `KINDS`, and a slow one in `deep`.

    `endless` takes about a second for a full batch, for the tests that have to interrupt one in time.
    """
    from llamaaddon.models import convert_model

    def kinds(layers):
        return {
            "attention": write_swa_model(folder / f"attention-{layers}.gguf", layers=layers, window=0),
            "window": write_swa_model(folder / f"window-{layers}.gguf", layers=layers),
            "recurrent": write_recurrent_model(folder / f"recurrent-{layers}.gguf", layers),
        }

    llama = convert_model(tiny_llama.write_folder(folder / "llama"), folder / "llama.gguf", "f32")
    return SimpleNamespace(
        llama=llama,
        lora=write_lora(folder / "lora.gguf", llama),
        of=kinds(2) | {"hybrid": write_hybrid_model(folder / "hybrid.gguf")},
        deep=kinds(12),
        endless=write_swa_model(folder / "endless.gguf", layers=120, window=0),
    )


@functools.cache
def weights():
    return tiny_llama.weights()


def expected_logits(tokens):
    return tiny_llama.forward(weights(), list(tokens))[-1]


def assert_close(actual, expected):
    """The cache holds half precision. Another prompt moves a logit by about 1."""
    np.testing.assert_allclose(actual, expected, atol=0.03, rtol=0, equal_nan=False)


def text(count, seed=0):
    return np.random.default_rng(seed).integers(0, 256, count).tolist()


async def load(path, **options):
    model = AddonModel(path, {"gpuLayers": 0} | options)
    assert await model.init()
    return model


async def open_context(model, **options):
    """A context on a model, or on the model at a path."""
    model = model if isinstance(model, AddonModel) else await load(model)
    context = AddonContext(model, {"contextSize": 512, "sequences": 2, "threads": 1} | options)
    await context.init()
    return context


async def logits_after(context, tokens, sequence=0):
    size = context.getBatchSize()
    for start in range(0, len(tokens), size):
        index = await feed(context, tokens[start : start + size], sequence)
    return context.getLogits(index)


def span(context, sequence=0):
    return context.getSequenceKvCacheMinPosition(sequence), context.getSequenceKvCacheMaxPosition(sequence)


def queue(context, tokens, sequence=0, position=None, outputs=None):
    """Make a batch of just these tokens."""
    context.initBatch(len(tokens))
    position = span(context, sequence)[1] + 1 if position is None else position
    return context.addToBatch(sequence, position, tokens, [len(tokens) - 1] if outputs is None else outputs)


async def started(coroutine, cpu_seconds=0.0):
    """A task that has handed its work over, once that has had so much processor time or has ended."""
    task = asyncio.ensure_future(coroutine)
    await asyncio.sleep(0)

    def others():
        return time.process_time() - time.thread_time()

    until = others() + cpu_seconds
    while cpu_seconds and others() < until and not task.done():
        await asyncio.sleep(0.001)
    return task


@contextlib.contextmanager
def held(context):
    """A decode that is started in the block takes the context's thread, and waits for the block to end."""
    entered, released, decode = threading.Event(), threading.Event(), context._decode

    def waiting():
        entered.set()
        released.wait()
        return decode()

    context._decode = waiting
    try:
        yield entered
    finally:
        del context._decode
        released.set()


async def finished_unseen(coroutine, context):
    """A task whose work on the context is over, although the event loop has not let it find out."""
    task = await started(coroutine)
    while True:
        with contextlib.suppress(ContextBusyError):
            span(context)
            return task
        time.sleep(0.001)


async def cancel(task):
    assert task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


class Log(list):
    """Collects llama.cpp's log from now on."""

    def __init__(self):
        llamaaddon.setLogger(lambda level, line: self.append(line))

    def shows_an_aborted_graph(self):
        return any("compute status: 1" in line for line in self)


class Kit(SimpleNamespace):
    """The tiny Llama, a sampler and a context whose sequence 0 is empty and whose sequence 1 is in use."""

    @classmethod
    async def create(cls, files, folder):
        model = await load(files.llama)
        context = await open_context(model)
        await feed(context, BYSTANDER, 1)
        return cls(files=files, folder=folder, model=model, context=context, sampler=AddonSampler(model))

    async def lora(self, path=None):
        lora = AddonModelLora(self.model, path or self.files.lora)
        await self.model.loadLora(lora)
        return lora

    async def check_usable(self):
        """Whatever the test did, sequence 1 goes on as if nothing had happened, and sequence 0 works."""
        self.context.setLoras([], [])
        assert span(self.context, 1) == (0, len(BYSTANDER) - 1)
        assert_close(await logits_after(self.context, PROMPT, 1), expected_logits(BYSTANDER + PROMPT))
        self.context.disposeSequence(0)
        assert_close(await logits_after(self.context, PROMPT), expected_logits(PROMPT))
        self.sampler.applyConfig()
        assert await self.context.sampleToken(-1, self.sampler) == expected_logits(PROMPT).argmax()

"""Models for tests that bring their own logits: each is made and loaded once."""

import asyncio
import functools
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from models import tiny_llama

import llamaaddon
from llamaaddon.models import convert_model

TINY_SIZE = tiny_llama.CONFIG["vocab_size"]


@functools.cache
def scratch():
    return tempfile.TemporaryDirectory()


@functools.cache
def tiny_path():
    """A random Llama in which the token of each byte is that byte's value."""
    folder = Path(scratch().name)
    return convert_model(tiny_llama.write_folder(folder / "tiny"), folder / "tiny.gguf", "f32")


def load(path, **options):
    model = llamaaddon.AddonModel(path, gpuLayers=0, **options)
    with ThreadPoolExecutor(1) as pool:  # the caller may be inside an event loop
        pool.submit(asyncio.run, model.init()).result()
    return model


@functools.cache
def tiny():
    return load(tiny_path())


def sampler_for(model, **config):
    sampler = llamaaddon.AddonSampler(model)
    sampler.applyConfig(config)
    return sampler


def distribution(sampler, row):
    """Sample once. Returns the token and every token's probability."""
    token, pairs, _ = sampler._sample_row(row, True)
    probabilities = np.zeros(len(row))
    probabilities[np.array(pairs[0::2], int)] = pairs[1::2]
    return token, probabilities


def softmax(logits):
    weights = np.exp(np.asarray(logits, np.float64) - np.max(logits))
    return weights / weights.sum()

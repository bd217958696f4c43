"""Fixtures for every test: real models, converted once and loaded once."""

import asyncio
import json
import os
import random
from pathlib import Path

# Workers share the cores, and a thread that spins would keep one from the thread that it waits for.
# Both libraries read these as they load, here and in every child process.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import pytest
from filelock import FileLock
from hypothesis import HealthCheck, settings
from models import tiny_llama
from support import SMOL

import llamaaddon
from llamaaddon.models import convert_model

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_xdist_auto_num_workers(config):
    """The tests of a GPU measure and fill its memory, so they run in one process."""
    count = yield
    return 0 if config.option.markexpr == "gpu" else count


@pytest.fixture(autouse=True)
def _seeded_samplers(request, monkeypatch):
    """A sampler with no seed still draws the same on every run of a test."""
    monkeypatch.setattr(llamaaddon._addon, "_random_bytes", random.Random(request.node.name).randbytes)


@pytest.fixture(scope="session")
def made_once(tmp_path_factory, worker_id):
    """Gives a path that all workers share. The first to ask has `make` write it."""
    base = tmp_path_factory.getbasetemp()

    def path_of(name, make):
        path = (base if worker_id == "master" else base.parent) / name
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                make(path)
        return path

    return path_of


@pytest.fixture(scope="session")
def f16_path():
    return llamaaddon.resolve_model(f"{SMOL}:F16")


@pytest.fixture(scope="session")
def q8_path():
    return llamaaddon.resolve_model(SMOL)


@pytest.fixture(scope="session")
def tiny_path(tmp_path_factory):
    """A random Llama at F16, in which token N is the byte N."""
    folder = tmp_path_factory.mktemp("tiny")
    source = tiny_llama.write_folder(folder / "tiny", {"max_position_embeddings": 4096})
    return convert_model(source, folder / "tiny.gguf", "f16")


@pytest.fixture(scope="session")
def long_path(tmp_path_factory):
    """The same, with room for an answer that no test waits out."""
    folder = tmp_path_factory.mktemp("long")
    source = tiny_llama.write_folder(folder / "tiny", {"max_position_embeddings": 1 << 20})
    return convert_model(source, folder / "tiny.gguf", "f16")


@pytest.fixture(scope="session")
def model(f16_path):
    """SmolLM2 at F16, shared: a test that disposes of a model loads its own."""
    loaded = llamaaddon.AddonModel(f16_path, gpuLayers=0)
    asyncio.run(loaded.init())
    yield loaded
    asyncio.run(loaded.dispose())


@pytest.fixture
async def context(model):
    async with llamaaddon.AddonContext(model, contextSize=512, sequences=2) as created:
        yield created


@pytest.fixture(scope="session")
def addon_results():
    return json.loads((Path(__file__).parent / "data/addon-results.json").read_text("utf-8"))


@pytest.fixture(scope="session")
def transformers_results():
    return json.loads((Path(__file__).parent / "data/transformers-results.json").read_text("utf-8"))

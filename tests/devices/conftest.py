"""Fixtures for tests of devices."""

import pytest
from devices.rpc_workers import Worker
from models import tiny_llama

from llamaaddon.models import convert_model


@pytest.fixture(scope="session")
def tiny_path(tmp_path_factory):
    folder = tmp_path_factory.mktemp("devices")
    return convert_model(tiny_llama.write_folder(folder / "tiny"), folder / "tiny.gguf", "f16")


@pytest.fixture(scope="session")
def workers():
    """The addresses of two shared workers. A test that harms a worker starts its own."""
    with Worker() as first, Worker() as second:
        yield [first.address, second.address]

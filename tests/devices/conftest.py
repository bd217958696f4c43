"""Fixtures for tests of devices."""

import psutil
import pytest
from devices.rpc_workers import Worker

from llamaaddon.devices import memory


@pytest.fixture(scope="session")
def workers():
    """The addresses of two shared workers. A test that harms a worker starts its own."""
    with Worker() as first, Worker() as second:
        yield [first.address, second.address]


@pytest.fixture
def leave_room(monkeypatch, workers):
    """A worker on a CPU calls all RAM free. This gives each so many bytes beyond what is kept spare."""

    def leave(*rooms):
        spare = min(max(psutil.virtual_memory().total // 20, 256 << 20), 1 << 30)
        monkeypatch.setattr(memory, "_free_on", lambda device: spare + rooms[workers.index(device["name"])])

    return leave

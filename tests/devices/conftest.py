"""Fixtures for tests of devices."""

import pytest
from devices.rpc_workers import Worker


@pytest.fixture(scope="session")
def workers():
    """The addresses of two shared workers. A test that harms a worker starts its own."""
    with Worker() as first, Worker() as second:
        yield [first.address, second.address]

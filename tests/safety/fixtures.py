"""The fixtures that `isolated` tests need."""

import pytest
from safety.isolation import Child
from safety.kit import write_files


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def child():
    server = Child()
    yield server
    assert server.stop() in (0, None)

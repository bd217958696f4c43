"""The tests of cut_links.py, which need namespaces of their own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs network namespaces")
@pytest.mark.parametrize("name", ["two_workers", "two_nodes"])
def test_a_cut_link_is_an_error_in_time_and_the_service_recovers(name):
    script = Path(__file__).parents[2] / ".ci/network"
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    done = subprocess.run([script, "-k", name], env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0 and "1 passed" in done.stdout, done.stdout + done.stderr

"""Each kernel is tested for every instruction set: as installed if this CPU has it, or else emulated."""

import ctypes
import os
import subprocess
from pathlib import Path

import pytest
from support import SANITIZED

from llamaaddon import _addon

HERE = Path(__file__).parent
SETS = _addon._kernel_sets()


def pytest_collection_modifyitems(items):
    """Two sets differ from another only in their integer products, so the rest is not emulated twice."""
    twins = [name for name in ("avx512", "avx-vnni") if SETS[name][1]]
    files = (HERE / "test_recurrence.py", HERE / "test_small_operations.py")

    def repeats(item):
        return item.path in files and item.callspec.params["instruction_set"] in twins

    items[:] = [item for item in items if not repeats(item)]


def emulated(name):
    return pytest.param(name, marks=pytest.mark.slow)


@pytest.fixture(autouse=True, scope="session")
def _needs_kernels():
    if obstacle := SETS["avx2"][1]:
        pytest.skip(f"no kernels here: {obstacle}")


@pytest.fixture(scope="session", params=[name if SETS[name][0] else emulated(name) for name in SETS])
def instruction_set(request):
    return request.param


@pytest.fixture(scope="session")
def kernels(instruction_set, made_once):
    """The instruction set's handle."""
    if handle := SETS[instruction_set][0]:
        return handle
    name = instruction_set.replace("-", "_")
    flags = (
        "-std=c++17 -O1 -shared -fPIC -mavx2 -mfma -mf16c -ffp-contract=off -fno-strict-aliasing -Wno-psabi"
    )
    flags += " -fsanitize=address,undefined -fno-sanitize-recover=undefined" * SANITIZED
    source = HERE.parents[1] / "src/kernels/simd/instruction_set.cpp"
    command = [os.environ.get("CXX", "c++"), *flags.split(), f"-DKERNELS_{name.upper()}"]
    command += ["-include", HERE / "emulated.hpp", source, "-o"]
    library = made_once(f"{name}.so", lambda path: subprocess.run([*command, path], check=True))
    return ctypes.addressof(ctypes.c_char.in_dll(ctypes.CDLL(str(library)), f"kernels_{name}"))

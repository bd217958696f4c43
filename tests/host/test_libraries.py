"""The default build's libraries: never mixed with another build (which copies of them play), and tuned."""

import os
import sys
from pathlib import Path

import pytest
from devices.rpc_workers import greedy
from support import run_python

import llamaaddon
from llamaaddon._host import libraries

LIBRARIES = Path(llamaaddon._addon.__file__).parent / "lib"
OURS, THEIRS = b".so.llamaaddon\0", b".so.0.99999999\0"  # of one length, so that the files stay valid

pytestmark = pytest.mark.skipif(
    not (LIBRARIES / "libllama.so.llamaaddon").exists(), reason="needs the default build, on Linux"
)


def copy_libraries(folder, suffix=THEIRS):
    """Returns the copy of libllama."""
    for library in LIBRARIES.glob("*.so.llamaaddon"):
        name = library.name.replace(OURS[:-1].decode(), suffix[:-1].decode())
        (folder / name).write_bytes(library.read_bytes().replace(OURS, suffix))
    for grafted in LIBRARIES.parent.with_suffix(".libs").glob("*"):  # what auditwheel has added
        (folder / grafted.name).symlink_to(grafted)
    return next(folder.glob("libllama.*"))


GENERATE = """
import asyncio, ctypes, os, sys

def load_other(mode):
    other = ctypes.CDLL(sys.argv[2], mode)
    other.llama_backend_init()

async def generate():
    import llamaaddon
    from devices.rpc_workers import greedy
    async with llamaaddon.AddonModel(sys.argv[1], devices=[]) as model:
        print(await greedy(model))
"""


def run(steps, path, other):
    search = {"PYTHONPATH": str(Path(__file__).parents[1]), "LD_LIBRARY_PATH": str(other.parent)}
    return run_python(GENERATE + steps, path, other, env=os.environ | search)


@pytest.fixture
async def expected(tiny_path):
    async with llamaaddon.AddonModel(tiny_path, devices=[]) as model:
        return f"{await greedy(model)}\n"


@pytest.mark.parametrize(
    "steps",
    [
        "load_other(os.RTLD_LOCAL); asyncio.run(generate())",
        "import llamaaddon; load_other(os.RTLD_GLOBAL); asyncio.run(generate())",
    ],
    ids=["before", "after"],
)
def test_another_llama_cpp_can_live_in_the_process(steps, tiny_path, tmp_path, expected):
    result = run(steps, tiny_path, copy_libraries(tmp_path))
    assert result.stdout == expected, result.stderr


@pytest.mark.parametrize(
    ("suffix", "mode"), [(OURS, "RTLD_LOCAL"), (THEIRS, "RTLD_GLOBAL")], ids=["same names", "global symbols"]
)
def test_one_that_would_take_the_place_of_ours_is_refused(suffix, mode, tiny_path, tmp_path):
    result = run(f"load_other(os.{mode}); import llamaaddon", tiny_path, copy_libraries(tmp_path, suffix))
    assert f"ImportError: another llama.cpp is already loaded into this process ({tmp_path}" in result.stderr


def test_a_module_of_another_llama_cpp_is_refused(tiny_path, tmp_path):
    other = copy_libraries(tmp_path)
    (tmp_path / "libggml-hip.so").symlink_to(next(tmp_path.glob("libggml.*")))
    steps = """
import llamaaddon
llamaaddon.loadBackends(os.path.dirname(sys.argv[2]))
print(*llamaaddon.probe()["backends"]["hip"].values())
"""
    answer = run(steps, tiny_path, other).stdout
    assert answer.startswith(f"failed to load {tmp_path}/libggml-hip.so is linked to another llama.cpp")


def test_a_build_with_the_usual_library_names_refuses_llama_cpp(monkeypatch):
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    libraries.claim([str(LIBRARIES / "libllama.so.0")])
    with pytest.raises(ImportError, match="would be mixed"):
        __import__("llama_cpp")


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="the kernel has none")
def test_a_contexts_cache_asks_for_huge_pages(q8_path):
    code = """
        import asyncio, re, sys, llamaaddon

        async def main():
            async with llamaaddon.AddonModel(sys.argv[1], devices=[]) as model:
                async with llamaaddon.AddonContext(model, contextSize=4096, batchSize=1):
                    maps = open("/proc/self/smaps").read()
            regions = re.findall(r"\\nSize: +(\\d+).*?VmFlags:([^\\n]*)", maps, re.S)
            print(sum(int(size) for size, flags in regions if " hg" in flags))

        asyncio.run(main())
    """
    cache = 4096 * 30 * 2 * 192 * 2  # cells, layers, keys and values, their width, bytes
    assert 1024 * int(run_python(code, q8_path).stdout) >= cache - (2 << 20)

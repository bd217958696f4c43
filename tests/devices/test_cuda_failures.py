"""llama.cpp's CUDA back end on cards that are busy, full or inherited, which a stand-in driver plays."""

import json
import os
import re
import signal
import subprocess
import textwrap
from pathlib import Path

import pytest
from support import run_python

import llamaaddon

MODULE = Path(llamaaddon._addon.__file__).parent / "lib/libggml-cuda.so"
BUSY = "CUDA-capable device(s) is/are busy or unavailable"

pytestmark = pytest.mark.skipif(not MODULE.exists(), reason="needs a CUDA build: see .ci/backends")

PROGRAM = """
import asyncio, contextlib, ctypes, io, json, os, sys
import llamaaddon
from devices.rpc_workers import greedy
from llamaaddon import AddonContext, AddonModel, Engine, cli
from llamaaddon.devices import estimate_memory
from support import feed

path, driver = sys.argv[1], ctypes.CDLL(os.environ["LD_PRELOAD"])

def started():
    return ctypes.c_int.in_dll(driver, "contexts").value

async def error_of(awaitable):
    try:
        await awaitable
    except llamaaddon.LlamaError as error:
        return type(error).__name__ + ": " + str(error)

async def offloaded(**options):
    async with Engine(path, threads=1, **options) as llm:
        await llm.complete("One, two", max_tokens=2)
        return llm.model.getOffloadedLayers()

async def main():
{}

print(json.dumps(asyncio.run(main())))
"""


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    """A library that answers in place of everything that the module takes from NVIDIA's, but error texts."""
    folder = tmp_path_factory.mktemp("driver")
    wanted = subprocess.run(["nm", "-Du", MODULE], capture_output=True, text=True, check=True).stdout
    names = set(re.findall(r" U ((?:__)?cu\w+)", wanted)) - {"cudaGetErrorString", "cublasGetStatusString"}
    idle = (f"__attribute__((weak)) long {name}() {{ return 0; }}" for name in names)
    (folder / "rest.c").write_text("\n".join(idle))
    headers = next(Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")).rglob("cuda_runtime_api.h")).parent
    sources = Path(__file__).with_name("stand_in_driver.c"), folder / "rest.c"
    flags = "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", f"-I{headers}"
    subprocess.run(["cc", *flags, *sources, "-o", folder / "libcuda.so.1"], check=True)
    return folder / "libcuda.so.1"


@pytest.fixture
def on_cards(driver, q8_path):
    """Runs a coroutine's body in a new process. Returns its result, and what it wrote to stderr."""

    def run(cards, body, returncode=0):
        settings = {"LD_PRELOAD": driver, "STAND_IN_CARDS": cards, "PYTHONPATH": Path(__file__).parents[1]}
        code = PROGRAM.format(textwrap.indent(textwrap.dedent(body), "    "))
        result = run_python(code, q8_path, env=os.environ | settings)
        assert result.returncode == returncode, result.stderr
        return json.loads(result.stdout or "null"), result.stderr

    return run


@pytest.mark.parametrize(("cards", "busy"), [("busy,8000", "CUDA0"), ("8000,busy", "CUDA1")])
def test_a_busy_card_is_reported_and_passed_over(on_cards, cards, busy):
    body = f"""
        named = await error_of(AddonModel(path, devices=["{busy}"]).init())
        return llamaaddon.probe()["backends"]["cuda"], llamaaddon.getGpuVramInfo(), named, await offloaded()
    """
    (status, memory, named, layers), _ = on_cards(cards, body)
    assert status["status"] == "ready"
    assert re.search(rf"{busy} \(.*{re.escape(BUSY)}", status["detail"])
    assert (memory["total"], layers) == (8 << 30, 31)
    assert named.startswith(f"BackendError: the device {busy} cannot be used") and BUSY in named


def test_a_split_or_a_worker_that_needs_a_busy_card_names_it(on_cards):
    body = """
        status = cli.main(["rpc-server", "--port", "0", "--device", "CUDA1"])
        return status, await error_of(offloaded(tensor_split=[1, 1]))
    """
    (status, split), printed = on_cards("8000,busy", body)
    assert status == 1
    assert all(f"the device CUDA1 cannot be used: {BUSY}" in error for error in (split, printed))


def test_a_worker_says_why_it_serves_the_cpu(on_cards):
    body = "from llamaaddon.devices import serving\nreturn serving._default_devices()"
    served, warning = on_cards("busy", body)
    assert served == ["CPU"]
    assert re.search(f"only the CPU is served: .*{re.escape(BUSY)}", warning)


def test_layers_left_on_the_cpu_are_kept_alike_beside_either_card(on_cards):
    body = """
        log = []
        llamaaddon.setLogger(lambda _, text: log.append(text))
        for name in ("CUDA0", "CUDA1"):
            await AddonModel(path, devices=[name], gpuLayers=5, useMmap=False).init()
        return "".join(log).count("CUDA_Host model buffer size")
    """
    assert on_cards("8000,8000", body)[0] == 2


def test_an_estimate_lists_a_card_that_is_too_full_to_use(on_cards):
    body = """
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            cli.main(["probe", "--json", "-m", path])
        return json.loads(printed.getvalue())["estimate"], estimate_memory(path, {"gpuLayers": 0})
    """
    estimates, _ = on_cards("300", body)
    idle = {"weights": 0, "cache": 0, "compute": 0, "total": 0, "free": 300 << 20, "fits": True}
    assert [estimate["devices"]["CUDA0"] for estimate in estimates] == [idle, idle]


@pytest.mark.parametrize(("card", "reason"), [("busy", BUSY), ("300", "CUDA0 has 300 MiB free")])
def test_the_engine_says_why_it_runs_on_the_cpu(on_cards, card, reason):
    layers, warning = on_cards(card, "return await offloaded()")
    assert layers == 0
    assert re.search(f"all run on the CPU: .*{re.escape(reason)}", warning)


@pytest.mark.parametrize("cards", ["412,8000", "8000,412", "0,8000"])
def test_a_full_card_does_not_keep_layers_off_an_empty_one(on_cards, cards):
    assert on_cards(cards, "return await offloaded()") == (31, "")


def test_a_small_card_takes_some_layers_and_a_draft_what_is_left(on_cards):
    layers, _ = on_cards("700", "return await offloaded(draft=path)")
    assert 0 < layers < 31


def test_listing_the_cards_or_leaving_them_out_starts_none(on_cards):
    body = """
        assert llamaaddon.getGpuDeviceInfo()["deviceNames"] == ["Stand-in"] * 2
        counts = await offloaded(devices=[]), await offloaded(gpu_layers=0)
        return counts, started(), await offloaded(devices=["CUDA0"]), started()
    """
    assert on_cards("8000,8000", body) == ([[0, 0], 0, 31, 0b01], "")


def test_the_probe_leaves_the_threads_current_card_alone(on_cards):
    body = """
        llamaaddon.probe()
        driver.cudaGetDevice(ctypes.byref(card := ctypes.c_int(-1)))
        return card.value, driver.cudaGetLastError()
    """
    assert on_cards("8000,8000,busy", body)[0] == [0, 0]


def test_the_estimate_is_what_the_card_gives_up(on_cards):
    body = """
        options, before = {"contextSize": 4096}, llamaaddon.getGpuVramInfo()["used"]
        async with AddonModel(path, gpuLayers=20) as model, AddonContext(model, options):
            taken = llamaaddon.getGpuVramInfo()["used"] - before
        return estimate_memory(path, {"gpuLayers": 20}, options)["devices"]["CUDA0"]["total"], taken
    """
    (estimate, taken), _ = on_cards("8000", body)
    assert estimate == pytest.approx(taken, rel=0.15)


def test_running_out_of_memory_is_an_exception_at_every_stage(on_cards):
    body = """
        async with AddonModel(path) as model, AddonContext(model, contextSize=512, threads=1) as context:
            driver.fill_card(0)
            decodes = [await error_of(feed(context, range(64))) for _ in range(3)]
            held = context.getSequenceKvCacheMaxPosition(0)
            load = await error_of(AddonModel(path).init())
            return load, await error_of(AddonContext(model).init()), decodes, held
    """
    (load, creation, decodes, held), _ = on_cards("8000", body)
    assert re.match("ModelLoadError: .*out of memory", load)
    assert re.match("ModelLoadError: .*out of memory", creation)
    assert all(error.startswith("DecodeError: a GPU ran out of memory") for error in decodes)
    assert held == -1


@pytest.mark.parametrize(
    ("fault", "status"),
    [("blas_fault", 1), ("blas_fault", 3), ("access_fault", 2)],
    ids=["cuBLAS not initialized", "cuBLAS allocation failed", "scratch memory not accessible"],
)
def test_after_no_room_in_a_first_batch_the_contexts_memory_comes_back(on_cards, fault, status):
    body = f"""
        ctypes.c_int.in_dll(driver, "{fault}").value = {status}
        async with AddonModel(path) as model:
            before = llamaaddon.getGpuVramInfo()["used"]
            async with AddonContext(model, contextSize=4096, threads=1, flashAttention=False) as context:
                taken = llamaaddon.getGpuVramInfo()["used"] - before
                error = await error_of(feed(context, range(64)))
            return error, taken, llamaaddon.getGpuVramInfo()["used"] - before
    """
    (error, taken, kept), _ = on_cards("8000", body)
    assert error.startswith("DecodeError: a GPU ran out of memory during a batch")
    assert kept < taken / 4  # the stand-in never takes scratch memory back


def test_no_room_for_a_recorded_graph_is_an_exception_and_nothing_waits_for_the_recording(on_cards):
    body = """
        options = {"contextSize": 512, "threads": 1}
        async with AddonModel(path, devices=["CUDA1"]) as other, AddonContext(other, options) as bystander:
            async with AddonModel(path, devices=["CUDA0"]) as model, AddonContext(model, options) as context:
                await feed(context, [1])
                driver.fill_card(0)
                errors = [await error_of(feed(context, [1])) for _ in range(3)][-1:]
            errors.append(await error_of(AddonContext(other, options).init()))
            errors.append(await error_of(AddonModel(path, devices=["CUDA1"], useMmap=False).init()))
            await feed(bystander, [1, 2])
            assert bystander.getSequenceKvCacheMaxPosition(0) == 1
        return errors, await offloaded()
    """
    (errors, layers), warning = on_cards("8000,8000", body)
    assert [error.split(":")[0] for error in errors] == ["DecodeError", "ModelLoadError", "BackendError"]
    assert all("recorded a graph; restart the process" in text for text in [*errors, warning])
    assert layers == 0


def test_a_fault_that_ends_the_process_is_printed_first(on_cards):
    body = """
        async with AddonModel(path) as model, AddonContext(model, contextSize=512, threads=1) as context:
            ctypes.c_int.in_dll(driver, "fault").value = 209
            await feed(context, [1])
    """
    _, printed = on_cards("8000", body, returncode=-signal.SIGABRT)
    assert "CUDA error: no kernel image is available for execution on the device" in printed


def test_a_forked_child_runs_on_the_cpu_and_is_told_why(on_cards):
    body = """
        async def child():
            llamaaddon.loadBackends(os.path.dirname(llamaaddon._addon.__file__) + "/lib")
            async with AddonModel(path, gpuLayers=-1) as model:
                print(model.detokenize(await greedy(model, count=1)), file=sys.stderr, flush=True)

        llamaaddon.probe()
        if (pid := await asyncio.to_thread(lambda: os.fork() or os._exit(asyncio.run(child()) or 0))):
            return os.waitpid(pid, 0)[1], await offloaded()
    """
    result, printed = on_cards("8000", body)
    assert result == [0, 31]
    assert re.search("all run on the CPU: cuda: .*forked.* Paris", printed, re.DOTALL)

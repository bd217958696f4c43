"""Models split over real RPC workers on loopback."""

import asyncio
import re
import socket
import threading

import numpy as np
import psutil
import pytest
from devices.rpc_workers import Worker, captured_log, greedy, logits
from models import tiny_llama

import llamaaddon
from llamaaddon import AddonModel, BackendError
from llamaaddon.devices import probe

TOKENS = [5, 80, 200, 13]


async def assert_computes(model):
    expected = tiny_llama.forward(tiny_llama.weights(), TOKENS)[-1]
    np.testing.assert_allclose(await logits(model, TOKENS), expected, atol=0.02)


def weights_by_worker(log):
    found = re.findall(r" to (\S+) #\d+\] model buffer size = +([\d.]+)", "".join(log))
    return {address: float(size) for address, size in found}


@pytest.fixture
def closed_address():
    with socket.socket() as bound:  # never listens, and keeps the port from anything that would
        bound.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{bound.getsockname()[1]}"


async def test_a_model_split_over_two_workers_gives_the_local_text(f16_path, addon_results, workers):
    recorded = addon_results["generations"][0]
    with captured_log() as log:
        async with AddonModel(f16_path, rpc=workers, devices=[], tensorSplit=[1, 4]) as model:
            assert model.getOffloadedLayers() == 31
            tokens = await greedy(model, recorded["prompt"], recorded["count"])
            assert model.detokenize(tokens) == recorded["text"]
    layer = (2 * 576 * 576 + 2 * 576 * 192 + 3 * 576 * 1536) * 2 / 2**20
    output = 49152 * 576 * 2 / 2**20
    expected = {workers[0]: 7 * layer, workers[1]: 23 * layer + output}
    assert weights_by_worker(log) == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize(("asked", "offloaded"), [(0, 0), (1, 1), (2, 2), (99, 3), (-1, 3)])
async def test_any_number_of_layers_can_be_offloaded(tiny_path, workers, asked, offloaded):
    async with AddonModel(tiny_path, rpc=workers, devices=[], gpuLayers=asked) as model:
        assert model.getOffloadedLayers() == offloaded
        await assert_computes(model)


async def test_queries_cover_the_workers_while_a_model_uses_them(tiny_path, workers):
    names, vram = llamaaddon.getGpuDeviceInfo()["deviceNames"], llamaaddon.getGpuVramInfo()
    gpu_type = llamaaddon.getGpuType()
    async with AddonModel(tiny_path, rpc=workers):
        assert llamaaddon.getGpuDeviceInfo()["deviceNames"] == names + [f"RPC worker {w}" for w in workers]
        added = llamaaddon.getGpuVramInfo()["total"] - vram["total"]
        assert added == pytest.approx(2 * psutil.virtual_memory().total, rel=0.001)
        assert llamaaddon.getGpuType() == gpu_type
    assert llamaaddon.getGpuDeviceInfo()["deviceNames"] == names
    assert llamaaddon.getGpuVramInfo()["total"] == vram["total"]


def test_the_probe_lists_the_workers_it_is_given(workers):
    remote = [device for device in probe(workers)["devices"] if device["backend"] == "rpc"]
    assert [(device["name"], device["kind"]) for device in remote] == [(name, "gpu") for name in workers]
    assert all(0 < device["free"] <= device["total"] for device in remote)
    assert not any(device["backend"] == "rpc" for device in probe()["devices"])
    with pytest.raises(TypeError, match="sequence"):
        probe(workers[0])


async def test_a_model_that_named_no_worker_uses_none(tiny_path, workers):
    async with AddonModel(tiny_path, rpc=workers):
        with captured_log() as log:
            async with AddonModel(tiny_path) as local:
                await assert_computes(local)
    assert "RPC" not in "".join(log)


async def test_models_share_a_worker_and_outlive_each_other(tiny_path, workers):
    first, second = (AddonModel(tiny_path, rpc=workers[:1], devices=[]) for _ in range(2))
    await asyncio.gather(first.init(), second.init())
    await asyncio.gather(assert_computes(first), assert_computes(second))
    await first.dispose()
    await assert_computes(second)
    await second.dispose()


async def test_a_worker_can_be_reached_without_the_relay(tiny_path, workers, monkeypatch):
    monkeypatch.setenv("LLAMAADDON_RPC_DIRECT", "1")
    with captured_log() as log:
        async with AddonModel(tiny_path, rpc=workers[:1], devices=[]) as model:
            await assert_computes(model)
    assert f"RPC0[{workers[0]} #" in "".join(log)


async def test_an_unreachable_worker_is_named_and_frees_the_others(tiny_path, workers, closed_address):
    with pytest.raises(BackendError, match=f"{closed_address}.*refused") as caught:
        await AddonModel(tiny_path, rpc=[workers[0], closed_address]).init()
    assert not any(device["backend"] == "rpc" for device in probe()["devices"]), caught


async def test_a_busy_worker_is_an_error_and_usable_afterwards(tiny_path, workers, monkeypatch):
    model = AddonModel(tiny_path, rpc=workers[:1], devices=[])
    with (
        socket.create_connection(("127.0.0.1", int(workers[0].split(":")[1]))),
        monkeypatch.context() as patch,
    ):
        patch.setattr("llamaaddon._host.rpc.TIMEOUT", 1)
        with pytest.raises(BackendError, match="one client at a time"):
            await model.init()
    async with model:
        await assert_computes(model)


@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        (b"", "hung up"),
        (b"HTTP/1.1 400 Bad Request\r\nContent-Length: 0\r\n\r\n", "not that of a llama.cpp worker"),
        ((28).to_bytes(8, "little") + bytes([3, 6, 1]) + bytes(25), "version mismatch: 3.6.1"),
    ],
    ids=["silent", "web server", "old worker"],
)
async def test_another_kind_of_server_is_an_error(tiny_path, answer, reason):
    def serve():
        with server.accept()[0] as client:
            client.recv(33, socket.MSG_WAITALL)
            client.sendall(answer)

    with socket.create_server(("127.0.0.1", 0)) as server:
        thread = threading.Thread(target=serve, daemon=True)
        thread.start()
        with pytest.raises(BackendError, match=reason):
            await AddonModel(tiny_path, rpc=[f"127.0.0.1:{server.getsockname()[1]}"]).init()
        thread.join()


async def test_a_vocabulary_needs_no_worker(tiny_path, closed_address):
    async with AddonModel(tiny_path, rpc=[closed_address], vocabOnly=True) as model:
        assert model.getOffloadedLayers() == 0


async def test_the_split_must_match_the_devices(tiny_path, workers):
    with pytest.raises(ValueError, match=f"one share for each device .{workers[0]}, {workers[1]}., not 3"):
        await AddonModel(tiny_path, rpc=workers, devices=[], tensorSplit=[1, 1, 1]).init()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"rpc": "localhost:1"}, TypeError, "rpc must be a sequence"),
        ({"rpc": [("localhost", 1)]}, TypeError, "each of rpc must be a str"),
        ({"rpc": ["localhost"]}, ValueError, "host:port"),
        ({"rpc": ["localhost:65536"]}, ValueError, "host:port"),
        ({"rpc": ["localhost:1", "localhost:01"]}, ValueError, "once"),
        ({"devices": "CPU"}, TypeError, "devices must be a sequence"),
        ({"tensorSplit": [1, -1]}, ValueError, "each of tensorSplit"),
        ({"tensorSplit": [float("nan")]}, ValueError, "each of tensorSplit"),
        ({"tensorSplit": [0, 0]}, ValueError, "above 0"),
    ],
)
def test_bad_placement_options_are_refused_at_once(tiny_path, options, error, message):
    with pytest.raises(error, match=message):
        AddonModel(tiny_path, options)


@pytest.mark.skipif(not hasattr(psutil.Process, "rlimit"), reason="limits another process's memory")
async def test_running_out_of_device_memory_is_an_exception(tiny_path, q8_path):
    with Worker() as worker:
        async with AddonModel(tiny_path, rpc=[worker.address], devices=[]) as model:
            await assert_computes(model)
            process = psutil.Process(worker.process.pid)
            process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + 32 * 2**20,) * 2)

            with pytest.raises(llamaaddon.ModelLoadError, match=f"out of memory.*{worker.address}"):
                await AddonModel(q8_path, rpc=[worker.address], devices=[]).init()
            with pytest.raises(llamaaddon.ModelLoadError, match="failed to allocate"):
                await llamaaddon.AddonContext(model, contextSize=2**19).init()
            await assert_computes(model)

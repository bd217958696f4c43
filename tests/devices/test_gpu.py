"""Runs on any GPU that the build can use, a software one included. Select with `pytest -m gpu`."""

import re
import shutil
import subprocess

import numpy as np
import pytest
from devices.rpc_workers import captured_log, greedy, logits
from models import tiny_llama

import llamaaddon
from llamaaddon import AddonContext, AddonModel
from llamaaddon.devices import choose_gpu_layers, estimate_memory

pytestmark = pytest.mark.gpu

TOKENS = [5, 80, 200, 13]


@pytest.fixture(autouse=True)
def gpus():
    report = llamaaddon.probe()
    found = [device for device in report["devices"] if device["kind"] in ("gpu", "igpu")]
    assert found, f"these tests need a GPU: {report['backends']}"
    return found


def test_the_queries_describe_the_gpus(gpus):
    backend = gpus[0]["backend"]
    assert llamaaddon.getGpuType() == {"hip": "cuda"}.get(backend, backend)
    assert llamaaddon.probe()["backends"][backend]["status"] == "ready"
    assert llamaaddon.getSupportsGpuOffloading()
    llamaaddon.ensureGpuDeviceIsSupported()
    vram = llamaaddon.getGpuVramInfo()
    assert 0 <= vram["used"] < vram["total"] == sum(gpu["total"] for gpu in gpus)
    assert 0 <= vram["unifiedSize"] <= vram["total"]


def test_the_name_and_the_memory_are_the_drivers(gpus):
    def output_of(*command):
        assert shutil.which(command[0]), f"this test compares with {command[0]}, which is not installed"
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    gpu = gpus[0]
    if gpu["backend"] == "vulkan":
        text = output_of("vulkaninfo")
        heaps = [int(size) for size in re.findall(r"memoryHeaps\[\d+\]:\s+size += (\d+)", text)]
        sizes = [sum(heaps[start:end]) for end in range(len(heaps) + 1) for start in range(end)]
    elif gpu["backend"] == "cuda":
        text = output_of("nvidia-smi", "--query-gpu=name,memory.total", "--format=csv")
        sizes = [int(size) << 20 for size in re.findall(r"(\d+) MiB", text)]
    elif gpu["backend"] == "hip":
        text = output_of("rocminfo")
        sizes = [int(size) << 10 for size in re.findall(r"Size: +(\d+)\(\w+\) KB", text)]
    else:
        text = output_of("sysctl", "-n", "machdep.cpu.brand_string", "hw.memsize")
        sizes = [int(text.split()[-1]) * percent // 100 for percent in range(60, 100, 5)]  # Metal gets a part
    assert llamaaddon.getGpuDeviceInfo()["deviceNames"][0] in text
    assert any(gpu["total"] == pytest.approx(size, rel=0.05) for size in sizes)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(("asked", "offloaded"), [(2, 2), (None, 3)])
async def test_offloaded_layers_compute_the_models_logits(tiny_path, asked, offloaded):
    expected = tiny_llama.forward(tiny_llama.weights(), TOKENS)[-1]
    async with AddonModel(tiny_path, gpuLayers=asked) as model:
        assert model.getOffloadedLayers() == offloaded
        np.testing.assert_allclose(await logits(model, TOKENS), expected, atol=0.05)


async def test_a_real_model_gives_the_cpus_answer(f16_path, addon_results, gpus):
    recorded = addon_results["generations"][0]
    async with AddonModel(f16_path, gpuLayers=4, devices=[gpus[0]["name"]]) as model:
        assert model.getOffloadedLayers() == 4
        assert await greedy(model, recorded["prompt"], 3) == [step["token"] for step in recorded["steps"][:3]]


async def test_a_gpu_and_a_worker_share_a_model(tiny_path, gpus, workers):
    options = {"rpc": workers[:1], "devices": [gpus[0]["name"]], "tensorSplit": [1, 2]}
    assert all(use["weights"] for use in estimate_memory(tiny_path, options)["devices"].values())
    expected = tiny_llama.forward(tiny_llama.weights(), TOKENS)[-1]
    async with AddonModel(tiny_path, options) as model:
        np.testing.assert_allclose(await logits(model, TOKENS), expected, atol=0.05)


async def test_the_estimate_is_within_15_percent_of_the_gpus_buffers(q8_path, gpus):
    name, context = gpus[0]["name"], {"contextSize": 2048}
    assert choose_gpu_layers(q8_path, {"devices": [name]}, context) == 31
    with captured_log() as log:
        async with AddonModel(q8_path, devices=[name], useMmap=False) as model, AddonContext(model, context):
            pass
    taken = sum(map(float, re.findall(rf" {name} +\w+ buffer size = +([\d.]+)", "".join(log)))) * 2**20
    estimate = estimate_memory(q8_path, {"devices": [name]}, context)
    assert estimate["devices"][name]["total"] == pytest.approx(taken, rel=0.15)

"""Runs on any GPU that the build can use, a software one included. Select with `pytest -m gpu`."""

import asyncio
import re
import shutil
import subprocess

import numpy as np
import pytest
import shapes
from devices.rpc_workers import captured_log, greedy, logits
from devices.test_estimate import assert_matches_a_load
from devices.test_experts import EXPERTS, write_mixture
from models import tiny_llama
from support import feed

import llamaaddon
from llamaaddon import AddonContext, AddonModel, Engine
from llamaaddon.devices import choose_gpu_layers, estimate_memory, memory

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


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return write_mixture(tmp_path_factory.mktemp("experts") / "model.gguf")


@pytest.mark.parametrize("length", [1, 20, 200])  # the last is long enough for the experts to be uploaded
@pytest.mark.parametrize(("count", "mapped"), [(3, True), (-1, False)])
async def test_experts_on_the_cpu_give_the_cpus_logits(mixture, count, mapped, length):
    found = []
    for options in {"gpuLayers": 0}, {"cpuExperts": count, "useMmap": mapped}:
        async with AddonModel(mixture, options) as model, AddonContext(model, contextSize=256) as context:
            found.append(context.getLogits(await feed(context, [*range(300, 300 + length)])))
    assert found[1] == pytest.approx(found[0], abs=0.05)


async def test_with_experts_on_the_cpu_each_devices_memory_is_as_estimated(mixture):
    await assert_matches_a_load(mixture, {"cpuExperts": 3}, {"contextSize": 256, "batchSize": 32})


async def test_an_engine_on_a_small_gpu_keeps_experts_on_the_cpu_and_answers_alike(
    mixture, gpus, monkeypatch
):
    async def answer(engine):
        async with engine:
            return (await engine.complete([*range(300, 500)], temperature=0, max_tokens=6)).tokens

    options = {"devices": [gpus[0]["name"]], "context_size": 256, "sequences": 1}
    whole = Engine(mixture, **options).estimate()["devices"][gpus[0]["name"]]
    spare = whole["free"] - memory.room_on(gpus[0] | {"free": whole["free"]})
    monkeypatch.setattr(memory, "_free_on", lambda _: spare + whole["total"] - 3 * EXPERTS)
    estimate = (engine := Engine(mixture, **options)).estimate()
    assert estimate["offloaded_layers"] == 9 and 3 <= estimate["cpu_experts"] < 8 and estimate["fits"]
    assert await answer(engine) == await answer(Engine(mixture, gpu_layers=0, context_size=256))


@pytest.mark.parametrize(
    ("options", "batch"),
    [({}, 512), ({"cpu_experts": 1}, 512), ({"cpu_experts": -1}, 1024), ({"gpu_layers": 4}, 1024)],
    ids=str,
)
async def test_weights_that_are_uploaded_get_a_long_batch_unless_they_are_few(tmp_path, options, batch):
    shape = shapes.qwen35(512, 8, 256, 256, (2, 1), (2, 1), experts=32, state=32)
    path = shapes.write(shape, tmp_path / "model.gguf", shapes.Type.F32)
    async with Engine(path, context_size=1024, sequences=1, **options) as llm:
        assert llm._loaded.runner._context.getBatchSize() == batch


async def test_streams_that_are_sampled_at_once_each_get_their_own_row(tmp_path):
    path = shapes.write(shapes.llama(1 << 17, 1, 128, 128, 1, 1), tmp_path / "wide.gguf", shapes.Type.F32)
    prompts = [[300 + number] * (2 + number) for number in range(16)]
    options = {"max_tokens": 4, "ignore_eos": True, "logprobs": True}
    async with Engine(path, sequences=16, context_size=64, threads=4) as llm:
        answers = await asyncio.gather(*(llm.complete(prompt, **options) for prompt in prompts))
    async with Engine(path, gpu_layers=0, context_size=64) as llm:
        for prompt, answer in zip(prompts, answers, strict=True):
            assert answer.logprobs == pytest.approx(
                (await llm.score(prompt, answer.tokens)).logprobs, abs=0.05
            )

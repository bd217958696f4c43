"""The memory estimate, held against what a load really takes."""

import json
import os
import re
import sys

import psutil
import pytest
from devices.rpc_workers import captured_log
from models.rwkv_checkpoints import VERSIONS, random_tensors, write_checkpoint
from support import SANITIZED, run_python
from tiny_swa import write_swa_model

from llamaaddon import AddonContext, AddonModel, ModelLoadError, resolve_model
from llamaaddon.cli import main
from llamaaddon.devices import choose_gpu_layers, estimate_memory
from llamaaddon.models import convert_model

MIB = 2**20
KINDS = {"model": "weights", "KV": "cache", "RS": "cache"}  # any other buffer is for computing


async def allocated(path, model_options, context_options):
    """Bytes by device and kind, from llama.cpp's account of the buffers of a real load."""
    with captured_log() as log:
        async with (
            AddonModel(path, model_options, useMmap=False) as model,
            AddonContext(model, context_options),
        ):
            pass
    found = {}
    for memory, kind, size in re.findall(r": +(\S.*?) +(\w+) buffer size = +([\d.]+)", "".join(log)):
        device = re.search(r"(?<= to )\S+(?= #)|^[A-Za-z]+\d+$", memory)  # a worker, or a GPU
        key = device[0] if device else "CPU", KINDS.get(kind, "compute")
        found[key] = found.get(key, 0) + float(size) * MIB
    return found


async def assert_matches_a_load(path, model_options, context_options):
    estimate = estimate_memory(path, model_options, context_options)["devices"]
    parts = {
        (name, kind): use[kind] for name, use in estimate.items() for kind in ("weights", "cache", "compute")
    }
    expected = dict.fromkeys(parts, 0) | await allocated(path, model_options, context_options)
    assert parts == pytest.approx(expected, rel=0.15, abs=0.02 * MIB)


@pytest.mark.skipif(sys.platform != "linux", reason="needs the kernel's count of a process's data")
@pytest.mark.skipif(SANITIZED, reason="the sanitizer's shadow memory counts as the process's")
def test_the_total_is_within_15_percent_of_what_the_process_grows_by(q8_path):
    code = """
        import asyncio, sys, threading, numpy, psutil, llamaaddon

        threading.stack_size(1 << 20)

        async def main():
            await llamaaddon.init()
            before = psutil.Process().memory_info().data
            async with llamaaddon.AddonModel(sys.argv[1], devices=[], useMmap=False) as model:
                async with llamaaddon.AddonContext(model, contextSize=8192, threads=1):
                    print(psutil.Process().memory_info().data - before)

        asyncio.run(main())
    """
    # A thread that starts before the last one has ended takes another stack, and another arena.
    grown = int(run_python(code, q8_path, env=os.environ | {"MALLOC_ARENA_MAX": "1"}).stdout)
    estimate = estimate_memory(q8_path, {"devices": []}, {"contextSize": 8192})
    assert estimate["total"] == pytest.approx(grown, rel=0.15)


async def test_each_part_matches_a_load_split_between_the_cpu_and_two_workers(q8_path, workers):
    options = {"rpc": workers, "devices": [], "tensorSplit": [2, 1], "gpuLayers": 12}
    await assert_matches_a_load(q8_path, options, {"contextSize": 2048, "kvCacheType": "q8_0"})


async def test_the_breakdowns_count_a_worker_as_a_gpu(q8_path, workers):
    options, context_options = {"rpc": workers[:1], "devices": [], "gpuLayers": 12}, {"contextSize": 2048}
    real = await allocated(q8_path, options, context_options)
    for planned in False, True:
        async with (
            AddonModel(q8_path, options, noAlloc=planned) as model,
            AddonContext(model, context_options) as context,
        ):
            for key, name in ("cpuRam", "CPU"), ("gpuVram", workers[0]):
                assert model.getMemoryBreakdown()[key] == pytest.approx(real[name, "weights"], rel=0.02)
                rest = real[name, "cache"] + real[name, "compute"]
                assert context.getMemoryBreakdown()[key] == pytest.approx(rest, rel=0.02)


async def test_a_sliding_window_has_two_caches(tmp_path, workers):
    options = {"rpc": workers[:1], "devices": [], "gpuLayers": 2}
    await assert_matches_a_load(write_swa_model(tmp_path / "swa.gguf"), options, {"contextSize": 4096})


async def test_a_recurrent_state_is_the_cache(tmp_path, workers):
    checkpoint = write_checkpoint(tmp_path / "random.pth", random_tensors(VERSIONS[-1]))
    path = convert_model(checkpoint, tmp_path / "rwkv.gguf", "f16")
    options = {"rpc": workers[:1], "devices": [], "gpuLayers": 2}
    await assert_matches_a_load(path, options, {"contextSize": 256, "sequences": 64})


@pytest.mark.parametrize("name", ["sentence-transformers/all-MiniLM-L6-v2", "google-t5/t5-small"])
async def test_encoders_are_estimated_too(name, workers):
    options = {"rpc": workers[:1], "devices": [], "gpuLayers": 3}
    await assert_matches_a_load(resolve_model(f"hf:{name}:F16"), options, {"contextSize": 512})


def test_a_context_too_large_for_the_machine_is_estimated_without_being_allocated(q8_path):
    cell = 30 * 2 * 192 * 4  # layers, keys and values, their width, bytes
    size = (psutil.virtual_memory().total // cell // 256 + 1) * 256
    estimate = estimate_memory(q8_path, {"devices": []}, {"contextSize": size, "kvCacheType": "f32"})
    assert estimate["devices"]["CPU"]["cache"] == pytest.approx(size * cell, rel=0.001)
    assert not estimate["fits"]


def test_without_a_device_no_layer_is_chosen_and_no_file_is_read(tmp_path):
    assert choose_gpu_layers(tmp_path / "absent.gguf", {"devices": []}, {}) == 0


def test_every_layer_is_chosen_when_all_fit(tiny_path, workers):
    assert choose_gpu_layers(tiny_path, {"rpc": workers, "devices": []}, {"contextSize": 256}) == 3


def test_as_many_layers_are_chosen_as_fit(q8_path, workers):
    memory = psutil.virtual_memory().total  # which is what a worker without a GPU calls free
    layer_cell = 2 * 192 * 4
    size = memory // (20 * layer_cell) // 256 * 256  # the caches of 20 layers would fill it
    model = {"rpc": workers[:1], "devices": []}
    context = {"contextSize": size, "kvCacheType": "f32", "batchSize": 8}
    layers = choose_gpu_layers(q8_path, model, context)
    assert 17 <= layers <= 20
    fits = [
        estimate_memory(q8_path, model | {"gpuLayers": count}, context)["devices"][workers[0]]["fits"]
        for count in (layers, layers + 1)
    ]
    assert fits == [True, False]


def test_what_cannot_be_loaded_cannot_be_estimated(tiny_path, tmp_path):
    with pytest.raises(FileNotFoundError):
        estimate_memory(tmp_path / "absent.gguf")
    (tmp_path / "cut.gguf").write_bytes(tiny_path.read_bytes()[:-1000])
    with pytest.raises(ModelLoadError, match="truncated"):
        estimate_memory(tmp_path / "cut.gguf")
    with pytest.raises(TypeError, match="contextSize"):
        estimate_memory(tiny_path, {}, {"context_size": 256})


def test_the_command_estimates_the_size_it_is_given(tiny_path, workers, capsys):
    arguments = ["probe", "-m", str(tiny_path), "--context-size", "1024", "--rpc", ",".join(workers)]
    assert main([*arguments, "--json"]) == 0
    estimate = json.loads(capsys.readouterr().out)["estimate"]
    assert (list(estimate["devices"])[:3], estimate["context_size"]) == (["CPU", *workers], 1024)
    cells = estimate["cells"] + 1024  # and a block on its way from RAM
    assert sum(use["cache"] for use in estimate["devices"].values()) == pytest.approx(
        cells * 2 * 2 * 64 * 2, rel=0.01
    )
    assert main(arguments) == 0
    assert re.search(r"The model fits: .*3 of 3 layers offloaded", capsys.readouterr().out)

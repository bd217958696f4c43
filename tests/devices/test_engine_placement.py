"""The Engine and the command line on RPC workers."""

import subprocess
import sys

import pytest
from devices.rpc_workers import Worker

from llamaaddon import BackendError, Engine, probe
from llamaaddon.devices import estimate_offloaded

GREEDY = {"temperature": 0, "max_tokens": 8, "ignore_eos": True}


async def answer(path, **options):
    async with Engine(path, devices=[], context_size=64, threads=1, **options) as llm:
        return (await llm.complete("abc", **GREEDY)).tokens, llm.model.getOffloadedLayers()


async def test_workers_take_every_layer_that_fits_or_the_number_given(tiny_path, workers):
    expected, offloaded = await answer(tiny_path)
    assert offloaded == 0
    assert await answer(tiny_path, rpc=workers) == (expected, 3)
    assert await answer(tiny_path, rpc=workers, gpu_layers=1, tensor_split=[0, 1]) == (expected, 1)


@pytest.mark.parametrize("rooms", [(0, 2**30), (1000, 2**30), (2**30, 0), (2**30, 1000)], ids=str)
async def test_a_full_device_does_not_keep_layers_off_an_empty_one(tiny_path, workers, leave_room, rooms):
    expected, _ = await answer(tiny_path)
    leave_room(*rooms)
    assert await answer(tiny_path, rpc=workers) == (expected, 3)


async def test_a_worker_that_gets_no_layer_is_released(tiny_path, workers, leave_room):
    leave_room(0, 2**30)
    async with Engine(tiny_path, rpc=workers, devices=[], context_size=64, threads=1):
        in_use = [device["name"] for device in probe()["devices"] if device["backend"] == "rpc"]
    assert in_use == [workers[1]]


def test_an_estimate_lists_a_device_that_gets_no_layer(tiny_path, workers, leave_room):
    leave_room(0, 2**30)
    devices = Engine(tiny_path, rpc=workers, devices=[], context_size=64).estimate()["devices"]
    assert devices[workers[0]]["total"] == 0 < devices[workers[1]]["total"]


async def test_a_split_that_is_given_is_kept_and_no_room_warns(tiny_path, workers, leave_room):
    expected, _ = await answer(tiny_path)
    leave_room(1000, 2**30)
    with pytest.warns(UserWarning, match=f"tiny.gguf all run on the CPU: not one fits.*{workers[0]} has"):
        assert await answer(tiny_path, rpc=workers, tensor_split=[1, 1]) == (expected, 0)


async def test_an_unreachable_worker_fails_the_opening(tiny_path):
    with Worker() as worker:
        address = worker.address
    with pytest.raises(BackendError, match=address):
        await answer(tiny_path, rpc=[address])


def test_the_command_line_uses_its_workers(tiny_path):
    def complete(*flags):
        command = ["complete", "abc", "-m", tiny_path, "--temperature=0", "--max-tokens=8", *flags]
        return subprocess.run(
            [sys.executable, "-m", "llamaaddon", *command], stdin=subprocess.DEVNULL, capture_output=True
        )

    with Worker() as worker:
        remote = complete("--rpc", worker.address)
    assert (remote.returncode, remote.stdout) == (0, complete().stdout)
    lost = complete("--rpc", worker.address)
    assert lost.returncode == 1 and worker.address.encode() in lost.stderr


@pytest.mark.parametrize("share", [0.7, 1.02, 3])
def test_the_default_context_costs_no_layer_and_gets_what_is_left(long_path, workers, leave_room, share):
    placed = {"rpc": workers[:1], "devices": []}
    modest = {"contextSize": 4 * 4096, "sequences": 4, "unifiedCache": True, "batchSize": 512}
    room = int(share * estimate_offloaded(long_path, placed, modest)["devices"][workers[0]]["total"])
    leave_room(room, 0)
    default = Engine(long_path, **placed).estimate()
    assert (
        default["offloaded_layers"] >= estimate_offloaded(long_path, placed, modest)["offloaded_layers"] > 0
    )
    assert default["devices"][workers[0]]["total"] <= room
    assert default["context_size"] >= {0.7: 1, 1.02: 2, 3: 5}[share] * 4096

"""The Engine and the command line on RPC workers."""

import subprocess
import sys

import pytest
from devices.rpc_workers import Worker

from llamaaddon import BackendError, Engine

GREEDY = {"temperature": 0, "max_tokens": 8, "ignore_eos": True}


async def answer(path, **options):
    async with Engine(path, devices=[], context_size=64, threads=1, **options) as llm:
        return (await llm.complete("abc", **GREEDY)).tokens, llm.model.getOffloadedLayers()


async def test_workers_take_every_layer_that_fits_or_the_number_given(tiny_path, workers):
    expected, offloaded = await answer(tiny_path)
    assert offloaded == 0
    assert await answer(tiny_path, rpc=workers) == (expected, 3)
    assert await answer(tiny_path, rpc=workers, gpu_layers=1, tensor_split=[0, 1]) == (expected, 1)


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

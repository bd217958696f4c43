"""A worker that dies is an exception. llama.cpp alone would abort, so each case has a process of its own."""

import os
from pathlib import Path

from support import run_python

PRELUDE = """
import asyncio, os, sys, threading
import psutil, pytest
from devices.rpc_workers import Worker, greedy
from support import feed
from llamaaddon import *

def run(case):
    with Worker() as worker:
        asyncio.run(case(sys.argv[1], worker))
    print("finished")
"""


def check(case, path):
    tests = str(Path(__file__).parents[1])
    result = run_python(PRELUDE + case, path, env=os.environ | {"PYTHONPATH": tests})
    assert (result.returncode, result.stdout) == (0, "finished\n"), result.stderr


def test_a_death_during_a_decode_fails_that_model_and_no_other(tiny_path):
    case = """
@run
async def case(path, worker):
    model = AddonModel(path, rpc=[worker.address], devices=[])
    await model.init()
    expected = await greedy(model, "abc")
    context = AddonContext(model, contextSize=256)
    await context.init()
    await feed(context, [1, 2, 3])

    psutil.Process(worker.process.pid).suspend()  # so that the decode cannot finish first
    if os.name == "posix":  # until one thread has taken the signal, the others go on serving
        os.waitpid(worker.process.pid, os.WUNTRACED)
    decode = asyncio.ensure_future(feed(context, [4, 5]))
    assert not (await asyncio.wait([decode], timeout=0.1))[0]
    worker.close()
    lost = pytest.raises(BackendError, match=f"{worker.address} failed: the connection was lost")
    with lost:
        await decode
    assert context.getSequenceKvCacheMaxPosition(0) == 2
    with lost:
        await feed(context, [4])
    with lost:
        await context.getSequenceState(0)
    with lost:
        await AddonContext(model).init()

    assert f"RPC worker {worker.address}" not in getGpuDeviceInfo()["deviceNames"]
    async with AddonModel(path, devices=[]) as local:
        assert await greedy(local, "abc") == expected
    with Worker(worker.port):
        async with AddonModel(path, rpc=[worker.address], devices=[]) as again:
            assert await greedy(again, "abc") == expected
            with lost:
                await feed(context, [4])
            await model.dispose()
            assert await greedy(again, "abc") == expected
"""
    check(case, tiny_path)


def test_a_death_fails_every_request_of_an_engine(tiny_path):
    case = """
@run
async def case(path, worker):
    async with Engine(path, rpc=[worker.address], devices=[], context_size=64) as llm:
        assert len((await llm.complete("abc", max_tokens=3, ignore_eos=True)).tokens) == 3
        worker.close()
        answers = await asyncio.gather(llm.complete("de"), llm.complete("fg"), return_exceptions=True)
        assert [type(answer) for answer in answers] == [BackendError] * 2, answers
"""
    check(case, tiny_path)


def test_a_death_during_a_load_fails_it(q8_path):
    case = """
@run
async def case(path, worker):
    model = AddonModel(path, rpc=[worker.address], devices=[], onLoadProgress=lambda _: worker.close())
    with pytest.raises(BackendError, match=worker.address):
        await model.init()
        await greedy(model)  # reached only if the whole load outran the first report
"""
    check(case, q8_path)


def test_a_death_while_idle_leaves_queries_and_exit_unharmed(tiny_path):
    case = """
kept = []

@run
async def case(path, worker):
    before = getGpuVramInfo()["total"]
    model = AddonModel(path, rpc=[worker.address], devices=[])
    await model.init()
    kept.append(AddonContext(model, contextSize=256))
    await kept[0].init()
    worker.close()
    assert getGpuVramInfo()["total"] == before
    with pytest.raises(BackendError, match="refused"):
        await AddonModel(path, rpc=[worker.address]).init()
"""
    check(case, tiny_path)

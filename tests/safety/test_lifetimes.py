"""Disposal, garbage collection, exit, other event loops, fork, and callbacks that misbehave."""

import asyncio
import contextlib
import ctypes
import gc
import itertools
import os
import random
import shutil
import sys
import threading
import time
import weakref

import psutil
import pytest
from pytest import raises
from safety.isolation import isolated
from safety.kit import (
    PROMPT,
    assert_close,
    cancel,
    expected_logits,
    load,
    logits_after,
    open_context,
    queue,
    started,
    text,
)
from support import SANITIZED, feed, run_python

import llamaaddon
from llamaaddon import (
    AddonGrammar,
    AddonGrammarEvaluationState,
    AddonModel,
    AddonModelLora,
    AddonSampler,
    DisposedError,
)

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads what Linux says about a process")


async def one_of_each(path, lora_path):
    model = await load(path)
    context, sampler, lora = await open_context(model), AddonSampler(model), AddonModelLora(model, lora_path)
    state = AddonGrammarEvaluationState(model, AddonGrammar("root ::= [a-z]+"))
    await model.loadLora(lora)
    context.setLoras([lora], [1])
    sampler.applyConfig(grammarEvaluationState=state, temperature=1)
    return {"model": model, "context": context, "sampler": sampler, "lora": lora, "state": state}


def is_mapped(path):
    with open("/proc/self/maps") as maps:
        return str(path) in maps.read()


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.002)
    return condition()


@linux_only
@isolated
async def test_any_order_of_disposing_and_deleting_with_work_in_flight_frees_the_model(files, tmp_path):
    path, chance = shutil.copy(files.llama, tmp_path / "own.gguf"), random.Random(0)
    gc.collect()
    gc.freeze()  # so that the collections below are quick
    for order in itertools.permutations(["model", "context", "sampler", "lora"]):
        objects = await one_of_each(path, files.lora)
        queue(objects["context"], text(100))
        tasks = [
            await started(objects["context"].decodeBatch()),
            await started(objects["context"].sampleToken(-1, objects["sampler"])),
        ]
        assert is_mapped(path)
        del objects["state"]
        for name in order:
            if chance.random() < 0.4:
                await (objects[name].dispose() or asyncio.sleep(0))
            del objects[name]
            gc.collect()
        outcomes = {type(outcome) for outcome in await asyncio.gather(*tasks, return_exceptions=True)}
        assert outcomes <= {type(None), int, DisposedError}
        del tasks
        await asyncio.sleep(0)
        assert eventually(lambda: gc.collect() >= 0 and not is_mapped(path))
    gc.unfreeze()


@linux_only
@isolated
async def test_disposing_frees_memory_at_once(q8_path, files, tmp_path):
    path = shutil.copy(files.llama, tmp_path / "own.gguf")
    objects = await one_of_each(path, files.lora)
    await objects["model"].dispose()
    assert not is_mapped(path)

    model = await load(q8_path, useMmap=False)
    context = await open_context(model, contextSize=4096, sequences=1)  # 90 MiB, besides 138 MiB of weights
    for _ in range(4096 // 256):  # memory follows use
        await feed(context, [7] * 256)
    before = memory_in_use()
    await context.dispose()
    between = memory_in_use()
    await model.dispose()
    assert before - between > 80 * 2**20
    assert between - memory_in_use() > 100 * 2**20


@isolated
async def test_an_idle_context_and_its_thread_go_with_the_last_reference(kit):
    context = await open_context(kit.model)
    await feed(context, PROMPT)
    queue(context, PROMPT, position=99)
    with contextlib.suppress(llamaaddon.DecodeError):
        await context.decodeBatch()
    queue(context, text(200))
    await cancel(await started(context.decodeBatch()))
    thread, reference = context._worker._thread, weakref.ref(context)
    del context
    await asyncio.sleep(0)
    gc.collect()
    thread.join()
    assert reference() is None


@isolated
async def test_dependants_keep_their_model_alive(files):
    context = await open_context(await load(files.llama))
    gc.collect()
    assert_close(await logits_after(context, PROMPT), expected_logits(PROMPT))


@isolated
async def test_the_module_works_again_after_it_has_disposed_of_everything(files):
    objects = await one_of_each(files.llama, files.lora)
    await asyncio.gather(llamaaddon.dispose(), llamaaddon.dispose(), objects["context"].dispose())
    with raises(DisposedError):
        objects["sampler"].applyConfig()
    await llamaaddon.init()
    assert_close(await logits_after(await open_context(files.llama), PROMPT), expected_logits(PROMPT))


@pytest.mark.slow
@linux_only
@isolated
async def test_a_thousand_cycles_leave_no_memory_thread_or_descriptor(files):
    async def cycle():
        model = await load(files.llama)
        context = await open_context(model, contextSize=256, sequences=1, batchSize=8, threads=2)
        sampler, lora = AddonSampler(model), AddonModelLora(model, files.lora)
        await model.loadLora(lora)
        sampler.applyConfig(grammarEvaluationState=AddonGrammarEvaluationState(model, grammar))
        context.setLoras([lora], [1])
        await context.sampleToken(await feed(context, model.tokenize("Hi", False)), sampler)
        await model.dispose()

    process, grammar = psutil.Process(), AddonGrammar("root ::= [a-z]+")
    threads, descriptors = {thread.id for thread in process.threads()}, process.num_fds()
    for _ in range(20):
        await cycle()
    before = memory_in_use()
    for _ in range(1000):
        await cycle()
    assert memory_in_use() - before < 10e6
    assert process.num_fds() == descriptors
    assert eventually(lambda: {thread.id for thread in process.threads()} <= threads)


def memory_in_use():
    """Resident bytes; under AddressSanitizer, which keeps freed blocks resident, allocated bytes."""
    if not SANITIZED:
        return psutil.Process().memory_info().rss
    count = ctypes.CDLL(None)["__sanitizer_get_current_allocated_bytes"]
    count.restype = ctypes.c_size_t
    return count()


SCRIPT = """
import asyncio, os, sys, threading, time
import llamaaddon

model = llamaaddon.AddonModel(sys.argv[1], gpuLayers=0)
asyncio.run(model.init())
context = llamaaddon.AddonContext(model, threads=2)
asyncio.run(context.init())
sampler = llamaaddon.AddonSampler(model)

async def generate(tokens, context=context, sampler=sampler):
    context.disposeSequence(0)
    context.initBatch(len(tokens))
    context.addToBatch(0, 0, tokens, [len(tokens) - 1])
    await context.decodeBatch()
    return await context.sampleToken(-1, sampler, False, True)
"""


def assert_runs_silently(code, *arguments):
    result = run_python(SCRIPT + code, *arguments)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


ENDINGS = {
    "idle": "asyncio.run(generate([1, 2, 3]))",
    "decoding in an abandoned loop": """
loop = asyncio.new_event_loop()
threading.Thread(target=loop.run_forever, daemon=True).start()
work = asyncio.run_coroutine_threadsafe(asyncio.wait([loop.create_task(generate([1] * 2048))]), loop)
time.sleep(0.1)
""",
    "decoding in a task that was never awaited": """
async def main():
    global task
    task = asyncio.ensure_future(generate([1] * 2048))
    await asyncio.sleep(0.1)
    sys.exit(0)
asyncio.run(main())
""",
    "loading in an abandoned loop": """
other = llamaaddon.AddonModel(sys.argv[2], useMmap=False, onLoadProgress=lambda _: ready.set())
ready = threading.Event()
async def main():
    await asyncio.gather(other.init(), asyncio.Future(), return_exceptions=True)
threading.Thread(target=asyncio.run, args=(main(),), daemon=True).start()
ready.wait()
""",
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_script_that_ends_with_live_objects_exits_silently(files, q8_path, ending):
    assert_runs_silently(ENDINGS[ending], files.deep["attention"], q8_path)


def test_objects_outlive_their_event_loop_and_work_under_uvloop(files):
    code = """
expected = asyncio.run(generate([1, 2, 3]))
assert asyncio.run(generate([1, 2, 3])) == expected

async def after_a_timeout():
    try:
        await asyncio.wait_for(generate([1] * 2048), 0.02)
    except asyncio.TimeoutError:
        assert context.getSequenceKvCacheMaxPosition(0) == -1
        result = await generate([1, 2, 3])
        await model.dispose()
        return result

run = asyncio.run if sys.platform == "win32" else __import__("uvloop").run
assert run(after_a_timeout()) == expected
"""
    assert_runs_silently(code, files.endless)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
def test_a_forked_child_is_refused_its_parents_objects_and_can_make_its_own(files):
    code = """
import warnings
warnings.simplefilter("ignore", DeprecationWarning)  # Python warns about fork beside threads

async def in_the_child():
    for call in (
        context.decodeBatch,
        lambda: context.initBatch(1),
        lambda: context.sampleToken(-1, sampler),
        llamaaddon.AddonContext(model).init,
    ):
        try:
            await call()
            sys.exit("not refused")
        except llamaaddon.BackendError as error:
            assert "forked" in str(error)
    await model.dispose()
    async with llamaaddon.AddonModel(sys.argv[1], gpuLayers=0) as own:
        async with llamaaddon.AddonContext(own, threads=2) as own_context:
            assert await generate([1, 2, 3], own_context, llamaaddon.AddonSampler(own)) == expected

expected = asyncio.run(generate([1, 2, 3]))
if not (child := os.fork()):
    asyncio.run(in_the_child())
    sys.exit(0)
assert os.waitpid(child, 0)[1] == 0
assert asyncio.run(generate([1, 2, 3])) == expected
"""
    assert_runs_silently(code, files.llama)


def test_what_other_threads_print_during_a_load_is_not_lost(files):
    code = """
def identities():
    return [(os.fstat(descriptor).st_dev, os.fstat(descriptor).st_ino) for descriptor in (1, 2)]

def chatter():
    while not done.wait(0.0005):
        assert identities() == before
        printed.append(os.write(1, b".") + os.write(2, b"."))

before, done, printed = identities(), threading.Event(), []
llamaaddon.setLoggerLogLevel(0)
thread = threading.Thread(target=chatter)
thread.start()
while len(printed) < 20:
    asyncio.run(llamaaddon.AddonModel(sys.argv[1]).init())
done.set()
thread.join()
print(len(printed))
"""
    result = run_python(SCRIPT + code, files.llama)
    dots = "." * int(result.stdout.lstrip("."))
    assert (result.stdout, result.stderr) == (f"{dots}{len(dots)}\n", dots)


@isolated
async def test_a_misspelt_option_names_the_nearest(kit):
    for call, nearest in [
        (lambda: AddonModel(kit.files.llama, gpu_layers=0), "gpuLayers"),
        (lambda: llamaaddon.AddonContext(kit.model, {"contextSise": 1}), "contextSize"),
        (lambda: kit.sampler.applyConfig(temprature=1), "temperature"),
    ]:
        with raises(TypeError, match=f"did you mean '{nearest}'"):
            call()


@isolated
async def test_an_exception_in_the_progress_callback_fails_the_load(files):
    failures = [ZeroDivisionError()]

    def on_progress(fraction):
        if failures:
            raise failures.pop()

    model = AddonModel(files.llama, onLoadProgress=on_progress)
    with raises(ZeroDivisionError):
        await model.init()
    with raises(RuntimeError, match="not initialised"):
        model.tokenize("Hello", False)
    assert await model.init()


@isolated
async def test_the_progress_callback_runs_on_the_loop_and_may_call_back_in(kit):
    threads, tasks = set(), []

    def abort(fraction):
        threads.add(threading.current_thread())
        assert kit.model.tokenize("Hello", False).tolist() == PROMPT
        model.abortActiveModelLoad()

    model = AddonModel(kit.files.llama, onLoadProgress=abort)
    assert (await model.init(), threads) == (False, {threading.current_thread()})

    model = AddonModel(
        kit.files.llama, onLoadProgress=lambda _: tasks.append(asyncio.create_task(model.dispose()))
    )
    with contextlib.suppress(DisposedError):
        await model.init()
    await asyncio.gather(*tasks)
    with raises(DisposedError):
        model.tokenBos()


@isolated
async def test_an_exception_in_the_logger_is_reported_and_fails_nothing(kit):
    reports = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "unraisablehook", lambda report: reports.append(report.exc_type))
        llamaaddon.setLogger(lambda level, line: 1 / 0)
        context = await open_context(kit.files.llama)
        llamaaddon.setLogger(None)
    assert set(reports) == {ZeroDivisionError}
    assert_close(await logits_after(context, PROMPT), expected_logits(PROMPT))


@isolated
async def test_a_logger_may_call_back_in_even_to_log_more(kit):
    lines = []

    def logger(level, line):
        lines.append(line)
        kit.context.printTimings()
        llamaaddon.setLogger(logger)

    llamaaddon.setLogger(logger)
    kit.context.printTimings()
    assert "".join(lines).count("total time") == 1
    llamaaddon.setLogger(None)
    assert "".join(lines).count("total time") > 1


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
def test_a_child_forked_amid_work_compiles_schemas_and_is_refused_its_parents_stream(long_path):
    code = """
        import itertools, os, signal, sys, threading, time, llamaaddon

        def compile(number):
            members = {f"p{number}_{n}": {"pattern": f"^a{n}+$"} for n in range(100)}
            return llamaaddon.AddonGrammar.fromJsonSchema({"properties": members})

        with llamaaddon.SyncEngine(sys.argv[1], threads=1, context_size=1 << 16) as llm:
            stream = llm.complete("a", stream=True, ignore_eos=True)
            threading.Thread(target=lambda: all(map(compile, itertools.count())), daemon=True).start()
            for _ in range(5):
                time.sleep(0.01)
                if not (child := os.fork()):
                    signal.alarm(60)
                    compile(-1)
                    try:
                        list(stream)
                    except llamaaddon.BackendError:
                        os._exit(0)
                    os._exit(1)
                assert os.waitpid(child, 0)[1] == 0
            assert next(stream)
        os._exit(0)
    """
    done = run_python(code, long_path)
    assert done.returncode == 0, done.stderr

"""How large a context is by default, and that memory follows use."""

import asyncio
import json
import subprocess
import sys

import gguf
import pytest
from engines import GREEDY
from models import tiny_llama
from support import run_python
from tiny_hybrid import write_hybrid_model
from tiny_swa import write_swa_model

from llamaaddon import DecodeError, Engine, SyncEngine
from llamaaddon._host import system
from llamaaddon.models import convert_model

LONG = 131_072
CPU = {"gpu_layers": 0, "threads": 1}
MEASURING = """
    import gc, json, sys, psutil, llamaaddon, numpy
    from llamaaddon import SyncEngine
    def used():
        gc.collect()
        return psutil.Process().memory_info().rss
    before = used()
"""


def llama(folder, **config):
    source = tiny_llama.write_folder(folder / "source", config)
    return convert_model(source, folder / "llama.gguf", "f32")


@pytest.fixture(scope="module")
def long_paths(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    return {
        "plain": llama(folder, max_position_embeddings=LONG),
        "hybrid": write_hybrid_model(folder / "hybrid.gguf", context_length=LONG),
        "window": write_swa_model(folder / "window.gguf", context_length=LONG),
        "wide": write_swa_model(folder / "wide.gguf", layers=48, window=0, context_length=LONG),
    }


def leave_free(monkeypatch, size):
    monkeypatch.setattr(system, "memory", lambda: {"free": size, "total": 1 << 30})
    monkeypatch.setattr(system, "swap_space", lambda: {"free": 0, "total": 0})


def test_the_default_is_the_trained_length_unless_memory_is_short(long_paths, monkeypatch):
    for name in "plain", "hybrid", "window":
        with SyncEngine(long_paths[name], **CPU) as engine:
            assert engine.context_size == LONG <= engine.stats().cells_total
    leave_free(monkeypatch, 432 << 20)
    with SyncEngine(long_paths["wide"], **CPU) as engine:
        cells = engine.stats().cells_total
        assert engine.context_size == cells and 300 << 20 < cells * (48 * 256 + 1024) < 400 << 20


def test_more_than_the_model_takes_is_an_error_that_names_both(tiny_path, recurrent_path, tmp_path):
    with pytest.raises(ValueError, match=r"context_size is 4097, but .*tiny\.gguf takes at most 4096"):
        SyncEngine(tiny_path, context_size=4097).open()
    with SyncEngine(tiny_path, context_size=4097, cap_context_size=True) as engine:
        assert engine.context_size == 4096
    with SyncEngine(recurrent_path, context_size=100_000) as engine:
        assert engine.context_size == 100_000
    scaled = llama(tmp_path, rope_scaling={"rope_type": "linear", "factor": 4.0})
    assert gguf.GGUFReader(scaled).get_field("llama.context_length").contents() == 256
    assert SyncEngine(scaled, context_size=1024).estimate()["context_size"] == 1024
    with pytest.raises(ValueError, match="at most 1024"):
        SyncEngine(scaled, context_size=1025).open()


def test_by_default_phi_keeps_the_rope_of_short_prompts(phi_path):
    assert SyncEngine(phi_path).estimate()["context_size"] == 2048


def test_opening_takes_little_and_a_full_cache_what_probe_says(long_paths):
    flags = [
        "-m",
        long_paths["wide"],
        "--context-size=2048",
        "--sequences=3",
        "--gpu-layers=0",
        "--cache-ram=0",
    ]
    command = [sys.executable, "-m", "llamaaddon", "probe", "--json", *flags]
    estimate = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["estimate"]
    done = run_python(
        MEASURING
        + """
    with SyncEngine(sys.argv[1], gpu_layers=0) as engine:
        print(engine.context_size, used() - before)
    with SyncEngine(sys.argv[1], context_size=2048, sequences=3, gpu_layers=0, cache_ram=0) as engine:
        before = used()
        for token in range(4):
            engine.complete([token] * 2047, max_tokens=1)
        print(engine.context_size, engine.stats().cells_total, used() - before)
    """,
        long_paths["wide"],
    )
    size, opening, *planned, growth = map(int, done.stdout.split())
    assert size == LONG and opening < 200e6 < LONG * 48 * 256 / 8
    assert planned == [estimate["context_size"], estimate["cells"]] == [2048, 3 * 2048]
    host = estimate["devices"]["CPU"]
    assert growth == pytest.approx(host["cache"] + host["compute"], rel=0.25)


@pytest.mark.parametrize("model", ["plain", "hybrid", "window"])
async def test_when_the_machine_runs_short_requests_wait_and_get_their_answers(
    long_paths, model, monkeypatch
):
    prompts = [[token] * 300 for token in range(6)]
    options = {"max_tokens": 300, "logprobs": True, "ignore_eos": True, **GREEDY}
    async with Engine(long_paths[model], kv_type="f32", context_size=4096, **CPU) as engine:
        with monkeypatch.context() as patch:
            patch.setattr("llamaaddon.engine._cache.headroom._GRANT", 1)
            await engine.complete([9] * 900, max_tokens=1)
            leave_free(patch, 0)
            results = await asyncio.gather(*(engine.complete(prompt, **options) for prompt in prompts))
            stats = engine.stats()
            assert stats.preemptions and stats.cells_used <= 901 and not stats.parked_bytes
            with pytest.raises(DecodeError, match="no memory left"):
                await engine.complete([9] * 2000)
        for prompt, result in zip(prompts, results, strict=True):
            expected = await engine.score(prompt, result.tokens, cache_salt="new")
            assert result.logprobs == pytest.approx(expected.logprobs, abs=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["plain", "hybrid", "window"])
def test_100000_tokens_with_an_edit_in_the_middle(long_paths, model):
    done = run_python(
        MEASURING
        + """
    import random
    def say(role, size):
        return {"role": role, "content": "".join(random.choices("abcdefgh ", k=size))}
    template = "{% for m in messages %}<start>{{ m.role }}:{{ m.content }}<end>{% endfor %}<start>assistant:"
    with SyncEngine(sys.argv[1], chat_template=template) as engine:
        chat, memory = [say("user", 2000)], {}
        for turn in range(1, 51):
            reply = engine.chat(chat, max_tokens=2)
            memory[turn] = used() - before
            chat += [say("assistant", 100), say("user", 1883)]
        chat[50] = say("user", 10)
        edited = engine.chat(chat[:-2], max_tokens=2)
        print(json.dumps([reply.usage.prompt_tokens, edited.usage.cached_tokens, memory[5], memory[50]]))
    """,
        long_paths[model],
        timeout=1500,
    )
    size, cached, early, late = json.loads(done.stdout)
    assert size >= 100_000 and cached >= 44_000 and late <= 10 * early


def under_a_limit(code, *arguments):
    """`limit` acts as a container would, but kills nothing. The code fails if the process goes past it."""
    before = """
    import asyncio, random
    from llamaaddon._host import system
    def limit(size):
        global top
        top, process = used() + size, psutil.Process()
        mapped = process.memory_info().shared  # which the system may take back at any time
        def taken():
            now = process.memory_info()
            return now.rss + max(mapped - now.shared, 0)
        system.memory = lambda: {"total": top, "free": max(top - taken(), 0)}
        system.swap_space = lambda: {"total": 0, "free": 0}
    options = {"gpu_layers": 0, "threads": 1}
    """
    after = """
    assert int(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0]) * 1024 <= top
    """
    done = run_python(MEASURING + before + code + after, *arguments)
    assert done.returncode == 0, done.stderr


def test_a_burst_of_prompts_is_not_promised_the_same_memory_twice(long_paths):
    code = """
    async def main():
        async with llamaaddon.Engine(sys.argv[1], sequences=12, **options) as engine:
            await engine.complete([1], max_tokens=1)
            limit(122 << 20)
            await asyncio.gather(*(engine.complete([token] * 600, max_tokens=1) for token in range(12)))
    asyncio.run(main())
    """
    under_a_limit(code, long_paths["wide"])


def test_when_memory_is_short_new_conversations_take_the_place_of_old_ones(long_paths):
    code = """
    with SyncEngine(sys.argv[1], **options) as engine:
        engine.complete([1], max_tokens=1)
        limit(87 << 20)
        for token in range(200):
            engine.complete([token] * 300, max_tokens=1)
        hits = [engine.complete([token] * 301, max_tokens=1).usage.cached_tokens for token in range(190, 200)]
        assert hits == [300] * 10 and not engine.complete([0] * 301, max_tokens=1).usage.cached_tokens, hits
    """
    under_a_limit(code, long_paths["hybrid"])


def test_an_idle_engine_gives_its_memory_to_one_that_needs_it(long_paths):
    code = """
    with SyncEngine(sys.argv[1], **options) as first, SyncEngine(sys.argv[1], **options) as second:
        limit(142 << 20)
        answers = [first.complete([token] * 600, max_tokens=2, temperature=0).tokens for token in range(12)]
        second.complete([9] * 4800, max_tokens=1)
        assert first.stats().cells_used == 0
        assert first.complete([7] * 600, max_tokens=2, temperature=0).tokens == answers[7]
    """
    under_a_limit(code, long_paths["wide"])


def test_no_state_goes_to_or_from_the_disk_without_memory_for_it(long_paths, tmp_path, monkeypatch):
    monkeypatch.setattr("llamaaddon.engine._cache.headroom._GRANT", 1)
    scarce, plenty = 16 << 20, 1 << 30  # the first is within the margin, which only cells may take
    for free, cached, files in (scarce, 0, 0), (plenty, 0, 1), (scarce, 0, 1), (plenty, 99, 1):
        leave_free(monkeypatch, free)
        with SyncEngine(long_paths["plain"], cache_dir=tmp_path, **CPU) as engine:
            assert engine.complete([1] * 100, max_tokens=1).usage.cached_tokens == cached
        assert len([*tmp_path.glob("*.prompt")]) == files


@pytest.mark.parametrize(("kind", "taken"), [("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")])
def test_the_default_context_fits_within_a_ulimit(long_paths, kind, taken):
    code = f"""
    import resource
    resource.setrlimit(resource.{kind}, [psutil.Process().memory_info().{taken} + (2 << 30)] * 2)
    with SyncEngine(sys.argv[1], gpu_layers=0, threads=1) as engine:
        print(engine.context_size, len(engine.complete([1], max_tokens=2, ignore_eos=True).tokens))
    """
    done = run_python(MEASURING + code, long_paths["wide"])
    assert done.returncode == 0, done.stderr
    size, tokens = map(int, done.stdout.split())
    assert 16_384 < size < LONG and tokens == 2

"""A model's own head drafts what llama.cpp's driver does, and changes no answer."""

import asyncio
import json
import shutil

import numpy as np
import pytest
import shapes
from engines import GREEDY, opened, spy_on_steps, wait_until_idle
from headed import GEMMA, PROMPT_LENGTH, QWEN, RECORD, TEXT, write_all
from traffic import drive

from llamaaddon import AddonModel, Engine, ModelLoadError, SyncEngine
from llamaaddon._core.context import Part
from llamaaddon._core.model import MemoryKind
from llamaaddon.engine._drafts.costs import Costs, Rounds
from llamaaddon.engine._drafts.drafter import Acceptance

EXACT = {"threads": 1, "kv_type": "f32", "context_size": 512}
NAMES = ["qwen", "qwen-apart", "gemma"]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return write_all(tmp_path_factory.mktemp("heads"))


@pytest.fixture(scope="module")
def counting_path(tmp_path_factory):
    shape = shapes.counting(shapes.qwen35(8192, 4, 512, 256, (2, 1), (2, 2)), 0.8)
    return shapes.write(shape, tmp_path_factory.mktemp("counting") / "model.gguf")


@pytest.fixture
def eager(monkeypatch):
    """Drafts seem nearly free, and likely, however often they miss."""
    monkeypatch.setattr(Costs, "measured", lambda *_: 0.02)
    monkeypatch.setattr(Rounds, "measured", lambda *_: 0.02)
    monkeypatch.setattr(Costs, "lacks_a_plain_step", lambda *_: False)
    monkeypatch.setattr("llamaaddon.engine._drafts.lookup._EXPECTED", (0.9,) * 4)
    monkeypatch.setattr(Acceptance, "note", lambda *_, **__: None)


@pytest.mark.parametrize("way", ["plain", "rollback", "fork", "park"])
@pytest.mark.parametrize("name", NAMES)
def test_its_drafts_are_those_of_llama_cpps_driver(files, name, way):
    """The driver read each token once. Here a step may have had a wrong draft, or come through the cache."""
    recorded, found, start, sequence = json.loads(RECORD.read_text())[name], [], 0, 0
    with opened(files[name][0], **EXACT) as engine:
        context = engine._loaded.runner._context
        for end, *_ in recorded:
            wrong = [7] * (way == "rollback" and start > 0)
            inputs = TEXT[start:end] + wrong
            context.evaluate([Part(sequence, start, inputs, min(len(inputs), 4))])
            assert context.trim(sequence, end)
            if way in ("fork", "park"):
                state = context.save(sequence, way == "fork")
                if way == "fork":
                    context.share(sequence, 1 - sequence, 0, end)
                assert context.load(1 - sequence, state, way == "fork") and context.trim(sequence, 0)
                sequence = 1 - sequence
            drafted = [TEXT[start := end]]
            for _ in range(3):
                drafted.append(int(context.draft([(sequence, drafted[-1])])[0].argmax()))
            found.append([end, *drafted[1:]])
    assert found == recorded and recorded[0][0] == PROMPT_LENGTH
    assert len({tuple(draft) for _, *draft in recorded}) > len(recorded) / 2


@pytest.mark.parametrize("name", ["qwen", "gemma"])
def test_a_conversation_that_was_parked_gets_the_same_drafts(files, name):
    def drafted(*prompts):
        with opened(files[name][0], sequences=1, **EXACT) as engine:
            for prompt in prompts:
                result = asyncio.run(engine.complete(prompt, max_tokens=1))
            wait_until_idle(engine)
            return result.usage.cached_tokens, engine._loaded.runner._context.draft([(0, 300)])[0]

    cached, logits = drafted(TEXT * 2, TEXT[::-1] * 2, TEXT * 2 + [301])
    assert cached == 2 * len(TEXT) and logits == pytest.approx(drafted(TEXT * 2 + [301])[1], abs=1e-3)


@pytest.mark.parametrize("ram", [0, 1 << 30])
@pytest.mark.parametrize("name", ["qwen", "gemma"])
def test_rollbacks_forks_parking_and_cancels_leave_the_logits_of_a_run_without_drafts(
    files, small_pool, eager, name, ram
):
    stats = drive(files[name][0], 1, ram, requests=18)
    assert stats.cancelled and stats.drafted_tokens > 1000 and stats.accepted_tokens > 50


@pytest.mark.parametrize("model", ["hybrid_path", "recurrent_path"])
@pytest.mark.parametrize("source", ["prompt", "model"])
def test_so_it_is_with_other_drafts_on_a_recurrent_model(
    request, small_pool, eager, other_hybrid_path, model, source
):
    path = request.getfixturevalue(model)
    stats = drive(path, 2, 1 << 30, requests=18, draft=other_hybrid_path if source == "model" else None)
    assert stats.drafted_tokens > stats.accepted_tokens > 20


@pytest.mark.parametrize(
    "more",
    [GREEDY, {"n": 3}, {"regex": "[a-z0-9]*"}, {"logits_processor": lambda *_: None}],
    ids=lambda more: [*more][-1],
)
def test_a_good_head_saves_half_the_steps_also_after_a_cache_hit(counting_path, monkeypatch, more):
    options = {"max_tokens": 80, "seed": 1, "logprobs": True} | more
    with opened(counting_path, speculate=False, threads=1) as engine:
        expected = asyncio.run(engine.complete("Count" * 9, **options))
    with opened(counting_path, threads=1) as engine:
        steps = spy_on_steps(engine, monkeypatch)
        for _ in range(2):
            result = asyncio.run(engine.complete("Count" * 9, **options))
            assert [one.tokens for one in result.candidates] == [one.tokens for one in expected.candidates]
            assert result.logprobs == pytest.approx(expected.logprobs, abs=1e-3)
        assert result.usage.cached_tokens and len(set(result.tokens)) == 80
        assert len(steps) < (2 * 80 * 0.8 if "n" in more else 80)


def test_a_head_that_is_always_wrong_is_soon_left_alone(tmp_path):
    path = shapes.write(
        shapes.counting(shapes.qwen35(2048, 4, 512, 256, (2, 1), (2, 2)), 0), tmp_path / "m.gguf"
    )
    with SyncEngine(path, threads=1, gpu_layers=0) as engine:
        engine.complete("Count", max_tokens=400, seed=0)
        assert 0 < engine.stats().drafted_tokens < 30 and not engine.stats().accepted_tokens


@pytest.mark.parametrize("name", ["qwen", "gemma"])
def test_it_drafts_after_a_picture(files, name):
    with opened(files[name][0], **EXACT) as engine:
        context = engine._loaded.runner._context
        rows = np.random.default_rng(0).normal(size=(9, 64)).astype(np.float32)
        for position, inputs in (0, TEXT[:5]), (5, rows), (14, TEXT[:3]):
            context.evaluate([Part(0, position, inputs, 1)])
        assert np.isfinite(context.draft([(0, 300)])[0]).all()


def test_a_shortlist_changes_no_logit_that_it_keeps(counting_path):
    with opened(counting_path, threads=2) as engine:
        context, rows = engine._loaded.runner._context, []
        context.evaluate([Part(0, 0, [300, 301], 1)])
        for wanted in np.ones(256, bool), np.arange(256) % 50 == 0:
            context.shortlist(wanted)
            rows += context.draft([(0, 302)])
            context.trim(0, 2)
        is_ours = engine.model.getKernels() != "llama.cpp"
    kept = np.isfinite(rows[1])
    assert kept[wanted.repeat(32)].all() and (rows[1][kept] == rows[0][kept]).all()
    assert kept.mean() < 0.2 if is_ours else kept.all()


@pytest.mark.parametrize(("first", "second"), [(True, True), (True, False), (False, True)])
def test_a_stored_prompt_is_a_hit_with_or_without_the_head(files, tmp_path, first, second):
    results = []
    for speculate in first, second:
        with SyncEngine(files["qwen"][0], speculate=speculate, cache_dir=tmp_path, **EXACT) as engine:
            results.append(engine.complete(TEXT * 2, max_tokens=20, seed=0, logprobs=True))
            assert bool(engine.stats().drafted_tokens) == speculate
    assert results[1].usage.cached_tokens > 300 and results[1].tokens == results[0].tokens


def _without(layer, lost):
    return {name: size for name, size in layer.items() if name != lost}


def _damaged_heads():
    whole = shapes.with_head(QWEN)
    yield (
        "ffn_up",
        shapes.head_alone(whole._replace(layers=[*QWEN.layers, _without(whole.layers[-1], "ffn_up")])),
    )
    yield "128 values", shapes.head_alone(shapes.with_head(shapes.qwen35(512, 4, 128, 64, (2, 1), (2, 1))))
    yield "vocabulary size", shapes.head_alone(whole)._replace(vocabulary=1024)
    yield "gemma4", shapes.assistant(GEMMA, 32)


@pytest.mark.parametrize(("reason", "head"), list(_damaged_heads()), ids=lambda value: str(value)[:15])
def test_a_wrong_head_is_an_error_if_it_was_named_and_else_a_warning(files, tmp_path, reason, head):
    model = shutil.copy(files["qwen-apart"][0], tmp_path)
    side = shapes.write(head, tmp_path / "mtp-model.gguf", shapes.Type.F32)
    with pytest.raises(ModelLoadError, match=f"draft head in .*mtp-model.gguf.*{reason}"):
        SyncEngine(model, draft=side, **EXACT).open()
    with pytest.warns(UserWarning, match="runs without it"), SyncEngine(model, **EXACT) as engine:
        assert len(engine.complete(TEXT, max_tokens=5, ignore_eos=True).tokens) == 5


@pytest.mark.parametrize("name", ["qwen-apart", "gemma"])
async def test_a_head_is_not_a_model(files, name):
    for opening in Engine(files[name][1]).open, AddonModel(files[name][1]).init:
        with pytest.raises(ModelLoadError, match="is a draft head, not a model"):
            await opening()


def test_a_file_with_a_damaged_head_or_none_still_runs(tmp_path):
    whole = shapes.with_head(QWEN)
    damaged = whole._replace(given={"blk.4.nextn.hnorm": (np.full(64, np.nan, np.float32), shapes.Type.F32)})
    with (
        pytest.warns(UserWarning, match="not numbers"),
        SyncEngine(shapes.write(damaged, tmp_path / "a.gguf")) as one,
    ):
        expected = one.complete(TEXT, max_tokens=5, **GREEDY).tokens
    headless = damaged._replace(layers=[*QWEN.layers, {}], given=None)
    with SyncEngine(shapes.write(headless, tmp_path / "b.gguf")) as other:
        assert other.complete(TEXT, max_tokens=5, **GREEDY).tokens == expected


@pytest.mark.parametrize("name", NAMES)
def test_the_estimate_counts_the_head_and_the_rollback(files, name):
    with_drafts, without = (
        Engine(files[name][0], speculate=speculate, gpu_layers=0, **EXACT).estimate()["devices"]["CPU"]
        for speculate in (None, False)
    )
    assert with_drafts["weights"] > without["weights"] and with_drafts["compute"] > without["compute"]
    if name != "gemma":  # three snapshots in each of five sequences, a copy in four, and the head's cells
        state = 3 * (2 * 32 * 32 + 3 * 128) * 4
        cells = 2560 * 2 * 256 * 4
        assert with_drafts["cache"] - without["cache"] == pytest.approx(19 * state + cells, rel=0.05)


@pytest.mark.parametrize("name", ["qwen", "qwen-apart"])
def test_a_head_takes_no_memory_where_no_draft_can_be_taken_back(files, name, monkeypatch):
    monkeypatch.setattr(MemoryKind, "rolls_back", False)  # as in DeepSeek V4
    by_default, without = (
        Engine(files[name][0], speculate=speculate, gpu_layers=0, **EXACT).estimate()["devices"]["CPU"]
        for speculate in (None, False)
    )
    assert by_default["total"] == without["total"]

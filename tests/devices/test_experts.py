"""A mixture of experts that is too large for its devices, which here are RPC workers."""

import pytest
import shapes
from devices.rpc_workers import logits
from devices.test_estimate import assert_matches_a_load

from llamaaddon import AddonModel, Engine
from llamaaddon.devices import estimate_memory, estimate_offloaded

CONTEXT = {"contextSize": 256, "batchSize": 32}
EXPERTS = 3 * 16 * 256 * 256 * 4  # bytes in each of the eight layers
TOKENS = [*range(300, 320)]


def write_mixture(path):
    shape = shapes.qwen35(512, 8, 256, 256, (2, 1), (2, 1), experts=16, state=32)
    shape.facts["expert_used_count"] = 16  # so no tie can matter
    return shapes.write(shape, path, shapes.Type.F32)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_mixture(tmp_path_factory.mktemp("experts") / "model.gguf")


def _needed(path, workers, **options):
    estimate = estimate_memory(path, {"rpc": workers[:1], "devices": [], **options}, CONTEXT)
    return estimate["devices"][workers[0]]["total"]


@pytest.mark.parametrize("count", [3, -1])
async def test_the_logits_are_the_cpus_and_the_weights_lie_where_the_estimate_says(path, workers, count):
    async with AddonModel(path, gpuLayers=0) as model:
        expected = await logits(model, TOKENS)
    options = {"rpc": workers[:1], "devices": [], "cpuExperts": count}
    async with AddonModel(path, options) as model:
        assert await logits(model, TOKENS) == pytest.approx(expected, abs=0.02)
    await assert_matches_a_load(path, options, CONTEXT)
    estimate = estimate_memory(path, options, CONTEXT)
    assert (estimate["offloaded_layers"], estimate["cpu_experts"]) == (9, count % 9)
    assert estimate["devices"]["CPU"]["weights"] == pytest.approx(count % 9 * EXPERTS, rel=0.05)


@pytest.mark.parametrize("spared", [0, 3, 8])
def test_as_many_experts_as_fit_join_every_layer(path, workers, leave_room, spared):
    leave_room(_needed(path, workers, cpuExperts=spared) + EXPERTS // 4, 0)
    estimate = estimate_offloaded(path, {"rpc": workers[:1], "devices": []}, CONTEXT)
    assert (estimate["offloaded_layers"], estimate["cpu_experts"], estimate["fits"]) == (9, spared, True)


def test_two_devices_fill_alike_although_their_layers_differ(path, workers, leave_room):
    leave_room(*[_needed(path, workers, cpuExperts=4) // 2 + EXPERTS] * 2)
    estimate = estimate_offloaded(path, {"rpc": workers, "devices": []}, CONTEXT)
    assert estimate["offloaded_layers"] == 9 and 0 < estimate["cpu_experts"] <= 4 and estimate["fits"]


def test_with_less_room_some_layers_go_without_their_experts(path, workers, leave_room):
    leave_room(_needed(path, workers, cpuExperts=-1) * 2 // 3, 0)
    estimate = estimate_offloaded(path, {"rpc": workers[:1], "devices": []}, CONTEXT)
    assert 2 < estimate["offloaded_layers"] == estimate["cpu_experts"] + 1 < 9


async def test_the_engine_places_them_so_unless_it_is_told_otherwise(path, workers, leave_room):
    async def run(**options):
        engine = Engine(path, devices=[], context_size=64, sequences=1, threads=1, **options)
        estimate = engine.estimate()
        async with engine:
            tokens = (await engine.complete(TOKENS, temperature=0, max_tokens=6, ignore_eos=True)).tokens
            assert engine.model.getOffloadedLayers() == estimate["offloaded_layers"]
        return tokens, estimate["offloaded_layers"], estimate["cpu_experts"]

    expected, *_ = await run()
    leave_room(6 * EXPERTS, 0)
    tokens, layers, spared = await run(rpc=workers[:1])
    assert tokens == expected and layers == 9 and 2 < spared < 8
    tokens, layers, spared = await run(rpc=workers[:1], cpu_experts=0)
    assert tokens == expected and 0 < layers < 7 and spared == 0
    assert await run(rpc=workers[:1], cpu_experts=-1) == (expected, 9, 8)
    with pytest.raises(ValueError, match="cpu_experts"):
        Engine(path, cpu_experts=-2)

"""Whatever the cache does with conversations, each answer has the logits that a new Engine gives."""

import asyncio

import pytest
import shapes
from engines import together
from gguf import GGMLQuantizationType
from traffic import EXACT, SIZE, drive

from llamaaddon import Engine


@pytest.mark.parametrize("ram", [0, 600_000, 1 << 30])
@pytest.mark.parametrize("model", ["tiny_path", "hybrid_path", "swa_path", "recurrent_path", "phi_path"])
def test_conversations_edits_forks_cancels_and_preemptions(request, small_pool, model, ram):
    stats = drive(request.getfixturevalue(model), ram, ram)
    assert stats.cancelled and stats.cached_tokens > stats.prompt_tokens / 3 * (ram > 10**6)
    assert stats.preemptions or stats.cells_total > SIZE  # where each sequence has cells of its own


@pytest.mark.parametrize(
    "shape",
    [
        shapes.qwen35(512, 4, 64, 64, (2, 1), (2, 1), experts=2, state=32),
        shapes.mamba2(512, 2, 64, 2, state=32),
    ],
    ids=lambda shape: shape.architecture,
)
def test_states_that_our_kernels_update_in_place_agree_with_llama_cpps(small_pool, tmp_path, shape):
    shape.facts.update(
        {"expert_used_count": 2} if "expert_count" in shape.facts else {}
    )  # so no tie can matter
    path = shapes.write(shape, tmp_path / "own.gguf", GGMLQuantizationType.F32)
    assert drive(path, 5, 1 << 30, reference="llama.cpp", threads=2).cancelled


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("model", ["tiny_path", "hybrid_path", "swa_path", "recurrent_path", "phi_path"])
def test_and_for_longer(request, small_pool, tmp_path, model, seed):
    more = [{"sequences": 1}, {"flash_attention": False}, {"sequences": 8}, {"cache_dir": tmp_path}][seed]
    drive(request.getfixturevalue(model), seed, 2_000_000, 144, **more)


async def test_a_resumed_answer_may_end_a_batch_where_its_prompt_ends(hybrid_path, monkeypatch):
    monkeypatch.setattr("llamaaddon.engine._planning._LARGEST_POOL", 0)
    options = {"logprobs": True, "ignore_eos": True, "max_tokens": 300}
    async with Engine(hybrid_path, cache_ram=0, **EXACT | {"context_size": 1024}) as engine:
        prompts = [[1] * 400, [2] * 512]  # the second is read again in one whole batch
        tasks = await together(engine, *(engine.complete(prompt, **options) for prompt in prompts))
        results = await asyncio.gather(*tasks)
        expected = await engine.score(prompts[1], results[1].tokens, cache_salt="new")
        assert engine.stats().preemptions and results[1].logprobs == pytest.approx(
            expected.logprobs, abs=0.01
        )

"""What each release stored still opens, and holds the same values. `record.py` wrote the folders."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from models import tiny_llama
from released import record
from support import feed

import llamaaddon
from llamaaddon.rwkv import State

HERE = Path(__file__).parent
RWKV_VERSIONS = {"11aec9d": [1], "23ffae1": [1, 2]}
WITH_PROMPTS = ["23ffae1"]


@pytest.fixture(params=RWKV_VERSIONS)
def release(request):
    return HERE / request.param


@pytest.mark.parametrize("sequences", [1, 4])
async def test_a_converted_model_opens_and_continues_its_saved_sequence(release, sequences):
    async with (
        llamaaddon.AddonModel(release / "converted.gguf", gpuLayers=0) as model,
        llamaaddon.AddonContext(model, contextSize=256, sequences=sequences) as context,
    ):
        tokens = await context.loadSequenceStateFromFile(release / "sequence.state", 0, 256)
        assert tokens.tolist() == record.TOKENS
        logits = context.getLogits(await feed(context, [33]))
    assert logits == pytest.approx(
        tiny_llama.forward(tiny_llama.weights(), [*record.TOKENS, 33])[-1], abs=0.1
    )


def test_the_cache_is_still_found(release, tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMAADDON_CACHE", str(tmp_path))
    source, names = tiny_llama.write_folder(tmp_path / "tiny"), tmp_path / "models/names"
    names.mkdir(parents=True)
    for file in (release / "names").iterdir():
        (names / file.name).write_text(file.read_text().replace("FOLDER", release.as_posix()))
    assert llamaaddon.resolve_model(record.HUB_NAME) == release / "converted.gguf"

    cached = shutil.copy2(release / "converted.gguf", names.parent / record.cached_name(source))
    assert llamaaddon.resolve_model(source) == cached
    assert cached.stat().st_mtime_ns == (release / "converted.gguf").stat().st_mtime_ns


def test_saved_and_pickled_rwkv_states_open(release):
    for version in RWKV_VERSIONS[release.name]:
        pickled = pickle.loads((release / f"rwkv-{version}.pickle").read_bytes())
        for state in State.load(release / f"rwkv-{version}.npz"), pickled:
            for array, expected in zip(state, record.rwkv_state(version), strict=True):
                np.testing.assert_array_equal(array, expected)


@pytest.mark.parametrize("ending", [b"", b", and more"])
@pytest.mark.parametrize("kind", record.KINDS)
@pytest.mark.parametrize("release", WITH_PROMPTS, indirect=True)
def test_a_stored_prompt_is_a_hit_and_gives_the_answer_of_a_cold_start(release, kind, ending, tmp_path):
    (folder := tmp_path / "prompts").mkdir(0o700)
    for file in (release / "prompts" / kind).iterdir():  # git keeps neither the owner nor the permissions
        shutil.copyfile(file, folder / file.name).chmod(0o600)
    model, prompt = record.unpack_model(kind, tmp_path), [*record.PROMPT, *ending]
    warm, cold = (record.answer(model, prompt, cache_dir) for cache_dir in (folder, None))

    # With another llama.cpp, the cache is documented to start cold.
    if (release / "prompts/llama-version.txt").read_text().strip() == llamaaddon.probe()["llama_cpp"]:
        assert warm.usage.cached_tokens >= len(record.PROMPT) - 1
    else:
        assert warm.usage.cached_tokens == 0
    assert (warm.tokens, cold.usage.cached_tokens) == (cold.tokens, 0)
    assert warm.logprobs == pytest.approx(cold.logprobs, abs=0.01)

"""What each release offered still works, and what it stored still opens. `record.py` wrote the folders."""

import importlib
import json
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


@pytest.fixture(params=["11aec9d"])
def release(request):
    return Path(__file__).with_name(request.param)


def recorded(release, part):
    text = (release / "surface.json").read_text("utf-8")
    # The one default that has changed on purpose. It changes the speed, and not what is sampled.
    return json.loads(text.replace(".speculate=False", ".speculate=None"))[part]


def lost(then, now):
    """What a caller could rely on then, and cannot now. A parameter may be added if it has a default."""
    if isinstance(then, dict):
        return [
            f"{name}: {problem}"
            for name in then
            for problem in (lost(then[name], now[name]) if name in now else ["gone"])
        ]
    old, new = then.split(), now.split()
    ordered = [one for one in old if one[0] not in ".*"]
    required = [one for one in new if one not in old and "=" not in one and "*" not in one]
    return [f"{then} became {now}"] * bool(new[: len(ordered)] != ordered or set(old) - set(new) or required)


def test_the_comparison_notices_what_would_break_a_caller():
    then = {"f": {"call": "a b=1 .c=2"}}
    for broken in "b=1 a .c=2", "a b=2 .c=2", "a b=1", "a b=1 .c=2 .d":
        assert lost(then, {"f": {"call": broken}})
    assert lost(then, {"f": {"await": "a b=1 .c=2"}})
    assert not lost(then, {"f": {"call": "a b=1 d=3 .e=4 .c=2"}, "g": {}})


def test_every_import_path_holds_its_names_with_their_members_and_arguments(release):
    names = recorded(release, "names")
    for path, held in recorded(release, "paths").items():
        module = importlib.import_module(path)
        now = {name: record.describe(getattr(module, name)) for name in held}
        assert lost({name: names[name] for name in held}, now) == [], path


def test_every_flag_is_still_there(release):
    for command, flags in recorded(release, "flags").items():
        assert set(flags) <= set(record.flags(command)), command


async def test_a_converted_model_opens_and_continues_its_saved_sequence(release):
    async with (
        llamaaddon.AddonModel(release / "converted.gguf", gpuLayers=0) as model,
        llamaaddon.AddonContext(model, contextSize=256) as context,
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


def test_rwkv_states_and_pickled_results_open(release):
    result, score, pickled = pickle.loads((release / "objects.pickle").read_bytes())
    assert result.value == result.text == bytes(result.tokens).decode()
    assert (score.tokens, score.usage.prompt_tokens) == ([33], len(record.TOKENS))
    for state in State.load(release / "rwkv.npz"), pickled:
        for array, expected in zip(state, record.rwkv_state(), strict=True):
            np.testing.assert_array_equal(array, expected)

"""`cache_dir`: prompts outlive the Engine, and nothing on the disk can cause a wrong answer."""

import os
import random
import resource
import shutil
import stat
import subprocess
import sys

import pytest
from lora_files import write_lora
from models import tiny_llama

from llamaaddon import SyncEngine
from llamaaddon.models import convert_model

TEXT = [random.Random(index).randrange(256) for index in range(700)]
OPTIONS = {"context_size": 1024, "threads": 1, "kv_type": "f32", "gpu_layers": 0}


def ask(path, folder, prompt, lora=None, **options):
    """From a new Engine: what came from the cache, and the answer's log-probabilities."""
    with SyncEngine(path, cache_dir=folder, **OPTIONS | options) as engine:
        result = engine.complete(
            prompt, max_tokens=4, temperature=0, logprobs=True, ignore_eos=True, lora=lora
        )
    return result.usage.cached_tokens, pytest.approx(result.logprobs, abs=2e-3)


def right(path, prompt, **options):
    return ask(path, None, prompt, **options)[1].expected


def stored(folder):
    return sorted(folder.glob("*.prompt"))


def test_a_new_process_reuses_the_longest_stored_beginning(tiny_path, tmp_path):
    script = f"""
import llamaaddon
with llamaaddon.SyncEngine({str(tiny_path)!r}, cache_dir={str(tmp_path / "new")!r}, **{OPTIONS}) as engine:
    for prompt in {[[*TEXT[:100], *[7] * 100], TEXT[:300], TEXT[:600]]}:
        engine.complete(prompt, max_tokens=1)
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=tmp_path)
    folder = tmp_path / "new"
    assert len(stored(folder)) == 2  # the longest took the place of its own beginning
    assert {stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()} == {0o600}
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    for prompt, cached in (TEXT[:600], 599), ([*TEXT[:450], 1, 2], 450), (TEXT, 600), ([9] * 50, 0):
        assert ask(tiny_path, folder, prompt) == (cached, right(tiny_path, prompt))


@pytest.mark.parametrize("kind", ["rwkv_path", "hybrid_path", "swa_path"])
def test_a_state_that_cannot_be_rewound_resumes_from_its_checkpoints(request, kind, tmp_path):
    path = request.getfixturevalue(kind)
    assert ask(path, tmp_path, TEXT[:400])[0] == 0
    for prompt, cached in [
        (TEXT[:400], 399),
        (TEXT[:430], 399),
        ([*TEXT[:380], 1, 2, 3], 256),
        ([*TEXT[:380], 4, 5, 6], 380),
    ]:
        assert ask(path, tmp_path, prompt) == (cached, right(path, prompt))


def test_whatever_changes_the_cells_changes_the_key(tiny_path, tmp_path):
    prompt, folder = TEXT[:100], tmp_path / "cache"
    model = shutil.copy(tiny_path, tmp_path / "model.gguf")
    ask(model, folder, prompt)
    assert (
        ask(tiny_path, folder, prompt, sequences=2, context_size=512)[0] == 99
    )  # the same weights elsewhere
    assert ask(model, folder, prompt, kv_type="f16")[0] == 0

    before = os.stat(model)
    with open(model, "r+b") as file:  # one weight, with the size and the time as they were
        file.seek(before.st_size // 2 // 4 * 4 + 4)
        file.write(bytes(4))
    os.utime(model, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert ask(model, folder, prompt)[0] == 0


def test_an_adapter_and_its_scale_are_in_the_key(tiny_path, tmp_path):
    prompt, folder, lora = TEXT[:40], tmp_path / "cache", write_lora(tmp_path / "a.gguf", tiny_path, seed=1)
    found = [ask(tiny_path, folder, prompt, lora=each)[0] for each in (None, lora, (lora, 0.5), lora)]
    write_lora(lora, tiny_path, seed=2)
    assert [*found, ask(tiny_path, folder, prompt, lora=lora)[0]] == [0, 0, 0, 39, 0]


def test_a_damaged_or_foreign_file_is_a_miss(tiny_path, tmp_path):
    prompt, folder = TEXT[:100], tmp_path / "cache"
    other = convert_model(
        tiny_llama.write_folder(
            tmp_path / "other", {"max_position_embeddings": 4096}, tensors=tiny_llama.weights(5)
        ),
        tmp_path / "other.gguf",
        "f32",
    )
    ask(other, tmp_path / "foreign", prompt)
    ask(tiny_path, folder, prompt)
    [path], expected = stored(folder), right(tiny_path, prompt)
    good = path.read_bytes()
    flips = [
        good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :] for at in (0, 8, 20, 44, 48, 52, 60, 99, 9000)
    ]
    for data in b"", good[:-1], good + b"x", stored(tmp_path / "foreign")[0].read_bytes(), *flips:
        path.write_bytes(data)
        assert ask(tiny_path, folder, prompt) == (0, expected)
        assert path.read_bytes() == good  # and it has been stored again
    path.unlink()
    os.mkfifo(path)
    for memo in folder.glob("*.digest"):
        memo.write_text("nonsense")
    assert ask(tiny_path, folder, prompt) == (0, expected)


def test_the_least_recently_used_go_and_other_files_stay(tiny_path, tmp_path):
    (tmp_path / "notes.txt").write_bytes(bytes(10**6))
    a, b, c = ([letter] * 100 for letter in b"abc")
    ask(tiny_path, tmp_path, a)
    [first] = stored(tmp_path)
    (left := tmp_path / f"{first.name}.partial-killed").mkdir()
    os.utime(left, (0, 0))
    size = {"cache_size": int(2.5 * first.stat().st_size)}
    assert [ask(tiny_path, tmp_path, each, **size)[0] for each in (b, a, c, a, b)] == [0, 99, 0, 99, 0]
    assert len(stored(tmp_path)) == 2 and (tmp_path / "notes.txt").exists() and not left.exists()
    assert [ask(tiny_path, tmp_path, each, **size)[0] for each in (TEXT, TEXT, a)] == [0, 0, 99]  # too large


def test_a_full_disk_or_a_lost_folder_costs_a_miss(tiny_path, tmp_path, caplog):
    expected, limits = right(tiny_path, TEXT), resource.getrlimit(resource.RLIMIT_FSIZE)
    with SyncEngine(tiny_path, cache_dir=tmp_path / "cache", **OPTIONS) as engine:
        shutil.rmtree(tmp_path / "cache")
        engine.complete([5] * 50, max_tokens=1)
    assert len(stored(tmp_path / "cache")) == 1
    script = f"""
import logging, resource, llamaaddon
logging.basicConfig()
resource.setrlimit(resource.RLIMIT_FSIZE, (4096, {limits[1]}))
with llamaaddon.SyncEngine({str(tiny_path)!r}, cache_dir="full", **{OPTIONS}) as engine:
    engine.complete({TEXT}, max_tokens=1)
"""
    done = subprocess.run(
        [sys.executable, "-c", script], check=True, cwd=tmp_path, capture_output=True, text=True
    )
    assert "cannot store a prompt" in done.stderr
    assert [path.suffix for path in (tmp_path / "full").iterdir()] == [".digest"]
    assert ask(tiny_path, tmp_path / "full", TEXT) == (0, expected)


def test_open_engines_share_a_folder(tiny_path, tmp_path):
    with SyncEngine(tiny_path, cache_dir=tmp_path, **OPTIONS) as reader:
        assert reader.complete([1] * 50, max_tokens=1).usage.cached_tokens == 0
        ask(tiny_path, tmp_path, TEXT)
        found = reader.complete(TEXT, max_tokens=1, n=6)
    assert [each.usage.cached_tokens for each in found.candidates] == [699, *[700] * 5]


@pytest.mark.parametrize("user", ["", "a"])
def test_a_users_prompt_is_compared_to_its_last_token(tiny_path, tmp_path, user):
    for prompt, cached in (TEXT[:100], 0), ([*TEXT[:95], *[7] * 20], 95):
        with SyncEngine(tiny_path, cache_dir=tmp_path, **OPTIONS) as engine:
            found, fresh = (
                engine.score(prompt, [1, 2], user=user, cache_salt=salt) for salt in (None, str(cached))
            )
        assert found.usage.cached_tokens == cached and found.logprobs == pytest.approx(
            fresh.logprobs, abs=2e-3
        )

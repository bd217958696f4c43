"""Gemma 3's and Qwen-VL's ways of placing a picture give what mtmd's own helper gives, cached or not."""

import runpy
import threading
from pathlib import Path

import numpy as np
import pytest

from images.drawing import asking, noise
from images.tiny_vision import PROJECTORS
from llamaaddon import SyncEngine
from llamaaddon._core.projector import Projector

Mtmd = runpy.run_path(Path(__file__).parents[2] / "benchmarks/subjects/bare_mtmd.py")["Mtmd"]

WIDE, TALL, LARGE = noise(56, 24), noise(24, 72, 1), noise(200, 176, 2)  # the last takes Qwen three steps


@pytest.fixture(params=PROJECTORS)
def pair(request, models):
    path = models[request.param]
    reference = Mtmd(path, path.with_name("mmproj-F32.gguf"), 1)
    with SyncEngine(path, threads=1, gpu_layers=0) as engine:
        yield engine, reference
    reference.close()


def agree(pair, *parts):
    engine, reference = pair
    rows = []
    options = {"max_tokens": 2, "logit_bias": {65: 100}, "temperature": 0}
    result = engine.chat(asking(*parts), logits_processor=lambda _, row: rows.append(row.copy()), **options)
    text = "".join(part if isinstance(part, str) else "<__media__>" for part in parts)
    images = [part for part in parts if not isinstance(part, str)]
    for row, answer in zip(rows, ("", "A"), strict=True):
        expected = reference.logits(f"<start>user:{text}<end><start>ai:{answer}", images)
        assert np.abs(row - expected).max() < 0.02 < expected.std() / 20
    assert result.usage.prompt_tokens == reference.prompt_tokens - 1
    return result.usage


def test_several_images_agree_with_the_helper(pair):
    agree(pair, "See ", WIDE, " and ", TALL, WIDE, "?")
    agree(pair, LARGE, "What?")


def test_a_second_question_encodes_nothing_and_a_changed_pixel_misses(pair, encoded):
    first = agree(pair, LARGE, "What is it?")
    again = agree(pair, LARGE.copy(), "Why?")
    left = first.prompt_tokens - again.cached_tokens - 5
    has_state = pair[0].model.getMetadata()["general.architecture"] in ("qwen35", "gemma3")
    assert (len(encoded), left) == (1, len("What is it?" if has_state else "at is it?"))
    changed = LARGE.copy()
    changed[100, 100, 1] ^= 1
    assert agree(pair, changed, "Why?").cached_tokens <= len("<user:<")
    assert len(encoded) == 2


def test_a_long_talk_about_pictures_encodes_each_once(pair, encoded):
    messages = []
    for seed in range(4):
        messages += asking(noise(40, 40, seed), "And this one, which comes after the others?")
        messages.append(pair[0].chat(messages, max_tokens=3, logit_bias={65: 100}).message)
    assert len(encoded) == 4


def test_a_picture_that_was_cancelled_half_way_is_read_again(models, monkeypatch):
    path = models["qwen2vl"]
    reference = Mtmd(path, path.with_name("mmproj-F32.gguf"), 1)
    with SyncEngine(path, threads=1, gpu_layers=0, sequences=1) as engine:
        runner = engine._loaded.runner
        advance = runner._advance

        def cancelling(chunk, *rest):
            advance(chunk, *rest)
            if chunk.start in chunk.task.spans:
                raise RuntimeError("stopped")

        with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="stopped"):
            patch.setattr(runner, "_advance", cancelling)
            engine.chat(asking(LARGE, "What?"))
        assert agree((engine, reference), LARGE, "What?").cached_tokens == len("<user:<")
    reference.close()


def test_a_stream_moves_while_a_tile_is_encoded_and_a_cancel_ends_the_picture(qwen, monkeypatch):
    began, may_end, encode, calls = threading.Event(), threading.Event(), Projector.encode, []

    def held(*given):
        calls.append(began.set())
        assert may_end.wait(60)
        return encode(*given)

    monkeypatch.setattr(Projector, "encode", held)
    looking = qwen.chat(asking(WIDE, TALL, "?"), stream=True)
    assert began.wait(60)
    assert qwen.complete("a", max_tokens=20, logit_bias={65: 100}).text == "A" * 20
    looking.close()
    assert qwen.complete("b", max_tokens=1, logit_bias={65: 100}).text == "A"
    may_end.set()
    assert qwen.chat(asking(TALL, "?"), max_tokens=1, logit_bias={65: 100}).text == "A"
    assert len(calls) == 2


def test_requests_that_come_together_share_a_picture(qwen, encoded):
    streams = [qwen.chat(asking(LARGE, text), stream=True, max_tokens=2) for text in "abc"]
    threads = [threading.Thread(target=list, args=[stream]) for stream in streams]
    for act in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            act(thread)
    assert sorted(stream.result.usage.cached_tokens > 550 for stream in streams) == [False, True, True]
    assert len(encoded) == 1


@pytest.mark.parametrize("tier", ["ram", "disk"])
@pytest.mark.parametrize("family", PROJECTORS)
def test_a_picture_comes_back_from_ram_and_from_disk(models, family, tier, encoded, tmp_path):
    path = models[family]
    reference = Mtmd(path, path.with_name("mmproj-F32.gguf"), 1)
    options = {
        "threads": 1,
        "gpu_layers": 0,
        "sequences": 1,
        "cache_dir": tmp_path if tier == "disk" else None,
    }
    engine, parts = SyncEngine(path, **options).open(), ["Please look at these two pictures: ", LARGE, WIDE]
    first = agree((engine, reference), *parts, "What are they?")
    if tier == "disk":
        engine.close()
        engine = SyncEngine(path, **options).open()
    else:
        engine.complete([1] * (engine.context_size - 1), max_tokens=1)
    again = agree((engine, reference), *parts, "Why?")
    assert again.cached_tokens >= first.prompt_tokens - len("What are they?><ai:") and len(encoded) == 2
    agree((engine, reference), *parts[:2], TALL, "Why?")
    assert len(encoded) >= 3
    engine.close()
    reference.close()

"""Every pattern and phrase in the table is one that the pinned llama.cpp really writes.

The line for experts on the CPU needs a device, so `test_experts.py` has it.
"""

import contextlib
import re
from pathlib import Path

import pytest
import shapes

import llamaaddon
from llamaaddon._host import llama_log
from llamaaddon.devices.memory import Planner

LIBRARIES = Path(llamaaddon._addon.__file__).with_name("lib")


@pytest.fixture(scope="module")
def log(tiny_path):
    options = {"gpuLayers": 0, "overridesList": [("llama.rope.freq_base", "text")]}
    with contextlib.closing(Planner(tiny_path, options, None)) as planner:
        outline = planner.outline(0)
        return outline.log + outline.rehearse({"contextSize": 256})[0] + llamaaddon.systemInfo()


@pytest.fixture(scope="module")
def compiled():
    return b"".join(
        file.read_bytes() for file in LIBRARIES.iterdir() if re.match(r"lib(llama|ggml(-base)?)\.", file.name)
    )


@pytest.fixture(scope="module")
def hybrid_log(tmp_path_factory):
    path = shapes.write(
        shapes.with_head(shapes.SHAPES["tiny-hybrid"]()), tmp_path_factory.mktemp("log") / "m.gguf"
    )
    with contextlib.closing(Planner(path, {"gpuLayers": 0}, None)) as planner:
        return planner.outline(0).log + planner.outline(0).rehearse({"contextSize": 256})[0]


@pytest.mark.parametrize("name", sorted(llama_log.PATTERNS.keys() - {"cpu variant", "on the cpu"}))
def test_a_pattern_matches_a_real_log(log, hybrid_log, name):
    assert llama_log.find(name, log + hybrid_log)


def test_the_log_says_what_the_model_has(log):
    assert llama_log.find("layer", log) == ["CPU"] * 3
    assert "blk.1.ffn_up.weight" in llama_log.find("tensor", log)
    assert list(llama_log.caches(log)) == [("CPU", pytest.approx(256 * 2 * 64 * 2, rel=0.05))] * 2
    assert llama_log.ignored_override(log).endswith("must be of type float, not str")


def test_a_variant_is_found_in_a_build_that_has_them():
    variants = {file.stem.removeprefix("libggml-cpu-") for file in LIBRARIES.glob("libggml-cpu-*")}
    assert llamaaddon.probe()["cpu"]["variant"] in (variants or {None})


@pytest.mark.parametrize(
    "phrase", [*filter(None, llama_log.FILE_REFUSALS | llama_log.STATE_REFUSALS | llama_log.WARNINGS)]
)
def test_a_phrase_is_in_the_library(compiled, phrase):
    assert compiled.find(phrase.encode()) >= 0

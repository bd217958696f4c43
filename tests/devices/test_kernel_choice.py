"""The `kernels` option, and what the probe says of it."""

import sys
from pathlib import Path

import numpy as np
import pytest
from support import feed

import llamaaddon
from llamaaddon import AddonContext, AddonModel, BackendError, Engine
from llamaaddon.rwkv import RWKV

REPORT = llamaaddon.probe()["kernels"]
FLAGS = {
    "avx512-vnni": {"avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512_vnni"},
    "avx512": {"avx512f", "avx512bw", "avx512dq", "avx512vl"},
    "avx-vnni": {"avx_vnni"},
    "avx2": {"avx2", "fma", "f16c"},
}


@pytest.mark.skipif(sys.platform != "linux", reason="reads the CPU's flags")
@pytest.mark.skipif("your own llama.cpp" in REPORT["reason"], reason="built without the kernels")
def test_the_probe_names_the_best_set_that_the_system_reports():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    assert REPORT["available"] == [*(name for name in FLAGS if FLAGS[name] <= flags), "llama.cpp"]
    assert REPORT["name"] == REPORT["available"][0]
    assert ("no AVX-512 VNNI" in REPORT["reason"]) == (REPORT["name"] in ("avx512", "avx-vnni", "avx2"))


@pytest.mark.parametrize("value", ["fastest", "", "AVX2", "llama", 1, False, ["avx2"]])
def test_an_unknown_value_is_refused_before_any_file_is_touched(value):
    for create in (AddonModel, Engine, lambda path, **options: RWKV(path, "cpu fp32", **options)):
        with pytest.raises(ValueError, match=r"kernels must be one of auto, .*avx2, llama\.cpp, not"):
            create("missing.gguf", kernels=value)


@pytest.mark.parametrize("name", FLAGS)
async def test_a_named_set_is_used_or_refused_with_the_reason(q8_path, name):
    if name not in REPORT["available"]:
        with pytest.raises(BackendError, match=f"the {name} kernels cannot run here: ."):
            Engine(q8_path, kernels=name)
        return
    async with Engine(q8_path, gpu_layers=0, kernels=name, sequences=1, context_size=64) as llm:
        assert llm.model.getKernels() == name
        assert (await llm.complete("The capital of France is", temperature=0, max_tokens=1)).text == " Paris"


async def test_the_choice_belongs_to_one_model(q8_path):
    async def logits(model):
        async with AddonContext(model, contextSize=256) as context:
            return context.getLogits(await feed(context, range(1000, 1020)))

    async with AddonModel(q8_path, gpuLayers=0, kernels="llama.cpp") as theirs:
        alone = await logits(theirs)
        async with AddonModel(q8_path, gpuLayers=0) as ours:
            assert (ours.getKernels(), theirs.getKernels()) == (REPORT["name"], "llama.cpp")
            assert np.array_equal(await logits(ours), alone) == (REPORT["name"] == "llama.cpp")
            np.testing.assert_array_equal(await logits(theirs), alone)

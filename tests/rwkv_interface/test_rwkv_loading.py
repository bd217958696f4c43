"""Model names, strategies and `convert_and_save_and_exit`."""

import pytest
from numpy.testing import assert_array_equal

import llamaaddon
from llamaaddon.rwkv.model import RWKV
from llamaaddon.rwkv.strategy import Strategy


def test_a_checkpoint_named_without_its_suffix_loads_at_the_strategys_precision(
    rwkv_file, tmp_path, monkeypatch
):
    monkeypatch.setenv("LLAMAADDON_CACHE", str(tmp_path))
    model = RWKV(model=str(rwkv_file("7").with_name("checkpoint-7")), strategy="cpu fp16")
    assert model._model.getFileTypeName() == "F16"
    assert (model.version, model.args.n_layer, model.args.n_embd) == (7, 3, 128)


def test_convert_and_save_writes_a_gguf_that_loads_under_the_same_name(rwkv_file, seven, tmp_path):
    checkpoint, output = rwkv_file("7").with_name("checkpoint-7.pth"), tmp_path / "saved-0.1B.pth"
    with pytest.raises(SystemExit) as exit:
        RWKV(checkpoint, "cpu fp32", convert_and_save_and_exit=output)
    assert exit.value.code == 0
    assert [path.name for path in tmp_path.iterdir()] == ["saved-0.1B.gguf"]
    saved = RWKV(output, "cpu fp32", threads=1)
    assert_array_equal(saved.forward([1, 2], None)[0], seven.forward([1, 2], None)[0])


@pytest.mark.parametrize(
    ("text", "file_type", "gpu_layers"),
    [
        ("cpu fp32", "f32", 0),
        ("cpu bf16", "bf16", 0),
        ("cpu fp32i8", "q8_0", 0),
        ("cuda:0 fp16", "f16", 25),
        ("mps fp32 *3", "f32", 25),
        ("cuda fp16i8 *10 -> cpu fp32", "q8_0", 10),
        ("cuda fp16->cpu fp32 *1", "f16", 24),
        ("cuda fp16 -> cpu fp32", "f16", 12),
        ("cuda fp16 *99 -> cpu fp32", "f16", 25),
        ("cpu fp32 *5 -> cuda fp16 *5", "f16", 20),
    ],
)
def test_a_strategy_gives_a_file_type_and_gpu_layers(text, file_type, gpu_layers):
    strategy = Strategy(text)
    assert (strategy.file_type, strategy.gpu_layers(25)) == (file_type, gpu_layers)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("cuda fp16i8 *10+", "stream"),
        ("cuda fp16i8 *10 -> cuda fp16", "f16 and q8_0"),
        ("cuda:0 fp16 *10 -> cuda:1 fp16", "CUDA_VISIBLE_DEVICES"),
        ("cpu fp32i4", "i4"),
        ("cpu", "invalid strategy"),
        ("cpu fp32 ->", "invalid strategy"),
    ],
)
def test_a_strategy_with_no_counterpart_is_refused_before_any_work(text, reason):
    with pytest.raises(ValueError, match=reason):
        RWKV("never-opened", text)


@pytest.mark.parametrize("strategy", ["cuda fp16", "cuda fp16 *2 -> cpu fp32"])
def test_a_gpu_strategy_warns_exactly_when_there_is_no_gpu(rwkv_file, recwarn, strategy):
    RWKV(rwkv_file("7"), strategy)
    warned = any("all run on the CPU" in str(warning.message) for warning in recwarn)
    assert warned == (not llamaaddon.getGpuType())


def test_a_missing_model_and_another_architecture_are_named(q8_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.pth or absent\.gguf"):
        RWKV("absent", "cpu fp32")
    with pytest.raises(llamaaddon.ModelLoadError, match="a llama model, not RWKV"):
        RWKV(q8_path, "cpu fp32")

"""Finding a model's projector, and refusing one that does not fit."""

import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest

from images.drawing import asking, noise
from images.tiny_vision import VISION, write_projector
from llamaaddon import SyncEngine
from llamaaddon._core.projector import Projector
from llamaaddon.errors import LlamaError, ModelLoadError
from llamaaddon.models.files import local_side_file
from llamaaddon.models.side_files import find_projector

DAMAGE = [
    {"clip.vision.patch_size": 0},
    {"clip.vision.patch_size": 3},
    {"clip.vision.image_size": 0},
    {"clip.vision.image_size": 36},
    {"clip.vision.projector.scale_factor": 0},
    {"clip.vision.projector.scale_factor": 3},
    {"clip.vision.projector.scale_factor": 16},
    {"clip.vision.attention.head_count": 0},
    {"clip.vision.attention.head_count": 5},
    {"clip.vision.embedding_length": 64},
    {"clip.vision.block_count": 3},
    {"clip.vision.attention.layer_norm_epsilon": -1.0},
    {"clip.vision.image_std": [0.0] * 3},
    {"clip.vision.image_mean": [0.5]},
    {"clip.projector_type": "unheard-of"},
    {"clip.has_vision_encoder": False},
    {"v.blk.0.ffn_up.weight": np.zeros((3, 5), np.float32)},
    {"v.blk.0.attn_q.weight": np.zeros((VISION, VISION), np.int32)},
    {"v.blk.0.ln1.bias": np.zeros(VISION, np.int8)},
]


def outcome(model, projector):
    try:
        with SyncEngine(model, projector=projector, threads=2, gpu_layers=0, context_size=128) as engine:
            engine.chat(asking(noise(30, 20)), max_tokens=1)
    except LlamaError as error:
        return f"refused: {error}"
    return "answered"


def try_each_damage(model, family, folder):
    path = Path(folder, "damaged.gguf")
    for changes in DAMAGE if family == "gemma3" else ():
        print(changes, flush=True)
        assert outcome(model, write_projector(path, family, changes=changes)).startswith("refused")
    names = [tensor.name for tensor in gguf.GGUFReader(write_projector(path, family)).tensors]
    for name in names:
        if "blk.0" not in name:  # some, such as a bias, are truly optional
            print(name, end=" ", flush=True)
            print(outcome(model, write_projector(path, family, changes={name: None})))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma3", "qwen2vl"])
def test_no_damaged_projector_ends_the_process(models, tmp_path, family):
    code = "import sys; from images.test_projectors import try_each_damage; try_each_damage(*sys.argv[1:])"
    command = [sys.executable, "-c", code, models[family], family, tmp_path]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout[-300:] + done.stderr
    assert "it lacks the tensor v.blk.1.attn_q.weight" in done.stdout


def test_a_projector_that_does_not_fit_is_refused_on_opening(models, tmp_path):
    model = models["gemma3"]
    narrow = write_projector(tmp_path / "narrow.gguf", "gemma3", width=48)
    (short := tmp_path / "short.gguf").write_bytes(model.with_name("mmproj-F32.gguf").read_bytes()[:-999])
    for projector, reason in {
        narrow: r"n_embd = 64.*n_embd = 48",
        model: "is 'gemma3'",
        short: "short",
    }.items():
        with pytest.raises(ModelLoadError, match=reason):
            SyncEngine(model, projector=projector).open()
    with pytest.raises(FileNotFoundError):
        SyncEngine(model, projector=tmp_path / "absent.gguf").open()


def test_the_encoder_computes_with_the_models_kernels(models, monkeypatch):
    """Ours add in another order than llama.cpp's, which shows in the last digits."""
    rows, chosen, encode = [], [], Projector.encode
    monkeypatch.setattr(Projector, "encode", lambda *given: rows.append(encode(*given)) or rows[-1])
    for kernels in ("auto", "llama.cpp", "llama.cpp"):
        with SyncEngine(models["qwen2vl"], kernels=kernels, threads=1, gpu_layers=0) as engine:
            engine.chat(asking(noise(64, 64)), max_tokens=1)
            chosen.append(engine.model.getKernels())
    assert np.array_equal(rows[1], rows[2]) and np.abs(rows[0] - rows[1]).max() < 0.01
    assert np.array_equal(rows[0], rows[1]) == (chosen[0] == chosen[1])


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("a-4b-Q4_K_M a-4b-Q8_0 mmproj-F32 mmproj-F16 mmproj-BF16", "mmproj-F16"),
        ("a-4b-Q4_K_M a-4b-UD-Q2_K_XL mmproj-model-f16", "mmproj-model-f16"),
        ("a-4b-Q4_K_M mmproj-a-4b-f16 mmproj-a-4b-Q8_0", "mmproj-a-4b-Q8_0"),
        ("a-4b-Q4_K_M a-12b-Q4_K_M mmproj-a-12b-f16 a-4b.mmproj-f16", "a-4b.mmproj-f16"),
        ("a-4b-Q4_K_M b-Q4_K_M mmproj-b-f16", None),
        ("a-4b-Q4_K_M", None),
    ],
)
def test_the_projector_is_matched_by_name(names, expected):
    files = [f"{name}.gguf" for name in names.split()]
    assert local_side_file(files, files[0], "mmproj", "here") == (expected and f"{expected}.gguf")


def test_a_nameless_projector_among_several_models_is_not_guessed_at(tmp_path):
    for name in "a-Q8_0", "b-Q8_0", "mmproj-F16":
        (tmp_path / f"{name}.gguf").touch()
    with pytest.raises(ValueError, match=r"mmproj-F16\.gguf; give one as projector="):
        find_projector(tmp_path / "a-Q8_0.gguf", tmp_path / "a-Q8_0.gguf")

"""Projectors are converted, fetched, listed and removed with their models."""

import json

import numpy as np
import pytest
from huggingface_hub import constants, hf_hub_download
from images.drawing import asking, noise
from models import tiny_llama
from models.evaluation import tensor_types
from models.hub_stand_in import publish

from llamaaddon import ModelLoadError, SyncEngine, resolve_model
from llamaaddon.models import convert_model, list_models, pull_model, remove_model
from llamaaddon.models.side_files import find_projector, named_projector

pytestmark = pytest.mark.usefixtures("hub")
FILES = ["Q8_0/m-Q8_0.gguf", "mmproj-F32.gguf", "mmproj-F16.gguf"]


def test_a_published_projector_is_fetched_once_when_it_is_needed(hub):
    publish(hub, FILES)
    model = resolve_model("hf:org/m")
    assert hub.downloads == FILES[:1] and list_models()[0].projector is None
    projector = find_projector("hf:org/m", model)
    assert projector.read_bytes() == b"GGUFmmproj-F16.gguf"
    hub.requests.clear()
    assert find_projector("hf:org/m", model) == projector and hub.requests == []
    [listed] = list_models()
    assert (listed.projector, listed.shared_size) == (
        projector,
        model.stat().st_size + projector.stat().st_size,
    )
    assert named_projector("hf:org/m/mmproj-F32.gguf").read_bytes() == b"GGUFmmproj-F32.gguf"


def test_pull_fetches_the_projector_too(hub):
    publish(hub, FILES)
    resolve_model("hf:org/m")
    pull_model("hf:org/m")
    assert hub.downloads == [FILES[0], FILES[2]]
    remove_model("hf:org/m")
    assert list_models() == []


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("m-MXFP4_MOE m-UD-TQ1_0 m-NEW3 mmproj-BF16 mmproj-F16 mmproj-F32", "mmproj-BF16"),
        ("m-F16 mmproj-m-Q8_0 mmproj-m-f16", "mmproj-m-f16"),
        ("m-Q4_K_M mmproj-m-f16 mmproj-m-Q8_0", "mmproj-m-Q8_0"),
        ("Q6/m-Q6_K Q4/mmproj-Q8_0 Q6/mmproj-F32 mmproj-Q8_0", "Q6/mmproj-F32"),
        ("a-Q8_0 b-Q8_0 mmproj-a-F32 mmproj-b-Q8_0", "mmproj-a-F32"),
        ("a-Q8_0 b-Q8_0 mmproj-b-Q8_0", None),
    ],
)
def test_a_published_projector_is_the_nearest_in_folder_and_in_bits(hub, names, expected):
    publish(hub, files := [f"{name}.gguf" for name in names.split()])
    projector = find_projector(name := f"hf:org/m/{files[0]}", resolve_model(name))
    assert (projector and projector.read_bytes()) == (expected and f"GGUF{expected}.gguf".encode())


def test_offline_a_projector_in_the_hubs_cache_is_used(hub, monkeypatch):
    publish(hub, FILES)
    model, projector = (hf_hub_download("org/m", name, endpoint=hub.url) for name in FILES[::2])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.requests.clear()
    path = resolve_model("hf:org/m")
    assert (str(path), str(find_projector("hf:org/m", path)), hub.requests) == (model, projector, [])


@pytest.fixture
def folder(tmp_path):
    """A tiny Idefics 3."""
    folder = tiny_llama.write_folder(tmp_path / "eyes")
    text = json.loads((folder / "config.json").read_bytes())
    modules = {"embeddings.patch_embedding": (32, 3, 4, 4), "post_layernorm": (32,)}
    layer = {f"self_attn.{part}_proj": (32, 32) for part in ("q", "k", "v", "out")}
    layer |= {"layer_norm1": (32,), "layer_norm2": (32,), "mlp.fc1": (40, 32), "mlp.fc2": (32, 40)}
    modules |= {f"encoder.layers.0.{name}": shape for name, shape in layer.items()}
    shapes = {"vision_model.embeddings.position_embedding.weight": (16, 32)}
    shapes["connector.modality_projection.proj.weight"] = text["hidden_size"], 128
    for name, shape in modules.items():
        shapes |= {f"vision_model.{name}.weight": shape, f"vision_model.{name}.bias": shape[:1]}
    random = np.random.default_rng(0)
    weights = {name.replace("model.", "model.text_model."): it for name, it in tiny_llama.weights().items()}
    weights |= {
        f"model.{name}": random.normal(0, 0.1, shape).astype(np.float32) for name, shape in shapes.items()
    }
    tiny_llama.write_safetensors(folder / "model.safetensors", weights)
    vision = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = {"architectures": ["Idefics3ForConditionalGeneration"], "text_config": text}
    config["vision_config"] = vision | {"image_size": 16, "patch_size": 4}
    (folder / "config.json").write_text(json.dumps(config))
    sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
    (folder / "preprocessor_config.json").write_text(json.dumps(sizes))
    return folder


def test_a_converted_projector_stays_while_a_conversion_needs_it(hub, folder):
    hub.repositories["org/m"] = {path.name: path.read_bytes() for path in folder.iterdir()}
    model = resolve_model("hf:org/m")
    resolve_model("hf:org/m:Q4_0")
    first, second = list_models()
    projector = find_projector("hf:org/m", model)
    assert first.projector == second.projector == projector
    assert first.size == model.stat().st_size + projector.stat().st_size
    projector.unlink()
    assert find_projector("hf:org/m", model) == projector
    remove_model("hf:org/m:Q4_0")
    assert projector.exists()
    assert remove_model("hf:org/m").freed == first.size and not projector.exists()


def test_pull_repairs_a_projector_that_is_cut(folder):
    projector = find_projector(folder, pull_model(folder))
    projector.write_bytes((whole := projector.read_bytes())[: len(whole) // 2])
    pull_model(folder)
    assert projector.read_bytes() == whole


def test_an_output_has_its_projector_beside_it(folder, tmp_path):
    model = convert_model(folder, tmp_path / "a.gguf")
    convert_model(folder, tmp_path / "b.gguf", "f32")
    assert find_projector(model, model) == tmp_path / "mmproj-a.gguf"
    assert {*tensor_types(tmp_path / "mmproj-a.gguf").values()} == {"F32", "F16", "Q8_0"}


def test_a_vocabulary_without_the_projectors_markers_is_refused(folder):
    engine = SyncEngine(folder, chat_template="{{ messages[0].content }}")
    with engine, pytest.raises(ModelLoadError, match="not a projector for this model"):
        engine.chat(asking(noise(9, 9)))


@pytest.mark.parametrize("change", [{"hidden_act": "relu"}, {"patch_size": 0}, {"num_hidden_layers": 2}])
def test_an_encoder_with_no_exact_conversion_is_refused(folder, change):
    config = json.loads((folder / "config.json").read_bytes())
    config["vision_config"] |= change
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(ModelLoadError, match=r"relu|patch_size|layers\.1"):
        resolve_model(folder)

"""The PEFT adapters that are refused. `test_bundled_converters.py` converts the others."""

import pytest
from models.new_families import write_adapter

from llamaaddon import ModelLoadError, SyncEngine
from llamaaddon.models import convert_model
from llamaaddon.models.conversion.bundled import jobs

NORM = "base_model.model.model.norm.weight"
FOR_IMAGES = "base_model.model.vision_tower.layers.0.q_proj.lora_B.weight"


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"peft_type": "IA3"}, "the kind of adapter 'IA3'"),
        ({"use_dora": True}, "use_dora True"),
        ({"alpha_pattern": {"q_proj": 8}}, "alpha_pattern"),
        ({"use_rslora": True, "rank_pattern": {"q_proj": 8}}, "use_rslora with the rank_pattern"),
        ({"modules_to_save": ["norm"]}, "modules_to_save"),
        ({"bias": "all"}, "bias 'all'"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights 'pissa'"),
        ({"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
        ({"more": {NORM: (64,)}}, NORM),
        ({"more": {FOR_IMAGES: (8, 4)}}, FOR_IMAGES),
    ],
)
def test_what_llama_cpp_would_ignore_is_refused_by_name(tiny_path, tmp_path, monkeypatch, settings, name):
    monkeypatch.setattr(jobs, "require_extra", lambda feature: None)
    folder = write_adapter(tmp_path / "a", tiny_path.with_name("tiny"), 64, 64, 2, **settings)
    with pytest.raises(ModelLoadError, match=f"cannot convert a: .*{name}.* is not supported$"):
        convert_model(folder, tmp_path / "a.gguf")


def test_without_the_extra_each_way_in_gives_the_install_command(hub, tiny_path, tmp_path, without_the_extra):
    folder = write_adapter(tmp_path / "a", "org/base", 64, 64, 2)
    hub.repositories["org/a"] = {path.name: path.read_bytes() for path in folder.iterdir()}
    with SyncEngine(tiny_path) as llm:
        for name in folder, "hf:org/a":
            for call in (
                convert_model,
                lambda it: SyncEngine(it).open(),
                lambda it: llm.complete("a", lora=it),
            ):
                with pytest.raises(ModelLoadError, match=r"LoRA adapter, to pass as lora=.*\[convert\]"):
                    call(name)
    assert hub.downloads == ["adapter_config.json"]


def test_base_is_only_for_an_adapter(tiny_path):
    with pytest.raises(ValueError, match="base is for a PEFT adapter"):
        convert_model(tiny_path, base=tiny_path.with_name("tiny"))

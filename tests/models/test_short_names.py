"""A pulled model opens by the end of its name."""

import pytest
from models import tiny_llama
from models.hub_stand_in import publish

from llamaaddon import SyncEngine, resolve_model
from llamaaddon.models import pull_model, remove_model
from llamaaddon.models.side_files import find_projector


def test_a_short_name_is_the_one_model_that_has_it(hub):
    publish(hub, ["m-Q2_K.gguf", "m-Q8_0.gguf", "mmproj-F16.gguf"])
    with pytest.raises(FileNotFoundError, match="there is no model at m"):
        resolve_model("m")
    small = pull_model("hf:org/m:Q2_K")
    hub.requests.clear()
    assert {resolve_model(name) for name in ("m", "M", "org/m", "m:q2_k")} == {small} == {pull_model("m")}
    assert (find_projector("m", small).name, hub.requests) == ("mmproj-F16.gguf", [])
    usual = pull_model("hf:org/m")
    assert (resolve_model("m"), resolve_model("m:Q2_K")) == (usual, small)


def test_an_ambiguous_one_lists_the_models(hub):
    publish(hub, ["m-Q2_K.gguf", "m-Q8_0.gguf"])
    hub.repositories["other/m"] = hub.repositories["org/m"]
    ours, _ = pull_model("hf:org/m"), pull_model("hf:other/m")
    with pytest.raises(ValueError, match=r"m is short for several models; name one of hf:org/m, hf:other/m$"):
        resolve_model("m")
    assert resolve_model("org/m") == ours
    remove_model("hf:other/m")
    assert resolve_model("m") == ours


def test_a_pulled_folder_has_one_too_but_a_file_comes_first(hub, tmp_path, monkeypatch):
    pull_model(tiny_llama.write_folder(tmp_path / "tiny"))
    monkeypatch.chdir(tmp_path / "cache")
    with SyncEngine("tiny") as llm:
        assert llm.kind == "generative"
    (own := tmp_path / "cache/tiny").write_bytes(b"GGUF")
    assert resolve_model("tiny") == own

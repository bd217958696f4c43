"""Finding the side file that holds a model's multi-token-prediction head."""

import pytest
from models.hub_stand_in import publish

from llamaaddon import resolve_model
from llamaaddon.models import cache, list_models, pull_model, remove_model
from llamaaddon.models.side_files import find_draft_head

FILES = ["m-Q4_K_M.gguf", "m-BF16.gguf", "Q8/m-Q8_0.gguf", "MTP/mtp-m-Q4_K_M.gguf"]
FILES += ["mtp-m-BF16.gguf", "mtp-m-F16.gguf", "mtp-m-Q4_0.gguf", "Q8/mtp-m-F32.gguf"]


@pytest.mark.parametrize(
    ("suffix", "expected"),
    [("", "mtp-m-Q4_0.gguf"), (":BF16", "mtp-m-BF16.gguf"), (":Q8_0", "Q8/mtp-m-F32.gguf")],
)
def test_the_nearest_in_folder_and_type_is_downloaded_once(hub, suffix, expected):
    publish(hub, FILES)
    path = resolve_model(name := f"hf:org/m{suffix}")
    assert len(hub.downloads) == 1
    assert (head := find_draft_head(name, path)).read_bytes() == f"GGUF{expected}".encode()
    hub.requests.clear()
    assert (find_draft_head(name, path), hub.requests) == (head, [])
    assert list_models()[0].shared_size == path.stat().st_size + head.stat().st_size


def test_the_hub_is_asked_once_whether_there_is_one(hub):
    publish(hub, FILES[:1])
    path = resolve_model("hf:org/m")
    hub.requests.clear()
    assert (find_draft_head("hf:org/m", path), hub.requests) == (None, [])
    cache.forget("mtp hf:org/m")  # as an earlier release has left it
    assert [find_draft_head("hf:org/m", path) for _ in range(2)] == [None, None] and len(hub.requests) == 1
    remove_model("hf:org/m")
    assert cache.records() == {}


def test_pull_fetches_it_and_without_the_hub_the_model_does_without(hub):
    publish(hub, FILES)
    pulled, other = pull_model("hf:org/m"), resolve_model("hf:org/m:Q8_0")
    hub.stop()
    assert find_draft_head("hf:org/m", pulled).name == "mtp-m-Q4_0.gguf"
    find_draft_head("hf:org/m", pulled).unlink()
    assert find_draft_head("hf:org/m:Q8_0", other) is None


def test_a_local_one_has_to_match_by_name(tmp_path):
    for name in "a-Q8_0", "b-Q8_0", "mtp-a-F16", "mtp-F16":
        (tmp_path / f"{name}.gguf").touch()
    found = [find_draft_head(path, path) for path in (tmp_path / "a-Q8_0.gguf", tmp_path / "b-Q8_0.gguf")]
    assert found == [tmp_path / "mtp-a-F16.gguf", None]

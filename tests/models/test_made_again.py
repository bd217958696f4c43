"""A cached conversion that is damaged, or that an earlier release made wrongly, is not reused."""

import contextlib
import shutil

import pytest
from models import families
from models.evaluation import metadata
from models.hub_stand_in import publish_weights

from llamaaddon import ModelLoadError, resolve_model
from llamaaddon.cli import main
from llamaaddon.models import cache, list_models, text_length, text_prompts

pytestmark = pytest.mark.usefixtures("hub")
PROMPTS = "config_sentence_transformers.json"


@pytest.fixture
def embedder(hub, tmp_path):
    folder = families.write_folder(tmp_path / "embedder", "roberta")
    files = (path for path in folder.rglob("*") if path.is_file())
    hub.repositories["org/m"] = {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}
    return folder


@contextlib.contextmanager
def earlier_release(stores_the_length=False):
    with pytest.MonkeyPatch.context() as patch:
        if not stores_the_length:
            patch.setattr(text_length, "in_settings", lambda *settings: None)
        yield
    shutil.rmtree(cache.directory() / "checked", ignore_errors=True)


@pytest.mark.parametrize("command", [["pull"], ["pull", "--update"], ["convert"]])
@pytest.mark.parametrize("kept", [0, 0.01, 0.5, 0.999])
def test_a_file_that_is_cut_is_converted_again(hub, tmp_path, command, kept):
    publish_weights(hub, tmp_path)
    path = resolve_model("hf:org/m")
    path.write_bytes((whole := path.read_bytes())[: int(kept * len(whole))])
    assert (main([*command, "hf:org/m"]), path.read_bytes()) == (0, whole)


@pytest.mark.parametrize("source", ["folder", "download", "deleted download"])
def test_a_conversion_that_lacks_a_setting_is_made_again(embedder, tmp_path, source):
    name = embedder if source == "folder" else "hf:org/m:F32"
    with earlier_release():
        assert text_length.KEY not in metadata(resolve_model(name))
    if source == "deleted download":
        shutil.rmtree(tmp_path / "hub")
    path = resolve_model(name)
    assert metadata(path)[text_length.KEY] == 24
    assert [each.path for each in list_models()] == [path]


def test_settings_that_an_earlier_release_did_not_download_are_fetched(embedder, hub):
    prompts = hub.repositories["org/m"].pop(PROMPTS)
    with earlier_release(stores_the_length=True):
        assert text_prompts.KEY not in metadata(resolve_model("hf:org/m"))
    hub.repositories["org/m"][PROMPTS] = prompts
    hub.downloads.clear()
    assert text_prompts.KEY in metadata(resolve_model("hf:org/m")) and hub.downloads == [PROMPTS]


@pytest.mark.parametrize("is_online", [True, False])
def test_a_right_conversion_is_checked_once_and_kept(embedder, hub, tmp_path, is_online):
    with earlier_release(stores_the_length=True):
        before = (path := resolve_model("hf:org/m")).stat().st_mtime_ns
    shutil.rmtree(tmp_path / "hub")
    hub.downloads.clear()
    if not is_online:
        hub.stop()
    assert resolve_model("hf:org/m") == path and "model.safetensors" not in hub.downloads
    hub.requests.clear()
    assert (resolve_model("hf:org/m").stat().st_mtime_ns, hub.requests) == (before, [])


def test_without_its_weights_or_the_hub_a_name_keeps_opening_unless_it_is_cut(
    embedder, hub, tmp_path, caplog
):
    with earlier_release():
        path = resolve_model("hf:org/m")
    next((tmp_path / "hub").rglob("model.safetensors")).unlink()
    hub.stop()
    assert resolve_model("hf:org/m") == path and "needs converting again" in caplog.text
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ModelLoadError, match="cannot download"):
        resolve_model("hf:org/m")

"""`pull`, `list` and `rm`, and the functions behind them, against a loopback stand-in for the hub."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from models import families, tiny_llama
from models.evaluation import tensor_types
from models.hub_stand_in import publish, publish_weights

from llamaaddon import ModelLoadError, resolve_model
from llamaaddon.cli import main
from llamaaddon.models import Removal, convert_model, list_models, pull_model, remove_model

pytestmark = pytest.mark.usefixtures("hub")  # which also gives each test empty caches
RELEASE = Path(__file__).parents[1] / "released/11aec9d"


def rows():
    return [(each.name, each.kind, each.type) for each in list_models()]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def left(tmp_path):
    return [path for path, content in contents(tmp_path / "cache").items() if content]


def publish_anew(hub, tmp_path, **changes):
    publish_weights(hub, tmp_path, **{"tensors": tiny_llama.weights(seed=1)} | changes)
    hub.commit = "b" * 40


def test_the_three_commands(hub, tmp_path, capsys):
    publish_weights(hub, tmp_path)
    downloaded = sum(map(len, hub.repositories["org/m"].values()))
    assert main(["pull", "hf:org/m"]) == 0
    path = Path(capsys.readouterr().out.strip())
    hub.requests.clear()
    assert resolve_model("hf:org/m") == path

    size, shared = path.stat().st_size, contents(tmp_path / "hub")
    assert main(["list", "--json"]) == 0
    row = {"name": "hf:org/m", "kind": "generative", "type": "Q8_0", "size": size, "shared_size": downloaded}
    assert json.loads(capsys.readouterr().out) == [row | {"path": str(path), "projector": None}]
    assert main(["list"]) == 0
    sizes = f"{size / 1024:.1f} KiB {downloaded / 1024:.1f} KiB"
    assert capsys.readouterr().out.splitlines()[1].split() == f"hf:org/m generative Q8_0 {sizes}".split()

    assert main(["rm", "hf:org/m"]) == 0
    assert capsys.readouterr().out == (
        f"Removed hf:org/m, which freed {size / 1024:.1f} KiB.\n{downloaded / 1024:.1f} KiB remain in "
        "Hugging Face's cache, which other programs share; `hf cache rm model/org/m` frees them.\n"
    )
    assert (left(tmp_path), contents(tmp_path / "hub"), hub.requests) == ([], shared, [])
    assert main(["rm", "hf:org/m"]) == 1
    assert capsys.readouterr().err == "llamaaddon: nothing is stored for hf:org/m\n"


def test_an_update_takes_the_new_revision_and_deletes_the_old_one_when_no_name_has_it(hub, tmp_path):
    publish_weights(hub, tmp_path)
    old, _ = pull_model("hf:org/m"), pull_model("hf:org/m:Q8_0")
    other_type, written = convert_model("hf:org/m", type="q4_0"), old.stat().st_mtime_ns
    assert pull_model("hf:org/m", update=True).stat().st_mtime_ns == written and other_type.exists()

    publish_anew(hub, tmp_path)
    assert pull_model("hf:org/m") == old
    new = pull_model("hf:org/m", update=True)
    assert new.read_bytes() != old.read_bytes() and not other_type.exists()
    assert (resolve_model("hf:org/m"), convert_model("hf:org/m"), pull_model("hf:org/m:Q8_0")) == (
        new,
        new,
        old,
    )
    assert pull_model("hf:org/m:Q8_0", update=True) == new
    assert list(new.parent.glob("*.gguf")) == [new]


def test_converting_again_moves_every_name_of_the_file_and_spares_a_users_copy(hub, tmp_path):
    publish_weights(hub, tmp_path)
    old, _ = pull_model("hf:org/m"), pull_model("hf:org/m:Q8_0")
    copies = [Path(shutil.copy(old, old.with_suffix(suffix))) for suffix in (".gguf.bak", ".mine.gguf")]
    hub.repositories["org/m"]["chat_template.jinja"] = b"new"  # as if an earlier release had not fetched it
    new = pull_model("hf:org/m", update=True)
    assert [(each.name, each.path) for each in list_models()] == [("hf:org/m", new), ("hf:org/m:Q8_0", new)]
    assert [path.exists() for path in (old, *copies)] == [False, True, True]


def test_an_update_keeps_the_type_when_the_default_has_changed(hub, tmp_path, monkeypatch):
    publish_weights(hub, tmp_path)
    with monkeypatch.context() as earlier:
        earlier.setattr("llamaaddon.models.convert._default_type", lambda source: "f16")
        pull_model("hf:org/m")
    publish_anew(hub, tmp_path)
    assert tensor_types(pull_model("hf:org/m", update=True))["output.weight"] == "F16"


def test_a_failed_update_says_so_and_leaves_the_name_working(hub, tmp_path):
    publish_weights(hub, tmp_path)
    old = pull_model("hf:org/m")
    publish_anew(hub, tmp_path, config={"num_hidden_layers": 3})
    with pytest.raises(ModelLoadError, match="is missing"):
        pull_model("hf:org/m", update=True)
    hub.stop()
    with pytest.raises(ModelLoadError, match="cannot download hf:org/m"):
        pull_model("hf:org/m", update=True)
    assert resolve_model("hf:org/m") == old and old.exists()


def test_an_update_may_bring_a_published_file_which_is_listed_but_not_deleted(hub, tmp_path, tiny_path):
    publish_weights(hub, tmp_path)
    old = pull_model("hf:org/m")
    hub.repositories["org/m"]["m.gguf"], hub.commit = tiny_path.read_bytes(), "b" * 40
    new = pull_model("hf:org/m", update=True)
    assert (resolve_model("hf:org/m").name, old.exists()) == ("m.gguf", False)
    [model] = list_models()
    assert (model.kind, model.type, model.size, model.shared_size) == (
        "generative",
        "F16",
        0,
        new.stat().st_size,
    )
    assert (remove_model("hf:org/m").freed, new.exists(), rows()) == (0, True, [])


def test_a_file_stays_until_its_last_name_goes(hub, tmp_path):
    publish_weights(hub, tmp_path)
    path, _ = pull_model("hf:org/m"), pull_model("hf:org/m:q8_0")
    size, removal = path.stat().st_size, remove_model("hf:org/m")
    assert (removal.freed, removal.kept_for, path.exists()) == (0, ["hf:org/m:Q8_0"], True)
    with pytest.raises(FileNotFoundError, match=r"nothing is stored for hf:org/m; there is hf:org/m:Q8_0$"):
        remove_model("hf:org/m")
    with pytest.raises(FileNotFoundError, match=r"nothing is stored for org/m; there is hf:org/m:Q8_0$"):
        remove_model("org/m")
    assert (remove_model("hf:org/m:q8_0").freed, left(tmp_path)) == (size, [])


def test_conversions_are_listed_under_their_source_and_removed_by_type_or_path(hub, tmp_path):
    publish_weights(hub, tmp_path)
    own = convert_model("hf:org/m", tmp_path / "own.gguf")
    assert rows() == [("hf:org/m", "unconverted", "safetensors")]
    paths = [convert_model("hf:org/m", type=kind) for kind in ("f16", "q4_0", "q5_0")]
    assert [kind for *_, kind in rows()] == ["F16", "Q4_0", "Q5_0"]
    remove_model("hf:org/m:q4_0"), remove_model(paths[0])
    assert rows() == [("hf:org/m", "generative", "Q5_0")]
    remove_model("hf:org/m")
    assert (left(tmp_path), own.exists()) == ([], True)


def test_a_users_own_files_are_never_touched(tmp_path):
    embedder = families.write_folder(tmp_path / "own/embedder", "roberta")
    reranker = families.write_folder(tmp_path / "own/reranker", "roberta reranker")
    cached, size = pull_model(embedder), pull_model(reranker).stat().st_size
    files = [
        convert_model(embedder, folder / "m.gguf", "f16") for folder in (tmp_path / "own", cached.parent)
    ]
    convert_model(files[0], type="q8_0")
    assert rows() == [
        (str(embedder), "embedding", "F16"),
        (str(files[0]), "embedding", "Q8_0"),
        (str(reranker), "reranker", "F16"),
    ]
    shutil.rmtree(reranker)
    own = contents(tmp_path / "own")
    assert remove_model(reranker) == Removal(size, [], None, 0)
    remove_model(f"{embedder}/../embedder/"), remove_model(files[0])
    for name in *files, embedder, cached.parent, "m":
        with pytest.raises(FileNotFoundError, match="files of your own are never removed"):
            remove_model(name)
    assert (contents(tmp_path / "own"), left(tmp_path)) == (own, [files[1]])


def test_what_a_killed_conversion_left_goes_with_the_name(hub, tmp_path):
    publish_weights(hub, tmp_path)
    path = pull_model("hf:org/m")
    (scratch := path.with_name(f"{path.name}.partial-abc")).mkdir()
    size = path.rename(scratch / path.name).stat().st_size
    assert rows() == [("hf:org/m", "unconverted", "safetensors")]
    assert (remove_model("hf:org/m").freed, left(tmp_path)) == (size, [])


def test_damaged_files_in_the_cache_do_not_hide_the_rest(hub, tmp_path):
    publish(hub, ["m.gguf"])
    pull_model("hf:org/m")
    for index, content in enumerate(["", "[]", '{"key": 1, "path": "", "files": []}']):
        (tmp_path / f"cache/models/names/{index}.json").write_text(content)
    assert rows() == [("hf:org/m", "unknown", "unknown")]


@pytest.mark.parametrize("is_inside", [True, False])
def test_the_first_releases_cache_is_listed_and_removed(tmp_path, is_inside):
    cache = tmp_path / "cache/models"
    (cache / "names").mkdir(parents=True)
    named = Path(shutil.copy(RELEASE / "converted.gguf", cache if is_inside else tmp_path))
    for file in (RELEASE / "names").iterdir():
        (cache / "names" / file.name).write_text(file.read_text().replace("FOLDER", named.parent.as_posix()))
    local = resolve_model(source := tiny_llama.write_folder(tmp_path / "tiny"))
    [record] = (file for file in (cache / "names").iterdir() if '"source ' in file.read_text())
    record.unlink()  # that release kept none for a local source

    assert rows() == [(str(local), "generative", "Q8_0"), ("hf:someone/tiny-llama", "generative", "Q8_0")]
    remove_model(source), remove_model("hf:someone/tiny-llama")
    assert (left(tmp_path), named.exists()) == ([], not is_inside)


@pytest.mark.skipif(sys.platform == "win32", reason="no such file names")
def test_a_name_stays_text_on_one_line(tmp_path, capsys):
    pull_model(folder := tiny_llama.write_folder(tmp_path / "a\x1b[2J\nb"))
    assert (main(["list"]), main(["rm", str(folder)])) == (0, 0)
    _, row, removed = capsys.readouterr().out.splitlines()
    assert r"a\x1b[2J\nb" in row and r"a\x1b[2J\nb" in removed


def test_named_templates_and_prompts_are_downloaded(hub, tmp_path):
    publish_weights(hub, tmp_path)
    more = {"additional_chat_templates/tool_use.jinja": b"tools", "config_sentence_transformers.json": b"{}"}
    hub.repositories["org/m"] |= more
    assert b"chat_template.tool_use" in pull_model("hf:org/m").read_bytes() and set(more) < set(hub.downloads)

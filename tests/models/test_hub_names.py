"""Which files an `hf:` name downloads, against a loopback stand-in for the hub."""

import shutil
import threading

import pytest
from models.evaluation import tensor_types
from models.hub_stand_in import publish, publish_weights

from llamaaddon._host.cancellation import cancellable
from llamaaddon.errors import ModelLoadError
from llamaaddon.models import convert_model, resolve_model

SPLIT = [f"Q6_K/m-Q6_K-0000{number}-of-00003.gguf" for number in (1, 2, 3)]
PUBLISHED = [
    "README.md",
    "m-BF16.gguf",
    "m-fp16.gguf",
    "mmproj-m-F16.gguf",
    "m-Q4_K.gguf",
    "m-Q4_K_M.gguf",
    "m.q8_0.gguf",
    "m-IQ4_XS.gguf",
    "m-Q5_0.gguf",
    "m-UD-Q5_0.gguf",
    *SPLIT,
]


@pytest.mark.parametrize(
    ("suffix", "expected"),
    [
        ("", "m-Q4_K_M.gguf"),
        (":Q8_0", "m.q8_0.gguf"),
        (":q4_k_m", "m-Q4_K_M.gguf"),
        (":Q4_K", "m-Q4_K.gguf"),
        (":F16", "m-fp16.gguf"),
        (":bf16", "m-BF16.gguf"),
        (":UD-Q5_0", "m-UD-Q5_0.gguf"),
        ("/m-Q5_0.gguf", "m-Q5_0.gguf"),
    ],
)
def test_only_the_named_file_is_downloaded(hub, suffix, expected):
    publish(hub, PUBLISHED)
    assert resolve_model(f"hf:org/m{suffix}").read_bytes() == b"GGUF" + expected.encode()
    assert hub.downloads == [expected]


@pytest.mark.parametrize("suffix", [":Q6_K", f"/{SPLIT[1]}"])
def test_a_split_model_comes_whole_and_is_named_by_its_first_part(hub, suffix):
    publish(hub, PUBLISHED)
    path = resolve_model(f"hf:org/m{suffix}")
    assert path.name == "m-Q6_K-00001-of-00003.gguf"
    assert sorted(f"Q6_K/{part.name}" for part in path.parent.iterdir()) == SPLIT == hub.downloads


def test_a_lone_model_needs_no_quantization_name(hub):
    publish(hub, ["m-Q2_K.gguf", "mmproj-Q8_0.gguf"])
    assert resolve_model("hf:org/m").name == "m-Q2_K.gguf"


@pytest.mark.parametrize(
    ("names", "suffix", "error", "message"),
    [
        (PUBLISHED, ":Q5_0", ValueError, r"name one of m-Q5_0.gguf, m-UD-Q5_0.gguf$"),
        (["a-Q2_K.gguf", "a-Q6_K.gguf"], "", ValueError, r"a-Q2_K.gguf, a-Q6_K.gguf$"),
        (PUBLISHED, ":Q4_XS", FileNotFoundError, r"no Q4_XS file; it has .*m-IQ4_XS.gguf"),
        (PUBLISHED, "/other.gguf", FileNotFoundError, r"lacks other.gguf; it has .*m-Q4_K.gguf"),
        (SPLIT[:2], "", FileNotFoundError, "lacks Q6_K/m-Q6_K-00003-of-00003.gguf"),
        (["rwkv.pth"], "", FileNotFoundError, "neither .* it has rwkv.pth"),
        (PUBLISHED, "-misspelt", FileNotFoundError, "hf:org/m-misspelt does not exist"),
    ],
)
def test_a_name_that_fits_no_single_model_says_what_there_is(hub, names, suffix, error, message):
    publish(hub, names)
    with pytest.raises(error, match=message):
        resolve_model(f"hf:org/m{suffix}")
    assert hub.downloads == []


@pytest.mark.parametrize("name", ["hf:", "hf:m", "hf:org/m:", "hf:org/m/README.md", "hf:org/m/m.gguf:Q8_0"])
def test_a_malformed_name_is_refused_without_a_request(hub, name):
    with pytest.raises(ValueError, match="hf:org/repo:QUANT"):
        resolve_model(name)
    assert hub.requests == []


def test_a_gated_repository_says_how_to_get_access(hub):
    publish(hub, PUBLISHED)
    hub.gated.add("org/m")
    with pytest.raises(ModelLoadError, match=r"gated.*HF_TOKEN"):
        resolve_model("hf:org/m")


def test_a_resolved_name_makes_no_request_until_a_file_is_gone(hub):
    publish(hub, PUBLISHED)
    path = resolve_model("hf:org/m:Q6_K")
    hub.requests.clear()
    assert resolve_model("hf:org/m:q6_k") == path
    assert hub.requests == []

    last = path.with_name("m-Q6_K-00003-of-00003.gguf")
    last.unlink()
    assert resolve_model("hf:org/m:Q6_K") == path
    assert last.exists()


def test_without_the_hub_a_downloaded_file_is_found_under_another_name(hub):
    publish(hub, PUBLISHED)
    path = resolve_model("hf:org/m:Q8_0")
    hub.stop()
    assert resolve_model("hf:org/m/m.q8_0.gguf") == path
    with pytest.raises(ModelLoadError, match="cannot download hf:org/m"):
        resolve_model("hf:org/m:Q4_K_M")


def test_safetensors_are_converted_once_and_silently(hub, tmp_path, capfd):
    publish_weights(hub, tmp_path, shards=2)
    publish(hub, ["pytorch_model.bin", "onnx/model.onnx"])
    path = resolve_model("hf:org/m:F16")
    assert tensor_types(path)["blk.0.attn_q.weight"] == "F16"
    assert not {"pytorch_model.bin", "onnx/model.onnx"} & set(hub.downloads)
    assert capfd.readouterr() == ("", "")

    hub.requests.clear()
    shutil.rmtree(tmp_path / "hub")
    assert resolve_model("hf:org/m:f16") == path
    assert hub.requests == []


def test_a_published_file_is_preferred_to_converting(hub, tmp_path):
    publish_weights(hub, tmp_path)
    publish(hub, ["m-Q2_K.gguf"])
    assert resolve_model("hf:org/m").name == "m-Q2_K.gguf"
    assert tensor_types(resolve_model("hf:org/m:F32"))["output.weight"] == "F32"
    assert tensor_types(convert_model("hf:org/m", type="bf16"))["output.weight"] == "BF16"


def test_a_refusal_comes_before_the_weights_are_downloaded(hub, tmp_path, without_the_extra):
    publish_weights(hub, tmp_path, config={"architectures": ["MambaForCausalLM"]})
    with pytest.raises(ModelLoadError, match=r"m: the architecture 'MambaForCausalLM' needs .*pip install"):
        resolve_model("hf:org/m")
    with pytest.raises(ValueError, match="unknown file type 'Q9'"):
        resolve_model("hf:org/m:Q9")
    assert "model.safetensors" not in hub.downloads


SIDE_FILES = ["mtp-m-Q8_0.gguf", "m-eagle3-Q8_0.gguf", "dflash-m.gguf", "dspark-m.gguf", "m.imatrix.gguf"]


def test_side_files_are_skipped_unless_they_are_named(hub):
    publish(hub, ["m-Q2_K.gguf", *SIDE_FILES])
    assert resolve_model("hf:org/m").name == "m-Q2_K.gguf"
    with pytest.raises(FileNotFoundError, match=r"no Q8_0 file; it has m-Q2_K\.gguf$"):
        resolve_model("hf:org/m:Q8_0")
    assert resolve_model(f"hf:org/m/{SIDE_FILES[0]}").name == SIDE_FILES[0]


def test_side_files_do_not_stand_in_for_the_weights(hub, tmp_path):
    publish_weights(hub, tmp_path)
    publish(hub, ["mtp-m-Q8_0.gguf", "m.imatrix.gguf"])
    assert resolve_model("hf:org/m").parent == tmp_path / "cache" / "models"


def test_models_that_all_have_such_a_word_in_their_names_are_models(hub):
    publish(hub, ["m-Q4_K_M-imatrix.gguf", "m-Q2_K-imatrix.gguf", "imatrix.gguf"])
    assert resolve_model("hf:org/m").name == "m-Q4_K_M-imatrix.gguf"


def test_a_folder_of_the_hubs_cache_is_its_snapshot(hub, tmp_path):
    publish_weights(hub, tmp_path)
    converted, folder = resolve_model("hf:org/m"), tmp_path / "hub" / "models--org--m"
    assert resolve_model(folder) == converted
    (other := folder / "snapshots" / "abc").mkdir()
    (other / "config.json").write_text("{}")
    assert resolve_model(folder) == converted
    (other / "m.gguf").write_bytes(b"GGUF")
    with pytest.raises(ValueError, match="several revisions; name one of snapshots/abc, snapshots/c0ffee"):
        resolve_model(folder)
    (folder / "refs").mkdir(exist_ok=True)
    (folder / "refs" / "main").write_text("abc\n")
    assert resolve_model(folder) == other / "m.gguf"


def test_a_cancel_does_not_wait_for_the_server_and_ends_the_transfer(hub, tmp_path):
    hub.repositories["org/m"] = {"m.gguf": b"GGUF" + bytes(2**20)}
    hub.may_send.clear()

    def check():
        if hub.downloads:
            raise InterruptedError

    with pytest.raises(InterruptedError), cancellable(check):
        resolve_model("hf:org/m")
    [transfer] = [thread for thread in threading.enumerate() if thread.name == "llamaaddon-download"]
    hub.may_send.set()
    transfer.join(60)
    assert not transfer.is_alive() and not list((tmp_path / "hub").rglob("m.gguf"))
    assert resolve_model("hf:org/m").stat().st_size == 4 + 2**20


def test_of_a_whole_and_a_split_copy_the_whole_one_is_taken(hub):
    publish(hub, ["m-q4_k_m-00001-of-00002.gguf", "m-q4_k_m-00002-of-00002.gguf", "m-q4_k_m.gguf"])
    assert resolve_model("hf:org/m").name == resolve_model("hf:org/m:Q4_K_M").name == "m-q4_k_m.gguf"


def test_a_draft_in_its_own_folder_is_not_the_model(hub):
    publish(hub, ["m-UD-TQ1_0.gguf", "MTP/m-Q8_0-MTP.gguf"])
    assert resolve_model("hf:org/m").name == "m-UD-TQ1_0.gguf"

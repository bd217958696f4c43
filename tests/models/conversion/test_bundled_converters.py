"""What llama.cpp's own converters take, against results recorded by `models/new_families.py`.

Each conversion imports PyTorch anew, which takes some seconds.
"""

import errno
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import gguf
import numpy as np
import psutil
import pytest
from images.drawing import asking, noise
from models import new_families, tiny_llama
from models.evaluation import log_softmax, logits, metadata, tensor_types
from models.new_families import TOKENS
from models.test_tokens import DECOMPOSED, TEXTS, assert_same, published
from support import run_python

from llamaaddon import ModelLoadError, SyncEngine, resolve_model
from llamaaddon._host.cancellation import cancellable
from llamaaddon.cli import main
from llamaaddon.cli.catalogue import Catalogue
from llamaaddon.models import convert_model, list_models, pull_model, remove_model
from llamaaddon.models.conversion.bundled import jobs, scripts
from llamaaddon.models.side_files import find_draft_head, find_projector

pytestmark = pytest.mark.slow
RECORDED = json.loads(new_families.RESULTS.read_bytes())


@pytest.fixture(scope="session")
def folders(made_once):
    def write(root):
        command = [sys.executable, "-m", "models.new_families", root]
        subprocess.run(command, cwd=Path(__file__).parents[2], check=True)

    return made_once("new-families", write)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMAADDON_CACHE", str(tmp_path / "cache"))


def publish(hub, folder):
    hub.repositories["org/m"] = {path.name: path.read_bytes() for path in folder.iterdir()}


def change(path, **settings):
    path.write_text(json.dumps(json.loads(path.read_bytes()) | settings))


def assert_scores(llm, recorded, tolerance, **options):
    for count in 1, 12, len(TOKENS):
        found = [
            llm.score(TOKENS[:count], [token], **options).logprobs[0] for token in recorded["best"][count - 1]
        ]
        assert found == pytest.approx(recorded["log_probabilities"][count - 1], abs=tolerance)


def assert_holds_the_model(path, folder, tmp_path):
    """At eight bits these random models stray by 0.6 on any kernels, so the two steps are checked apart."""
    exact = convert_model(folder, tmp_path / "exact.gguf", "f32")
    with SyncEngine(exact) as llm:
        assert_scores(llm, RECORDED[folder.name], 0.02)
    found, expected = gguf.GGUFReader(path), gguf.GGUFReader(exact)
    weights = {each.name: each.data for each in expected.tensors}
    for each in found.tensors:
        np.testing.assert_array_equal(each.data, gguf.quantize(weights.pop(each.name), each.tensor_type))
    assert not weights
    for key in expected.fields:
        assert key.startswith("general.") or found.fields[key].contents() == expected.fields[key].contents()


def assert_sees(llm):
    options = {"max_tokens": 1, "temperature": 0, "logprobs": True}
    first, second = (llm.chat(asking(noise(64, 64, seed)), **options) for seed in (0, 1))
    assert first.logprobs != second.logprobs


@pytest.mark.parametrize(
    ("name", "tolerance"), [("qwen3.5 without its head", 0.02), ("gemma 4", 0.02), ("gpt-oss", 0.05)]
)
async def test_a_folder_predicts_as_in_transformers(folders, tmp_path, name, tolerance):
    """gpt-oss's experts stay at four bits, so their inputs are rounded to eight."""
    path = convert_model(folders / name, tmp_path / "{m}.gguf", "f32")
    found = np.take_along_axis(log_softmax(await logits(path, TOKENS)), np.array(RECORDED[name]["best"]), 1)
    np.testing.assert_allclose(found, RECORDED[name]["log_probabilities"], atol=tolerance)
    assert sorted(tmp_path.iterdir()) == [path]


def test_gpt_oss_opens_by_its_path_and_keeps_its_four_bit_experts(folders, cache):
    types = tensor_types(resolve_model(folder := folders / "gpt-oss"))
    assert (types["blk.0.attn_q.weight"], types["blk.0.ffn_up_exps.weight"]) == ("Q8_0", "MXFP4")
    with SyncEngine(folder) as llm:
        assert_scores(llm, RECORDED["gpt-oss"], 0.3)
    with pytest.raises(ModelLoadError, match="four-bit weights already, so take q8_0 instead of q4_k_m"):
        convert_model(folder, type="q4_k_m")


def test_gemma_opens_with_its_projector_and_then_needs_no_extra(folders, cache, tmp_path, monkeypatch):
    folder = folders / "gemma 4 with encoders"
    assert_holds_the_model(resolve_model(folder), folder, tmp_path)
    monkeypatch.setitem(sys.modules, "torch", None)
    with SyncEngine(folder, chat_template="{{ messages[0].content }}") as llm:
        assert_sees(llm)


def test_qwen_opens_with_its_projector_and_keeps_its_draft_head(folders, cache, tmp_path):
    name = folders / "qwen3.5"
    with SyncEngine(name, chat_template="{{ messages[0].content }}") as llm:
        assert_sees(llm)
        assert llm.model.getMetadata()["qwen35.nextn_predict_layers"] == "1"
    [stored] = list_models()
    assert (
        stored.projector == find_projector(name, stored.path) and find_draft_head(name, stored.path) is None
    )
    assert b"blk.4.nextn.eh_proj.weight" in stored.path.read_bytes()
    assert_holds_the_model(stored.path, name, tmp_path)


def test_a_head_that_is_converted_apart_is_found_and_removed_with_its_model(
    folders, cache, tmp_path, monkeypatch
):
    """As DeepSeek 4's is. Qwen's can be, too."""
    monkeypatch.setattr("llamaaddon.models.conversion.companions._HEADS_APART", {"Qwen3_5ForCausalLM"})
    folder = shutil.copytree(folders / "qwen3.5 without its head", tmp_path / "m")
    from safetensors.numpy import load_file, save_file

    tensors = load_file(folder / "model.safetensors")
    save_file(tensors | new_families.draft_head(tensors), folder / "model.safetensors")
    head = find_draft_head(folder, path := pull_model(folder))
    assert {name.split(".")[1] for name in tensor_types(head) if name.startswith("blk.")} == {"4"}
    size = head.stat().st_size + path.stat().st_size
    assert ([each.size for each in list_models()], remove_model(folder).freed, head.exists()) == (
        [size],
        size,
        False,
    )


async def test_a_trained_model_with_settings_that_transformers_has_renamed(cache):
    """Pythia's keys are too large for a cache of 16 bits."""
    recorded, path = RECORDED[new_families.PYTHIA], resolve_model(f"hf:{new_families.PYTHIA}:F32")
    rows = await logits(path, TOKENS, kvCacheType="f32", flashAttention=False)
    found = np.take_along_axis(log_softmax(rows), np.array(recorded["best"]), 1)
    np.testing.assert_allclose(found, recorded["log_probabilities"], atol=0.02)
    await assert_same(path, published(new_families.PYTHIA), TEXTS + DECOMPOSED)


def test_an_embedder_keeps_its_pooling_and_its_prompts(folders, cache):
    with SyncEngine(folders / "modernbert") as llm:
        found = llm.embed(new_families.TEXTS, prompt_name="query")
        assert llm.model.getFileTypeName() == "F16"
    np.testing.assert_allclose(found, RECORDED["modernbert"], atol=0.002)


async def test_pickled_shards_are_read_without_the_extra(folders, hub, without_the_extra):
    publish(hub, folders / "pickled")
    expected = tiny_llama.forward(tiny_llama.weights(), TOKENS)
    np.testing.assert_allclose(await logits(resolve_model("hf:org/m:F32"), TOKENS), expected, atol=0.02)


def test_a_reranker_without_tokenizer_json_keeps_its_pooler(folders, cache, transformers_results):
    reference = transformers_results["rank"]
    with SyncEngine(folders / "vocab.txt alone") as llm:
        assert llm.rank(reference["query"], reference["documents"]) == pytest.approx(
            reference["logits"], abs=0.1
        )


@pytest.mark.parametrize("name", new_families.ADAPTERS)
def test_a_peft_folder_predicts_as_in_peft(f16_path, tmp_path, cache, name):
    folder = new_families.write_adapter(tmp_path / "adapter", **new_families.ADAPTERS[name])
    with SyncEngine(f16_path) as llm:
        assert_scores(llm, RECORDED[name], 0.05, lora=folder)
        with pytest.raises(AssertionError):
            assert_scores(llm, RECORDED[name], 0.05)
    assert [(each.name, each.kind, each.type) for each in list_models()] == [(str(folder), "adapter", "F16")]
    with pytest.raises(ModelLoadError, match=r"is a LoRA adapter, not a model: .* pass it as lora="):
        SyncEngine(folder).open()


def test_an_adapter_whose_base_has_moved_takes_the_engines_or_the_one_that_is_given(hub, tmp_path, capsys):
    base = tiny_llama.write_folder(tmp_path / "base")
    publish(hub, new_families.write_adapter(tmp_path / "adapter", "/gone/base", 64, 64, 2))
    with pytest.raises(ModelLoadError, match=r"base model '/gone/base' cannot be found.* --base MODEL"):
        convert_model("hf:org/m")
    file = tmp_path / "a.gguf"
    assert main(["convert", "hf:org/m", "--base", str(base), "-o", str(file)]) == 0
    capsys.readouterr()
    command, texts = ["complete", "Hi", "-m", str(base), "--temperature=0", "--max-tokens=16"], []
    for more in [], [f"--lora={file}"], ["--lora=hf:org/m"]:
        assert main(command + more) == 0
        texts.append(capsys.readouterr().out)
    assert texts[0] != texts[1] == texts[2]


def test_serve_converts_an_adapter_before_it_starts_and_takes_it_for_no_model(hub, tmp_path):
    base = tiny_llama.write_folder(tmp_path / "base")
    publish(hub, new_families.write_adapter(tmp_path / "adapter", base, 64, 64, 2))
    (catalogue := Catalogue({})).add_named([str(base)], stays=True)
    catalogue.add_adapters(["tuned=hf:org/m"])
    catalogue.add_pulled()
    assert catalogue.served.keys() == {str(base), "tuned"}
    assert metadata(catalogue.served["tuned"].lora)["adapter.type"] == "lora"


@pytest.fixture
def with_code(folders, tmp_path):
    """Dream's converter is one of those that pass `trust_remote_code=True`."""
    folder, mark = shutil.copytree(folders / "gemma 4", tmp_path / "m"), tmp_path / "mark"
    for name in "own", "torch", "conversion", "sitecustomize":
        (folder / f"{name}.py").write_text(
            f"open({str(mark)!r}, 'w').close()\nclass Words: pass\nclass Config: pass\n"
        )
    config = tiny_llama.CONFIG | {"architectures": ["DreamModel"], "model_type": "own"}
    (folder / "config.json").write_text(json.dumps(config | {"auto_map": {"AutoConfig": "own.Config"}}))
    tiny_llama.write_safetensors(folder / "model.safetensors", tiny_llama.weights())
    change(
        folder / "tokenizer_config.json",
        tokenizer_class="Words",
        auto_map={"AutoTokenizer": ["own.Words", None]},
    )
    return folder, mark


def test_a_folders_code_is_never_run(with_code, cache, monkeypatch):
    folder, mark = with_code
    monkeypatch.syspath_prepend(folder)  # as when Python is started in it
    monkeypatch.setattr(jobs, "require_extra", lambda feature: None)
    with pytest.raises(ModelLoadError, match="needs the repository's own code, which is never run"):
        resolve_model(folder)
    assert not mark.exists()


def test_trust_is_withheld_even_where_the_code_is_in_reach_and_would_otherwise_run(with_code, tmp_path):
    folder, mark = with_code
    (in_reach := tmp_path / "scratch/view").mkdir(parents=True)
    with pytest.raises(ModelLoadError, match="own code, which is never run"):
        jobs.run(folder, "Checking", scripts.check_tokenizer, folder.rename(in_reach / "m"))
    assert not mark.exists()
    trusting = """
        import os, sys
        os.environ["HF_MODULES_CACHE"] = sys.argv[2]
        import transformers
        transformers.AutoTokenizer.from_pretrained(sys.argv[1], trust_remote_code=True)
    """
    run_python(trusting, in_reach / "m", tmp_path, timeout=600)
    assert mark.exists()


def test_a_repository_that_needs_its_code_is_refused_before_its_weights_and_gives_no_python(with_code, hub):
    publish(hub, with_code[0])
    with pytest.raises(ModelLoadError, match="own code, which is never run"):
        resolve_model("hf:org/m")
    assert {Path(name).suffix for name in hub.downloads} == {".json"} and not with_code[1].exists()


def test_a_name_downloads_converts_and_quantizes_with_a_progress_bar(folders, hub, monkeypatch):
    publish(hub, folders / "gemma 4")
    hub.repositories["org/m"] |= {"modeling.py": b"", "generation_config.json": b'{"do_sample": false}'}
    amounts, run_apart = [], jobs.run_apart
    monkeypatch.setattr(
        jobs, "run_apart", lambda *given, **more: run_apart(*given[:2], amounts.append, **more)
    )
    path = resolve_model("hf:org/m:Q4_0")
    assert (tensor_types(path)["blk.0.attn_q.weight"], metadata(path)["general.sampling.temp"]) == ("Q4_0", 0)
    assert len(amounts) > 20 and sum(amounts) == scripts.STEPS and "modeling.py" not in hub.downloads


def test_a_cancel_while_it_writes_kills_the_child_and_leaves_nothing(folders, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    before = set(psutil.Process().children())

    def check():
        if any(tmp_path.glob("*/m.gguf")):
            raise InterruptedError

    with pytest.raises(InterruptedError), cancellable(check):
        convert_model(folders / "gpt-oss", tmp_path / "m.gguf")
    assert list(tmp_path.iterdir()) == [] and set(psutil.Process().children()) <= before


def test_a_failed_write_names_the_file_and_the_cause(folders, tmp_path):
    code = """
        import resource, sys
        from llamaaddon.cli import main
        resource.setrlimit(resource.RLIMIT_FSIZE, (4 << 20, 4 << 20))
        sys.exit(main(["convert", sys.argv[1], "-o", sys.argv[2]]))
    """
    done = run_python(code, folders / "gpt-oss", output := tmp_path / "m.gguf", timeout=600)
    assert (done.returncode, done.stderr) == (
        1,
        f"llamaaddon: [Errno {errno.EFBIG}] File too large: '{output}'\n",
    )
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("refused", [["symlink_to"], ["symlink_to", "hardlink_to"]])
def test_the_converters_get_their_files_where_links_are_refused(tmp_path, monkeypatch, refused):
    def refuse(*_):
        raise PermissionError

    (tmp_path / "blob").write_text("{}")
    (tmp_path / "config.json").symlink_to("blob")  # as in huggingface_hub's cache
    for name in refused:
        monkeypatch.setattr(type(tmp_path), name, refuse)
    with jobs.view(tmp_path) as folder:
        assert (folder / "config.json").read_text() == "{}"
    assert (tmp_path / "config.json").read_text() == "{}"

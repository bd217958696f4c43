"""Versions 4, 5.0, 5.1 and 7a, tuned states and the Pile's tokenizer, against the `rwkv` package."""

import copy
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from models.evaluation import log_softmax, tensor_types
from models.evaluation import logits as addon_logits
from models.rwkv_checkpoints import LAYERS, VARIANTS, WIDTH, random_tensors, tuned_tensors, write_checkpoint
from numpy.testing import assert_allclose, assert_array_equal
from rwkv_interface.record_pipeline import state_probes
from rwkv_interface.record_variants import RESULTS, SETTINGS, TEXT, pile_tokenizer, probes, tokens

import llamaaddon
from llamaaddon import ModelLoadError, StateFileError
from llamaaddon.models import convert_model
from llamaaddon.rwkv import PIPELINE, PIPELINE_ARGS, RWKV, State

RECORDED = json.loads(RESULTS.read_bytes())
OWN_GRAPHS = ["4-pile", "5.0", "7a"]


def checkpoint(rwkv_file, name):
    return rwkv_file(name).with_name(f"checkpoint-{name}.pth")


@pytest.mark.parametrize("name", VARIANTS)
def test_logits_and_states_match_the_package_at_once_and_token_by_token(rwkv_model, name):
    model, state, steps = rwkv_model(name), None, []
    for token in (ids := tokens(model.args.vocab_size)):
        logits, state = model.forward([token], state)
        steps.append(logits)
    for rows, after in ((steps, state), model.forward(ids, None, full_output=True)):
        assert_allclose(probes(rows), RECORDED[name]["logprobs"], atol=1e-3, rtol=0)
        assert_allclose(state_probes(after), RECORDED[name]["state"], atol=1e-3, rtol=0)


def test_the_version_is_reported_as_a_number(rwkv_model):
    assert [rwkv_model(name).version for name in ("4", "5.0", "5.1", "6-tuned", "7a")] == [4, 5, 5.1, 6, 7]


@pytest.mark.parametrize("name", [*OWN_GRAPHS, "5.1", "6-tuned"])
def test_a_saved_state_resumes_bit_for_bit(rwkv_model, rwkv_file, name, tmp_path):
    model = rwkv_model(name)
    _, state = model.forward([3, 1, 4, 1, 5], None)
    state.save(tmp_path / "state.npz")
    pickled = pickle.loads(pickle.dumps(state))
    expected, _ = model.forward([9, 2, 6], state)
    another = RWKV(rwkv_file(name), "cpu fp32", threads=1)
    for resumed in (State.load(tmp_path / "state.npz"), pickled):
        assert another.forward([9, 2, 6], resumed)[0].tobytes() == expected.tobytes()
        assert [array.tobytes() for array in resumed] == [array.tobytes() for array in state]


def test_only_the_states_of_version_4_have_the_second_format(rwkv_model, tmp_path):
    empty = {
        "attention_shift": 0,
        "numerator": 0,
        "denominator": 0,
        "exponent": -1e30,
        "feed_forward_shift": 0,
    }
    arrays = {name: np.full((LAYERS, WIDTH), value, "<f4") for name, value in empty.items()}
    np.savez(tmp_path / "empty.npz", version=2, **arrays)
    four = rwkv_model("4")
    logits, state = four.forward([1, 2], State.load(tmp_path / "empty.npz"))
    assert_array_equal(logits, four.forward([1, 2], None)[0])
    assert list(state.to_arrays()) == ["version", *empty]
    assert rwkv_model("7a").forward([1], None)[1].to_arrays()["version"] == 1
    with pytest.raises(ValueError, match="has 15 arrays, but this model's has 9"):
        rwkv_model("7a").forward([1], state)


@pytest.mark.parametrize("name", OWN_GRAPHS)
def test_a_long_input_gives_what_its_pieces_do_on_any_number_of_threads(rwkv_model, rwkv_file, name):
    ids, state, pieces = list(range(131)), None, []
    for start in range(0, len(ids), 50):
        rows, state = rwkv_model(name).forward(ids[start : start + 50], state, full_output=True)
        pieces.append(rows)
    model = RWKV(rwkv_file(name), "cpu fp32", threads=3)
    assert np.abs(model.forward(ids, None, full_output=True)[0] - np.concatenate(pieces)).max() < 1e-3
    assert_allclose(model.forward(ids, None)[0], pieces[-1][-1], atol=1e-3)


def test_version_4_survives_keys_whose_exponentials_overflow(tmp_path):
    tensors = random_tensors("4", vocabulary=64)
    tensors["blocks.0.att.key.weight"] *= 1000
    path = convert_model(write_checkpoint(tmp_path / "m.pth", tensors), tmp_path / "m.gguf", "f32")
    logits, state = RWKV(path, "cpu fp32", threads=1).forward(range(64), None, full_output=True)
    assert state[3].max() > 1000
    assert np.isfinite(logits).all()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["4-pile", "5.0", "5.1", "7a"])
def test_8_bits_stay_close_with_any_kernels(rwkv_file, name, tmp_path):
    path = convert_model(checkpoint(rwkv_file, name), tmp_path / "m.gguf", "q8_0")
    assert tensor_types(path)["blk.1.channel_mix_key.weight"] == "Q8_0"
    for kernels in ("auto", "llama.cpp"):
        model = RWKV(path, "cpu fp32i8", threads=1, kernels=kernels)
        ids = tokens(model.args.vocab_size)
        rows = [model.forward(ids[:1], None)[0], *model.forward(ids, None, full_output=True)[0][1:]]
        assert np.abs(probes(rows) - RECORDED[name]["logprobs"]).mean() < 0.05


@pytest.mark.parametrize(("file_type", "error"), [("f16", 0.005), ("bf16", 0.03), ("q4_k_m", 0.3)])
def test_other_file_types_run(rwkv_file, rwkv_model, file_type, error, tmp_path):
    model = RWKV(
        convert_model(checkpoint(rwkv_file, "7a"), tmp_path / "m.gguf", file_type), "cpu fp32", threads=1
    )
    rows = [log_softmax(one.forward(range(70), None, True)[0]) for one in (model, rwkv_model("7a"))]
    assert np.abs(rows[0] - rows[1]).mean() < error


@pytest.mark.parametrize("version", ["5.0", "6", "7a"])
def test_a_tuned_state_in_its_own_file_gives_what_it_does_in_a_checkpoint(rwkv_model, version, tmp_path):
    write_checkpoint(tmp_path / "tuned-0.1.pth", tuned_tensors())
    model = rwkv_model(version)
    state, ids = model.load_tuned_state(tmp_path / "tuned-0.1"), tokens(model.args.vocab_size)
    recorded = RECORDED[f"{version}-tuned"]["logprobs"]
    assert_allclose(probes(model.forward(ids, copy.deepcopy(state), True)[0]), recorded, atol=1e-3, rtol=0)
    assert np.abs(probes(model.forward(ids, None, True)[0]) - recorded).max() > 0.1


def test_a_tuned_state_outlasts_quantizing(rwkv_file, tmp_path):
    model = RWKV(convert_model(rwkv_file("7-tuned"), tmp_path / "m.gguf", "q8_0"), "cpu fp32", threads=1)
    rows, _ = model.forward(tokens(model.args.vocab_size), None, full_output=True)
    assert model.args.time_state
    assert np.abs(probes(rows) - RECORDED["7-tuned"]["logprobs"]).mean() < 0.05


def test_a_tuned_state_in_the_wrong_place_is_explained(rwkv_model, tmp_path):
    model, tensors, path = rwkv_model("7a"), tuned_tensors(), tmp_path / "tuned.pth"
    for wrong, reason in (
        (dict(list(tensors.items())[:2]), "for 2 layers, and the model has 3"),
        ({name: values[:, :32, :32].copy() for name, values in tensors.items()}, r"shape \(2, 32, 32\), not"),
    ):
        with pytest.raises(StateFileError, match=reason):
            model.load_tuned_state(write_checkpoint(path, wrong))
    with pytest.raises(FileNotFoundError, match=r"absent\.pth"):
        model.load_tuned_state(tmp_path / "absent")
    with pytest.raises(ValueError, match="RWKV-4 has no tuned states"):
        rwkv_model("4").load_tuned_state(path)
    with pytest.raises(StateFileError, match="load_tuned_state"):
        State.load(path)
    with pytest.raises(ModelLoadError, match="a tuned state, not a model"):
        convert_model(path, tmp_path / "m.gguf", "f32")


@pytest.mark.parametrize("name", ["4", "4-pile"])
def test_both_tokenizers_read_and_generate_as_in_the_package(rwkv_model, name):
    pipeline = PIPELINE(rwkv_model(name), pile_tokenizer() if name == "4-pile" else "rwkv_vocab_v20230424")
    recorded = RECORDED[name]
    assert pipeline.encode(TEXT) == recorded["tokens"]
    assert pipeline.decode(np.array(recorded["tokens"])) == recorded["decoded"]
    # The package loses all from a stray byte on.
    assert (
        pipeline.generate(TEXT, 16, PIPELINE_ARGS(**SETTINGS)).partition("\ufffd")[0] == recorded["generated"]
    )
    assert pipeline.decode([-1]) == pipeline.decode([2**40]) == "\ufffd"


def test_a_tokenizer_file_may_be_saved_by_any_editor(rwkv_model, tmp_path):
    text = Path(pile_tokenizer()).read_text("utf-8")
    (tmp_path / "20B.json").write_text(text, "utf-8-sig", newline="\r\n")
    tokenizer = PIPELINE(rwkv_model("4-pile"), tmp_path / "20B.json").tokenizer
    assert list(tokenizer.encode(TEXT).ids) == RECORDED["4-pile"]["tokens"]


def test_a_tokenizer_that_does_not_fit_is_explained(rwkv_model, tmp_path):
    (tmp_path / "page.json").write_text("<html>")
    with (tmp_path / "large.json").open("wb") as file:
        file.truncate(2**26 + 1)
    for name, reason in (
        ("rwkv_vocab_v20230424", "does not have the World vocabulary.*20B_tokenizer.json"),
        (pile_tokenizer(), "has 50277 tokens, and the model only 500"),
        (tmp_path / "page.json", "is not a tokenizer"),
        (tmp_path / "large.json", "larger than 64 MiB"),
    ):
        with pytest.raises(ValueError, match=reason):
            PIPELINE(rwkv_model("7a"), name)


@pytest.mark.parametrize("name", ["4", "5.0", "7a", "6-tuned", "7-tuned"])
async def test_the_engine_and_the_addon_point_to_this_interface(rwkv_file, name):
    for create in (llamaaddon.Engine, llamaaddon.AddonModel):
        with pytest.raises(ModelLoadError, match=r"RWKV.* runs only in llamaaddon\.rwkv"):
            async with create(rwkv_file(name)):
                pass


async def test_version_5_1_runs_on_llama_cpp_alone(rwkv_file):
    rows = await addon_logits(rwkv_file("5.1"), tokens(65536))
    assert_allclose(probes(rows), RECORDED["5.1"]["logprobs"], atol=1e-3, rtol=0)


def test_a_gpu_strategy_warns_that_the_graph_is_for_the_cpu(rwkv_file):
    with pytest.warns(UserWarning, match="RWKV-7a has no GPU graph"):
        RWKV(rwkv_file("7a"), "cuda fp16")


def test_a_later_format_is_refused(rwkv_file, tmp_path):
    key = b"llamaaddon.rwkv.format\x08\0\0\0\x01" + bytes(7)
    (tmp_path / "m.gguf").write_bytes(rwkv_file("5.0").read_bytes().replace(key + b"1", key + b"2"))
    with pytest.raises(ModelLoadError, match="RWKV format '2', and this release reads 1"):
        RWKV(tmp_path / "m.gguf", "cpu fp32")

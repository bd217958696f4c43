"""`RWKV.forward` and its states, against results recorded from the `rwkv` package."""

import copy
import json
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from models.evaluation import log_softmax
from models.rwkv_checkpoints import HEAD_SIZE, HEADS, LAYERS, VERSIONS, VOCABULARY, WIDTH
from numpy.testing import assert_allclose, assert_array_equal
from rwkv_interface.record_pipeline import PROMPT, RESULTS, state_probes

from llamaaddon import StateFileError
from llamaaddon.rwkv import PIPELINE, RWKV, State

RECORDED = json.loads((Path(__file__).parents[1] / "data/rwkv-results.json").read_bytes())
TOKENS = RECORDED["tokens"]


@pytest.mark.parametrize("version", VERSIONS)
def test_logits_match_the_rwkv_package_at_once_and_token_by_token(rwkv_model, version):
    model, state, steps = rwkv_model(version), None, []
    for token in TOKENS:
        logits, state = model.forward([token], copy.deepcopy(state))
        steps.append(logits)
    columns = np.array([[best, *RECORDED["probes"]] for best in RECORDED[version]["best"]])
    for rows in (np.array(steps), model.forward(TOKENS, None, full_output=True)[0]):
        actual = np.take_along_axis(log_softmax(rows), columns, axis=1)
        assert_allclose(actual, RECORDED[version]["logprobs"], atol=1e-3, rtol=0)


@pytest.mark.parametrize("version", VERSIONS)
def test_the_state_is_laid_out_as_in_the_rwkv_package(rwkv_model, version):
    model = rwkv_model(version)
    _, state = model.forward(PIPELINE(model).encode(PROMPT), None)
    assert [array.shape for array in state] == [(WIDTH,), (HEADS, HEAD_SIZE, HEAD_SIZE), (WIDTH,)] * LAYERS
    assert_allclose(state_probes(state), json.loads(RESULTS.read_bytes())[version]["state"], atol=1e-3)


@pytest.mark.parametrize("version", ["6", "7"])
def test_copied_pickled_and_saved_states_resume_bit_for_bit(rwkv_model, rwkv_file, version, tmp_path):
    model = rwkv_model(version)
    _, state = model.forward(TOKENS[:9], None)
    state.save(tmp_path / "chat.state")
    copies = [copy.deepcopy(state), pickle.loads(pickle.dumps(state)), State.load(tmp_path / "chat.state")]
    copies.append([array.tolist() for array in state])
    expected, expected_state = model.forward(TOKENS[9:], state)
    for resumed in copies:
        logits, after = model.forward(TOKENS[9:], resumed)
        assert logits.tobytes() == expected.tobytes()
        assert [array.tobytes() for array in after] == [array.tobytes() for array in expected_state]
    another = RWKV(rwkv_file(version), "cpu fp32", threads=1)
    assert_array_equal(another.forward(TOKENS[9:], State.load(tmp_path / "chat.state"))[0], expected)


def test_a_file_in_the_documented_format_opens(seven, tmp_path):
    shift = np.zeros((LAYERS, WIDTH), "<f4")
    wkv = np.zeros((LAYERS, HEADS, HEAD_SIZE, HEAD_SIZE), "<f4")
    np.savez(tmp_path / "zero.npz", version=1, attention_shift=shift, wkv=wkv, feed_forward_shift=shift)
    from_file, _ = seven.forward(TOKENS, State.load(tmp_path / "zero.npz"))
    assert_array_equal(from_file, seven.forward(TOKENS, None)[0])

    np.savez(
        tmp_path / "parts.npz", version=1, attention_shift=shift + 1, wkv=wkv, feed_forward_shift=shift + 2
    )
    assert [array.max() for array in State.load(tmp_path / "parts.npz")] == [1, 0, 2] * LAYERS


def test_damaged_and_foreign_state_files_are_explained(seven, tmp_path):
    path = tmp_path / "state.npz"
    seven.forward(TOKENS, None)[1].save(path)
    whole = path.read_bytes()
    flipped = whole[:50000] + bytes([whole[50000] ^ 1]) + whole[50001:]
    for content in (b"", whole[:-100], flipped, pickle.dumps([1])):
        path.write_bytes(content)
        with pytest.raises(StateFileError, match=r"cannot load the state .*state\.npz"):
            State.load(path)
    for arrays, reason in (({"version": 3}, "format version 3"), ({"other": 1}, "not an RWKV state")):
        np.savez(path, **arrays)
        with pytest.raises(StateFileError, match=reason):
            State.load(path)


def test_the_given_state_advances_and_an_edited_one_is_noticed(seven):
    _, state = seven.forward(TOKENS[:4], None)
    assert seven.forward(TOKENS[4:8], state)[1] is state
    assert_allclose(seven.forward(TOKENS[8:], state)[0], seven.forward(TOKENS, None)[0], atol=1e-4)

    _, state = seven.forward(TOKENS, None)
    with pytest.raises(ValueError, match="read-only"):
        state[0] *= 0
    state[:] = [array * 0 for array in state]
    assert_array_equal(seven.forward([5], state)[0], seven.forward([5], None)[0])


def test_a_state_that_the_context_holds_is_not_restored(seven):
    _, state = seven.forward(TOKENS, None)
    seven.forward([5], state)
    assert seven._runner.position() == len(TOKENS) + 1  # restoring starts the count again


def test_output_shapes_and_tensor_methods_follow_chatrwkv(seven):
    assert seven.forward([5], None, full_output=True)[0].shape == (VOCABULARY,)
    logits, _ = seven.forward(np.array([4, 5], np.int16), None)
    assert type(logits.detach().cpu().float().numpy()) is np.ndarray
    assert type(logits.max()) is np.float32
    clone = logits.clone()
    clone[0] += 1
    assert clone[0] != logits[0]
    assert_array_equal(seven(5, None)[0], seven.forward([5], None)[0])


def test_more_tokens_than_one_batch_give_a_row_each(seven):
    tokens = list(range(1, 516))
    rows, _ = seven.forward(tokens, None, full_output=True)
    _, state = seven.forward(tokens[:500], None)
    assert_allclose(rows[500:], seven.forward(tokens[500:], state, full_output=True)[0], atol=1e-3)


@pytest.mark.parametrize(
    ("tokens", "error", "reason"),
    [
        ([], ValueError, "empty"),
        ([1] * 600 + [VOCABULARY], ValueError, "not 65536"),
        ([-1], ValueError, "not -1"),
        ([1.5], TypeError, "float"),
        ("text", TypeError, "PIPELINE.encode"),
    ],
)
def test_bad_tokens_leave_the_state_as_it_was(seven, tokens, error, reason):
    _, state = seven.forward(TOKENS, None)
    before = copy.deepcopy(state)
    with pytest.raises(error, match=reason):
        seven.forward(tokens, state)
    assert_array_equal(seven.forward([5], state)[0], seven.forward([5], before)[0])


def test_a_state_of_another_shape_is_refused(seven):
    _, state = seven.forward([1], None)
    for wrong, reason in (([], "has 0 arrays"), (state[:6], "has 6 arrays"), ([state[0]] * 9, r"state\[1\]")):
        with pytest.raises(ValueError, match=reason):
            seven.forward([1], wrong)


def test_threads_sharing_a_model_get_what_they_would_alone(seven):
    def run(first):
        state = None
        for token in range(first, first + 6):
            logits, state = seven.forward([token], state)
        return logits.tobytes()

    firsts = [10, 200, 3000, 40000]
    with ThreadPoolExecutor(len(firsts)) as pool:
        together = list(pool.map(run, firsts))
    assert together == [run(first) for first in firsts]


async def test_a_model_loads_and_runs_inside_an_event_loop(rwkv_file):
    logits, _ = RWKV(rwkv_file("7"), "cpu fp32", threads=1).forward(TOKENS, None)
    assert logits.argmax() == RECORDED["7"]["best"][-1]

"""Our own RWKV graphs, with damaged files, disposal, signals and threads: an error, never a crash."""

import copy
import os
import signal
import struct
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
from models.rwkv_checkpoints import random_tensors, tuned_tensors, write_checkpoint
from pytest import raises
from safety.isolation import isolated
from safety.mutations import NUMBERS, damaged, members, repickled, zipped
from safety.test_fuzzed_files import fuzz

import llamaaddon
from llamaaddon import BackendError, DisposedError, ModelLoadError, StateFileError
from llamaaddon._host.rwkv_file import OWN_GRAPHS
from llamaaddon.models import convert_model
from llamaaddon.rwkv import RWKV, State

LONG = [1] * 2**20  # minutes of work


def converted(folder, version, file_type="f32", tuned=False, change=lambda tensors: tensors):
    tensors = change(random_tensors(version, vocabulary=32, tuned=tuned))
    checkpoint = write_checkpoint(folder / f"{version}.pth", tensors, bfloat16=True)
    return convert_model(checkpoint, folder / f"{version}-{file_type}.gguf", file_type)


def load(path):
    return RWKV(path, "cpu fp32", threads=1)


def run(path):
    model = load(path)
    _, state = model.forward([0, model.args.vocab_size - 1], None, full_output=True)
    model.forward([0], state)


@isolated
async def test_mutated_gguf_files(tmp_path):
    subjects, path = [], tmp_path / "mutated.gguf"
    for version in OWN_GRAPHS:
        reader = gguf.GGUFReader(file := converted(tmp_path, version, "q8_0", tuned=version == "5.0"))
        subjects.append((file.read_bytes(), reader.data_offset, [tensor.field for tensor in reader.tensors]))

    async def attempt(random):
        valid, header, fields = random.choice(subjects)
        field, kind, data = random.choice(fields), random.randrange(5), bytearray(valid)
        name, _, lengths = field.parts[1:4]
        shape_at = field.offset + 8 + len(name) + 4
        if kind == 0:
            data = damaged(valid, random, random.choice([800, header, None]))
        elif kind == 1:
            data[field.offset :] = damaged(valid[field.offset :], random, 80)
        elif kind == 2:  # a shape of the same size, which passes for a valid GGUF file
            rows = random.choice([1, 2, 4, 32, int(lengths[0])]) if len(lengths) > 1 else 1
            struct.pack_into(
                f"<{len(lengths)}Q", data, shape_at, *(int(lengths.prod()) // rows, rows)[: len(lengths)]
            )
        elif kind == 3:
            struct.pack_into(
                "<Q", data, shape_at + 8 * random.randrange(len(lengths)), random.choice(NUMBERS[5:-1])
            )
        else:
            struct.pack_into("<I", data, shape_at + 8 * len(lengths), random.randrange(44))
        path.unlink(missing_ok=True)  # the last model may still map it
        path.write_bytes(data)
        run(path)

    await fuzz(attempt, 200, ModelLoadError)


@isolated
async def test_mutated_checkpoints(tmp_path):
    versions = [*OWN_GRAPHS, "5.1", "7"]
    subjects = [random_tensors(version, vocabulary=32, tuned=version == "7a") for version in versions]

    async def attempt(random):
        tensors = dict(random.choice(subjects))
        name = random.choice([name for name in tensors if not name.startswith(("blocks.1", "blocks.2"))])
        ending = name.removeprefix("blocks.0")
        shape = random.choices([0, 1, 2, 3, 32, 64, 128], k=random.randrange(4))
        if random.random() < 0.2:
            del tensors[name]
        else:
            shape = random.choice([shape, tensors[name].shape[::-1]])
            tensors |= {each: np.ones(shape, np.float32) for each in tensors if each.endswith(ending)}
        run(convert_model(write_checkpoint(tmp_path / "m.pth", tensors), tmp_path / "m.gguf", "f32"))

    await fuzz(attempt, 40, ModelLoadError)


@isolated
async def test_mutated_tuned_and_saved_states(tmp_path):
    seven, four = load(converted(tmp_path, "7a")), load(converted(tmp_path, "4"))
    tuned = members(write_checkpoint(path := tmp_path / "state", tuned_tensors()))
    four.forward([1], None)[1].save(path)
    saved = members(path)

    async def attempt(random):
        if random.random() < 0.5:
            description = random.choice([damaged, repickled])(tuned["archive/data.pkl"], random)
            path.write_bytes(zipped(tuned | {"archive/data.pkl": description}))
            seven.forward([1], seven.load_tuned_state(path))
        else:
            name = random.choice(list(saved))
            path.write_bytes(zipped(saved | {name: damaged(saved[name], random, 140)}))
            assert len(State.load(path)) == 15

    await fuzz(attempt, 300, StateFileError)


@isolated
async def test_faults_in_a_file_are_named(tmp_path):
    valid, path = converted(tmp_path, "7a", tuned=True).read_bytes(), tmp_path / "m.gguf"
    state_at = valid.index(b"llamaaddon.rwkv.tuned_state") + 60
    for data, reason in (
        (valid[:-100], "truncated"),
        (valid.replace(b"blk.2.time_mix_k_a", b"blk.2.time_mix_k_b"), "blk.2.time_mix_k_a.weight is missing"),
        (valid.replace(b"blk.2.attn_norm.w", b"blk.9.attn_norm.w"), "no part of this version"),
        (valid[:state_at] + b"!" + valid[state_at + 1 :], "tuned state does not fit"),
    ):
        path.unlink(missing_ok=True)
        path.write_bytes(data)
        with raises(ModelLoadError, match=reason):
            load(path)

    def small_heads(tensors):
        return tensors | {name: values.reshape(8, 16) for name, values in tensors.items() if "r_k" in name}

    for version in ("7", "7a"):
        with raises(ModelLoadError, match="head size 16 is not a multiple of 64"):
            load(converted(tmp_path, version, change=small_heads))


@isolated
async def test_the_network_checks_its_own_arguments(tmp_path):
    network = load(converted(tmp_path, "4"))._runner._network
    state, row = np.zeros(3 * 5 * 128, np.float32), np.zeros((1, 32), np.float32)
    for arguments in (
        ([32], state, row),
        ([-1], state, row),
        ([], state, row[:0]),
        ([1] * 513, state, row),
        ([1], state[1:], row),
        ([1], state.astype(np.float64), row),
        ([1], state, row[:, 1:]),
        ([1], state, row.repeat(2, 0)),
    ):
        with raises(ValueError):
            network.advance(*arguments)
    assert not state.any()


def once_running(model, action):
    """Call `action` on another thread, when the model's next chunk is about to be read."""
    network, thread = model._runner._network, threading.Thread(target=action)

    def advance(*arguments):
        del network.advance
        thread.start()
        network.advance(*arguments)

    network.advance = advance
    return thread


@isolated
async def test_ctrl_c_stops_a_long_input_and_leaves_the_state(tmp_path):
    model = load(converted(tmp_path, "7a"))
    _, state = model.forward([1, 2], None)
    expected, _ = model.forward([3], copy.deepcopy(state))
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    thread = once_running(model, lambda: os.kill(os.getpid(), signal.SIGINT))
    with raises(KeyboardInterrupt):
        model.forward(LONG, state)
    thread.join()
    signal.signal(signal.SIGINT, handler)
    assert model.forward([3], state)[0].tobytes() == expected.tobytes()


@isolated
async def test_disposal_stops_a_running_call_and_refuses_the_next(tmp_path):
    model, running = load(converted(tmp_path, "7a", "q8_0")), threading.Event()
    once_running(model, running.set)
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(model.forward, LONG, None)
        running.wait()
        await llamaaddon.dispose()
        assert isinstance(call.exception(), DisposedError)
    with raises(DisposedError):
        model.forward([1], None)


@isolated
async def test_threads_take_turns_and_a_forked_child_is_refused(tmp_path):
    model = load(converted(tmp_path, "4"))

    def answer(length):
        return model.forward(range(length), None)[0].tobytes()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(answer, range(1, 33))) == [answer(length) for length in range(1, 33)]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        child = os.fork()
    if child == 0:
        try:
            answer(1)
        except BackendError:
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0

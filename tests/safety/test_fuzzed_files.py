"""Mutations of valid files load or give the right error: never a crash, a hang or a huge allocation.

With LLAMAADDON_FUZZ_SECONDS, each test goes on for so long. LLAMAADDON_FUZZ_START is the first case's seed.
"""

import collections
import contextlib
import io
import itertools
import json
import os
import pickle
import shutil
import struct
import sys
import time
import zipfile
from random import Random

import numpy as np
import psutil
import pytest
from models import rwkv_checkpoints, tiny_bert, tiny_llama
from pytest import raises
from safety.isolation import isolated, watch_for_a_hang
from safety.kit import BYSTANDER, KINDS, PROMPT, assert_close, load, logits_after, open_context, span, text
from safety.mutations import NUMBERS, changed, damaged, members, repickled, zipped
from safety.test_state_files import split, with_trailer
from support import SANITIZED, feed

from llamaaddon import LlamaError, ModelLoadError, StateFileError
from llamaaddon.models import convert_model
from llamaaddon.models.conversion.pth import open_checkpoint
from llamaaddon.models.conversion.refusal import Unsupported
from llamaaddon.rwkv.state import State

SECONDS = float(os.environ.get("LLAMAADDON_FUZZ_SECONDS", 0))
START = int(os.environ.get("LLAMAADDON_FUZZ_START", 0))
COMPRESSIONS = [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED]
STATE = State(np.full(shape, 0.5, np.float32) for shape in [(8,), (2, 4, 4), (8,)] * 2)
TENSORS = {"emb.weight": np.ones((4, 6), np.float32), "a": np.ones((3, 2), np.float32).T}


@contextlib.contextmanager
def little_memory():
    """One more GiB. AddressSanitizer reserves too much address space for such a limit."""
    if SANITIZED or sys.platform != "linux":
        yield
        return
    import resource

    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**30, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


async def fuzz(attempt, cases, *refusals):
    outcomes, end = collections.Counter(), time.monotonic() + SECONDS
    with little_memory():
        for seed in itertools.takewhile(
            lambda seed: seed < START + cases or time.monotonic() < end, itertools.count(START)
        ):
            watch_for_a_hang()
            began = time.process_time()
            try:
                await attempt(Random(seed))
                outcomes["loaded"] += 1
            except refusals:
                outcomes["refused"] += 1
            assert time.process_time() - began < 30
    print(dict(outcomes))
    assert outcomes.keys() == {"loaded", "refused"}


@isolated
async def test_mutated_state_files(files, tmp_path):
    subjects = []
    for kind, unified in itertools.product(KINDS, (False, True)):
        context = await open_context(files.of[kind], unifiedCache=unified)
        expected = await logits_after(context, BYSTANDER + PROMPT)
        context.disposeSequence(0)
        await feed(context, text(20 if kind == "window" else 3))
        subjects.append((context, expected, await context.getSequenceState(0)))

    async def attempt(random):
        context, expected, state = random.choice(subjects)
        for sequence in 0, 1:
            context.disposeSequence(sequence)
            await feed(context, BYSTANDER, sequence)
        (body, details), kind = split(state), random.randrange(6)
        if kind == 0:
            state = damaged(state, random)
        elif kind == 1:
            key = random.choice([*details, "encoded"])
            state = with_trailer(body, **details | {key: changed(details.get(key), random)})
        else:  # with no checksum or a right one, the damage reaches llama.cpp
            body = damaged(body, random, random.choice([64, 400, None]))
            details["llama"] = random.choice([details["llama"], "another"])
            state = body if kind == 2 else with_trailer(body, **details)
        (tmp_path / "state").write_bytes(state)
        try:
            if random.random() < 0.5:
                await context.setSequenceState(0, state)
            else:
                await context.loadSequenceStateFromFile(tmp_path / "state", 0, 256)
        except StateFileError:
            assert span(context)[1] == len(BYSTANDER) - 1
            assert_close(await logits_after(context, PROMPT), expected)
            raise
        else:
            with contextlib.suppress(LlamaError, ValueError):  # it may stand at the last position there is
                await feed(context, PROMPT)
            context.disposeSequence(0)
        finally:
            assert_close(await logits_after(context, PROMPT, 1), expected)

    await fuzz(attempt, 150, StateFileError)


def npy(descr="<f4", shape=(), data=b""):
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(file, {"descr": descr, "fortran_order": False, "shape": shape})
    return file.getvalue() + data


@isolated
async def test_a_right_checksum_does_not_let_in_a_cell_that_cannot_be_removed(files):
    context = await open_context(files.of["window"])
    expected = await logits_after(context, PROMPT)
    context.disposeSequence(0)
    await feed(context, text(20))
    body, details = split(await context.getSequenceState(0))
    cell, forged = struct.pack("3i", 18, 1, 0), struct.pack("3i", -(2**31), 1, 0)
    with raises(StateFileError, match="out of range"):
        await context.setSequenceState(0, with_trailer(body.replace(cell, forged, 1), **details))
    context.disposeSequence(0)
    assert_close(await logits_after(context, PROMPT), expected)


@isolated
async def test_mutated_npz_states(tmp_path):
    STATE.save(path := tmp_path / "state.npz")
    valid = members(path)

    async def attempt(random):
        name, kind, compression = random.choice(list(valid)), random.randrange(3), random.choice(COMPRESSIONS)
        if kind == 0:
            path.write_bytes(damaged(zipped(valid, compression), random))
        elif kind == 1:
            path.write_bytes(zipped(valid | {name: damaged(valid[name], random, 140)}, compression))
        else:
            descr = random.choice(
                ["<f4", ">f8", "<i8", "|O", "<U0", "|V8", "<c8", "<M8[s]", [("a", "<f4")], ()]
            )
            shape = tuple(random.choices(NUMBERS + [0, 2] * 8, k=random.randrange(4)))
            names = random.choice([[name], list(valid)[1:]])
            array = npy(descr, shape, bytes(random.choice([0, 4, 8, 16, 64])))
            path.write_bytes(zipped(valid | dict.fromkeys(names, array), compression))
        state = State.load(path)
        assert all(array.dtype == np.float32 for array in state)
        if kind == 0:  # the archive's checksums cover the values
            assert all(np.array_equal(*pair) for pair in zip(state, STATE, strict=True))

    await fuzz(attempt, 600, StateFileError)


@isolated
async def test_mutated_pth_checkpoints(tmp_path):
    path, whole = tmp_path / "model.pth", {}
    valid = members(rwkv_checkpoints.write_checkpoint(path, TENSORS))

    def convert_a_whole_one(random):
        version = random.choice(rwkv_checkpoints.VERSIONS if SECONDS else ["7"])
        if version not in whole:
            tensors = rwkv_checkpoints.random_tensors(version)
            whole[version] = members(rwkv_checkpoints.write_checkpoint(path, tensors, bfloat16=True))
        description = repickled(whole[version]["archive/data.pkl"], random)
        path.write_bytes(zipped(whole[version] | {"archive/data.pkl": description}))
        try:
            convert_model(path, tmp_path / "model.gguf", "f32")
        except (ValueError, Unsupported) as error:
            raise AssertionError("not a ModelLoadError") from error

    async def attempt(random):
        if random.random() < 0.004:
            return convert_a_whole_one(random)
        kind, compression = random.randrange(4), random.choice(COMPRESSIONS)
        if kind == 0:
            path.write_bytes(damaged(zipped(valid, compression), random))
        else:
            description = (damaged if kind == 1 else repickled)(valid["archive/data.pkl"], random)
            path.write_bytes(zipped(valid | {"archive/data.pkl": description}, compression))
        with open_checkpoint(path) as weights:  # `convert_model` would stop at the small vocabulary
            for name in weights.matching("*"):
                shape = weights.shape(name)
                assert weights.take(name, *shape).load().shape == shape

    await fuzz(attempt, 600, ValueError, Unsupported, ModelLoadError)


@isolated
async def test_mutated_safetensors_folders(tmp_path):
    advice = {"generation_config.json": {"top_k": 5, "temperature": 0.5, "eos_token_id": [tiny_llama.END]}}
    rope = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
    config = {"rope_scaling": rope | {"original_max_position_embeddings": 64}}
    folders = [
        tiny_llama.write_folder(tmp_path / "whole", config, files=advice),
        tiny_llama.write_folder(tmp_path / "sharded", dtype="BF16", shards=2),
        tiny_bert.write_folder(tmp_path / "embedder"),
    ]

    def mutated(file, random):
        data = file.read_bytes()
        if file.suffix == ".json":
            is_raw = random.random() < 0.15
            return damaged(data, random) if is_raw else json.dumps(changed(json.loads(data), random)).encode()
        end = 8 + int.from_bytes(data[:8], "little")
        if random.random() < 0.4:
            return damaged(data, random, random.choice([8, end]))
        header = json.dumps(changed(json.loads(data[8:end]), random)).encode()
        return struct.pack("<Q", len(header)) + header + data[end:]

    async def attempt(random):
        folder = random.choice(folders)
        file = random.choice(sorted(folder.rglob("*.*")))
        valid = file.read_bytes()
        file.write_bytes(mutated(file, random))
        try:
            path = convert_model(folder, tmp_path / "model.gguf", "f32")
        finally:
            file.write_bytes(valid)
        model = await load(path)
        try:
            model.detokenize(model.tokenize("Hello 12 é", True), True)
            with contextlib.suppress(LlamaError, ValueError):
                await feed(await open_context(model), [1, 2])
        finally:
            await model.dispose()

    await fuzz(attempt, 120, ModelLoadError, FileNotFoundError)


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (npy(shape=(2**40,)), "the limit is 67,108,864 values"),
        (npy(shape=(2**26,)), "does not have the size"),
        (npy(shape=(2**26, 0)), "67108864 layers, and the limit is 1024"),
        (npy("|O", (1,), bytes(8)), "not an array of numbers"),
    ],
    ids=["huge", "hollow", "layers", "objects"],
)
@isolated
async def test_a_state_cannot_claim_what_it_does_not_hold(tmp_path, array, message):
    STATE.save(path := tmp_path / "state.npz")
    valid = members(path)
    path.write_bytes(zipped(valid | dict.fromkeys(list(valid)[1:], array)))
    with little_memory(), raises(StateFileError, match=message):
        State.load(path)


@isolated
async def test_a_small_checkpoint_cannot_ask_for_much_memory_or_time(tmp_path):
    valid = members(rwkv_checkpoints.write_checkpoint(path := tmp_path / "model.pth", TENSORS))

    def plain(*values):
        return b"".join(pickle.dumps(value, 2)[2:-1] for value in values)

    doubled = (pickle.BINPUT + b"\0" + pickle.BINGET + b"\0" + pickle.TUPLE2) * 60
    repeated = valid["archive/data.pkl"].replace(plain((4, 6), (6, 1)), plain((2**16, 2**16), (0, 0)))
    for description, message in [
        (b"N" + pickle.LONG_BINPUT + struct.pack("<I", 2**30) + b".", "not a dictionary"),
        (b"})" + doubled + b"Ns.", "a tuple for a name"),
        (b"})" + pickle.TUPLE1 * 300_000 + b"Ns.", "a tuple for a name"),
        (pickle.BINBYTES8 + struct.pack("<Q", 2**40) + b".", "damaged"),
        (b"N" * 2**22, "larger than 2 MiB"),
        (repeated, "more than 16 values for each byte"),
    ]:
        path.write_bytes(zipped(valid | {"archive/data.pkl": description}, zipfile.ZIP_DEFLATED))
        with little_memory(), raises(ModelLoadError, match=message):
            convert_model(path, tmp_path / "model.gguf", "f32")


@isolated
async def test_a_small_folder_cannot_ask_for_much_memory(tmp_path):
    def sparse(path, head, size):
        path.write_bytes(head)
        os.truncate(path, size)

    for config, change, message in [
        ({"vocab_size": 2**30}, None, "vocab_size in config.json must be at most 1,048,576"),
        ({}, ("tokenizer.json", b"{", 2**32), "tokenizer.json is larger than 64 MiB"),
        ({}, ("tokenizer.json", b"[" * 10**5, 10**5), "tokenizer.json is not valid JSON"),
        ({}, ("model.safetensors", struct.pack("<Q", 2**31), 2**32), "above the limit of 16 MiB"),
    ]:
        folder = tiny_llama.write_folder(tmp_path / "model", config)
        if change:
            sparse(folder / change[0], *change[1:])
        with little_memory(), raises(ModelLoadError, match=message):
            convert_model(folder, tmp_path / "model.gguf", "f32")
        shutil.rmtree(folder)


@isolated
async def test_a_state_file_beyond_the_limits_is_not_read(kit):
    body, details = split(await kit.context.getSequenceState(1))
    with raises(StateFileError, match="trailer is larger than 16 MiB"):
        await kit.context.setSequenceState(0, with_trailer(body, **details, more="x" * 2**24))
    (path := kit.folder / "sparse.state").write_bytes(body)
    os.truncate(path, psutil.virtual_memory().total)
    with little_memory(), raises(StateFileError, match="more than half of the free memory"):
        await kit.context.loadSequenceStateFromFile(path, 0, 256)
    path.unlink()

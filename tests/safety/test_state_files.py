"""State files: their format, atomic writing, damage, files from other programs and from other versions."""

import errno
import hashlib
import json
import os
import signal
import struct
import zlib

import numpy as np
import pytest
from models import tiny_llama
from pytest import raises
from safety.foreign import Program
from safety.isolation import isolated
from safety.kit import (
    BYSTANDER,
    KINDS,
    PROMPT,
    assert_close,
    expected_logits,
    load,
    logits_after,
    open_context,
    span,
    text,
)
from support import feed, run_python

from llamaaddon import StateFileError
from llamaaddon._host.model_file import fingerprint

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX limits, links and signals")


def with_trailer(body, version=1, **details):
    """Format version 1, as in docs/contributors/file-formats.md. Users keep such files: never change it."""
    described = json.dumps(details).encode()
    checksum = zlib.crc32(body + described)
    return (
        body + described + struct.pack("<QIII", len(body), len(described), checksum, version) + b"LLADDON\n"
    )


def split(data):
    body_size, details_size = struct.unpack_from("<QI", data, len(data) - 28)
    return data[:body_size], json.loads(data[body_size : body_size + details_size])


async def saved(kit, tokens=PROMPT):
    await kit.context.saveSequenceStateToFile(kit.folder / "saved.state", 0, tokens)
    return kit.folder / "saved.state"


@isolated
async def test_a_file_is_what_llama_cpp_writes_and_a_version_1_trailer(kit):
    with Program(kit.files.llama) as program:
        program.save(kit.folder / "foreign.state", PROMPT)
    body = (kit.folder / "foreign.state").read_bytes()
    await kit.context.loadSequenceStateFromFile(kit.folder / "foreign.state", 0, 5)
    size = await kit.context.saveSequenceStateToFile(kit.folder / "ours.state", 0, PROMPT)
    data = (kit.folder / "ours.state").read_bytes()
    model, llama = fingerprint([kit.files.llama], {}), split(data)[1]["llama"]
    assert data == with_trailer(body, model=model, llama=llama, reproducible=False)
    assert size == len(data)


def test_the_fingerprint_of_a_model_never_changes(tmp_path):
    parts = [tmp_path / "large", tmp_path / "small"]
    parts[0].write_bytes(hashlib.shake_128(b"large").digest(1_000_003))
    parts[1].write_bytes(hashlib.shake_128(b"small").digest(700))
    assert fingerprint(parts[:1], {}) == "1505e2038a0a6d4361601ea55d4886b0236195b77790a815b4d41fdb091c1840"
    assert (
        fingerprint(parts, {"b": "1.5", "a": "é"})
        == "6e90bc44682aa2c1a67cb16fe91e97bcfdabc4af8c87a09b64fc0c23d26d4e00"
    )


@isolated
async def test_overrides_enter_the_fingerprint_in_a_fixed_spelling(kit):
    overrides = [("a", True), ("b", 7), ("c", 7, 1), ("d", "text")]
    context = await open_context(await load(kit.files.llama, overridesList=overrides))
    spelt = {"a": "true", "b": "7", "c": "7.0", "d": "text"}
    assert split(await context.getSequenceState(0))[1]["model"] == fingerprint([kit.files.llama], spelt)


@pytest.mark.parametrize("kind", KINDS)
@isolated
async def test_files_of_different_sizes_load_in_any_order(files, tmp_path, kind):
    source, target = await open_context(files.of[kind]), await open_context(files.of[kind])
    expected = {}
    for count in 100, 3:
        source.disposeSequence(0)
        await feed(source, text(count))
        await source.saveSequenceStateToFile(tmp_path / f"{count} 猫.state", 0, np.array(text(count)))
        expected[count] = await logits_after(source, PROMPT)
    for count in 3, 100, 3:
        tokens = await target.loadSequenceStateFromFile(tmp_path / f"{count} 猫.state", 1, 100)
        assert (tokens.dtype, tokens.tolist()) == (np.uint32, text(count))
        assert_close(await logits_after(target, PROMPT, 1), expected[count])


@isolated
async def test_any_damage_or_truncation_is_refused(kit):
    await feed(kit.context, PROMPT)
    path = await saved(kit)
    data = path.read_bytes()
    offsets = [*range(100), *range(100, len(data) - 160, 61), *range(len(data) - 160, len(data))]
    for offset in offsets:
        flipped = data[:offset] + bytes([data[offset] ^ 1 << offset % 8]) + data[offset + 1 :]
        # Cut exactly at its trailer, the file is llama.cpp's own.
        for damaged in [flipped] if offset == len(split(data)[0]) else [flipped, data[:offset]]:
            path.write_bytes(damaged)
            with raises(StateFileError, match=r"saved\.state"):
                await kit.context.loadSequenceStateFromFile(path, 1, 256)


@isolated
async def test_a_file_from_a_model_of_the_same_shape_is_refused(kit):
    from llamaaddon.models import convert_model

    folder = tiny_llama.write_folder(kit.folder / "twin", tensors=tiny_llama.weights(seed=1))
    twin = await open_context(convert_model(folder, kit.folder / "twin.gguf", "f32"))
    await feed(kit.context, PROMPT)
    with raises(StateFileError, match="another model") as caught:
        await twin.loadSequenceStateFromFile(await saved(kit), 0, 256)
    assert (caught.value.tokens, span(twin)) == (None, (-1, -1))


@isolated
async def test_what_is_no_state_of_ours_says_so(kit):
    await feed(kit.context, PROMPT)
    body, details = split((await saved(kit)).read_bytes())
    (kit.folder / "newer.state").write_bytes(with_trailer(body, version=2, **details))
    long = await open_context(kit.model, contextSize=1024)
    await feed(long, text(300))
    await long.saveSequenceStateToFile(kit.folder / "long.state", 0, text(300))
    for path, error, message in [
        (kit.files.llama, StateFileError, "not a sequence state"),
        (kit.folder / "newer.state", StateFileError, "version 2.*newer llamaaddon"),
        (kit.folder / "long.state", StateFileError, "longer than a sequence of this context"),
        (kit.folder, OSError, kit.folder.name),
    ]:
        with raises(error, match=message):
            await kit.context.loadSequenceStateFromFile(path, 1, 1000)


@pytest.mark.parametrize("kind", KINDS)
@isolated
async def test_a_state_from_another_program_loads(files, tmp_path, kind):
    context = await open_context(files.of[kind])
    expected = await logits_after(context, text(40) + PROMPT)
    with Program(files.of[kind]) as program:
        state = program.save(tmp_path / "foreign.state", text(40))
    assert (await context.loadSequenceStateFromFile(tmp_path / "foreign.state", 0, 40)).tolist() == text(40)
    await context.setSequenceState(1, state)
    for sequence in 0, 1:
        assert_close(await logits_after(context, PROMPT, sequence), expected)


def corruptions(state):
    """Single bytes and whole words of nonsense: in every word that is small enough to describe the cells,
    and in a sample of the cells' values."""
    words = np.frombuffer(state, "<u4")
    for index in [*np.flatnonzero(words < 70000), *range(0, len(words), len(words) // 7)]:
        start = 4 * index
        for word in (
            b"\xff\xff\xff\xff",
            b"\xff\xff\xff\x7f",
            state[start : start + 3] + b"\x80",
            b"\x02\0\0\0",
        ):
            yield state[:start] + word + state[start + 4 :]
    yield from (state[:length] for length in range(0, len(state), len(state) // 9))


@pytest.mark.parametrize(
    ("kind", "unified"), [("attention", False), ("attention", True), ("window", True), ("recurrent", False)]
)
@isolated
async def test_corrupt_states_without_a_checksum_harm_nothing(files, tmp_path, kind, unified):
    context = await open_context(files.of[kind], unifiedCache=unified, flashAttention=not unified)
    expected = await logits_after(context, BYSTANDER + PROMPT)
    context.disposeSequence(0)
    empty = context.getStateSize()
    await feed(context, PROMPT[:2])
    raw, file = context._get_state(0), split(await context.getSequenceState(0))[0]
    outcomes = set()
    for number, state in enumerate(corruptions(raw)):
        for sequence in 0, 1:
            context.disposeSequence(sequence)
        assert context.getStateSize() == empty
        for sequence in 1, 0:
            await feed(context, BYSTANDER, sequence)
        try:
            if number % 3:
                await context.setSequenceState(0, state)
            else:
                (tmp_path / "foreign.state").write_bytes(file[:20] + state[8:])
                await context.loadSequenceStateFromFile(tmp_path / "foreign.state", 0, 256)
        except StateFileError:
            outcomes.add("refused")
        else:
            outcomes.add("loaded")
            assert_close(await logits_after(context, PROMPT[:2], 1), await logits_after_restart(context))
            assert_close(await logits_after(context, PROMPT[2:], 1), expected)
            continue
        for sequence in 0, 1:
            assert_close(await logits_after(context, PROMPT, sequence), expected)
    assert outcomes == {"refused", "loaded"}


async def logits_after_restart(context):
    context.disposeSequence(0)
    return await logits_after(context, BYSTANDER + PROMPT[:2])


def from_another_llama(path, renumbered=True):
    """Rewrite the file as a llama.cpp with unreadable cells would have written it."""
    body, details = split(path.read_bytes())
    magic, version, count = struct.unpack_from("=III", body)
    body = (
        struct.pack("=III", magic, version + renumbered, count) + body[12 : 12 + 4 * count] + b"other cells"
    )
    path.write_bytes(with_trailer(body, **details | {"llama": "0.0.1", "added later": 1}))
    return path


@pytest.mark.parametrize("renumbered", [True, False])
@isolated
async def test_cells_in_another_format_are_rebuilt_from_the_tokens(kit, renumbered):
    await feed(kit.context, text(60))
    assert kit.context.removeTokenCellsFromSequence(0, 50, -1)  # what is left is still the tokens' own
    path = from_another_llama(await saved(kit, text(60)[:50]), renumbered)
    context = await open_context(kit.model, batchSize=16)
    context.initBatch(5)
    context.addToBatch(0, 50, PROMPT, [4])
    assert (await context.loadSequenceStateFromFile(path, 0, 256)).tolist() == text(60)[:50]
    await context.decodeBatch()
    assert_close(context.getLogits(), expected_logits(text(60)[:50] + PROMPT))


@pytest.mark.parametrize("history", ["shift", "removal", "adapter", "other tokens", "adapter in use"])
@isolated
async def test_cells_that_their_tokens_would_not_reproduce_are_not_rebuilt(kit, history):
    context, tokens = kit.context, list(PROMPT)
    context.setLoras([await kit.lora()], [float(history == "adapter")])
    await feed(context, PROMPT)
    context.setLoras([await kit.lora()], [float(history == "adapter in use")])
    if history == "shift":
        context.shiftSequenceTokenCells(0, 2, -1, 1)
    elif history == "removal":
        context.removeTokenCellsFromSequence(0, 1, 2)
        del tokens[1]
    elif history == "other tokens":
        tokens.reverse()
    with raises(StateFileError, match=r"another llama\.cpp's format") as caught:
        await context.loadSequenceStateFromFile(from_another_llama(await saved(kit, tokens)), 1, 256)
    assert caught.value.tokens == tokens


@isolated
async def test_a_rebuild_that_does_not_fit_leaves_the_sequence_as_it_was(kit):
    long = await open_context(kit.model, contextSize=1024)
    await feed(long, text(300))
    await long.saveSequenceStateToFile(kit.folder / "long.state", 0, text(300))
    with raises(StateFileError, match="longer than a sequence") as caught:
        await kit.context.loadSequenceStateFromFile(from_another_llama(kit.folder / "long.state"), 1, 300)
    assert caught.value.tokens == text(300)
    assert split(await kit.context.getSequenceState(1))[1]["reproducible"]


SAVE_PAST_A_LIMIT = """
    import asyncio, resource, signal, sys
    import llamaaddon

    async def main():
        async with llamaaddon.AddonModel(sys.argv[1]) as model:
            async with llamaaddon.AddonContext(model, threads=1) as context:
                context.initBatch(100)
                context.addToBatch(0, 0, [1] * 100, [])
                await context.decodeBatch()
                signal.signal(signal.SIGXFSZ, getattr(signal, sys.argv[3]))
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                resource.setrlimit(resource.RLIMIT_FSIZE, (20000, 20000))
                try:
                    await context.saveSequenceStateToFile(sys.argv[2], 0, [1] * 100)
                except OSError as error:
                    print(error.errno, error.filename)

    asyncio.run(main())
"""


@posix_only
def test_a_write_that_runs_out_of_room_leaves_the_old_file_and_nothing_else(files, tmp_path):
    path = tmp_path / "saved.state"
    path.write_bytes(b"old")
    result = run_python(SAVE_PAST_A_LIMIT, files.llama, path, "SIG_IGN")
    assert (result.returncode, result.stdout) == (0, f"{errno.EFBIG} {path}\n")
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], b"old")


@posix_only
def test_a_kill_in_the_middle_of_a_write_leaves_the_old_file(files, tmp_path):
    path = tmp_path / "saved.state"
    path.write_bytes(b"old")
    assert run_python(SAVE_PAST_A_LIMIT, files.llama, path, "SIG_DFL").returncode == -signal.SIGXFSZ
    assert path.read_bytes() == b"old"


@posix_only
@isolated
async def test_saving_follows_a_link_keeps_permissions_and_spares_special_files(kit):
    target = kit.folder / "target"
    target.touch(0o600)
    (kit.folder / "saved.state").symlink_to(target)
    assert (await saved(kit, [])).is_symlink()
    assert (target.stat().st_mode & 0o777, target.read_bytes()[-8:]) == (0o600, b"LLADDON\n")
    os.mkfifo(kit.folder / "pipe")
    with raises(OSError, match="Not a regular file"):
        await kit.context.saveSequenceStateToFile(kit.folder / "pipe", 0, [])
    with raises(StateFileError, match="not a regular file"):
        await kit.context.loadSequenceStateFromFile(kit.folder / "pipe", 1, 256)

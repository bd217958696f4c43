"""A bad model file says what it is, and neither damage nor absurd overrides can kill the process."""

import math
import os
import random
import shutil
import sys

import gguf
import pytest
from pytest import raises
from safety.isolation import isolated
from safety.kit import KINDS, PROMPT, assert_close, expected_logits, load, logits_after, open_context
from support import feed

import llamaaddon
from llamaaddon import AddonSampler, LlamaError, ModelLoadError

IMPOSTORS = {
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n",
    "HTML page": b"\n<!DOCTYPE html>\n<html><body>401 Unauthorized</body></html>",
    "JSON": b'{"error": "Repository not found"}',
    "safetensors file": b'\x10\0\0\0\0\0\0\0{"__metadata__":',
    "zip archive": b"PK\x03\x04\0\0",
    "old GGML format": b"tjgg\x03\0\0\0",
    "empty or truncated": b"",
    "not a GGUF file": b"\x7fELF\x02",
}


@pytest.mark.parametrize("kind", IMPOSTORS)
@isolated
async def test_a_file_that_is_not_a_model_says_what_it_is(tmp_path, kind):
    (tmp_path / "model.gguf").write_bytes(IMPOSTORS[kind])
    with raises(ModelLoadError, match=rf"model\.gguf is .*{kind}"):
        await load(tmp_path / "model.gguf")


@isolated
async def test_an_adapter_a_folder_or_a_pipe_given_as_the_model(files, tmp_path):
    with raises(ModelLoadError, match="is a LoRA adapter"):
        await load(files.lora)
    with raises(ModelLoadError, match="is a folder"):
        await load(tmp_path)
    if hasattr(os, "mkfifo"):
        os.mkfifo(tmp_path / "pipe")
        with raises(ModelLoadError, match="not a regular file"):
            await load(tmp_path / "pipe")


@isolated
async def test_a_model_cut_anywhere_is_called_truncated(files, tmp_path):
    data, header = files.llama.read_bytes(), gguf.GGUFReader(files.llama).data_offset
    for length in [
        *range(1, 60),
        *range(60, header + 64, 53),
        *range(header, len(data), 50_000),
        len(data) - 1,
    ]:
        (tmp_path / "cut.gguf").write_bytes(data[:length])
        with raises(ModelLoadError, match=r"cut\.gguf is (empty or )?truncated"):
            await load(tmp_path / "cut.gguf", useMmap=length % 2 == 0)


def write_split(source, folder):
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(folder / "split.gguf", "llama", split_max_tensors=len(reader.tensors) // 3 + 1)
    for name, field in reader.fields.items():
        if not name.startswith("GGUF.") and name != "general.architecture":
            writer.add_key_value(name, field.contents(), *field.types)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data)
    for write in writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file:
        write()
    writer.close()
    return sorted(folder.glob("split-*"))


@isolated
async def test_a_split_model_names_the_part_that_is_wrong(files, tmp_path):
    first, second, third = write_split(files.llama, tmp_path)
    assert_close(await logits_after(await open_context(first), PROMPT), expected_logits(PROMPT))
    await llamaaddon.dispose()
    with raises(ModelLoadError, match=f"a later part.*{first.name}"):
        await load(second)
    third.write_bytes(third.read_bytes()[:-100])
    with raises(ModelLoadError, match="truncated"):
        await load(first)
    third.write_bytes(IMPOSTORS["Git LFS pointer"])
    with raises(ModelLoadError, match=f"{third.name} is a Git LFS pointer"):
        await load(first)
    third.unlink()
    with raises(ModelLoadError, match=f"missing: .*{third.name}"):
        await load(first)


@isolated
async def test_a_path_may_hold_any_character(files, tmp_path):
    names = ["modèle 猫 %s.gguf", *([os.fsdecode(b"\xff.gguf")] if sys.platform == "linux" else [])]
    for name in names:
        context = await open_context(shutil.copy(files.llama, tmp_path / name))
        assert_close(await logits_after(context, PROMPT), expected_logits(PROMPT))


async def survives(path, **options):
    """Use a model in most ways. False if it is refused at some point."""
    try:
        model = await load(path, **options)
        model.detokenize(model.tokenize("Hello 12 é<start>", True), True)
        context = await open_context(model, contextSize=256, sequences=1, batchSize=8)
        await context.sampleToken(await feed(context, [1, 2, 3]), AddonSampler(model))
        if context.canShift():
            context.shiftSequenceTokenCells(0, 0, -1, 1)
        await context.setSequenceState(0, await context.getSequenceState(0))
    except (LlamaError, ValueError):
        return False
    finally:
        await llamaaddon.dispose()
    return True


@isolated
async def test_a_damaged_header_is_refused_or_harmless(files, tmp_path):
    data, reader, chance = files.llama.read_bytes(), gguf.GGUFReader(files.llama), random.Random(0)
    fields = [*reader.fields.values(), *(tensor.field for tensor in reader.tensors[:6])]
    outcomes = set()
    for field in fields:
        after_name = field.offset + (0 if field.name.startswith("GGUF.") else 8 + len(field.name))
        for offset in field.offset, *(after_name + chance.randrange(size) for size in (4, 8, 8, 32)):
            byte = chance.choice([0, 0x7F, 0xFF, data[offset] ^ 1])
            (tmp_path / "damaged.gguf").write_bytes(data[:offset] + bytes([byte]) + data[offset + 1 :])
            outcomes.add(await survives(tmp_path / "damaged.gguf"))
    assert outcomes == {False, True}


def retyped(source, target, name, kind):
    reader = gguf.GGUFReader(shutil.copy(source, target), "r+")
    [tensor] = [tensor for tensor in reader.tensors if tensor.name == name]
    tensor.field.parts[4][0] = gguf.GGMLQuantizationType[kind]
    reader.data.flush()
    return target


@pytest.mark.parametrize(
    ("name", "kind"),
    [("output.weight", "I32"), ("output_norm.weight", "I32"), ("blk.1.ffn_down.weight", "Q8_1")],
)
@isolated
async def test_a_model_tensor_of_an_impossible_type_is_refused(files, tmp_path, name, kind):
    with raises(ModelLoadError, match=f"{name} cannot have the type {kind.lower()}"):
        await load(retyped(files.llama, tmp_path / "damaged.gguf", name, kind))


@isolated
async def test_an_adapter_tensor_of_an_impossible_type_is_refused(kit):
    with raises(ModelLoadError, match="lora_a cannot have the type i32"):
        await kit.lora(
            retyped(kit.files.lora, kit.folder / "damaged.gguf", "blk.0.attn_q.weight.lora_a", "I32")
        )


@pytest.mark.parametrize("kind", KINDS[1:])
@isolated
async def test_absurd_overrides_are_refused_or_harmless(files, kind):
    absurd = {int: [0, 1, 3, -1, 2**31 - 1], float: [0.0, -1.0, 1e38]}
    outcomes = set()
    for name, field in gguf.GGUFReader(files.of[kind]).fields.items():
        for value in () if name.startswith("GGUF.") else absurd.get(type(field.contents()), ()):
            outcomes.add(await survives(files.of[kind], overridesList=[(name, value)]))
    assert outcomes == {False, True}


@pytest.mark.parametrize("epsilon", [-1e-9, math.nan])
@isolated
async def test_an_epsilon_that_would_abort_the_first_batch_is_refused(files, tmp_path, epsilon):
    reader = gguf.GGUFReader(shutil.copy(files.llama, tmp_path / "damaged.gguf"), "r+")
    reader.fields["llama.attention.layer_norm_rms_epsilon"].parts[-1][0] = epsilon
    reader.data.flush()
    with raises(ModelLoadError, match="layer_norm_rms_epsilon must be 0 or more"):
        await open_context(tmp_path / "damaged.gguf")


@isolated
async def test_an_absurd_training_size_is_not_allocated(files):
    model = await load(files.llama, overridesList=[("llama.context_length", 2**31 - 1)])
    with raises(ValueError, match=r"training size.*not 2147483647"):
        await open_context(model, contextSize=0)

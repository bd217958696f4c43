"""LoRA adapters, against the tiny Llama's forward pass with the adapter merged into its weights."""

import gc

import gguf
import numpy as np
import pytest
from lora_files import lora_tensors, write_lora
from models import tiny_llama
from pytest import raises
from safety.isolation import isolated
from safety.kit import (
    PROMPT,
    assert_close,
    expected_logits,
    load,
    logits_after,
    open_context,
    queue,
    started,
    text,
    weights,
)
from support import feed

from llamaaddon import AddonModelLora, DecodeError, DisposedError, ModelLoadError

NAMES = {"attn_q": "self_attn.q_proj", "attn_v": "self_attn.v_proj", "ffn_down": "mlp.down_proj"}


def adapted_logits(files, scales):
    """`scales` has one for each adapter's seed."""
    merged = dict(weights())
    for seed, scale in enumerate(scales):
        for name, (a, b) in lora_tensors(files.llama, seed).items():
            _, layer, kind, _ = name.split(".")
            change = scale * b @ a
            if kind == "attn_q":  # GGUF interleaves the two halves of each head
                change = change.reshape(4, 16, 2, -1).swapaxes(1, 2).reshape(change.shape)
            key = f"model.layers.{layer}.{NAMES[kind]}.weight"
            merged[key] = merged[key] + change
    return tiny_llama.forward(merged, PROMPT)[-1]


async def fresh_logits(context):
    context.disposeSequence(0)
    return await logits_after(context, PROMPT)


@isolated
async def test_adapters_add_their_scaled_weights_until_they_are_replaced(kit):
    loras = [await kit.lora(), await kit.lora(write_lora(kit.folder / "other.gguf", kit.files.llama, seed=1))]
    assert np.abs(adapted_logits(kit.files, [1]) - expected_logits(PROMPT)).max() > 0.5
    assert_close(await fresh_logits(kit.context), expected_logits(PROMPT))
    for scales in [1], [0.5, -1], [0, 1], [0], [1], []:
        kit.context.setLoras(loras[: len(scales)], np.array(scales))
        assert_close(await fresh_logits(kit.context), adapted_logits(kit.files, scales))


@isolated
async def test_an_adapter_applies_only_to_the_contexts_it_is_given_to(kit):
    other = await open_context(kit.model)
    other.setLoras([await kit.lora()], [1])
    gc.collect()  # the context keeps it alive
    assert_close(await fresh_logits(other), adapted_logits(kit.files, [1]))
    assert_close(await fresh_logits(kit.context), expected_logits(PROMPT))


@isolated
async def test_disposing_of_one_adapter_leaves_the_other_in_use(kit):
    loras = [await kit.lora(), await kit.lora(write_lora(kit.folder / "other.gguf", kit.files.llama, seed=1))]
    kit.context.setLoras(loras, [1, 1])
    assert_close(await fresh_logits(kit.context), adapted_logits(kit.files, [1, 1]))
    await loras[0].dispose()
    await loras[0].dispose()
    assert_close(await fresh_logits(kit.context), adapted_logits(kit.files, [0, 1]))
    with raises(DisposedError, match="AddonModelLora"):
        kit.context.setLoras(loras, [1, 1])
    with raises(DisposedError, match="AddonModelLora"):
        await kit.model.loadLora(loras[0])


@isolated
async def test_an_adapter_disposed_of_during_a_decode_lasts_until_its_end(files, tmp_path):
    model = await load(files.deep["attention"])
    lora = AddonModelLora(model, write_lora(tmp_path / "deep.gguf", files.deep["attention"]))
    await model.loadLora(lora)
    context = await open_context(model, contextSize=2048)
    plain = await fresh_logits(context)
    context.setLoras([lora], [1])
    expected = await logits_after(context, text(700), 1)
    context.disposeSequence(1)
    queue(context, text(700), 1)
    decoding = await started(context.decodeBatch(), 0.01)
    await lora.dispose()
    await decoding
    assert_close(context.getLogits(), expected)
    assert_close(await fresh_logits(context), plain)


@isolated
async def test_the_properties_of_an_adapter(files):
    model = await load(files.llama)
    lora = AddonModelLora(model, files.lora)
    assert (lora.filePath, lora.usages, lora.disposed) == (str(files.lora), 0, True)
    await model.loadLora(lora)
    lora.usages += 2
    with raises(ValueError, match="usages must be between 0 and 4294967295, not -1"):
        lora.usages = -1
    assert (lora.usages, lora.disposed) == (2, False)
    await model.dispose()
    assert lora.disposed
    await lora.dispose()


@isolated
async def test_a_refused_set_of_adapters_leaves_the_previous_one(kit):
    lora, other_model = await kit.lora(), await load(kit.files.llama)
    foreign = AddonModelLora(other_model, kit.files.lora)
    with raises(ValueError, match="created for another model"):
        await kit.model.loadLora(foreign)
    await other_model.loadLora(foreign)
    kit.context.setLoras([lora], [1])
    for loras, scales, error, message in [
        ([lora], [], ValueError, "1 adapters and 0 scales"),
        ([lora, lora], [1, 1], ValueError, "each adapter once"),
        ([lora], [float("nan")], ValueError, "not nan"),
        ([foreign], [1], ValueError, "belongs to another model"),
        ([kit.files.lora], [1], TypeError, "must be an AddonModelLora"),
        (lora, 1, TypeError, "loras must be a sequence"),
    ]:
        with raises(error, match=message):
            kit.context.setLoras(loras, scales)
    assert_close(await fresh_logits(kit.context), adapted_logits(kit.files, [1]))


@isolated
async def test_a_file_that_is_no_adapter_for_this_model_says_why(kit):
    (kit.folder / "cut.gguf").write_bytes(kit.files.lora.read_bytes()[:-100])
    for path, error, message in [
        (kit.folder / "absent.gguf", FileNotFoundError, "absent"),
        (kit.folder / "cut.gguf", ModelLoadError, "is truncated"),
        (kit.files.llama, ModelLoadError, "is a model, not a LoRA adapter"),
        (write_lora(kit.folder / "gemma.gguf", kit.files.of["window"]), ModelLoadError, "arch mismatch"),
    ]:
        with raises(error, match=message):
            await kit.lora(path)


@pytest.mark.parametrize("options", [{}, {"unifiedCache": True}, {"flashAttention": False}])
@isolated
async def test_an_overflow_does_not_outlive_its_sequence(kit, options):
    context = await open_context(kit.model, **options)
    await feed(context, PROMPT[:2], 1)
    context.setLoras([await kit.lora()], [1e30])
    assert np.isnan(await logits_after(context, text(200))).all()
    context.setLoras([], [])
    context.disposeSequence(0)
    assert_close(await logits_after(context, text(80)), expected_logits(text(80)))
    assert_close(await logits_after(context, PROMPT[2:], 1), expected_logits(PROMPT))


@isolated
async def test_an_adapter_whose_graph_cannot_be_built_fails_the_batch_with_code_minus_3(kit):
    writer = gguf.GGUFWriter(kit.folder / "stacked.gguf", "llama")
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_tensor("blk.0.attn_v.weight.lora_a", np.zeros((3, 4, 64), np.float32))
    writer.add_tensor("blk.0.attn_v.weight.lora_b", np.zeros((3, 64, 4), np.float32))
    for write in writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file:
        write()
    writer.close()
    kit.context.setLoras([await kit.lora(kit.folder / "stacked.gguf")], [1])
    for _ in range(2):
        with raises(DecodeError, match="could not evaluate") as caught:
            await feed(kit.context, PROMPT)
        assert caught.value.code == -3

"""Models that are planned without their weights, tables that stay in the file, and memory breakdowns."""

import struct

import gguf
import numpy as np
import pytest
import shapes
from addon.node_models import write_split
from pytest import raises
from safety.isolation import isolated
from safety.kit import PROMPT, Log, load, logits_after, open_context

from llamaaddon import (
    AddonContextSequenceCheckpoint,
    AddonGgufMetadata,
    AddonModel,
    AddonModelLora,
    DisposedError,
    ModelLoadError,
)
from llamaaddon.devices import estimate_memory


async def planned(*source, **options):
    metadata, model = AddonGgufMetadata(), AddonModel("", noAlloc=True, gpuLayers=0, **options)
    await metadata.init(source)
    assert await model.init(metadata)
    return model


def header_of(path):
    return path.read_bytes()[: gguf.GGUFReader(path).data_offset]


@pytest.mark.parametrize("kind", ["attention", "window", "hybrid", "recurrent"])
@isolated
async def test_a_header_alone_gives_the_sizes_of_a_real_load(files, kind):
    path, options = files.of[kind], {"contextSize": 4096, "sequences": 2}
    weights = sum(int(tensor.n_bytes) for tensor in gguf.GGUFReader(path).tensors)
    total = estimate_memory(path, {"gpuLayers": 0}, options)["total"]
    real = await load(path)
    for model in real, await load(path, noAlloc=True, useMlock=True), await planned(header_of(path)):
        assert model.getMemoryBreakdown() == {"cpuRam": weights, "gpuVram": 0}
        assert model.getMetadata() == real.getMetadata()
        context = await open_context(model, **options)
        assert context.getContextSize() == 4096
        assert context.getMemoryBreakdown() == {
            "cpuRam": pytest.approx(total - weights, rel=0.02),
            "gpuVram": 0,
        }
    assert (await load(path, vocabOnly=True)).getMemoryBreakdown() == {"cpuRam": 0, "gpuVram": 0}


@isolated
async def test_a_model_larger_than_the_machine_is_planned_from_its_header(files, tmp_path):
    reader, rows = gguf.GGUFReader(files.of["attention"]), 1 << 28
    writer = gguf.GGUFWriter(tmp_path / "huge.gguf", "gemma3")
    for key, field in list(reader.fields.items())[4:]:
        writer.add_key_value(key, rows if "feed_forward" in key else field.contents(), *field.types)
    for tensor in reader.tensors:
        shape = [rows if size == 96 else size for size in tensor.data.shape]
        writer.add_tensor_info(tensor.name, shape, np.dtype("float32"), 4 * int(np.prod(shape)))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.write_padding(writer.fout[0], writer.fout[0].tell())
    writer.close()
    model = await planned(tmp_path / "huge.gguf")
    assert model.getMemoryBreakdown()["cpuRam"] == pytest.approx(2 * 3 * 64 * rows * 4)


@isolated
async def test_the_parts_of_a_split_model_may_be_paths_or_bytes(files, tmp_path):
    write_split(files.of["attention"], tmp_path / "split.gguf")
    first, second = sorted(tmp_path.glob("split-*"))
    whole = (await load(files.of["attention"])).getMemoryBreakdown()
    for source in [first], [str(second)], [memoryview(header_of(first)), bytearray(second.read_bytes())]:
        assert (await planned(*source)).getMemoryBreakdown() == whole
    with raises(ModelLoadError, match="number 1 of its 2 is part 2 of 2"):
        await planned(second, first)


@isolated
async def test_a_planned_model_computes_nothing(files, tmp_path):
    model = await load(files.llama, noAlloc=True)
    context, real = await open_context(model), await open_context(files.llama)
    state = await real.getSequenceState(0)
    for call in (
        lambda: context.initBatch(1),
        context.decodeBatch,
        context.getStateSize,
        lambda: context.disposeSequence(0),
        lambda: context.getSequenceState(0),
        lambda: context.setSequenceState(0, state),
        lambda: context.copySequenceStateFromOtherSequence(0, 1),
        lambda: AddonContextSequenceCheckpoint().init(context, 0),
    ):
        with raises(RuntimeError, match="noAlloc model has no memory"):
            await call()
    with raises(ValueError, match="noAlloc"):
        await model.loadLora(AddonModelLora(model, files.lora))
    await model.dispose()
    for each in model, context:
        with raises(DisposedError):
            each.getMemoryBreakdown()


@isolated
async def test_a_bad_source_says_what_is_wrong_and_changes_nothing(files):
    metadata, header = AddonGgufMetadata(), header_of(files.llama)
    with raises(RuntimeError, match="not initialised"):
        await AddonModel("", noAlloc=True).init(metadata)
    await metadata.init([header])
    for source, error, message in [
        (header, TypeError, "source must be a list"),
        ([7], TypeError, "each of source"),
        ([b""], ModelLoadError, "source 0 is empty"),
        ([b"<!doctype html>"], ModelLoadError, "source 0 is an HTML page"),
        ([header[:-200]], ModelLoadError, "source 0 is truncated"),
        ([header, header], ModelLoadError, "each part of one model"),
        ([files.llama.parent], ModelLoadError, "is a folder"),
    ]:
        with raises(error, match=message):
            await metadata.init(source)
    for call, error, message in [
        (lambda: AddonModel("", noAlloc=True).init(), ValueError, "needs a source"),
        (lambda: AddonModel("", noAlloc=True).init(header), TypeError, "must be an AddonGgufMetadata"),
        (lambda: AddonModel(files.llama).init(metadata), ValueError, "noAlloc=True"),
        (
            lambda: AddonModel(files.llama, lazyMode="on"),
            TypeError,
            'lazyMode must be True or False, or "auto"',
        ),
        (lambda: planned(files.lora), ModelLoadError, "^the source is a LoRA adapter"),
    ]:
        with raises(error, match=message):
            await call()
    assert await AddonModel("", noAlloc=True).init(metadata)


@isolated
async def test_a_damaged_header_is_refused_or_planned(files):
    header, random, refused = header_of(files.of["hybrid"]), np.random.default_rng(0), 0
    for _ in range(150):
        damaged, at = bytearray(header), random.integers(len(header) - 4)
        damaged[at : at + 4] = struct.pack("<I", random.choice([0, 1, 255, 2**31, 2**32 - 1]))
        try:
            await (await planned(damaged)).dispose()
        except ModelLoadError:
            refused += 1
    assert 30 < refused < 150


@isolated
async def test_a_table_that_is_read_lazily_gives_the_same_logits(tmp_path):
    shape, size = shapes.SHAPES["tiny-window"](), 32
    extra = {"inp_gate": (size, 256), "proj": (256, size), "post_norm": (256,)}
    tables = {"per_layer_token_embd": (2048, 6 * size), "per_layer_model_proj": (6 * size, 256)}
    shape = shape._replace(
        facts=shape.facts | {"embedding_length_per_layer_input": size},
        layers=[layer | extra for layer in shape.layers],
        others=shape.others | tables | {"per_layer_proj_norm": (size,)},
    )
    path, logits = shapes.write(shape, tmp_path / "tables.gguf", gguf.GGMLQuantizationType.Q8_0), []
    for mode in False, "auto", True:
        log = Log()
        logits.append(
            (await logits_after(await open_context(await load(path, lazyMode=mode)), PROMPT)).tolist()
        )
        assert any("lazy read enabled" in line for line in log) == (mode is True)
    assert logits[0] == logits[1] == logits[2]

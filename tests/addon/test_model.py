"""AddonModel: each option, and each getter against the file as the gguf library reads it."""

import asyncio
import sys
import threading

import gguf
import numpy as np
import psutil
import pytest
from models import tiny_llama
from support import SANITIZED, feed

import llamaaddon
from llamaaddon import AddonContext, AddonModel, ModelLoadError
from llamaaddon.devices import estimate_memory
from llamaaddon.models import convert_model

TOKENS = [5, 80, 200, 13]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return convert_model(tiny_llama.write_folder(folder / "tiny"), folder / "tiny.gguf", "f16")


def rewrite(source, target, changes=None, **writer_options):
    """Copy a GGUF file, with further metadata."""
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(target, reader.fields["general.architecture"].contents(), **writer_options)
    changes = changes or {}
    for name, field in reader.fields.items():
        if not name.startswith("GGUF.") and name not in ("general.architecture", *changes):
            writer.add_key_value(name, field.contents(), field.types[0], *field.types[1:])
    for name, value in changes.items():
        kind = gguf.GGUFValueType.UINT32 if name.endswith("_id") else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(name, value, kind)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, np.array(tensor.data))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


async def assert_computes(model, scaling=None):
    async with AddonContext(model, contextSize=256) as context:
        logits = context.getLogits(await feed(context, TOKENS))
    np.testing.assert_allclose(
        logits, tiny_llama.forward(tiny_llama.weights(), TOKENS, scaling)[-1], atol=0.02
    )


def mappings(path):
    return [region for region in psutil.Process().memory_maps() if region.path == str(path)]


@pytest.mark.skipif(sys.platform != "linux", reason="reads the process's mappings")
@pytest.mark.parametrize(
    ("options", "mapped"),
    [
        ({}, True),
        ({"useMmap": False}, False),
        ({"useDirectIo": True}, False),
        ({"useMlock": True}, True),
        ({"useMlock": True, "useMmap": False}, False),
    ],
    ids=str,
)
async def test_each_way_of_reading_the_file(tiny, tmp_path, options, mapped):
    def locked():
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) for line in status if line.startswith("VmLck"))

    path, before = tmp_path / "own.gguf", locked()
    path.write_bytes(tiny.read_bytes())
    async with AddonModel(path, options, devices=[]) as model:
        assert bool(mappings(path)) == mapped
        if not SANITIZED:  # AddressSanitizer replaces mlock with a call that does nothing
            assert (locked() > before) == options.get("useMlock", False)
        await assert_computes(model)
    assert mappings(path) == []


async def test_checking_tensors_finds_a_weight_that_is_not_finite(tiny, tmp_path):
    path = rewrite(tiny, tmp_path / "damaged.gguf")
    [tensor] = [
        tensor for tensor in gguf.GGUFReader(path, "r+").tensors if tensor.name == "blk.1.ffn_up.weight"
    ]
    tensor.data[3, 3] = np.inf
    async with AddonModel(path), AddonModel(tiny, checkTensors=True):
        with pytest.raises(ModelLoadError, match=r"blk\.1\.ffn_up\.weight"):
            await AddonModel(path, checkTensors=True).init()


@pytest.mark.parametrize("vocabulary_only", [False, True])
async def test_progress_rises_to_one_on_the_event_loop(tiny, vocabulary_only):
    reports = []

    def note(fraction):
        reports.append((fraction, asyncio.get_running_loop(), threading.current_thread()))

    async with AddonModel(tiny, onLoadProgress=note, vocabOnly=vocabulary_only):
        fractions, loops, threads = zip(*reports, strict=True)
    assert list(fractions) == sorted(set(fractions))
    assert 0 <= fractions[0] <= fractions[-1] == 1
    assert len(fractions) >= (1 if vocabulary_only else len(tiny_llama.weights()) // 2)
    assert (set(loops), set(threads)) == ({asyncio.get_running_loop()}, {threading.current_thread()})


async def test_a_progress_callback_that_raises_fails_the_load_which_can_be_retried(tiny):
    failures = [KeyError("mine")]

    def note(_):
        if failures:
            raise failures.pop()

    model = AddonModel(tiny, onLoadProgress=note)
    with pytest.raises(KeyError, match="mine"):
        await model.init()
    async with model:
        await assert_computes(model)


@pytest.mark.parametrize("options", [{}, {"hasLoadAbortSignal": True, "addonExports": object()}])
async def test_an_abort_before_the_load_is_for_good(tiny, options):
    model = AddonModel(tiny, options)
    model.abortActiveModelLoad()
    assert [await model.init(), await model.init()] == [False, False]
    with pytest.raises(ModelLoadError, match="aborted"):
        await model.__aenter__()


async def test_an_abort_during_the_load_leaves_no_model(tiny):
    model = AddonModel(tiny, onLoadProgress=lambda _: model.abortActiveModelLoad())
    assert await model.init() is False
    with pytest.raises(RuntimeError, match="not initialised"):
        model.getTotalSize()


async def test_an_abort_after_the_load_changes_nothing(tiny):
    async with AddonModel(tiny) as model:
        model.abortActiveModelLoad()
        assert await model.init() is True
        await assert_computes(model)


async def test_overrides_of_each_type_take_effect(tiny):
    overrides = [
        ("llama.context_length", 77),
        ("llama.rope.scaling.factor", 4, 1),
        ("tokenizer.ggml.eos_token_id", tiny_llama.HALT, 0),
        ("tokenizer.ggml.add_bos_token", True),
        ("tokenizer.ggml.add_eos_token", True),
        ("general.name", "naïve"),
    ]
    async with AddonModel(tiny, overridesList=overrides) as model:
        assert (model.getTrainContextSize(), model.tokenEos()) == (77, tiny_llama.HALT)
        assert (model.shouldPrependBosToken(), model.shouldAppendEosToken()) == (True, True)
        metadata = model.getMetadata()
        assert [metadata[key] for key, *_ in overrides] == ["77", "4.0", "262", "true", "true", "naïve"]
        await assert_computes(model, {"factor": 4})
    with pytest.raises(ModelLoadError, match="freq_base must be of type float, not int"):
        await AddonModel(tiny, overridesList=[("llama.rope.freq_base", 500)]).init()
    with pytest.raises(ModelLoadError, match="no-such-splitter"):
        await AddonModel(tiny, overridesList=[("tokenizer.ggml.pre", "no-such-splitter")]).init()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"gpu_layers": 1}, TypeError, "did you mean 'gpuLayers'"),
        ({"gpuLayers": 1.5}, TypeError, "gpuLayers"),
        ({"useMmap": "no"}, TypeError, "useMmap"),
        ({"onLoadProgress": 3}, TypeError, "callable"),
        ({"overridesList": [("a",)]}, ValueError, "key, value"),
        ({"overridesList": [("k" * 128, 1)]}, ValueError, "127 bytes"),
        ({"overridesList": [("a", "v" * 128)]}, ValueError, "127 bytes"),
        ({"overridesList": [("a", 1), ("a", 2)]}, ValueError, "once"),
        ({"overridesList": [("a", 1.5, 0)]}, TypeError, "integer"),
        ({"overridesList": [("a", 2**63)]}, ValueError, "between"),
        ({"overridesList": [("a", float("inf"))]}, ValueError, "between"),
    ],
)
def test_bad_options_are_refused_by_name(tiny, options, error, message):
    with pytest.raises(error, match=message):
        AddonModel(tiny, options)


async def test_a_vocabulary_alone_tokenizes_but_has_no_context(tiny):
    async with AddonModel(tiny, vocabOnly=True) as model:
        assert model.tokenize("1234").tolist() == [tiny_llama.T1234]
        assert (model.getTrainContextSize(), model.getEmbeddingVectorSize()) == (0, 0)
        assert model.getModelDescription() == ""
        assert model.getTotalParameters() == sum(values.size for values in tiny_llama.weights().values())
        with pytest.raises(ValueError, match="vocabOnly"):
            AddonContext(model)


async def test_sizes_and_metadata_are_the_files(tiny):
    reader = gguf.GGUFReader(tiny)
    scalars = {
        name: field.contents()
        for name, field in reader.fields.items()
        if not name.startswith("GGUF.") and field.types[0] != gguf.GGUFValueType.ARRAY
    }
    async with AddonModel(tiny) as model:
        assert model.getTotalSize() == model.getModelSize() == sum(t.n_bytes for t in reader.tensors)
        assert model.getTotalParameters() == sum(tensor.n_elements for tensor in reader.tensors)
        assert (model.getVocabularySize(), model.getEmbeddingVectorSize()) == (272, 64)
        model.getMetadata().clear()
        metadata = model.getMetadata()
    assert metadata.keys() == scalars.keys()
    for name, value in scalars.items():
        if isinstance(value, float):
            assert float(metadata[name]) == pytest.approx(value, abs=1e-6)
        else:
            assert metadata[name] == (str(value).lower() if isinstance(value, bool) else str(value))


async def test_the_file_type_is_named(model, q8_path):
    assert (model.getFileType(), model.getFileTypeName()) == (gguf.LlamaFileType.MOSTLY_F16, "F16")
    async with AddonModel(q8_path) as quantized:
        assert (quantized.getFileType(), quantized.getFileTypeName()) == (
            gguf.LlamaFileType.MOSTLY_Q8_0,
            "Q8_0",
        )
        assert quantized.getModelDescription() == "llama 256M Q8_0"


async def test_sampling_defaults_come_from_the_metadata_and_suit_a_sampler(tiny, tmp_path):
    stored = {
        "temp": ("temperature", 0.5),
        "top_k": ("topK", 20),
        "top_p": ("topP", 0.75),
        "min_p": ("minP", 0.125),
        "xtc_probability": ("xtcProbability", 0.25),
        "xtc_threshold": ("xtcThreshold", 0.375),
        "penalty_repeat": ("repeatPenalty", 1.5),
        "penalty_last_n": ("repeatPenaltyMaxTokens", 32),
    }
    changes = {f"general.sampling.{key}": value for key, (_, value) in stored.items()}
    async with AddonModel(rewrite(tiny, tmp_path / "defaults.gguf", changes)) as model:
        assert model.getSamplingDefaults() == dict(stored.values())
        llamaaddon.AddonSampler(model).applyConfig(model.getSamplingDefaults())
    nonsense = [("general.sampling.temp", "warm"), ("general.sampling.top_p", "nan")]
    async with AddonModel(tiny, overridesList=nonsense) as model:
        assert model.getSamplingDefaults() == {}


async def test_special_tokens_are_the_files(tiny, tmp_path):
    ids = {"fim_pre": 264, "fim_mid": 265, "fim_suf": 266, "eot": tiny_llama.HALT, "seperator": 0}
    changes = {f"tokenizer.ggml.{name}_token_id": token for name, token in ids.items()}
    async with AddonModel(rewrite(tiny, tmp_path / "special.gguf", changes)) as model:
        getters = model.prefixToken, model.middleToken, model.suffixToken, model.eotToken, model.sepToken
        assert [getter() for getter in getters] == list(ids.values())
        assert (model.tokenBos(), model.tokenEos(), model.tokenNl()) == (tiny_llama.START, tiny_llama.END, 10)
        assert model.decoderStartToken() == -1
        ending = [token for token in range(-1, 274) if model.isEogToken(token)]
        assert ending == [tiny_llama.END, tiny_llama.HALT]
    async with AddonModel(tiny, overridesList=[("tokenizer.ggml.bos_token_id", 65)]) as model:
        assert model.tokenBos() == -1  # "A" is not a control token


async def test_each_tokens_text_and_attributes(tiny):
    async with AddonModel(tiny, vocabOnly=True) as model:
        tokens = [32, tiny_llama.START, tiny_llama.TOOL]
        assert [model.getTokenString(token) for token in tokens] == ["Ġ", "<start>", "<tool>"]
        assert [model.getTokenAttributes(token) for token in tokens] == [4, 8, 16]
        assert [model.getTokenBytes(token) for token in tokens] == [b" ", b"", b"<tool>"]
        assert model.getTokenBytes(tiny_llama.START, True) == b"<start>"
        half = list("é".encode())[:1]
        assert (model.detokenizeBytes(half), model.detokenize(half)) == (b"\xc3", "\ufffd")
        for getter in model.getTokenString, model.getTokenAttributes, model.getTokenBytes:
            with pytest.raises(ValueError, match="between 0 and 271"):
                getter(272)


async def test_only_a_classifier_has_classifier_outputs(model):
    async def outputs(name):
        async with AddonModel(llamaaddon.resolve_model(f"hf:{name}:F16")) as loaded:
            return loaded.getClassifierOutputCount(), loaded.getClassifierLabels()

    assert await outputs("cross-encoder/ms-marco-MiniLM-L6-v2") == (1, ["LABEL_0"])
    assert await outputs("sentence-transformers/all-MiniLM-L6-v2") == (0, [])
    assert (model.getClassifierOutputCount(), model.getClassifierLabels()) == (0, [])


async def test_an_encoder_decoder_names_its_start_token():
    async with AddonModel(llamaaddon.resolve_model("hf:google-t5/t5-small:F16")) as model:
        assert (model.decoderStartToken(), model.getVocabularyType()) == (0, 4)


async def test_a_split_model_loads_from_its_first_part(tiny, tmp_path):
    rewrite(tiny, tmp_path / "split.gguf", split_max_tensors=8)
    first, second, third = sorted(tmp_path.iterdir())
    async with AddonModel(first) as model:
        await assert_computes(model)
    estimates = [estimate_memory(path)["total"] for path in (first, tiny)]
    assert estimates[0] == estimates[1]
    with pytest.raises(ModelLoadError, match=f"give the first, {first}"):
        await AddonModel(second).init()
    third.unlink()
    with pytest.raises(ModelLoadError, match=f"missing: {third}"):
        await AddonModel(first).init()

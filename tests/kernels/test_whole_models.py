"""Real and tiny models on our kernels, against the same files on llama.cpp's."""

import re

import gguf
import numpy as np
import pytest
import shapes
from gguf import GGMLQuantizationType as Type
from lora_files import write_lora
from perplexity import TEXT, perplexity
from support import SANITIZED, SMOL, feed, run_python
from tiny_swa import END, add_byte_tokenizer, write_gguf

from llamaaddon import AddonContext, AddonModel, AddonModelLora, _addon, resolve_model
from llamaaddon._host import system
from llamaaddon.models import convert_model


# Rounding moves a token's loss by about 0.1 on either set of kernels, which leaves 0.11% of noise in 8,000.
# Attention is the same for all, and llama.cpp's is slow at depth, so only the first goes deep.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("file_type", "window"),
    [("Q8_0", None), *((name, 512) for name in ("Q4_0", "IQ4_NL", "Q4_K_M", "Q5_K_M"))],
)
async def test_perplexity_is_within_half_a_percent_of_llama_cpps(file_type, window):
    path = resolve_model(f"{SMOL}:{file_type}")
    ours, theirs = [await perplexity(path, 8000, kernels, window=window) for kernels in ("auto", "llama.cpp")]
    print(ours / theirs)
    assert ours != theirs and ours < 1.005 * theirs


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["Q4_1", "MXFP4", "IQ4_XS", "Q3_K", "Q2_K", "IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS"]
)
async def test_so_it_is_with_each_other_type(f16_path, tmp_path, name):
    """Only the down-projections are wide enough for blocks of 256. The slowest types take a third of them.

    The rest stays at 16 bits, so that its rounding adds no noise.
    """
    path, kind, source = tmp_path / "mixed.gguf", Type[name], gguf.GGUFReader(f16_path)
    writer = gguf.GGUFWriter(path, "llama")
    for key, field in source.fields.items():
        if key.startswith(("llama.", "tokenizer.")):
            writer.add_key_value(key, field.contents(), *field.types)
    for each in source.tensors:
        if re.search(r"[258]\.ffn_down" if name.startswith("IQ") else "ffn_down", each.name):
            writer.add_tensor(each.name, shapes.quantize(each.data, kind), raw_dtype=kind)
        else:
            writer.add_tensor(each.name, each.data)
    write_gguf(writer, {}, 0)
    ours, theirs = [await perplexity(path, 1024, kernels, window=512) for kernels in ("auto", "llama.cpp")]
    print(name, ours / theirs)
    assert ours != theirs and ours < 1.005 * theirs


def experts_writer(path):
    writer = gguf.GGUFWriter(path, "llama")
    sizes = {"context_length": 512, "block_count": 1, "embedding_length": 256, "feed_forward_length": 256}
    sizes |= {"head_count": 4, "head_count_kv": 2, "expert_count": 4, "expert_used_count": 2}
    for name, size in sizes.items():
        getattr(writer, f"add_{name}")(size)
    writer.add_layer_norm_rms_eps(1e-6)
    add_byte_tokenizer(writer)
    return writer


@pytest.fixture(scope="module")
def experts_path(tmp_path_factory):
    """A random mixture of experts at Q4_K_M, with a tied head and a ragged vocabulary.

    `exact.gguf`, beside it, has the very same weights in single precision. With one layer, a token that
    rounding sends to another expert affects no other.
    """
    folder = tmp_path_factory.mktemp("experts")
    block = {"attn_norm": (256,), "ffn_norm": (256,), "ffn_gate_inp": (4, 256)}
    block |= {"attn_q": (256, 256), "attn_k": (128, 256), "attn_v": (128, 256), "attn_output": (256, 256)}
    block |= {f"ffn_{name}_exps": (4, 256, 256) for name in ("gate", "up", "down")}
    shapes = {"token_embd": (END + 1, 256), "output_norm": (256,)}
    shapes |= {f"blk.0.{name}": shape for name, shape in block.items()}
    write_gguf(experts_writer(folder / "f32.gguf"), {f"{name}.weight": shapes[name] for name in shapes}, 0)
    path, exact = (
        convert_model(folder / "f32.gguf", folder / "q4.gguf", "q4_k_m"),
        experts_writer(folder / "exact.gguf"),
    )
    for tensor in gguf.GGUFReader(path).tensors:
        exact.add_tensor(tensor.name, gguf.dequantize(tensor.data, tensor.tensor_type))
    write_gguf(exact, {}, 0)
    return path


async def logits_of(path, tokens, lora=None, context_options=None, **options):
    """A row for each token. The last ten are evaluated one by one."""
    async with (
        AddonModel(path, gpuLayers=0, **options) as model,
        AddonContext(model, context_options) as context,
    ):
        if lora:
            await model.loadLora(adapter := AddonModelLora(model, lora))
            context.setLoras([adapter], [1])
        context.initBatch(len(tokens) - 10)
        indexes = context.addToBatch(0, 0, tokens[:-10], range(len(tokens) - 10))
        await context.decodeBatch()
        rows = [context.getLogits(index) for index in indexes]
        return np.array(rows + [context.getLogits(await feed(context, [token])) for token in tokens[-10:]])


def distance(found, expected):
    """The median over tokens, since rounding may send a token to another expert."""
    return np.median(np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1))


@pytest.mark.parametrize("options", [{}, {"useMmap": True}, {"useMmap": False}], ids=str)
async def test_a_mixture_of_experts_on_each_instruction_set(kernels, experts_path, monkeypatch, options):
    monkeypatch.setattr(_addon, "_kernel_sets", lambda: {"forced": (kernels, "")})
    tokens = list(TEXT.encode()[:40])
    ours, theirs = [
        await logits_of(experts_path, tokens, kernels=name, **options) for name in ("forced", "llama.cpp")
    ]
    exact = await logits_of(experts_path.with_name("exact.gguf"), tokens, kernels="llama.cpp")
    assert distance(ours, exact) < distance(theirs, exact) < 0.05


TINY = {
    "hybrid": lambda: shapes.qwen35(512, 4, 256, 256, (2, 1), (16, 2), state=32),
    "hybrid mixture": lambda: shapes.qwen35(512, 4, 256, 256, (2, 1), (2, 1), experts=32),
    "gemma 4": lambda: shapes.gemma4(512, 256, 256, 2, 4, 256, window=24),
    "gpt-oss": lambda: shapes.gpt_oss(512, 256, 8, 8, window=24),
    "mamba-2": lambda: shapes.mamba2(512, 2, 512, 2, state=32),
}


@pytest.mark.parametrize("family", TINY)
async def test_this_years_families_on_each_instruction_set(kernels, family, tmp_path, monkeypatch):
    monkeypatch.setattr(_addon, "_kernel_sets", lambda: {"forced": (kernels, "")})
    path, tokens = shapes.write(TINY[family](), tmp_path / "own.gguf", Type.F32), list(TEXT.encode()[:80])
    ours, theirs = [await logits_of(path, tokens, kernels=name) for name in ("forced", "llama.cpp")]
    assert 0 < distance(ours[:-10], theirs[:-10]) < 1e-3 and 0 < distance(ours[-10:], theirs[-10:]) < 1e-3


@pytest.mark.parametrize("family", TINY)
async def test_up_to_32_threads_change_no_logit_of_theirs(family, tmp_path):
    kind = Type.MXFP4 if family == "gpt-oss" else Type.Q4_K
    path, tokens = shapes.write(TINY[family](), tmp_path / "own.gguf", kind), list(TEXT.encode()[:80])
    one, *others = [await logits_of(path, tokens, None, {"threads": n}) for n in (1, 2, 7, 32)]
    for other in others:
        np.testing.assert_array_equal(one, other)
    assert distance(one, await logits_of(path, tokens, kernels="llama.cpp")) < 0.05


@pytest.mark.slow
async def test_an_adapter_applies_to_packed_weights(q8_path, f16_path, model, tmp_path):
    tokens, lora = model.tokenize(TEXT)[:60], write_lora(tmp_path / "lora.gguf", q8_path)
    exact = await logits_of(f16_path, tokens, lora, kernels="llama.cpp")
    theirs = distance(await logits_of(q8_path, tokens, lora, kernels="llama.cpp"), exact)
    assert distance(await logits_of(q8_path, tokens, lora), exact) < 1.5 * theirs
    assert distance(await logits_of(q8_path, tokens), exact) > 3 * theirs


@pytest.mark.parametrize("cache", ["f16", "q8_0"])
async def test_the_number_of_threads_changes_no_logit(q8_path, model, cache):
    tokens = model.tokenize(TEXT)[:70]
    one, three = [
        await logits_of(q8_path, tokens, None, {"threads": n, "kvCacheType": cache}) for n in (1, 3)
    ]
    np.testing.assert_array_equal(one, three)


async def test_a_state_saved_on_one_set_of_kernels_continues_on_the_other(q8_path, tmp_path):
    for writer, reader in [("auto", "llama.cpp"), ("llama.cpp", "auto")]:
        async with (
            AddonModel(q8_path, kernels=writer) as model,
            AddonContext(model, contextSize=256) as context,
        ):
            await feed(context, model.tokenize("The secret word is banana. The secret word"))
            state = await context.getSequenceState(0)
        async with (
            AddonModel(q8_path, kernels=reader) as model,
            AddonContext(model, contextSize=256) as context,
        ):
            await context.setSequenceState(0, state)
            best = context.getLogits(await feed(context, model.tokenize(" is"))).argmax()
            assert model.detokenize([best]) == " banana"


MEMORY = """
    import asyncio, json, re, sys
    import numpy, llamaaddon
    def megabytes(key):
        return int(re.search(rf"{key}:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1000
    async def main():
        private, peak = megabytes("RssAnon"), megabytes("VmHWM")
        async with llamaaddon.AddonModel(sys.argv[1], gpuLayers=0, **json.loads(sys.argv[2])):
            print(megabytes("RssAnon") - private, megabytes("VmHWM") - peak)
    asyncio.run(main())
"""


def memory_of(path, options):
    """How far loading raises the private memory and the peak, in megabytes."""
    done = run_python(MEMORY, path, options)
    assert done.returncode == 0, done.stderr
    return map(float, done.stdout.split())


@pytest.mark.skipif(SANITIZED, reason="the sanitizer keeps freed memory")
@pytest.mark.parametrize("options", ["{}", '{"useMmap": false}'])
def test_packing_keeps_no_second_copy_even_of_a_tied_head(q8_path, options):
    private, peak = memory_of(q8_path, options)
    _, their_peak = memory_of(
        q8_path, options.replace("{", '{"kernels": "llama.cpp"' + "," * (options != "{}"))
    )
    assert private > q8_path.stat().st_size / 1e6 and peak < 1.05 * their_peak


@pytest.mark.skipif(SANITIZED, reason="the sanitizer keeps freed memory")
@pytest.mark.parametrize("file_type", ["Q8_0", "Q4_0"])
def test_weights_that_are_asked_to_be_mapped_stay_shared(file_type):
    private, _ = memory_of(resolve_model(f"{SMOL}:{file_type}"), '{"useMmap": true}')
    vocabulary, _ = memory_of(resolve_model(f"{SMOL}:{file_type}"), '{"vocabOnly": true}')
    assert private < vocabulary + 10


@pytest.mark.parametrize(("free", "packed"), [(2, True), (1, False)])
async def test_a_file_that_memory_cannot_hold_stays_mapped(experts_path, monkeypatch, free, packed):
    monkeypatch.setattr(system, "memory", lambda: {"free": free * experts_path.stat().st_size})
    log = []
    _addon.setLogger(lambda _, text: log.append(text))
    try:
        async with AddonModel(experts_path, gpuLayers=0):
            assert ("CPU_PACKED model buffer" in "".join(log)) == packed
    finally:
        _addon.setLogger(None)

"""Matrix products against float64 ones of the weights as the gguf package dequantizes them."""

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from graphs import Graph, dequantize
from shapes import quantize

# Where each type keeps its half-precision factors. Any other byte may hold any value.
HALVES = {
    Type.Q8_0: [0],
    Type.Q4_0: [0],
    Type.IQ4_NL: [0],
    Type.Q5_0: [0],
    Type.Q5_1: [0, 2],
    Type.Q4_K: [0, 2],
    Type.Q5_K: [0, 2],
    Type.Q6_K: [208],
    Type.Q4_1: [0, 2],
    Type.Q2_K: [80, 82],
    Type.Q3_K: [108],
    Type.MXFP4: [],
    **{Type[name]: [0] for name in ("IQ4_XS", "IQ3_S", "IQ3_XXS", "IQ2_XXS", "IQ2_XS", "IQ2_S")},
}
FLOATS = [Type.F16, Type.BF16, Type.F32]
quantized = pytest.mark.parametrize("kind", HALVES, ids=lambda kind: kind.name)
every_type = pytest.mark.parametrize("kind", [*HALVES, *FLOATS], ids=lambda kind: kind.name)


def random_weights(random, kind, *shape, fill=None, factors=None):
    """Random bytes reach every bit of a block, which a quantizer's output does not."""
    if kind in FLOATS:
        return quantize(random.normal(size=shape), kind)
    size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(0, 256, (np.prod(shape) // size, block_bytes), np.uint8)
    if fill is not None:
        blocks[:] = fill
    if kind == Type.MXFP4:  # a byte for the exponent
        blocks[:, 0] = random.choice(
            [118, 119, 120, 121] if factors is None else [0, 1, 2, 127, 140], len(blocks)
        )
    for at in HALVES[kind]:
        chosen = (
            random.normal(0, 0.01, len(blocks)) if factors is None else random.choice(factors, len(blocks))
        )
        blocks[:, at : at + 2] = chosen.astype(np.float16)[:, None].view(np.uint8)
    return blocks.reshape(*shape[:-1], -1)


def whole_tokens(random, *shape):
    """Tokens that rounding to bytes leaves as they are, so that a product has no excuse to be off."""
    pairs = np.stack([random.integers(0, 128, shape), -random.integers(0, 128, shape)], -1)[..., ::2, :]
    pairs[..., ::8, 0] = 127
    signed = random.permuted(pairs, axis=-1) * random.choice([-1, 1], (*pairs.shape[:-1], 1))
    scales = np.repeat(2.0 ** random.integers(-9, -5, (*shape[:-1], shape[-1] // 32)), 32, -1)
    return (signed.reshape(shape) * scales).astype(np.float32)


def multiply(kernels, raw, kind, tokens, packed=True, threads=2):
    with Graph(kernels, threads) as graph:
        weights = graph.weights(raw, kind, packed)
        assert (graph.last_buffer == "CPU_PACKED") == (packed and kind in HALVES)
        return graph.compute(graph.mul_mat(weights, graph.input(tokens)), (*tokens.shape[:-1], raw.shape[-2]))


def assert_exact(found, weights, tokens):
    """As close as single precision can add that many terms of that size."""
    room = 2e-6 * np.abs(tokens).sum(-1, np.float64)[..., None] * np.abs(weights).max(-1)[..., None, :]
    assert (np.abs(found - tokens.astype(np.float64) @ weights.swapaxes(-1, -2)) <= room).all()


@every_type
@pytest.mark.parametrize("packed", [True, False], ids=["packed", "mapped"])
def test_ragged_shapes_are_exact(kernels, kind, packed):
    random, block = np.random.default_rng(1), max(gguf.GGML_QUANT_SIZES[kind][0], 32)
    counts = [1, 2, 3, 7, 13, 131] if kind in (*HALVES, Type.F32) else [64, 65, 66, 67, 71, 131]
    for rows, blocks, count in zip([32, 33, 95, 64, 49, 35], [1, 3, 2, 9, 17, 5], counts, strict=True):
        raw, tokens = (
            random_weights(random, kind, rows, blocks * block),
            whole_tokens(random, count, blocks * block),
        )
        assert_exact(multiply(kernels, raw, kind, tokens, packed), dequantize(raw, kind), tokens)


@quantized
@pytest.mark.parametrize("rows", [1, 15, 16, 31])
def test_a_matrix_that_is_thinner_than_a_tile(kernels, kind, rows):
    random = np.random.default_rng(rows)
    raw, tokens = random_weights(random, kind, rows, 512), whole_tokens(random, 9, 512)
    assert_exact(multiply(kernels, raw, kind, tokens), dequantize(raw, kind), tokens)
    with Graph(kernels) as graph:
        np.testing.assert_array_equal(graph.read(graph.weights(raw, kind), raw.shape, np.uint8), raw)


def test_every_exponent_of_mxfp4(kernels):
    random = np.random.default_rng(0)
    raw, tokens = random_weights(random, Type.MXFP4, 250, 32), whole_tokens(random, 2, 32)
    raw[:, 0] = np.arange(250)
    tokens /= 64
    assert_exact(
        multiply(kernels, raw, Type.MXFP4, tokens * 2**30)[:, :99].astype(np.float64) / 2**30,
        dequantize(raw, Type.MXFP4)[:99],
        tokens,
    )
    assert_exact(multiply(kernels, raw, Type.MXFP4, tokens)[:, 99:], dequantize(raw, Type.MXFP4)[99:], tokens)


@quantized
def test_ordinary_tokens_are_off_by_no_more_than_their_rounding(kernels, kind):
    random = np.random.default_rng(2)
    raw, tokens = (
        quantize(random.normal(size=(64, 1024)), kind),
        random.normal(size=(9, 1024)).astype(np.float32),
    )
    exact = tokens @ dequantize(raw, kind).T
    # The largest of 32 normal values is near 2.3, and of 16 sums of two near 2.9. A step is 1/127 of that.
    expected = 2.9 / 127 / np.sqrt(12)
    assert np.linalg.norm(multiply(kernels, raw, kind, tokens) - exact) < 1.15 * expected * np.linalg.norm(
        exact
    )


@quantized
@pytest.mark.parametrize("packed", [True, False], ids=["packed", "mapped"])
def test_one_huge_value_does_not_drown_its_neighbours(kernels, kind, packed):
    random = np.random.default_rng(2)
    raw, tokens = (
        quantize(random.normal(size=(40, 768)), kind),
        random.normal(size=(24, 768)).astype(np.float32),
    )
    tokens[np.arange(24), np.arange(24) * 33] = 300
    errors = multiply(kernels, raw, kind, tokens, packed) - tokens @ dequantize(raw, kind).T
    assert errors.std() < 0.25  # 0.18 comes from the other groups; rounding once would give 2.6 or more


@quantized
@pytest.mark.parametrize("fill", [0x00, 0x7F, 0x80, 0xFF])
def test_extreme_weights_and_tokens_do_not_saturate(kernels, kind, fill):
    random = np.random.default_rng(3)
    raw = random_weights(random, kind, 32, 512, fill=fill, factors=[65504, -65504, 6e-8, 0, 1])
    patterns = [[1, 1], [-1, -1], [1, -1], [1, 0], [0, -1]]
    tokens = np.array(
        [np.tile(pattern, 256) * size for pattern in patterns for size in (1e-25, 1, 1e25)], np.float32
    )
    weights = dequantize(raw, kind)
    # Equal neighbours may be rounded from 63.5 to 64. Saturation would lose far more, up to half.
    room = np.abs(tokens).astype(np.float64) @ np.abs(weights).T / 126
    room += 1e-3 * np.abs(tokens).max(1)[:, None] * 65504  # a weight of 0 is a difference of two large terms
    assert (np.abs(multiply(kernels, raw, kind, tokens) - tokens @ weights.T) <= room).all()


@every_type
def test_zeros_stay_zero_and_a_nan_stays_in_its_own_token(kernels, kind):
    random = np.random.default_rng(4)
    raw, tokens = random_weights(random, kind, 40, 256), whole_tokens(random, 70, 256)
    raw[5], tokens[1], tokens[2, 77], tokens[3, 200], tokens[4] = 0, 0, np.nan, np.inf, 1e-42
    found = multiply(kernels, raw, kind, tokens)
    assert not found[1].any() and not found[5:, 5].any() and np.abs(found[4]).max() < 1e-30
    assert np.isnan(found[2]).all() and not np.isfinite(found[3]).any()
    assert_exact(found[5:], dequantize(raw, kind), tokens[5:])


@quantized
def test_a_token_gets_the_same_bits_whatever_its_batch_and_the_threads(kernels, kind):
    random = np.random.default_rng(5)
    raw, tokens = random_weights(random, kind, 200, 768), random.normal(size=(150, 768)).astype(np.float32)
    tokens[::7, 300] = 50
    together = multiply(kernels, raw, kind, tokens)
    for first, count, threads in [(0, 1, 1), (149, 1, 2), (7, 2, 3), (20, 5, 1), (3, 130, 5), (9, 8, 32)]:
        some = slice(first, first + count)
        np.testing.assert_array_equal(
            multiply(kernels, raw, kind, tokens[some], threads=threads), together[some]
        )
    np.testing.assert_array_equal(multiply(kernels, raw, kind, tokens, packed=False), together)


@quantized
def test_packing_keeps_every_bit_and_rows_can_be_looked_up(kernels, kind):
    raw = random_weights(np.random.default_rng(6), kind, 77, 512)
    wanted = np.array([76, 0, 64, 63, 45, 76, 31, 32], np.int32)
    with Graph(kernels) as graph:
        weights = graph.weights(raw, kind)
        np.testing.assert_array_equal(graph.read(weights, raw.shape, np.uint8), raw)
        rows = graph.compute(graph.get_rows(weights, graph.input(wanted)), (len(wanted), 512))
    np.testing.assert_allclose(rows, dequantize(raw, kind)[wanted], rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(
    ("kind", "count", "inputs"),
    [(kind, *sizes) for kind in HALVES for sizes in [(1, 1), (3, 2), (170, 1)]]
    + [(kind, 170, 2) for kind in FLOATS],
)
def test_each_token_meets_the_experts_that_were_chosen_for_it(kernels, kind, count, inputs):
    random = np.random.default_rng(7)
    raw, tokens = random_weights(random, kind, 5, 40, 256), whole_tokens(random, count, inputs, 256)
    chosen = np.array([[3, random.choice([0, 1, 4])] for _ in range(count)], np.int32)
    chosen[2:3, 1] = -1  # none
    with Graph(kernels) as graph:
        product = graph.mul_mat_id(graph.weights(raw, kind), graph.input(tokens), graph.input(chosen))
        found = graph.compute(product, (count, 2, 1, 40))
    weights = dequantize(raw, kind)[chosen] * (chosen >= 0)[..., None, None]
    assert_exact(found, weights, np.broadcast_to(tokens, (count, 2, 256))[:, :, None])


@pytest.mark.parametrize("kind", [Type.Q8_0, Type.Q4_K], ids=lambda kind: kind.name)
def test_several_matrices_are_broadcast_over_strided_tokens(kernels, kind):
    random = np.random.default_rng(8)
    raw, tokens = random_weights(random, kind, 3, 32, 256), whole_tokens(random, 2, 5, 6, 256)
    with Graph(kernels) as graph:
        product = graph.mul_mat(graph.weights(raw, kind), graph.permute(graph.input(tokens), 0, 2, 1, 3))
        found = graph.compute(product, (2, 6, 5, 32))
    assert_exact(found, np.repeat(dequantize(raw, kind), 2, 0), tokens.swapaxes(1, 2))


def test_an_operation_of_ggmls_own_sees_packed_weights_as_they_were(kernels):
    raw = random_weights(np.random.default_rng(9), Type.Q5_0, 70, 64)
    with Graph(kernels) as graph:
        some = graph.view_2d(graph.weights(raw, Type.Q5_0), 64, 9, raw.shape[1], 60 * raw.shape[1])
        np.testing.assert_array_equal(
            graph.compute(graph.cast(some, Type.F32), (9, 64)), dequantize(raw, Type.Q5_0)[60:69]
        )


@pytest.mark.parametrize(("kind", "rows"), [(Type.F16, 15), (Type.IQ1_S, 64), (Type.TQ2_0, 64)])
def test_what_is_not_covered_gets_llama_cpps_very_result(kernels, kind, rows):
    random = np.random.default_rng(10)
    raw, tokens = (
        quantize(random.normal(size=(rows, 256)), kind),
        random.normal(size=(4, 256)).astype(np.float32),
    )
    results = []
    for choice in (kernels, 0):
        with Graph(choice) as graph:
            results.append(
                graph.compute(graph.mul_mat(graph.weights(raw, kind), graph.input(tokens)), (4, rows))
            )
    np.testing.assert_array_equal(*results)


def test_an_abort_stops_a_product_half_way_and_the_next_one_runs(kernels):
    random = np.random.default_rng(11)
    raw, tokens = random_weights(random, Type.Q4_0, 4096, 256), whole_tokens(random, 2, 256)
    answers = iter([False] * 5 + [True])
    with Graph(kernels, threads=1) as graph:
        product = graph.mul_mat(graph.weights(raw, Type.Q4_0), graph.input(tokens))
        graph.on_abort(lambda: next(answers, False))
        graph.build(product)
        assert graph.run() == 1  # ggml itself would have asked only once, at the end
        assert graph.run() == 0
        assert_exact(graph.read(product, (2, 4096)), dequantize(raw, Type.Q4_0), tokens)

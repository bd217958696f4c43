"""Flash attention against the textbook formula in float64."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from graphs import Graph, call, dequantize
from shapes import quantize

CACHES = pytest.mark.parametrize("cache", [Type.F16, Type.Q8_0], ids=lambda kind: kind.name)


def causal(tokens, cells, window=None):
    distance = np.arange(cells - tokens, cells)[:, None] - np.arange(cells)
    return np.where((distance >= 0) & (distance < (window or cells)), 0, -np.inf)


def owned(owners_of_tokens, owners_of_cells):
    return np.where(np.equal.outer(owners_of_tokens, owners_of_cells), 0, -np.inf)


class Case:
    """Arrays are [slice][token or cell][head][dimension], as llama.cpp lays them out."""

    def __init__(
        self, mask, cache=Type.F16, size=64, heads=2, group=3, value_size=None, lists=None, **options
    ):
        random = np.random.default_rng(0)
        self.mask, self.cache, self.lists, self.options = (
            np.array(mask, np.float16, ndmin=3),
            cache,
            lists,
            options,
        )
        slices, tokens, cells = self.mask.shape
        stored = (slices, cells) if lists is None else (1, lists.max() + 1)
        self.queries = random.normal(
            0, options.get("spread", 2), (slices, tokens, heads * group, size)
        ).astype("f4")
        self.keys = quantize(random.normal(size=(*stored, heads, size)), cache)
        self.values = quantize(random.normal(size=(*stored, heads, value_size or size)), cache)
        self.sinks = random.normal(2, 3, heads * group).astype("f4") if options.get("sinks") else None
        self.shape = (slices, tokens, heads * group, value_size or size)
        self.scalars = size**-0.5, options.get("alibi", 0.0), options.get("cap", 0.0)

    def compute(self, kernels, threads=2):
        with Graph(kernels, threads) as graph:
            given = (
                graph.input(self.queries),
                *(graph.input(raw, self.cache) for raw in (self.keys, self.values)),
            )
            sources = [graph.permute(tensor, 0, 2, 1, 3) for tensor in given]
            sources.append(None if self.options.get("unmasked") else graph.input(self.mask[:, None]))
            if self.options.get("computed"):
                sources[-1] = graph.cont(sources[-1])
            if self.lists is None:
                node = graph.flash_attn_ext(*sources, *self.scalars)
            else:
                node = graph.flash_attn_ext_rows(
                    *sources, graph.input(self.lists.astype(np.int32)), *self.scalars
                )
            if self.sinks is not None:
                call("flash_attn_ext_add_sinks", node, graph.input(self.sinks))
            return graph.compute(node, self.shape)

    def exact(self, noise=0):
        (scale, alibi, cap), heads = self.scalars, self.shape[2]
        keys, values = (
            np.repeat(dequantize(raw, self.cache), heads // raw.shape[2], 2)
            for raw in (self.keys, self.values)
        )
        queries, keys, values = (
            array * np.random.default_rng(seed).uniform(1 - noise, 1 + noise, array.shape)
            for seed, array in enumerate([self.queries, keys, values])
        )
        if self.lists is not None:
            keys, values = keys[0][self.lists], values[0][self.lists]
        scores = queries.transpose(0, 2, 1, 3) @ keys.transpose(0, 2, 3, 1) * scale
        if cap:
            scores = cap * np.tanh(scores / cap)
        whole = 2 ** int(np.log2(heads))
        slopes = np.array(
            [
                *2 ** (-alibi * np.arange(1, whole + 1) / whole),
                *2 ** (-alibi * np.arange(1, 2 * whole, 2) / 2 / whole),
            ]
        )
        scores = scores + slopes[:heads, None, None] * self.mask[:, None]
        sinks = np.full(heads, -np.inf) if self.sinks is None else self.sinks
        scores = np.concatenate([scores, np.broadcast_to(sinks[:, None, None], (*scores.shape[:3], 1))], -1)
        weights = np.exp(scores - np.maximum(scores.max(-1, keepdims=True), -1e300))
        weights /= np.maximum(weights.sum(-1, keepdims=True), 1e-300)
        return (weights[..., :-1] @ values.transpose(0, 2, 1, 3)).transpose(0, 2, 1, 3)

    def check(self, kernels, tolerance=2e-5):
        """A few tokens are computed in single precision, and more in 16 bits.

        Those must be closer than rounding the inputs to halves would leave them. llama.cpp rounds the
        queries, so either shows that the node was not left to it.
        """
        found, exact = self.compute(kernels), self.exact()
        if self.shape[0] * self.shape[1] > 16:
            rounding = self.exact(noise=2**-11) - exact
            assert (found - exact).std() < rounding.std() and not np.array_equal(found, self.compute(0))
            tolerance = 3 * np.abs(rounding).max()
        np.testing.assert_allclose(found, exact, atol=tolerance, rtol=0)


@CACHES
@pytest.mark.parametrize("size", [32, 64, 96, 128, 256, 512])
@pytest.mark.parametrize(("tokens", "group"), [(1, 1), (1, 2), (1, 7), (3, 3), (2, 16), (41, 1), (35, 4)])
def test_head_sizes_and_groups(kernels, cache, size, tokens, group):
    Case(causal(tokens, 107), cache, size, group=group).check(kernels)


@pytest.mark.parametrize("tokens", [1, 30])
@pytest.mark.parametrize(("size", "value_size"), [(16, 16), (80, 80), (112, 48), (192, 128), (576, 512)])
def test_unusual_and_unequal_head_sizes(kernels, tokens, size, value_size):
    Case(causal(tokens, 70), size=size, value_size=value_size).check(kernels)


@CACHES
@pytest.mark.parametrize("tokens", [1, 3, 16, 110])
@pytest.mark.parametrize("kind", ["causal", "window", "interleaved", "packed", "scattered", "blind"])
def test_masks(kernels, cache, tokens, kind):
    random, cells = np.random.default_rng(1), 1100
    masks = {
        "causal": causal(tokens, cells),
        "window": np.roll(causal(tokens, cells, window=20), 10, 1),  # in a ring of cells
        "interleaved": owned(np.arange(tokens) % 5, np.arange(cells) % 7),
        "packed": owned(np.arange(tokens) // 23, np.arange(cells) // 23),
        "scattered": np.where(
            random.random((tokens, cells)) < 0.5, random.normal(size=(tokens, cells)), -np.inf
        ),
        "blind": np.where(np.arange(tokens)[:, None] % 3, causal(tokens, cells), -np.inf),  # some see nothing
    }
    Case(masks[kind], cache, size=32).check(kernels)


@pytest.mark.parametrize(("tokens", "cells"), [(1, 50), (2, 1500), (40, 130)])
@pytest.mark.parametrize(
    "options",
    [{"cap": 50.0}, {"cap": 1.5}, {"sinks": True}, {"alibi": 8.0}, {"sinks": True, "cap": 5.0}],
    ids=str,
)
def test_soft_capping_sinks_and_alibi(kernels, tokens, cells, options):
    distances = -np.abs(np.arange(cells - tokens, cells)[:, None] - np.arange(cells)) * ("alibi" in options)
    Case(causal(tokens, cells) + distances, heads=3, group=2, **options).check(kernels)


@pytest.mark.parametrize("tokens", [1, 25])
def test_no_mask_and_huge_scores(kernels, tokens):
    Case(np.zeros((tokens, 90)), unmasked=True).check(kernels)
    Case(causal(tokens, 200), spread=300).check(kernels, tolerance=2e-4)


@CACHES
@pytest.mark.parametrize("tokens", [1, 20])
def test_split_caches_and_lists_of_cells_in_a_unified_one(kernels, cache, tokens):
    masks = np.array([causal(tokens, 1030, window) for window in (1030, 600, 30)])
    Case(masks, cache, size=32, heads=9, group=1).check(kernels)
    lists = np.random.default_rng(2).permutation(3 * 1030).reshape(3, 1030)
    lists[2, :500] = -1
    Case(masks, cache, size=32, heads=9, group=1, lists=lists).check(kernels)


@pytest.mark.parametrize("tokens", [2, 40])
def test_other_sequences_cells_are_never_read(kernels, tokens):
    case = Case(owned(np.zeros(tokens), np.arange(300) % 3))
    case.check(kernels)
    expected = case.compute(kernels)
    case.keys[:, 1::3] = case.values[:, 2::3] = 0xFF  # NaN
    np.testing.assert_array_equal(case.compute(kernels), expected)


@pytest.mark.parametrize("where", ["keys", "values"])
def test_a_nan_in_the_cache_reaches_the_result(kernels, where):
    case = Case(causal(40, 300), heads=1)
    getattr(case, where)[:, 77] = 0xFF
    assert np.isnan(case.compute(kernels)).all()


def test_huge_and_tiny_dimensions_and_a_cell_that_draws_most_attention(kernels):
    case, sizes = Case(causal(50, 900)), np.ones(64)
    keys, values = (dequantize(raw, Type.F16) for raw in (case.keys, case.values))
    sizes[[3, 40]] = 1000, 1e-3
    keys[..., 5], keys[:, 0, :, 6], case.queries[..., 6] = keys[..., 5] + 10, 30, 2
    case.keys, case.values = quantize(keys, Type.F16), quantize(values * sizes, Type.F16)
    errors, rounding = (each - case.exact() for each in (case.compute(kernels), case.exact(noise=2**-11)))
    assert (errors.std((0, 1, 2)) < 4 * rounding.std((0, 1, 2))).all()


def test_the_largest_weights_and_values_do_not_overflow(kernels):
    case = Case(np.zeros((30, 500)), size=576, value_size=64)
    case.keys, case.queries[:] = quantize(np.ones((1, 500, 2, 576)), Type.F16), 1
    case.values = quantize(np.full((1, 500, 2, 64), 65504) * ([1, -1] * 32), Type.F16)
    np.testing.assert_allclose(case.compute(kernels), case.exact(), rtol=1e-5)


@pytest.mark.parametrize("tokens", [1, 50])
def test_the_number_of_threads_changes_no_bit(kernels, tokens):
    case = Case(causal(tokens, 2100), size=32, heads=5, group=1)
    for threads in (2, 5, 32):
        np.testing.assert_array_equal(case.compute(kernels, threads), case.compute(kernels, 1))


@pytest.mark.parametrize(
    ("cache", "size"), [(Type.Q4_0, 64), (Type.F32, 64), (Type.F16, 72), (Type.F16, 1024)]
)
def test_what_is_declined_gets_llama_cpps_very_result(kernels, cache, size):
    case = Case(causal(3, 64), cache, size)
    np.testing.assert_array_equal(case.compute(kernels), case.compute(0))


def test_a_mask_that_the_graph_computes_is_declined(kernels):
    case = Case(causal(3, 64), computed=True)
    np.testing.assert_array_equal(case.compute(kernels), case.compute(0))


@CACHES
@pytest.mark.parametrize(("cells", "group"), [(40, 1), (264, 3), (2055, 8), (2565, 2), (300, 24)])
def test_a_token_among_a_few_gets_the_same_bits_as_alone(kernels, cache, cells, group):
    """Guessing ahead relies on this. The larger cases straddle the start of a part."""
    case = Case(causal(16, cells), cache, group=group)
    together, queries, mask = case.compute(kernels), case.queries, case.mask
    np.testing.assert_allclose(together, case.exact(), atol=2e-5, rtol=0)
    case.shape = (1, 1, *case.shape[2:])
    for token in 0, 8, 15:
        case.queries, case.mask = queries[:, token : token + 1], mask[:, token : token + 1]
        np.testing.assert_array_equal(case.compute(kernels)[0, 0], together[0, token])

"""Norms, activations and rotations, alone and fused, against NumPy or against ggml's own."""

import functools

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from graphs import Graph


def gelu(x):
    return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


def silu(x):
    return x * sigmoid(x)


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def softplus(x):
    return np.logaddexp(0, x)


def clamped_gate(gate, x, slope, limit):
    return (
        np.minimum(gate, limit) * sigmoid(slope * np.minimum(gate, limit)) * (np.clip(x, -limit, limit) + 1)
    )


def standardized(x):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)


class Arrays:
    """The operations that the random graphs use, in float64, under ggml's names."""

    add, mul = np.add, np.multiply
    gelu, silu = staticmethod(gelu), staticmethod(silu)
    input = staticmethod(lambda array: array.astype(np.float64))
    weights = staticmethod(lambda raw, _: raw.view(np.float32).astype(np.float64))
    mul_mat = staticmethod(lambda weights, x: x @ weights.T)
    norm = staticmethod(lambda x, _: standardized(x))
    rms_norm = staticmethod(lambda x, epsilon: x / np.sqrt((x * x).mean(-1, keepdims=True) + epsilon))
    swiglu_split = staticmethod(lambda gate, x: silu(gate) * x)
    geglu_split = staticmethod(lambda gate, x: gelu(gate) * x)
    tanh, softplus = np.tanh, staticmethod(softplus)
    sigmoid = staticmethod(sigmoid)
    scale_bias = staticmethod(lambda x, scale, bias: x * scale + bias)
    swiglu_oai = staticmethod(clamped_gate)
    cont = np.copy
    sin = np.sin  # not ours, so it divides the graph
    neg = np.negative  # nor this, which is a task of ours while it is small


def random_graph(graph, seed, tokens, width):
    random = np.random.default_rng(seed)

    def fresh(*shape, scale=1.0):
        return (random.normal(size=shape) * scale).astype(np.float32)

    def earlier():
        return values[-int(random.integers(1, min(len(values), 4) + 1))]

    operations = [
        lambda x: graph.mul_mat(
            graph.weights(fresh(width, width, scale=width**-0.5).view(np.uint8), Type.F32), x
        ),
        lambda x: graph.add(x, graph.input(fresh(width))),
        lambda x: graph.mul(x, graph.input(fresh(width))),
        lambda x: graph.add(x, earlier()),
        lambda x: graph.add(earlier(), x),
        lambda x: graph.swiglu_split(graph.sin(earlier()), x),
        lambda x: graph.geglu_split(earlier(), graph.tanh(x)),
        lambda x: graph.swiglu_split(earlier(), graph.norm(x, 1e-5)),
        lambda x: graph.rms_norm(x, 1e-5),
        lambda x: graph.mul(x, graph.input(fresh(tokens, 1))),
        lambda x: graph.scale_bias(x, 0.75, -0.25),
        lambda x: graph.swiglu_oai(earlier(), x, 1.702, 1.5),
        graph.sigmoid,
        graph.softplus,
        graph.cont,
        graph.neg,
        graph.gelu,
        graph.silu,
    ]
    values = [graph.input(fresh(tokens, width))]
    for _ in range(14):
        operation = operations[0] if random.random() < 0.25 else random.choice(operations)
        values.append(operation(values[-1] if random.random() < 0.75 else earlier()))
    return values[-1], values[-3]


@pytest.mark.parametrize(("tokens", "width"), [(70, 32), (70, 96), (70, 160), (1, 96), (3, 160)])
def test_random_graphs_whose_intermediates_share_memory(kernels, tokens, width):
    for seed in range(80):
        with Graph(kernels, threads=1 + seed % 3) as graph:
            outputs = random_graph(graph, seed, tokens, width)
            graph.build(*outputs)
            assert graph.run() == 0
            for output, exact in zip(outputs, random_graph(Arrays, seed, tokens, width), strict=True):
                np.testing.assert_allclose(
                    graph.read(output, exact.shape), exact, rtol=2e-4, atol=2e-4, err_msg=str(seed)
                )


@pytest.mark.parametrize("function", [gelu, silu, sigmoid, softplus, np.tanh])
def test_activations_over_their_whole_range(kernels, function):
    x = np.concatenate([np.linspace(-12, 12, 2032), [0, 1e-30, -87, -89, 89, 200, -200, 1e10] * 2]).astype(
        np.float32
    )
    with Graph(kernels) as graph:
        found = graph.compute(getattr(graph, function.__name__)(graph.input(x)), x.shape)
    np.testing.assert_allclose(found, function(x.astype(np.float64)), rtol=1e-5, atol=1e-9)


def test_a_norm_far_from_zero_keeps_its_precision(kernels):
    x = np.random.default_rng(0).normal(1000, 1, (3, 400)).astype(np.float32)
    with Graph(kernels) as graph:
        found = graph.compute(graph.norm(graph.input(x), 1e-5), x.shape)
    np.testing.assert_allclose(found, standardized(x.astype(np.float64)), atol=3e-4)


@pytest.mark.parametrize("mode", [0, 2], ids=["adjacent", "halves"])
@pytest.mark.parametrize(("turned", "yarn"), [(64, 0.0), (32, 0.0), (48, 1.0), (20, 0.0)])
def test_rotations_agree_with_ggmls(kernels, mode, turned, yarn):
    random = np.random.default_rng(1)
    positions, factors = random.integers(0, 9000, 37, np.int32), random.uniform(1, 4, 32).astype(np.float32)
    arrays = [random.normal(size=(37, heads, 64)).astype(np.float32) for heads in (6, 2, 2)]

    def rotate(choice):
        with Graph(choice) as graph:
            shared = graph.input(positions), graph.input(factors), turned, mode, 2048
            nodes = [
                graph.rope_ext(graph.input(array), *shared, base, 0.25, yarn, 1.1, 32.0, 1.0)
                for array, base in zip(arrays, (1e4, 1e4, 5e5), strict=True)
            ]
            graph.build(*nodes)
            assert graph.run() == 0
            return np.concatenate(
                [graph.read(node, array.shape) for node, array in zip(nodes, arrays, strict=True)], 1
            )

    np.testing.assert_allclose(rotate(kernels), rotate(0), atol=2e-6)


@pytest.mark.parametrize("mode", [8, 40], ids=["in sections", "interleaved"])
@pytest.mark.parametrize("tokens", [1, 37])
def test_rotations_by_several_positions_agree_with_ggmls(kernels, mode, tokens):
    random = np.random.default_rng(1)
    positions, sections = random.integers(0, 9000, 4 * tokens, np.int32), np.array([11, 11, 10, 0], np.int32)
    array = random.normal(size=(tokens, 6, 256)).astype(np.float32)

    def rotate(choice):
        with Graph(choice) as graph:
            given = graph.input(array), graph.input(positions), None, 64, sections.ctypes, mode, 2048
            return graph.compute(graph.rope_multi(*given, 1e7, 1.0, 0.0, 1.0, 32.0, 1.0), array.shape)

    np.testing.assert_allclose(rotate(kernels), rotate(0), atol=2e-6)


@pytest.mark.parametrize(("count", "wanted"), [(256, 8), (5, 5), (33, 1), (64, 40)])
def test_a_router_chooses_the_best_and_survives_a_nan(kernels, count, wanted):
    scores = np.random.default_rng(count).normal(size=(50, count)).astype(np.float32)
    scores[0, ::2], scores[1] = np.nan if wanted < 32 else 0, 0
    with Graph(kernels) as graph:
        chosen = graph.compute(
            graph.cont(graph.argsort_top_k(graph.input(scores), wanted)), (50, wanted), np.int32
        )
    np.testing.assert_array_equal(chosen[2:], np.argsort(-scores[2:])[:, :wanted])
    assert all(len({*row} & {*range(count)}) == wanted for row in chosen[:2])


@pytest.mark.parametrize("tokens", [1, 3, 70])
@pytest.mark.parametrize("width", [64, 80], ids=["fused", "ragged"])
@pytest.mark.parametrize("is_merged", [False, True], ids=["gpt-oss", "gate and up in one"])
def test_experts_with_their_biases_gates_and_weighted_sum(kernels, tokens, width, is_merged):
    random, used = np.random.default_rng(tokens), 3
    x, shares = (random.normal(size=shape).astype("f4") for shape in [(tokens, 1, 64), (tokens, used, 1)])
    chosen = np.array([random.permutation(5)[:used] for _ in range(tokens)], np.int32)
    hidden = 96 if width == 64 else 32
    shapes = {"gate": (hidden, 64), "up": (hidden, 64), "both": (2 * hidden, 64), "down": (width, hidden)}
    weights = {name: (random.normal(size=(5, *shape)) / 6).astype("f4") for name, shape in shapes.items()}
    biases = {name: random.normal(size=(5, shape[0])).astype("f4") for name, shape in shapes.items()}

    def exactly(name, x):
        return (weights[name][chosen] @ x[..., None].astype(np.float64))[..., 0] + biases[name][chosen]

    with Graph(kernels) as graph:
        ids, given = graph.input(chosen), graph.input(x)

        def product(name, x):
            matrices = graph.weights(weights[name].view(np.uint8), Type.F32)
            return graph.add_id(graph.mul_mat_id(matrices, x, ids), graph.input(biases[name]), ids)

        if is_merged:
            both, strides = product("both", given), (2 * hidden, 2 * hidden * used)
            inner = graph.geglu_split(
                *(graph.view(both, (hidden, used, tokens), strides, at) for at in (0, hidden))
            )
            exact = gelu(exactly("both", x)[..., :hidden]) * exactly("both", x)[..., hidden:]
        else:
            inner = graph.swiglu_oai(product("gate", given), product("up", given), 1.702, 2.0)
            exact = clamped_gate(exactly("gate", x), exactly("up", x), 1.702, 2.0)
        weighted = graph.mul(product("down", inner), graph.input(shares))
        parts = [graph.view(weighted, (width, tokens), [width * used], width * at) for at in range(used)]
        found = graph.compute(functools.reduce(graph.add, parts), (tokens, width))
    np.testing.assert_allclose(found, (exactly("down", exact) * shares).sum(1), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("added", [(0, 0, 0), (0, 0, 219), (16, 0, 3), (0, 2, 0)], ids=str)
def test_an_encoders_keys_are_padded_and_narrowed(kernels, added):
    keys = np.random.default_rng(3).normal(size=(37, 12, 32)).astype(np.float32)
    expected = np.pad(keys, [(0, count) for count in added[::-1]]).swapaxes(0, 1).astype(np.float16)
    with Graph(kernels) as graph:
        dirtied = graph.sum(graph.gelu(graph.input(np.full(2 * expected.size, 9, np.float32))))  # for reuse
        narrowed = graph.cast(graph.permute(graph.pad(graph.input(keys), *added, 0), 0, 2, 1, 3), Type.F16)
        graph.build(dirtied, narrowed)
        assert graph.run() == 0
        np.testing.assert_array_equal(graph.read(narrowed, expected.shape, np.float16), expected)


def test_rows_enter_the_cache_rounded_as_numpy_rounds_them(kernels):
    rows = (np.random.default_rng(2).normal(size=(3, 48)) * [[1e-6], [1], [1e4]]).astype(np.float32)
    places, cache = np.array([7, 0, 4], np.int64), np.ones((9, 48), np.float16)
    with Graph(kernels) as graph:
        stored = graph.set_rows(graph.input(cache), graph.input(rows), graph.input(places))
        copied = graph.cast(graph.permute(graph.input(rows.reshape(3, 3, 16)), 0, 2, 1, 3), Type.F16)
        graph.build(stored, copied)
        assert graph.run() == 0
        cache[places] = rows
        np.testing.assert_array_equal(graph.read(stored, cache.shape, np.float16), cache)
        np.testing.assert_array_equal(
            graph.read(copied, (3, 3, 16), np.float16), cache[places].reshape(3, 3, 16).swapaxes(0, 1)
        )

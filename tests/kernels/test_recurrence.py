"""Layers with a state, in the graphs that llama.cpp builds for them, against float64."""

import numpy as np
import pytest
from graphs import Graph

CELLS = 6
# The first cell that is written, how many sequences follow it, and where each state comes from.
LAYOUTS = {
    "in place": (1, 2, [1, 2]),
    "from elsewhere": (2, 1, [5]),
    "forked": (0, 3, [0, 0, 4]),
    "swapped, with extras": (1, 2, [4, 1, 3, 2]),
}
each_layout = pytest.mark.parametrize("layout", LAYOUTS)
each_size = pytest.mark.parametrize(("tokens", "copies"), [(1, 1), (2, 1), (45, 1), (1, 3), (3, 3), (9, 3)])


def normal(seed, *shape, scale=1.0):
    return (np.random.default_rng(seed).normal(size=shape) * scale).astype(np.float32)


def softplus(x):
    return np.logaddexp(0, x.astype(np.float64))


class Cache:
    """With `copies`, the first sequence starts from the state that it had a token earlier."""

    def __init__(self, graph, layout, width, copies):
        self.first, self.sequences, sources = LAYOUTS[layout]
        self.sources = np.array([sources[0] + CELLS * (copies > 1), *sources[1:]], np.int32)
        self.graph, self.width, self.copies = graph, width, copies
        self.before = normal(0, CELLS * copies, width, scale=0.3)
        self.states = self.before[self.sources[: self.sequences]].astype(np.float64)
        self.tensor, self.ids = graph.input(self.before), graph.input(self.sources)
        self.rows = graph.reshape_2d(self.tensor, width, len(self.before))

    def gather(self, skipped=0):
        """The batch's states, and the node that puts the extra ones back."""
        graph, width, extras = self.graph, self.width, len(self.sources) - self.sequences
        ids = graph.view(self.ids, [len(self.sources) - skipped], [], skipped) if skipped else self.ids
        gathered = graph.get_rows(self.rows, ids)
        extra = graph.view(gathered, (width, extras), [width], (self.sequences - skipped) * width)
        place = graph.view(self.tensor, (width, extras), [width], (self.first + self.sequences) * width)
        own = None if skipped else graph.view(gathered, (width, self.sequences), [width])
        return own, graph.cpy(extra, place)

    def store(self, node, start, tokens):
        graph, width = self.graph, self.width
        counts = (width, self.sequences, min(tokens, self.copies))
        place = graph.view(self.tensor, counts, (width, CELLS * width), self.first * width)
        return graph.cpy(graph.view(node, counts, (width, self.sequences * width), start), place)

    def check(self, history):
        """ggml would also have written copies that can never be used, which shows that it did not run."""
        expected, end = self.before.astype(np.float64), self.first + len(self.sources)
        expected[self.first : end] = self.before[self.sources]
        for back, states in enumerate(history[::-1][: len(history) if len(history) <= self.copies else 1]):
            start = back * CELLS + self.first
            expected[start : start + self.sequences] = states.reshape(self.sequences, -1)
        np.testing.assert_allclose(
            self.graph.read(self.tensor, expected.shape), expected, rtol=1e-4, atol=2e-5
        )


def run(graph, *nodes):
    """Only the last is an output, so the others' memory may be reused."""
    graph.build(nodes[-1], before=nodes[:-1])
    assert graph.run() == 0


@each_layout
@each_size
@pytest.mark.parametrize(("taps", "channels", "is_crowded"), [(4, 272, False), (3, 16, False), (4, 48, True)])
def test_a_convolution_with_its_bias_and_activation(
    kernels, layout, tokens, copies, taps, channels, is_crowded
):
    with Graph(kernels, threads=3) as graph:
        cache = Cache(graph, layout, channels * (taps - 1), copies)
        count, kept = cache.sequences, min(tokens, copies)
        x, weights, bias = normal(1, count, tokens, channels), normal(2, channels, taps), normal(3, channels)
        earlier, extra = cache.gather()
        inputs = graph.transpose(graph.cont(graph.input(x)))
        joined = graph.concat(graph.reshape_3d(earlier, taps - 1, channels, count), inputs, 0)
        strides, start = (tokens + taps - 1, (tokens + taps - 1) * channels), cache.first * cache.width
        if copies == 1:
            last = graph.view(joined, (taps - 1, channels, count), strides, tokens)
            store = graph.cpy(last, graph.view(cache.tensor, (cache.width, count), [cache.width], start))
        else:
            last = graph.view(joined, (taps - 1, kept, channels, count), (1, *strides), tokens + 1 - kept)
            places = (CELLS * cache.width, taps - 1, cache.width)
            slots = graph.view(cache.tensor, (taps - 1, copies, channels, count), places, start)
            store = graph.set_rows(slots, last, graph.input(np.arange(kept, dtype=np.int32)[::-1]))
        between = [graph.gelu(graph.input(x))] * is_crowded  # takes the inputs' memory
        result = graph.silu(graph.add(graph.ssm_conv(joined, graph.input(weights)), graph.input(bias)))
        run(graph, extra, store, *between, result)

        line = np.concatenate([cache.states.reshape(count, channels, -1), x.swapaxes(1, 2)], 2)
        sums = np.stack([(line[..., at : at + taps] * weights).sum(2) + bias for at in range(tokens)], 1)
        np.testing.assert_allclose(
            graph.read(result, x.shape), sums / (1 + np.exp(-sums)), rtol=1e-5, atol=1e-5
        )
        cache.check([line[..., at + 1 : at + taps] for at in range(tokens)])


def delta_net(kernels, layout, tokens, copies, size=32, gates=1, threads=3, strength=1.0):
    """Its outputs, once they and the cache have been checked."""
    with Graph(kernels, threads) as graph:
        cache = Cache(graph, layout, 4 * size * size, copies)
        lead = cache.sequences, tokens
        queries, keys = (normal(seed, 45, 3, 2, size).swapaxes(0, 1)[: lead[0], :tokens] for seed in (1, 2))
        keys = keys / np.linalg.norm(keys, axis=-1, keepdims=True)
        values, logs, betas = (
            normal(3, 45, 3, 4, n).swapaxes(0, 1)[: lead[0], :tokens] for n in (size, gates, 1)
        )
        logs, betas = -strength * np.abs(logs) ** 3, 1 / (1 + np.exp(-betas))
        states, extra = cache.gather()
        given = [graph.input(array) for array in (queries, keys, values, logs, betas)]
        node = graph.gated_delta_net(*given, graph.reshape_4d(states, size, size, 4, cache.sequences), copies)
        result = graph.cont(graph.view(node, [values.size], []))
        run(graph, extra, cache.store(node, values.size, tokens), result)

        history, outputs = [cache.states.reshape(-1, 4, size, size)], []
        for at in range(tokens):
            query, key = (np.tile(array[:, at], (1, 2, 1))[..., None] for array in (queries, keys))
            state = history[-1] * np.exp(logs[:, at, :, None].astype(np.float64))
            change = (values[:, at, ..., None] - state @ key) * betas[:, at, ..., None]
            history.append(state + change * key.swapaxes(-1, -2))
            outputs.append((history[-1] @ query)[..., 0] / np.sqrt(size))
        found = graph.read(result, values.shape)
        np.testing.assert_allclose(found, np.stack(outputs, 1), rtol=1e-4, atol=1e-5)
        cache.check(history[1:])
        return found


@each_layout
@each_size
def test_gated_delta_net(kernels, layout, tokens, copies):
    delta_net(kernels, layout, tokens, copies)


@pytest.mark.parametrize("size", [64, 96, 128, 256])
@pytest.mark.parametrize("strength", [0, 1, 1e6], ids=["never forgets", "forgets", "forgets at once"])
@pytest.mark.parametrize("for_each_key", [False, True])
def test_its_sizes_and_gates(kernels, size, strength, for_each_key):
    delta_net(kernels, "forked", 9, 3, size, size if for_each_key else 1, strength=strength)


def test_a_token_gets_the_same_bits_whatever_follows_it_and_the_threads(kernels):
    whole = delta_net(kernels, "forked", 45, 1, 128, threads=1)
    for tokens, threads in (1, 2), (4, 32), (45, 7):
        np.testing.assert_array_equal(
            delta_net(kernels, "forked", tokens, 1, 128, threads=threads), whole[:, :tokens]
        )


@each_layout
@each_size
@pytest.mark.parametrize(("size", "key_size"), [(32, 16), (64, 128)])
def test_mamba_2s_scan(kernels, layout, tokens, copies, size, key_size):
    with Graph(kernels, threads=3) as graph:
        cache = Cache(graph, layout, 4 * size * key_size, copies)
        lead = cache.sequences, tokens
        x, steps, rates = normal(1, *lead, 4, size), normal(2, *lead, 4, scale=3), -np.abs(normal(3, 4, 1))
        keys, queries = (normal(seed, *lead, 2, key_size, scale=0.3) for seed in (4, 5))
        states = graph.reshape_4d(cache.rows, key_size, size, 4, len(cache.before))
        given = [graph.input(array) for array in (x, steps, rates, keys, queries)]
        node = graph.ssm_scan(states, *given, graph.view(cache.ids, [cache.sequences], []), copies)
        result = graph.cont(graph.view(node, [x.size], []))
        run(graph, node, cache.gather(skipped=1)[1], cache.store(node, x.size, tokens), result)

        history, outputs = [cache.states.reshape(-1, 4, size, key_size)], []
        for at in range(tokens):
            step = softplus(steps[:, at, :, None, None])
            key, query = (np.repeat(array[:, at], 2, 1) for array in (keys, queries))
            history.append(
                history[-1] * np.exp(step * rates[..., None]) + step * x[:, at, ..., None] * key[:, :, None]
            )
            outputs.append((history[-1] @ query[..., None])[..., 0])
        np.testing.assert_allclose(graph.read(result, x.shape), np.stack(outputs, 1), rtol=1e-4, atol=1e-4)
        cache.check(history[1:])

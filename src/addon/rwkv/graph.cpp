#include "graph.hpp"

#include <algorithm>
#include <cmath>
#include <stdexcept>

namespace addon::rwkv {
namespace {

using Tensor = ggml_tensor*;

constexpr int64_t kMostLayers = 1024, kMostWidth = 1 << 16, kMostTokens = 1 << 20;
constexpr int64_t kHeadStep = 64;  // ggml's recurrence of version 7 reads so many values at a time, unchecked
constexpr int64_t kDeepRank = 32;  // DeepEmbed has a square matrix of this side for each token
constexpr float kEpsilon = 1e-5f, kHeadEpsilon = 64e-5f;

std::string in_layer(int64_t layer, const std::string& name) { return "blk." + std::to_string(layer) + "." + name; }

// Version 4 averages the values so far, each weighted by the exponential of its key less a decay for its age. The
// numerator and the denominator are both stored over exp(exponent), so that neither overflows.
struct Average {
    float numerator, denominator, exponent;

    Average with(float key, float value) const {
        const float smaller = std::exp(-std::abs(key - exponent));
        if (key > exponent) return {numerator * smaller + value, denominator * smaller + 1, key};
        return {numerator + smaller * value, denominator + smaller, exponent};
    }
};

// Like ggml's recurrences, it writes a row for each token and then the new memory.
void average(Tensor result, int thread, int threads, void*) {
    const auto source = [&](int index) { return static_cast<const float*>(result->src[index]->data); };
    const float *keys = source(0), *values = source(1), *bonus = source(2), *decay = source(3), *before = source(4);
    const int64_t width = result->ne[0], end = result->src[0]->ne[1] * width;
    float *rows = static_cast<float*>(result->data), *after = rows + end;
    for (int64_t channel = width * thread / threads; channel < width * (thread + 1) / threads; ++channel) {
        Average past{before[channel], before[width + channel], before[2 * width + channel]};
        for (int64_t at = channel; at < end; at += width) {
            const Average present = past.with(keys[at] + bonus[channel], values[at]);
            rows[at] = present.numerator / present.denominator;
            past.exponent += decay[channel];
            past = past.with(keys[at], values[at]);
        }
        after[channel] = past.numerator;
        after[width + channel] = past.denominator;
        after[2 * width + channel] = past.exponent;
    }
}

// Activations have a row for each token. Every weight is asked for with the shape that its use needs.
struct Builder {
    const Shape& shape;
    Weights& weights;
    Graph& graph;
    const Tensor before, after;
    ggml_context* const c = graph.context.get();
    const int64_t width = shape.width, count = graph.count, head_size = shape.head_size, heads = width / head_size;
    int64_t layer = 0;
    Tensor first_values = nullptr;

    // A sublayer's input, and how the input of the token before differs from it.
    struct Input {
        Tensor now, step;
    };

    void build() {
        Tensor x = ggml_get_rows(c, weights.table("token_embd.weight", width, shape.vocabulary), graph.tokens);
        x = norm(x, "token_embd_norm");
        for (; layer < shape.layers; ++layer) {
            x = ggml_add(c, attention(shifted(norm(x, in_layer(layer, "attn_norm")), 0)), x);
            x = ggml_add(c, feed_forward(shifted(norm(x, in_layer(layer, "attn_norm_2")), shape.memory_rows() + 1)), x);
        }
        if (graph.rows == 0) return;
        x = norm(rows(x, count - graph.rows, graph.rows), "output_norm");
        graph.logits = ggml_mul_mat(c, weights.matrix("output.weight", width, shape.vocabulary), x);
        ggml_set_output(graph.logits);
        ggml_build_forward_expand(graph.nodes, graph.logits);
    }

    Tensor attention(Input x) {
        const Version version = shape.version;
        const Tensor mixed = version == Version::k4 ? mix_4(x) : version == Version::k5 ? mix_5(x) : mix_7(x);
        return product("time_mix_output", mixed, width);
    }

    Tensor mix_4(Input x) {
        Tensor sources[] = {projection(x, "key"), projection(x, "value"), vector("time_mix_first"),
                            vector("time_mix_decay"), memory()};
        const Tensor result =
            ggml_custom_4d(c, GGML_TYPE_F32, width, count + 3, 1, 1, sources, 5, average, GGML_N_TASKS_MAX, nullptr);
        return ggml_mul(c, ggml_sigmoid(c, projection(x, "receptance")), remember(result));
    }

    Tensor mix_5(Input x) {
        const Tensor k = by_head(projection(x, "key")), v = by_head(projection(x, "value"));
        const Tensor r = by_head(projection(x, "receptance"));
        const Tensor bonus = weights.floats(named("time_mix_first"), head_size, heads);
        const Tensor decay = by_head(ggml_repeat(c, vector("time_mix_decay"), x.now));
        return head_norm(remember(ggml_rwkv_wkv6(c, k, v, r, bonus, decay, memory())));
    }

    Tensor mix_7(Input x) {
        const auto rate = [&](const std::string& name, Tensor inner) {
            return ggml_sigmoid(c, ggml_add(c, product(name + "2", inner, width), vector(name + "0")));
        };
        const Tensor for_values = lerp(x, "time_mix_lerp_v");
        const Tensor r = projection(x, "receptance");
        Tensor k = projection(x, "key"), v = product("time_mix_value", for_values, width);
        const Tensor w = rate("time_mix_w", ggml_tanh(c, product("time_mix_w1", lerp(x, "time_mix_lerp_w"))));
        const Tensor a = rate("time_mix_a", product("time_mix_a1", lerp(x, "time_mix_lerp_a")));
        const Tensor gate = ggml_sigmoid(c, product("time_mix_g1", lerp(x, "time_mix_lerp_g")));
        if (layer == 0) first_values = v;
        if (layer > 0) {
            const Tensor share = rate("time_mix_v", product("time_mix_v1", for_values));
            v = ggml_add(c, ggml_mul(c, ggml_sub(c, first_values, v), share), v);
        }
        const Tensor removed = ggml_l2_norm(c, by_head(ggml_mul(c, k, vector("time_mix_k_k"))), 1e-12f);
        k = ggml_add(c, ggml_mul(c, ggml_mul(c, ggml_scale_bias(c, a, 1, -1), vector("time_mix_k_a")), k), k);
        const Tensor decay = ggml_exp(c, ggml_scale(c, w, -std::exp(-0.5f)));
        const Tensor result = ggml_rwkv_wkv7(c, by_head(r), by_head(decay), by_head(k), by_head(v),
                                             ggml_neg(c, removed), ggml_mul(c, removed, by_head(a)), memory());
        const Tensor r_k = weights.floats(in_layer(layer, "time_mix_r_k"), head_size, heads);
        const Tensor bonus = ggml_sum_rows(c, ggml_mul(c, by_head(ggml_mul(c, r, k)), r_k));
        const Tensor own = ggml_reshape_2d(c, ggml_mul(c, by_head(v), bonus), width, count);
        return ggml_mul(c, ggml_add(c, head_norm(remember(result)), own), product("time_mix_g2", gate, width));
    }

    Tensor feed_forward(Input x) {
        const Tensor hidden = ggml_sqr(c, ggml_relu(c, product("channel_mix_key", lerp(x, "channel_mix_lerp_k"))));
        if (shape.version == Version::k7a)
            return product("channel_mix_value", ggml_mul(c, deep_embedding(x.now, hidden->ne[0]), hidden), width);
        const Tensor gate = ggml_sigmoid(c, product("channel_mix_receptance", lerp(x, "channel_mix_lerp_r"), width));
        return ggml_mul(c, gate, product("channel_mix_value", hidden, width));
    }

    // A scale for each hidden unit, by way of the token's own matrix.
    Tensor deep_embedding(Tensor x, int64_t hidden) {
        const Tensor table = weights.table(named("channel_mix_embd"), kDeepRank * kDeepRank, shape.vocabulary);
        const Tensor own = ggml_reshape_3d(c, ggml_get_rows(c, table, graph.tokens), kDeepRank, kDeepRank, count);
        const Tensor down = ggml_mul_mat(c, weights.floats(in_layer(layer, "channel_mix_s1"), width, kDeepRank), x);
        const Tensor turned = ggml_mul_mat(c, own, ggml_reshape_3d(c, down, kDeepRank, 1, count));
        const Tensor up = ggml_mul_mat(c, weights.floats(in_layer(layer, "channel_mix_s2"), kDeepRank, hidden),
                                       ggml_reshape_2d(c, turned, kDeepRank, count));
        return ggml_add(c, up, weights.floats(in_layer(layer, "channel_mix_s0"), hidden));
    }

    std::string named(const std::string& name) { return in_layer(layer, name + ".weight"); }
    Tensor vector(const std::string& name) { return weights.floats(named(name), width); }
    Tensor by_head(Tensor x) { return ggml_reshape_3d(c, x, head_size, heads, count); }
    Tensor lerp(Input x, const std::string& name) { return ggml_add(c, ggml_mul(c, x.step, vector(name)), x.now); }

    Tensor rows(Tensor x, int64_t first, int64_t length) {
        return ggml_view_2d(c, x, width, length, x->nb[1], first * x->nb[1]);
    }

    // With no `outputs`, the matrix may have any number of rows.
    Tensor product(const std::string& name, Tensor x, int64_t outputs = 0) {
        return ggml_mul_mat(
            c, weights.matrix(named(name), x->ne[0], outputs ? outputs : weights.length(named(name), 1)), x);
    }

    Tensor projection(Input x, const std::string& name) {
        return product("time_mix_" + name, lerp(x, "time_mix_lerp_" + name.substr(0, 1)), width);
    }

    Tensor affine(Tensor x, const std::string& name) {
        return ggml_add(c, ggml_mul(c, x, weights.floats(name + ".weight", width)),
                        weights.floats(name + ".bias", width));
    }

    Tensor norm(Tensor x, const std::string& name) { return affine(ggml_norm(c, x, kEpsilon), name); }

    Tensor head_norm(Tensor x) {
        const Tensor normed = ggml_norm(c, by_head(x), kHeadEpsilon);
        return affine(ggml_reshape_2d(c, normed, width, count), in_layer(layer, "time_mix_ln"));
    }

    Tensor part(Tensor state, int64_t first, int64_t length) {
        return rows(state, layer * (shape.memory_rows() + 2) + first, length);
    }

    void store(Tensor x, int64_t first) {
        ggml_build_forward_expand(graph.nodes, ggml_cpy(c, x, part(after, first, x->ne[1])));
    }

    Input shifted(Tensor x, int64_t row) {
        store(rows(x, count - 1, 1), row);
        const Tensor last = part(before, row, 1);
        return {x, ggml_sub(c, count == 1 ? last : ggml_concat(c, last, rows(x, 0, count - 1), 1), x)};
    }

    Tensor memory() { return ggml_reshape_1d(c, part(before, 1, shape.memory_rows()), shape.memory_rows() * width); }

    // Stores the memory that ends a recurrence's result, and returns the tokens' rows.
    Tensor remember(Tensor result) {
        store(rows(result, count, shape.memory_rows()), 1);
        return rows(result, 0, count);
    }
};

void require(int64_t value, int64_t most, const std::string& what) {
    if (value < 1 || value > most)
        throw std::runtime_error(what + " is " + std::to_string(value) + ", and must be from 1 to " +
                                 std::to_string(most));
}

}  // namespace

Shape::Shape(const Weights& weights, Version version)
    : version(version),
      vocabulary(weights.length("token_embd.weight", 1)),
      width(weights.length("token_embd.weight", 0)) {
    while (weights.has(in_layer(layers, "attn_norm.weight"))) ++layers;
    require(layers, kMostLayers, "the number of layers");
    require(width, kMostWidth, "the width");
    require(vocabulary, kMostTokens, "the number of tokens");
    if (version == Version::k4) return;
    head_size = weights.length(version == Version::k5 ? "blk.0.time_mix_first.weight" : "blk.0.time_mix_r_k", 0);
    const std::string size = "the head size " + std::to_string(head_size);
    if (width % head_size) throw std::runtime_error(size + " does not divide the width " + std::to_string(width));
    if (version == Version::k7a && head_size % kHeadStep)
        throw std::runtime_error(size + " is not a multiple of " + std::to_string(kHeadStep));
}

Graph::Graph(const Shape& shape, Weights& weights, Tensor before, Tensor after, int count, int rows)
    : context(new_context(shape.most_nodes(), ggml_graph_overhead_custom(shape.most_nodes(), false))),
      nodes(ggml_new_graph_custom(context.get(), shape.most_nodes(), false)),
      tokens(ggml_new_tensor_1d(context.get(), GGML_TYPE_I32, count)),
      count(count),
      rows(rows) {
    ggml_set_input(tokens);
    Builder{shape, weights, *this, before, after}.build();
}

}  // namespace addon::rwkv

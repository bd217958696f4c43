// Element-wise work: norms, and the stages between a result and its place in memory.
#pragma once

#include "vectors.hpp"

namespace kernels {
namespace {

KERNELS_INLINE size_t row_at(const Places& places, int index) {
    return places.listed ? places.listed[index] : places.first + index;
}

// Applies the output's stages to values[row][vector], a patch of it that starts at `column`.
KERNELS_INLINE void apply_stages(const Output& output, const Places places, int rows, int column, int vectors,
                                 Floats* values) {
    for (int index = 0; index < output.stage_count; ++index) {
        const Stage stage = output.stages[index];
        const auto unary = [&](auto change) KERNELS_LAMBDA {
            for (int i = 0; i < rows * vectors; ++i) values[i] = change(values[i]);
        };
        const auto binary = [&](auto combine) KERNELS_LAMBDA {
            const float* start = stage.operand + places.expert * stage.expert_stride;
            const auto each = [&](auto read) KERNELS_LAMBDA {
                for (int row = 0; row < rows; ++row) {
                    const float* operand = start + row_at(places, row) * stage.stride;
                    Floats* own = values + row * vectors;
                    for (int i = 0; i < vectors; ++i) own[i] = combine(own[i], read(operand, i));
                }
            };
            if (stage.is_scalar) return each([](const float* operand, int) { return splat(*operand); });
            each([column](const float* operand, int i) { return load<Floats>(operand + column + i * kLanes); });
        };
        const auto clamped_gate = [&](Floats x, Floats y) KERNELS_LAMBDA {
            const Floats limit = splat(stage.b), gate = -larger(-limit, -y);
            return (larger(-limit, -larger(-limit, -x)) + 1) * gate / (1 + exp_of_negated(gate * stage.a));
        };
        switch (stage.kind) {
            case Stage::kAdd: binary([](Floats x, Floats y) { return x + y; }); break;
            case Stage::kMultiply: binary([](Floats x, Floats y) { return x * y; }); break;
            case Stage::kGeluGate: binary([](Floats x, Floats y) { return x * gelu(y); }); break;
            case Stage::kSiluGate: binary([](Floats x, Floats y) { return x * silu(y); }); break;
            case Stage::kClampedGate: binary(clamped_gate); break;
            case Stage::kGelu: unary([](Floats x) { return gelu(x); }); break;
            case Stage::kSilu: unary([](Floats x) { return silu(x); }); break;
            case Stage::kSigmoid: unary([](Floats x) { return 1 / (1 + exp_of_negated(x)); }); break;
            case Stage::kSoftplus: unary([](Floats x) { return softplus(x); }); break;
            case Stage::kTanh: unary([](Floats x) { return tanh(x); }); break;
            case Stage::kAffine: unary([&](Floats x) { return fma(x, splat(stage.a), splat(stage.b)); }); break;
        }
    }
}

// A tile touches a line or two in each token's row, which no processor foresees, and it drops a flood of requests.
// So this asks for one of that many `parts` of the tokens.
void prefetch_outputs(const Matrix& matrix, int tile, const Tokens& tokens, const Output& output, int part, int parts) {
    const int first = max(first_row_of(tile, kTileRows, matrix.rows), 0), each = (tokens.count + parts - 1) / parts;
    const auto fetch = [&](const float* rows, size_t stride, auto ask) KERNELS_LAMBDA {
        for (int token = part * each; token < min(tokens.count, (part + 1) * each); ++token) {
            UNROLLED_FOR (int at = 0; at < kTileRows; at += kCacheLine / sizeof(float))
                ask(rows + row_at(tokens.places, token) * stride + first + at);
        }
    };
    fetch(output.data, output.stride, [](const float* line) { __builtin_prefetch(line, 1); });  // to own it too
    for (int index = 0; index < output.stage_count; ++index) {
        const Stage& stage = output.stages[index];
        if (stage.stride && !stage.is_scalar)
            fetch(stage.operand, stage.stride, [](const float* line) { prefetch(line); });
    }
}

// Delivers sums[token][vector], the products of one tile.
void finish_tile(const Matrix& matrix, int tile, const Tokens& tokens, const Output& output, Floats* sums) {
    const int first = first_row_of(tile, kTileRows, matrix.rows), repeated = tile * kTileRows - first;
    apply_stages(output, tokens.places, tokens.count, first, kTileVectors, sums);
    const Places places = tokens.places;  // copies, which no store can change
    const size_t stride = output.stride;
    float* const start = output.data + tile * kTileRows;
    for (int token = 0, count = tokens.count; token < count; ++token) {
        float* to = start + row_at(places, token) * stride;
        const Floats* from = sums + token * kTileVectors;
        if (repeated) {
            std::memcpy(to, reinterpret_cast<const float*>(from) + repeated, (kTileRows - repeated) * sizeof(float));
        } else {
            UNROLLED_FOR (int i = 0; i < kTileVectors; ++i) store(to + i * kLanes, from[i]);
        }
    }
}

void transform(const float* row, int width, InstructionSet::Norm norm, float epsilon, int index, const Output& output,
               float* scratch) {
    Floats* values = reinterpret_cast<Floats*>(scratch);
    const int vectors = width / kLanes;
    const auto mean_of = [&](auto term) {
        Floats even{}, odd{};
        for (int i = 0; i + 1 < vectors; i += 2) even += term(i), odd += term(i + 1);
        return sum_of(vectors % 2 ? even + odd + term(vectors - 1) : even + odd) / float(width);
    };
    const auto given = [&](int i) { return load<Floats>(row + i * kLanes); };
    const float mean = norm == InstructionSet::kStandard ? mean_of(given) : 0;
    const auto squared = [&](int i) { return (given(i) - mean) * (given(i) - mean); };
    const float scale = norm == InstructionSet::kNone ? 1 : 1 / __builtin_sqrtf(mean_of(squared) + epsilon);
    for (int i = 0; i < vectors; ++i) values[i] = (given(i) - mean) * scale;
    apply_stages(output, {index}, 1, 0, vectors, values);
    std::memcpy(output.data + index * output.stride, values, width * sizeof(float));
}

void rotate(const float* row, const float* angles, int width, bool adjacent, float* rotated) {
    for (int i = 0; adjacent && i < width; i += 8)
        store(rotated + i, complex_products(load<EightFloats>(row + i), load<EightFloats>(angles + i)));
    for (int i = 0, j = width / 2; !adjacent && j < width; i += 8, j += 8) {
        const EightFloats x = load<EightFloats>(row + i), y = load<EightFloats>(row + j);
        const EightFloats cosines = load<EightFloats>(angles + i), sines = load<EightFloats>(angles + j);
        store(rotated + i, fma_eight(x, cosines, -(y * sines)));
        store(rotated + j, fma_eight(y, cosines, x * sines));
    }
}

void to_halves(const float* row, int width, uint16_t* halves) {
    for (int i = 0; i < width; i += 8) store_halves(halves + i, load<EightFloats>(row + i));
}

}  // namespace
}  // namespace kernels

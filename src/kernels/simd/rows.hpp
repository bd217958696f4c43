// Element-wise work: norms, and the stages between a result and its place in memory.
#pragma once

#include "vectors.hpp"

namespace kernels {
namespace {

KERNELS_INLINE Floats silu(Floats x) { return x / (1 + exp_of_negated(x)); }

// The tanh approximation, which is ggml's GELU, written with 1 + tanh(y) = 2 / (1 + e^-2y).
KERNELS_INLINE Floats gelu(Floats x) {
    constexpr float kSlope = 2 * 0.7978845608f;
    return x / (1 + exp_of_negated(x * fma(x * x, splat(0.044715f * kSlope), splat(kSlope))));
}

// Applies the output's stages to values[row][vector], a patch of it that starts at `first_row` and `column`.
KERNELS_INLINE void apply_stages(const Output& output, int first_row, int rows, int column, int vectors,
                                 Floats* values) {
    for (int index = 0; index < output.stage_count; ++index) {
        const Stage stage = output.stages[index];
        const auto unary = [&](auto change) {
            for (int i = 0; i < rows * vectors; ++i) values[i] = change(values[i]);
        };
        const auto binary = [&](auto combine) {
            for (int row = 0; row < rows; ++row) {
                const float* operand = stage.operand + (first_row + row) * stage.stride + column;
                Floats* own = values + row * vectors;
                for (int i = 0; i < vectors; ++i) own[i] = combine(own[i], load<Floats>(operand + i * kLanes));
            }
        };
        switch (stage.kind) {
            case Stage::kAdd: binary([](Floats x, Floats y) { return x + y; }); break;
            case Stage::kMultiply: binary([](Floats x, Floats y) { return x * y; }); break;
            case Stage::kGelu: unary([](Floats x) { return gelu(x); }); break;
            case Stage::kSilu: unary([](Floats x) { return silu(x); }); break;
            case Stage::kGeluGate: binary([](Floats x, Floats y) { return x * gelu(y); }); break;
            case Stage::kSiluGate: binary([](Floats x, Floats y) { return x * silu(y); }); break;
        }
    }
}

KERNELS_INLINE float* place_of(const Tokens& tokens, int index, const Output& output) {
    return output.data + (tokens.places ? tokens.places[index] : tokens.first + index) * output.stride;
}

// A tile touches one line in each token's row, which no processor foresees.
KERNELS_INLINE void prefetch_outputs(const Matrix& matrix, int tile, const Tokens& tokens, const Output& output) {
    const int first = first_row_of(tile, kTileRows, matrix.rows);
    for (int token = 0; token < tokens.count; ++token) {
        for (int row = first; row < first + kTileRows; row += kCacheLine / sizeof(float)) {
            __builtin_prefetch(place_of(tokens, token, output) + row, 1, 2);
            for (int index = 0; index < output.stage_count; ++index) {
                const Stage& stage = output.stages[index];
                if (stage.stride) __builtin_prefetch(stage.operand + (tokens.first + token) * stage.stride + row, 0, 2);
            }
        }
    }
}

// Delivers sums[token][vector], the products of one tile.
void finish_tile(const Matrix& matrix, int tile, const Tokens& tokens, const Output& output, Floats* sums) {
    const int first = first_row_of(tile, kTileRows, matrix.rows), repeated = tile * kTileRows - first;
    apply_stages(output, tokens.first, tokens.count, first, kTileVectors, sums);
    for (int token = 0; token < tokens.count; ++token) {
        float* to = place_of(tokens, token, output) + first;
        const Floats* from = sums + token * kTileVectors;
        if (repeated) {
            std::memcpy(to + repeated, reinterpret_cast<const float*>(from) + repeated,
                        (kTileRows - repeated) * sizeof(float));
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
    apply_stages(output, index, 1, 0, vectors, values);
    std::memcpy(output.data + index * output.stride, values, width * sizeof(float));
}

void rotate(const float* row, const float* angles, int width, bool adjacent, float* rotated) {
    for (int i = 0; adjacent && i < width; i += 8) {
        const __m256 pairs = load<__m256>(row + i), both = load<__m256>(angles + i);
        const __m256 by_sines = _mm256_permute_ps(pairs, 0b10110001) * _mm256_movehdup_ps(both);
        store(rotated + i, _mm256_fmaddsub_ps(pairs, _mm256_moveldup_ps(both), by_sines));
    }
    for (int i = 0, j = width / 2; !adjacent && j < width; i += 8, j += 8) {
        const __m256 x = load<__m256>(row + i), y = load<__m256>(row + j);
        const __m256 cosines = load<__m256>(angles + i), sines = load<__m256>(angles + j);
        store(rotated + i, _mm256_fmsub_ps(x, cosines, y * sines));
        store(rotated + j, _mm256_fmadd_ps(y, cosines, x * sines));
    }
}

void to_halves(const float* row, int width, uint16_t* halves) {
    for (int i = 0; i < width; i += 8)
        store(halves + i, _mm256_cvtps_ph(load<__m256>(row + i), _MM_FROUND_TO_NEAREST_INT));
}

}  // namespace
}  // namespace kernels

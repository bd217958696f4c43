// The product of quantized weights and tokens that are rounded to bytes.
//
//     prepared = [group of columns][token] of Rounded
//     sums     = [token][row of the tile]
//
// One group of a tile is decoded into registers, and all the tokens stream past it. Each token meets the same
// operations in the same order, so its result depends on neither its neighbours nor the threads.
#pragma once

#include "packing.hpp"
#include "rows.hpp"

namespace kernels {
namespace {

template <int kColumns>
struct Rounded {
    uint32_t steps[kColumns / 4];  // signed bytes
    float scale;
    float sum;  // of the rounded values; times -offset for weights that have one
};

// Compares bits, so that a NaN wins and reaches the result.
KERNELS_INLINE __m256i larger_magnitude(__m256i largest, __m256 values) {
    return _mm256_max_epi32(largest, __m256i(values) & _mm256_set1_epi32(0x7fffffff));
}

template <class Combine>
KERNELS_INLINE int32_t reduce(__m256i values, Combine combine) {
    __m128i four = combine(_mm256_castsi256_si128(values), _mm256_extracti128_si256(values, 1));
    four = combine(four, _mm_shuffle_epi32(four, 0b01001110));
    return _mm_cvtsi128_si32(combine(four, _mm_shuffle_epi32(four, 0b10110001)));
}

template <int kColumns, int kOffset, bool kLimitsPairs>
KERNELS_INLINE void round_group(const float* from, Rounded<kColumns>& to) {
    constexpr int kVectors = kColumns / 8;
    __m256i largest{}, total{}, whole[4]{};
    KERNELS_UNROLL for (int i = 0; i < kVectors; ++i) {
        const __m256 values = load<__m256>(from + 8 * i);
        largest = larger_magnitude(largest, values);
        if (kLimitsPairs) largest = larger_magnitude(largest, values + _mm256_permute_ps(values, 0b10110001));
    }
    const int32_t bits = reduce(largest, [](__m128i a, __m128i b) { return _mm_max_epi32(a, b); });
    const float extent = load<float>(&bits), factor = 127 / max(extent, 1e-36f);
    KERNELS_UNROLL for (int i = 0; i < kVectors; ++i) {
        whole[i] = _mm256_cvtps_epi32(load<__m256>(from + 8 * i) * factor);
        total = _mm256_add_epi32(total, whole[i]);
    }
    const __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32(whole[0], whole[1]), _mm256_packs_epi32(whole[2], whole[3]));
    const __m256i ordered = _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
    std::memcpy(to.steps, &ordered, sizeof to.steps);
    to.scale = extent * (1.f / 127);
    const float sum = float(reduce(total, [](__m128i a, __m128i b) { return _mm_add_epi32(a, b); }));
    to.sum = sum * (kOffset ? -kOffset : 1) * to.scale;
}

template <int kColumns, int kOffset, bool kLimitsPairs>
void round_tokens(const float* const* rows, int count, int begin, int end, char* prepared) {
    auto* groups = reinterpret_cast<Rounded<kColumns>*>(prepared);
    for (int token = 0; token < count; ++token) {
        for (int group = begin / kColumns; group < end / kColumns; ++group) {
            round_group<kColumns, kOffset, kLimitsPairs>(rows[token] + group * kColumns, groups[size_t(group) * count + token]);
        }
    }
}

// One group of columns, for as many of a tile's vectors as fit in half the registers.
template <class Format>
struct Group {
    static constexpr int kSteps = Format::kGroupColumns / 4, kVectors = min(kRegisters / 2 / kSteps, kTileVectors);
    using Token = Rounded<Format::kGroupColumns>;
    using Sum = ByteSum<Format::kLargest>;

    KERNELS_INLINE Group(const Format* blocks, int group) {
        KERNELS_UNROLL for (int v = 0; v < kVectors; ++v) {
            KERNELS_UNROLL for (int step = 0; step < kSteps; ++step) quants[v][step] = blocks[v].quants(group, step);
            scales[v] = blocks[v].scale(group);
            if constexpr (Format::kHasMinimum) minimums[v] = blocks[v].minimum(group);
        }
    }

    template <int kTokens>
    KERNELS_INLINE void add_to(const Token* tokens, Floats* sums) const {
        Sum dots[kTokens][kVectors];
        KERNELS_UNROLL for (int step = 0; step < kSteps; ++step) {
            KERNELS_UNROLL for (int t = 0; t < kTokens; ++t) {
                const Words four = tokens[t].steps[step] + Words{};
                KERNELS_UNROLL for (int v = 0; v < kVectors; ++v) dots[t][v].add(step, quants[v][step], four);
            }
        }
        KERNELS_UNROLL for (int t = 0; t < kTokens; ++t) {
            const Floats scale = splat(tokens[t].scale), token_sum = splat(tokens[t].sum);
            KERNELS_UNROLL for (int v = 0; v < kVectors; ++v) {
                const Floats dot = to_floats(dots[t][v].total);
                Floats& sum = sums[t * kTileVectors + v];
                if constexpr (Format::kHasMinimum) {
                    sum = fma(dot * scale, scales[v], fma(minimums[v], token_sum, sum));
                } else {
                    sum = fma(fma(dot, scale, token_sum), scales[v], sum);
                }
            }
        }
    }

    Words quants[kVectors][kSteps];
    Floats scales[kVectors], minimums[kVectors];
};

// Adds the products of some packed blocks to the sums. A single token gets a copy of its own, with no loop.
template <class Format, bool kSingle>
void multiply_blocks(const char* packed, int blocks, const typename Group<Format>::Token* tokens, int count, Floats* sums) {
    using Weights = Group<Format>;
    constexpr int kGroups = Format::kColumns / Format::kGroupColumns, kAtOnce = Weights::Sum::kTokensAtOnce;
    constexpr int kGroupBytes = Format::kBytes * kTileRows / kGroups, kAhead = 2048;
    if (kSingle) count = 1;
    for (int block = 0; block < blocks; ++block, packed += Format::kBytes * kTileRows) {
        const Format vectors[kTileVectors] = {{packed, 0}, {packed, 1}};
        for (int group = 0; group < kGroups; ++group, tokens += count) {
            KERNELS_UNROLL for (int at = 0; at < kGroupBytes; at += kCacheLine) {
                __builtin_prefetch(packed + kAhead + kGroups * kGroupBytes + group * kGroupBytes + at);
            }
            KERNELS_UNROLL for (int v = 0; v < kTileVectors; v += Weights::kVectors) {
                const Weights weights(vectors + v, group);
                int t = 0;
                for (; t + kAtOnce <= count; t += kAtOnce) weights.template add_to<kAtOnce>(tokens + t, sums + t * kTileVectors + v);
                for (; t < count; ++t) weights.template add_to<1>(tokens + t, sums + t * kTileVectors + v);
            }
        }
    }
}

template <class Format>
void multiply_quantized(const Matrix& matrix, int first_tile, int end_tile, const Tokens& tokens, const Output& output) {
    constexpr int kGroups = Format::kColumns / Format::kGroupColumns, kRun = 256 / Format::kColumns;
    const auto* rounded = reinterpret_cast<const typename Group<Format>::Token*>(tokens.prepared);
    const auto multiply = tokens.count == 1 ? multiply_blocks<Format, true> : multiply_blocks<Format, false>;
    const int blocks = matrix.columns / Format::kColumns;
    Floats sums[kMostTokens * kTileVectors];
    alignas(kCacheLine) char packed[kRun * Format::kBytes * kTileRows];

    for (int tile = first_tile; tile < end_tile; ++tile) {
        const char* weights = start_of<Format>(matrix, tile);
        prefetch_outputs(matrix, tile, tokens, output);
        for (int i = 0; i < tokens.count * kTileVectors; ++i) sums[i] = Floats{};
        if (matrix.packed) multiply(weights, blocks, rounded, tokens.count, sums);
        for (int block = 0; !matrix.packed && block < blocks; block += kRun) {
            const int run = min(kRun, blocks - block);
            pack_on_the_way<Format>(weights + block * Format::kBytes, row_bytes<Format>(matrix), run, packed);
            multiply(packed, run, rounded + size_t(block) * kGroups * tokens.count, tokens.count, sums);
        }
        finish_tile(matrix, tile, tokens, output, sums);
    }
}

template <class Format>
constexpr Product quantized_product(int fewest_tokens) {
    using Weights = Group<Format>;
    return {Format::kType,
            fewest_tokens,
            sizeof(typename Weights::Token) * kColumnStep / Format::kGroupColumns,
            round_tokens<Format::kGroupColumns, Format::kOffset, Weights::Sum::kLimitsPairs>,
            multiply_quantized<Format>,
            pack<Format>,
            unpack<Format>};
}

}  // namespace
}  // namespace kernels

// The product of quantized weights and tokens that are rounded to bytes.
//
//     prepared = [group of columns][token] of Rounded, then [token] of Remainder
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

// One huge value leaves few bits for the rest of its group. So where one group of a token towers over the others,
// what its rounding lost is rounded and multiplied too.
template <int kColumns>
struct Remainder {
    Rounded<kColumns> rounded;
    int group;  // -1 for none
};

template <int kColumns>
KERNELS_INLINE Remainder<kColumns>* remainders(const char* prepared, int columns, size_t count) {
    const char* end = prepared + columns / kColumns * count * sizeof(Rounded<kColumns>);
    return reinterpret_cast<Remainder<kColumns>*>(const_cast<char*>(end));
}

template <int kColumns, int kOffset, bool kLimitsPairs, bool kTransposed>
KERNELS_INLINE float round_group(const float* from, Rounded<kColumns>& to) {
    constexpr int kVectors = kColumns / 8;
    EightInts largest{}, total{}, whole[4]{};
    UNROLLED_FOR (int i = 0; i < kVectors; ++i) {
        const EightFloats values = load<EightFloats>(from + 8 * i);
        largest = larger_magnitude(largest, values);
        if (kLimitsPairs) largest = larger_magnitude(largest, values + swapped(values));
    }
    const int32_t bits = reduce(largest, [](auto a, auto b) { return max(a, b); });
    const float extent = load<float>(&bits), factor = 127 / max(extent, 1e-36f);
    UNROLLED_FOR (int i = 0; i < kVectors; ++i) {
        whole[i] = round_to_ints(load<EightFloats>(from + 8 * i) * factor);
        total = wrapping_sum(total, whole[i]);
    }
    const EightInts bytes = to_bytes<kTransposed>(whole);
    std::memcpy(to.steps, &bytes, sizeof to.steps);
    to.scale = extent * (1.f / 127);
    const float sum = float(reduce(total, [](auto a, auto b) { return wrapping_sum(a, b); }));
    to.sum = sum * (kOffset ? -kOffset : 1) * to.scale;
    return to.scale;
}

template <int kColumns, int kOffset, bool kLimitsPairs, bool kTransposed>
void round_token(const float* row, int columns, int token, int count, char* prepared) {
    static_assert(!(kLimitsPairs && kTransposed));
    constexpr auto round = round_group<kColumns, kOffset, kLimitsPairs, kTransposed>;
    constexpr float kOutlier = 3;  // times the mean of the groups' scales
    const int groups = columns / kColumns;
    auto* rounded = reinterpret_cast<Rounded<kColumns>*>(prepared) + token;
    float total = 0, largest = 0;
    for (int group = 0; group < groups; ++group) {
        const float scale = round(row + group * kColumns, rounded[size_t(group) * count]);
        total += scale;
        largest = max(scale, largest);
    }

    Remainder<kColumns>& remainder = remainders<kColumns>(prepared, columns, count)[token];
    remainder.group = -1;
    if (!(largest * float(groups) > kOutlier * total)) return;
    while (rounded[size_t(++remainder.group) * count].scale != largest) continue;
    float lost[kColumns];
    const auto* bytes = reinterpret_cast<const int8_t*>(rounded[size_t(remainder.group) * count].steps);
    for (int at = 0; at < kColumns; ++at) {
        const int8_t byte = bytes[kTransposed ? at / 16 * 16 + at % 4 * 4 + at / 4 % 4 : at];
        lost[at] = __builtin_fmaf(byte, -largest, row[remainder.group * kColumns + at]);
    }
    round(lost, remainder.rounded);
}

template <class Format>
KERNELS_INLINE Floats scaled(Ints dot, const Rounded<Format::kGroupColumns>& token, Floats scale, Floats minimum,
                             Floats sum) {
    if (Format::kHasMinimum) return fma(to_floats(dot) * token.scale, scale, fma(minimum, splat(token.sum), sum));
    return fma(fma(to_floats(dot), splat(token.scale), splat(token.sum)), scale, sum);
}

// One group of a tile's columns, decoded.
template <class Format>
struct Group {
    static constexpr int kSteps = Format::kGroupColumns / 4;
    using Token = Rounded<Format::kGroupColumns>;
    using Sum = ByteSum<Format::kLargest, kSteps>;

    KERNELS_INLINE Group(const Format (&vectors)[kTileVectors], int group) {
        UNROLLED_FOR (int v = 0; v < kTileVectors; ++v) {
            UNROLLED_FOR (int step = 0; step < kSteps; ++step) quants[step][v] = vectors[v].quants(group, step);
            scales[v] = vectors[v].scale(group);
            if constexpr (Format::kHasMinimum) minimums[v] = vectors[v].minimum(group);
        }
    }

    template <int kTokens>
    KERNELS_INLINE void add_to(const Token* tokens, int count, Floats* sums) const {
        for (; count >= kTokens; count -= kTokens, tokens += kTokens, sums += kTokens * kTileVectors) {
            Sum dots[kTokens][kTileVectors];
            UNROLLED_FOR (int step = 0; step < kSteps; ++step) {
                Words weights[kTileVectors];
                UNROLLED_FOR (int v = 0; v < kTileVectors; ++v) settle(weights[v] = quants[step][v]);
                UNROLLED_FOR (int t = 0; t < kTokens; ++t) {
                    const Words four = tokens[t].steps[step] + Words{};
                    UNROLLED_FOR (int v = 0; v < kTileVectors; ++v) dots[t][v].add(step, weights[v], four);
                }
            }
            UNROLLED_FOR (int t = 0; t < kTokens; ++t) {
                const Token token = tokens[t];
                UNROLLED_FOR (int v = 0; v < kTileVectors; ++v) {
                    Floats& sum = sums[t * kTileVectors + v];
                    sum = scaled<Format>(dots[t][v].total, token, scales[v], minimums[v], sum);
                }
            }
        }
        if constexpr (kTokens > 1) add_to<kTokens * 2 / 3>(tokens, count, sums);
    }

    Words quants[kSteps][kTileVectors];
    Floats scales[kTileVectors], minimums[kTileVectors]{};
};

// Calls visit(vectors, group) for each group of some packed blocks. Meanwhile as many bytes are fetched from `ahead`.
template <class Format, bool kUnrolls, class Visit>
KERNELS_INLINE void each_group(const char* packed, int blocks, const char* ahead, const uint16_t* codebook,
                               Visit visit) {
    constexpr int kGroups = Format::kColumns / Format::kGroupColumns, kBlockBytes = Format::kBytes * kTileRows;
    constexpr int kGroupBytes = kBlockBytes / kGroups;
    for (int block = 0; block < blocks; ++block, packed += kBlockBytes, ahead += kBlockBytes) {
        Format vectors[kTileVectors] = {{packed, 0}, {packed, 1}};
        for (Format& vector : vectors) vector.look_up_groups(codebook, 0, kGroups);
        const auto take = [&](int group) KERNELS_LAMBDA {
            UNROLLED_FOR (int at = 0; at < kGroupBytes; at += kCacheLine) prefetch(ahead + group * kGroupBytes + at);
            visit(vectors, group);
        };
        if constexpr (kUnrolls) {
            UNROLLED_FOR (int group = 0; group < kGroups; ++group) take(group);
        } else {
            for (int group = 0; group < kGroups; ++group) take(group);
        }
    }
}

// Adds the products of some packed blocks to the sums.
template <class Format>
void multiply_blocks(const char* packed, int blocks, const char* ahead, const uint16_t* codebook,
                     const typename Group<Format>::Token* tokens, int count, Floats* sums) {
    each_group<Format, false>(packed, blocks, ahead, codebook, [&](const auto& vectors, int group) KERNELS_LAMBDA {
        Group<Format>(vectors, group).template add_to<Group<Format>::Sum::kTokensAtOnce>(tokens, count, sums);
        tokens += count;
    });
}

// For a single token decoding is most of the work. So no weight waits in a register, and shifts are constants.
template <class Format>
void multiply_blocks_alone(const char* packed, int blocks, const char* ahead, const uint16_t* codebook,
                           const typename Group<Format>::Token* token, int, Floats* sums) {
    Floats held[kTileVectors] = {sums[0], sums[1]};
    each_group<Format, true>(packed, blocks, ahead, codebook, [&](const auto& vectors, int group) KERNELS_LAMBDA {
        UNROLLED_FOR (int v = 0; v < kTileVectors; ++v) {
            typename Group<Format>::Sum dot;
            UNROLLED_FOR (int step = 0; step < Group<Format>::kSteps; ++step)
                dot.add(step, vectors[v].quants(group, step), token->steps[step] + Words{});
            Floats minimum{};
            if constexpr (Format::kHasMinimum) minimum = vectors[v].minimum(group);
            settle(held[v] = scaled<Format>(dot.total, *token, vectors[v].scale(group), minimum, held[v]));
        }
        ++token;
    });
    sums[0] = held[0], sums[1] = held[1];
}

template <class Format>
void add_remainders(const Matrix& matrix, int tile, const Tokens& tokens, Floats* sums) {
    constexpr int kGroups = Format::kColumns / Format::kGroupColumns;
    const auto* each = remainders<Format::kGroupColumns>(tokens.prepared, matrix.columns, tokens.count);
    alignas(kCacheLine) char own[Format::kBytes * kTileRows];
    for (int token = 0; token < tokens.count; ++token) {
        const int group = each[token].group;
        if (group < 0) continue;
        const size_t at = size_t(group / kGroups) * Format::kBytes;
        if (!matrix.packed) pack_block<Format>(start_of<Format>(matrix, tile) + at, row_bytes<Format>(matrix), own);
        const char* packed = matrix.packed ? start_of<Format>(matrix, tile) + at * kTileRows : own;
        Format vectors[kTileVectors] = {{packed, 0}, {packed, 1}};
        for (Format& vector : vectors) vector.look_up_groups(matrix.codebook, group % kGroups, group % kGroups + 1);
        Group<Format>(vectors, group % kGroups)
            .template add_to<1>(&each[token].rounded, 1, sums + token * kTileVectors);
    }
}

template <class Format>
void multiply_quantized(const Matrix& matrix, int first_tile, int end_tile, const Tokens& tokens,
                        const Output& output) {
    constexpr int kGroups = Format::kColumns / Format::kGroupColumns, kRun = 256 / Format::kColumns;
    const auto* rounded = reinterpret_cast<const typename Group<Format>::Token*>(tokens.prepared);
    const auto multiply = tokens.count == 1 ? multiply_blocks_alone<Format> : multiply_blocks<Format>;
    const int blocks = matrix.columns / Format::kColumns, run = matrix.packed && tokens.count <= 8 ? blocks : kRun;
    const int runs = (blocks + run - 1) / run;
    Floats sums[kMostTokens * kTileVectors];
    alignas(kCacheLine) char own[kRun * Format::kBytes * kTileRows];

    for (int tile = first_tile; tile < end_tile; ++tile) {
        const char* weights = start_of<Format>(matrix, tile);
        for (int i = 0; i < tokens.count * kTileVectors; ++i) sums[i] = Floats{};
        for (int part = 0, block = 0; part < runs; ++part, block += run) {
            const int count = min(run, blocks - block);
            const char* packed = matrix.packed ? weights + size_t(block) * Format::kBytes * kTileRows : own;
            if (!matrix.packed)
                pack_on_the_way<Format>(weights + block * Format::kBytes, row_bytes<Format>(matrix), count, own,
                                        part_of_next_tile<Format>(matrix, tile, block));
            prefetch_outputs(matrix, tile, tokens, output, part, runs);
            multiply(packed, count,
                     matrix.packed ? packed + (16 << 10) : part_of_next_tile<Format>(matrix, tile, block),
                     matrix.codebook, rounded + size_t(block) * kGroups * tokens.count, tokens.count, sums);
        }
        add_remainders<Format>(matrix, tile, tokens, sums);
        finish_tile(matrix, tile, tokens, output, sums);
    }
}

template <class Format>
constexpr Product quantized_product() {
    constexpr int kColumns = Format::kGroupColumns;
    const auto bytes = [](int columns) {
        return columns / kColumns * sizeof(Rounded<kColumns>) + sizeof(Remainder<kColumns>);
    };
    const auto prepare = round_token<kColumns, Format::kOffset, Group<Format>::Sum::kLimitsPairs, Format::kTransposed>;
    return {Format::kType, 1, bytes, prepare, multiply_quantized<Format>, pack<Format>, unpack<Format>};
}

}  // namespace
}  // namespace kernels

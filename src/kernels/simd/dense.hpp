// Products of a panel and scalars: in single precision for F16, BF16 and F32 weights, and in 16 bits for attention.
//
//     panel    = [column][row of the tile]
//     prepared = [run of kPreparedRun columns][token][column]
//     sums     = [token][row of the tile]
#pragma once

#include "packing.hpp"
#include "rows.hpp"

namespace kernels {
namespace {

constexpr int kPreparedRun = 128;  // so that a panel stays in the first-level cache
constexpr int kDenseTokens = kRegisters * 3 / 4 / kTileVectors;

// Whatever multiplies a panel: a matrix of floats, or of pairs of shorts, with any strides.
template <class Scalar>
struct Scalars {
    const Scalar* data;
    size_t token_stride, column_stride;
};

KERNELS_INLINE void add_product(Floats& sum, Floats panel, float scalar) { sum = fma(panel, splat(scalar), sum); }
KERNELS_INLINE void add_product(Ints& sum, Words panel, uint32_t pair) {
    settle(sum = add_short_products(panel, pair + Words{}, sum));
}

// Each sum starts as begin(token, vector), and goes to end(token, vector, sum).
// kStreams says that the scalars are not in the nearest cache, and that each token's follow the last one's.
template <bool kStreams = false, int kTokens = kDenseTokens, class Vector, class Scalar, class Begin, class End>
KERNELS_INLINE void multiply_panel(const Vector* panel, int columns, Scalars<Scalar> scalars, int tokens, Begin begin,
                                   End end, int first = 0) {
    for (; first + kTokens <= tokens; first += kTokens) {
        const Scalar* own = scalars.data + first * scalars.token_stride;
        decltype(begin(0, 0)) sums[kTokens][kTileVectors];
        UNROLLED_FOR (int t = 0; t < kTokens; ++t) {
            UNROLLED_FOR (int v = 0; v < kTileVectors; ++v) sums[t][v] = begin(first + t, v);
        }
        PAIRED_FOR (int column = 0; column < columns; ++column) {
            if (kStreams) __builtin_prefetch(own + kTokens * (columns + column));  // the next tokens' share
            UNROLLED_FOR (int t = 0; t < kTokens; ++t) {
                const Scalar scalar = own[t * scalars.token_stride + column * scalars.column_stride];
                UNROLLED_FOR (int v = 0; v < kTileVectors; ++v)
                    add_product(sums[t][v], panel[column * kTileVectors + v], scalar);
            }
        }
        UNROLLED_FOR (int t = 0; t < kTokens; ++t) {
            UNROLLED_FOR (int v = 0; v < kTileVectors; ++v) end(first + t, v, sums[t][v]);
        }
    }
    if constexpr (kTokens > 1)
        multiply_panel<kStreams, kTokens * 2 / 3>(panel, columns, scalars, tokens, begin, end, first);
}

void copy_token(const float* row, int columns, int token, int count, char* prepared) {
    for (int first = 0; first < columns; first += kPreparedRun) {
        const size_t run = min(kPreparedRun, columns - first);
        std::memcpy(prepared + (size_t(first) * count + token * run) * sizeof(float), row + first, run * sizeof(float));
    }
}

template <class Format>
void multiply_dense(const Matrix& matrix, int first_tile, int end_tile, const Tokens& tokens, const Output& output) {
    constexpr int kBlockBytes = Format::kBytes * kTileRows;
    const float* prepared = reinterpret_cast<const float*>(tokens.prepared);
    Floats sums[kMostTokens * kTileVectors], panel[kPreparedRun * kTileVectors];
    alignas(kCacheLine) char packed[kPreparedRun / Format::kColumns * kBlockBytes];

    for (int tile = first_tile; tile < end_tile; ++tile) {
        for (int column = 0; column < matrix.columns; column += kPreparedRun) {
            const int run = min(kPreparedRun, matrix.columns - column), blocks = run / Format::kColumns;
            const char* weights = start_of<Format>(matrix, tile) + column / Format::kColumns * Format::kBytes;
            prefetch_outputs(matrix, tile, tokens, output, column / kPreparedRun, matrix.columns / kPreparedRun + 1);
            const char* ahead = part_of_next_tile<Format>(matrix, tile, column / Format::kColumns);
            pack_on_the_way<Format>(weights, row_bytes<Format>(matrix), blocks, packed, ahead);
            for (int block = 0; block < blocks; ++block) {
                for (int v = 0; v < kTileVectors; ++v) {
                    const Format words(packed + block * kBlockBytes, v);
                    Floats* columns = panel + block * Format::kColumns * kTileVectors + v;
                    UNROLLED_FOR (int i = 0; i < Format::kColumns; ++i) columns[i * kTileVectors] = words.column(i);
                }
            }
            multiply_panel<true>(
                panel, run, Scalars<float>{prepared + size_t(column) * tokens.count, size_t(run), 1}, tokens.count,
                [&](int token, int v) KERNELS_LAMBDA { return column ? sums[token * kTileVectors + v] : Floats{}; },
                [&](int token, int v, Floats sum) KERNELS_LAMBDA { sums[token * kTileVectors + v] = sum; });
        }
        finish_tile(matrix, tile, tokens, output, sums);
    }
}

template <class Format>
constexpr Product dense_product(int fewest_tokens) {
    const auto bytes = [](int columns) { return columns * sizeof(float); };
    return {Format::kType, fewest_tokens, bytes, copy_token, multiply_dense<Format>, nullptr, nullptr};
}

}  // namespace
}  // namespace kernels

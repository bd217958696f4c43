// Products in single precision: for F16, BF16 and F32 weights, and inside attention.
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

// Whatever multiplies a panel: a matrix of scalars with any strides.
struct Scalars {
    const float* data;
    size_t token_stride, column_stride;
};

template <bool kStreams, int kTokens>
KERNELS_INLINE void add_panel(const Floats* panel, int columns, Scalars scalars, Floats* sums, bool fresh) {
    Floats held[kTokens][kTileVectors];
    UNROLLED_FOR (int t = 0; t < kTokens; ++t) {
        UNROLLED_FOR (int v = 0; v < kTileVectors; ++v) held[t][v] = fresh ? Floats{} : sums[t * kTileVectors + v];
    }
    PAIRED_FOR (int column = 0; column < columns; ++column, panel += kTileVectors) {
        if (kStreams) __builtin_prefetch(scalars.data + kTokens * (columns + column));  // the next tokens' share
        UNROLLED_FOR (int t = 0; t < kTokens; ++t) {
            const Floats scalar = splat(scalars.data[t * scalars.token_stride + column * scalars.column_stride]);
            UNROLLED_FOR (int v = 0; v < kTileVectors; ++v) held[t][v] = fma(panel[v], scalar, held[t][v]);
        }
    }
    UNROLLED_FOR (int t = 0; t < kTokens; ++t) {
        UNROLLED_FOR (int v = 0; v < kTileVectors; ++v) sums[t * kTileVectors + v] = held[t][v];
    }
}

// Adds panel times scalars to the sums, or with `fresh` replaces them.
// kStreams says that the scalars are not in the nearest cache, and that each token's follow the last one's.
template <bool kStreams = false, int kTokens = kDenseTokens>
KERNELS_INLINE void multiply_panel(const Floats* panel, int columns, Scalars scalars, int tokens, Floats* sums,
                                   bool fresh) {
    for (; tokens >= kTokens; tokens -= kTokens) {
        add_panel<kStreams, kTokens>(panel, columns, scalars, sums, fresh);
        scalars.data += kTokens * scalars.token_stride;
        sums += kTokens * kTileVectors;
    }
    if constexpr (kTokens > 1) multiply_panel<kStreams, kTokens * 2 / 3>(panel, columns, scalars, tokens, sums, fresh);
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
        prefetch_outputs(matrix, tile, tokens, output);
        for (int column = 0; column < matrix.columns; column += kPreparedRun) {
            const int run = min(kPreparedRun, matrix.columns - column), blocks = run / Format::kColumns;
            const char* weights = start_of<Format>(matrix, tile) + column / Format::kColumns * Format::kBytes;
            pack_on_the_way<Format>(weights, row_bytes<Format>(matrix), blocks, packed);
            for (int block = 0; block < blocks; ++block) {
                for (int v = 0; v < kTileVectors; ++v) {
                    const Format words(packed + block * kBlockBytes, v);
                    Floats* columns = panel + block * Format::kColumns * kTileVectors + v;
                    UNROLLED_FOR (int i = 0; i < Format::kColumns; ++i) columns[i * kTileVectors] = words.column(i);
                }
            }
            multiply_panel<true>(panel, run, {prepared + size_t(column) * tokens.count, size_t(run), 1}, tokens.count,
                                 sums, column == 0);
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

// Rearranges weights so that each lane of a vector belongs to another row, and no sum ever crosses lanes.
//
//     matrix = [tile of kTileRows rows][block along the row]
//     block  = [word of the file's block][row] of 32 bits, then [row] of scales if it has one
//
// Every bit of the file is kept, and nothing is added.
#pragma once

#include "formats.hpp"

namespace kernels {
namespace {

template <class Format>
constexpr size_t row_bytes(const Matrix& matrix) {
    return size_t(matrix.columns / Format::kColumns) * Format::kBytes;
}

// The first byte of a tile, whether the matrix is packed or not.
template <class Format>
const char* start_of(const Matrix& matrix, int tile) {
    const int row = matrix.packed ? tile * kTileRows : first_row_of(tile, kTileRows, matrix.rows);
    return matrix.data + row * ptrdiff_t(row_bytes<Format>(matrix));
}

template <class Format>
KERNELS_INLINE void pack_block(const char* source, size_t stride, char* packed, const char* ahead = nullptr) {
    for (int row = 0; row < kTileRows; row += kLanes) {
        UNROLLED_FOR (int next = 0; next < Format::kWords; next += 4) {
            const int first = min(next, Format::kWords - 4);
            Words words[4];
            UNROLLED_FOR (int at = 0; ahead && at < int(sizeof words); at += kCacheLine)
                prefetch(ahead + row * Format::kBytes + next * sizeof(Words) + at);
            load_transposed(source + row * stride + Format::kFirstWord + 4 * first, stride, words);
            UNROLLED_FOR (int i = next - first; i < 4; ++i) {
                store(packed + 4 * ((first + i) * kTileRows + row), Format::recode(first + i, words[i]));
            }
        }
    }
    if constexpr (constexpr int kSize = Format::kScaleBytes; kSize > 0) {
        char* scales = packed + 4 * Format::kWords * kTileRows;
        UNROLLED_FOR (int row = 0; row < kTileRows; ++row) {
            std::memcpy(scales + kSize * row, source + row * stride + Format::kScaleAt, kSize);
        }
    }
}

// No processor sees a pattern in a tile's many rows. So while one tile is read by columns, the next is fetched in
// the order of memory.
template <class Format>
const char* part_of_next_tile(const Matrix& matrix, int tile, int block) {
    return start_of<Format>(matrix, tile) + kTileRows * (row_bytes<Format>(matrix) + size_t(block) * Format::kBytes);
}

// Packs the blocks of a few columns just before their use.
template <class Format>
void pack_on_the_way(const char* source, size_t stride, int blocks, char* packed, const char* ahead) {
    for (int block = 0; block < blocks; ++block) {
        pack_block<Format>(source + block * Format::kBytes, stride, packed + block * Format::kBytes * kTileRows,
                           ahead + block * Format::kBytes * kTileRows);
    }
}

template <class Format>
void pack(const Matrix& source, int tile, char* packed) {
    const size_t stride = row_bytes<Format>(source);
    for (size_t at = 0; at < stride; at += Format::kBytes) {
        pack_block<Format>(start_of<Format>(source, tile) + at, stride, packed + (tile * stride + at) * kTileRows);
    }
}

template <class Format>
void unpack(const Matrix& packed, int row, char* source) {
    const int tile = row / kTileRows, lane = row - first_row_of(tile, kTileRows, packed.rows);
    for (size_t at = 0; at < row_bytes<Format>(packed); at += Format::kBytes) {
        const char* block = start_of<Format>(packed, tile) + at * kTileRows;
        for (int i = 0; i < Format::kWords; ++i) {
            const uint32_t word = load<uint32_t>(block + 4 * (i * kTileRows + lane));
            store(source + at + Format::kFirstWord + 4 * i, Format::recode(i, word));
        }
        const char* scale = block + 4 * Format::kWords * kTileRows + Format::kScaleBytes * lane;
        std::memcpy(source + at + Format::kScaleAt, scale, Format::kScaleBytes);
    }
}

}  // namespace
}  // namespace kernels

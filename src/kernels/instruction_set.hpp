// What each instruction set provides: plain functions over plain memory, which know nothing of ggml or threads.
// simd/instruction_set.cpp is compiled once for each set, and fills in one of these tables.
#pragma once

#include <cstddef>
#include <cstdint>

namespace kernels {

// One element-wise operation on a result that is still in the cache.
struct Stage {
    enum Kind { kAdd, kMultiply, kGelu, kSilu, kGeluGate, kSiluGate } kind;  // a gate multiplies by f(operand)
    const float* operand;
    size_t stride;  // floats between the operand's rows; 0 if all share one
};

// Where results go, and what happens to them on the way.
struct Output {
    static constexpr int kMostStages = 3;
    float* data;
    size_t stride;
    int stage_count;
    Stage stages[kMostStages];
};

struct Matrix {
    const char* data;
    int rows, columns;
    bool packed;  // in tiles, as simd/packing.hpp lays them out; otherwise as in the file
};

// Tokens that one matrix multiplies together.
struct Tokens {
    const char* prepared;
    int count;
    int first;          // they go to consecutive output rows from this one,
    const int* places;  // or to these rows, in which case the output has no stages
};

constexpr int kMostTokens = 128;  // in one `Tokens`
constexpr int kColumnStep = 32;   // a matrix has a multiple of this many columns

// The product for one type of weights.
struct Product {
    int type;                               // ggml's number for it
    int fewest_tokens;                      // below this, llama.cpp is faster on a matrix that is not packed
    size_t (*prepared_bytes)(int columns);  // for each token
    // Converts one of `count` tokens. Types with the same function can share its result.
    void (*prepare)(const float* row, int columns, int token, int count, char* prepared);
    void (*multiply)(const Matrix& matrix, int first_tile, int end_tile, const Tokens& tokens, const Output& output);
    // Both are null for a type that gains nothing from being packed ahead of time.
    void (*pack)(const Matrix& source, int tile, char* packed);
    void (*unpack)(const Matrix& packed, int row, char* source);
};

// Some tokens that attend to much the same cells, for some key heads. A row is one query head of one token,
// numbered token * group + head.
struct Attention {
    static constexpr int kMostRows = 96, kMostHeads = 8, kLargestHead = 256, kHeadStep = 16;

    struct Cache {
        const char* data;  // of the first head
        size_t cell_stride, head_stride;
        int size;  // of a head
    };
    Cache keys, values;
    bool quantized;  // Q8_0, or else F16
    const char* queries;
    size_t token_stride, head_stride;
    int tokens, group, heads;
    bool row_by_row;      // or else rows lie side by side in a vector, and there is one head
    float scale, cap;     // a score is cap * tanh(scale * q.k / cap); a cap of 0 is none
    const float* slopes;  // multiplies the bias, for each query head

    const int32_t* cells;
    int cell_count;
    int open_count;     // every row sees this many leading cells, with no bias
    const float* bias;  // [cell - open_count][row], -inf where hidden
    int bias_stride;    // a multiple of `tile_rows`

    // [head][row] of: the weighted values, then the highest score, then the sum of the weights
    float* results;
    float* scratch;
    static constexpr size_t kScratchFloats = (2 * kMostRows + 128) * kLargestHead;
};

struct InstructionSet {
    const char* name;
    int tile_rows;
    const Product* products;
    int product_count;

    // Row by row; `width` is a multiple of kRowStep and `scratch` has room for one row.
    static constexpr int kRowStep = 16;
    enum Norm { kNone, kRootMeanSquare, kStandard };
    void (*transform)(const float* row, int width, Norm norm, float epsilon, int index, const Output& output,
                      float* scratch);
    // Turns pairs of values, which are `adjacent` or else half the width apart. `angles` has a cosine where
    // the row has the first of a pair, and a sine for the second.
    void (*rotate)(const float* row, const float* angles, int width, bool adjacent, float* rotated);
    void (*to_halves)(const float* row, int width, uint16_t* halves);

    // With at most this many rows, `attend` takes up to kMostHeads heads at once; with more, one.
    int few_rows;
    void (*attend)(const Attention& attention);
};

// The first row of a tile. The last tile of a ragged matrix overlaps its neighbour, so all are full.
static inline int first_row_of(int tile, int tile_rows, int rows) {
    return (tile + 1) * tile_rows <= rows ? tile * tile_rows : rows - tile_rows;
}

}  // namespace kernels

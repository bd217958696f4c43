// What each instruction set provides: plain functions over plain memory, which know nothing of ggml or threads.
// simd/instruction_set.cpp is compiled once for each set, and fills in one of these tables.
#pragma once

#include <cstddef>
#include <cstdint>

namespace kernels {

// One element-wise operation on a result that is still in the cache.
struct Stage {
    enum Kind {
        kAdd,
        kMultiply,
        kGeluGate,  // a gate multiplies by a function of the operand
        kSiluGate,
        kClampedGate,  // gpt-oss's, with the slope `a` and the limit `b`
        kGelu,
        kSilu,
        kSigmoid,
        kSoftplus,
        kTanh,
        kAffine  // a * x + b
    } kind;
    const float* operand = nullptr;
    size_t stride = 0;         // floats between the operand's rows; 0 if all share one
    size_t expert_stride = 0;  // or between those of the experts
    bool is_scalar = false;    // a row of the operand is one value
    float a = 0, b = 0;
};

// Where results go, and what happens to them on the way.
struct Output {
    static constexpr int kMostStages = 12;
    float* data;
    size_t stride;
    int stage_count = 0;
    Stage stages[kMostStages]{};
};

// Some rows of an output: consecutive ones from `first`, or those that are `listed` for an expert.
struct Places {
    int first;
    const int* listed = nullptr;
    int expert = 0;
};

struct Matrix {
    const char* data;
    int rows, columns;
    bool packed;  // in tiles, as simd/packing.hpp lays them out; otherwise as in the file
    const uint16_t* codebook = nullptr;  // as simd/codebooks.hpp reads it
};

// Tokens that one matrix multiplies together.
struct Tokens {
    const char* prepared;
    int count;
    Places places;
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
    static constexpr int kMostRows = 192, kMostHeads = 8, kLargestHead = 576, kHeadStep = 16;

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

    // [head][row] of: the weighted values, then the highest score, then the sum of the weights.
    // Unless `row_by_row`, there is room for whole tiles of rows.
    float* results;
    float* scratch;
    static constexpr size_t kScratchFloats = (2 * kMostRows + 128) * kLargestHead;
};

// A part of one sequence's state. It may be updated in place.
struct State {
    const float* before;
    float* latest;
    size_t stride;  // between the copies that keep it as it was one, two or more tokens from the end
    int copies;     // with the latest

    __attribute__((always_inline)) float* after(int tokens_left) const {
        return tokens_left < copies ? latest + tokens_left * stride : nullptr;
    }
};

// Some channels of one sequence, each with weights of its own. The state is [channel][earlier token].
struct Convolution {
    static constexpr int kMostChannels = 256;
    int taps, channels, tokens;  // 3 or 4 taps
    const float *weights, *inputs;
    size_t input_stride;
    State state;
    int first_row, first_channel;  // of the output
};

// One tile of a head's values, for one sequence. The state is [value's dimension][key's dimension].
struct Recurrence {
    static constexpr int kLargestSize = 256;
    struct Series {
        const float* data;
        size_t stride;  // between tokens
        __attribute__((always_inline)) const float* at(int token) const { return data + token * stride; }
    };
    // Gated DeltaNet, whose gates are the logarithms of the decays. Or else Mamba-2, in which a strength first
    // passes through softplus, and then multiplies the gate.
    bool corrects, has_gate_for_each_key;
    int size, tokens;  // of a key
    Series queries, keys, values, gates, strengths;
    float scale;
    State state;
    float* outputs;
    size_t output_stride;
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

    // With at most this many rows, `attend` is best row by row, and then takes up to kMostHeads heads at once.
    int few_rows;
    void (*attend)(const Attention& attention);

    void (*convolve)(const Convolution& convolution, const Output& output);
    void (*recur)(const Recurrence& recurrence);
    void (*pause)();  // for a thread that spins
};

// The first row of a tile. The last tile of a ragged matrix overlaps its neighbour, so all are full.
// In a matrix that is thinner than a tile, it is negative.
static inline int first_row_of(int tile, int tile_rows, int rows) {
    return (tile + 1) * tile_rows <= rows ? tile * tile_rows : rows - tile_rows;
}

}  // namespace kernels

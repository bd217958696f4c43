// What is built from the processor's operations: sums of bytes, transposing, and the elementary functions.
#pragma once

#include "x86.hpp"

namespace kernels {
namespace {

KERNELS_INLINE Floats load_bytes(const void* from) { return to_floats(load_signed_bytes(from)); }

// In each lane, a running sum of unsigned bytes up to kLargest times signed bytes from -127 to 127.
#if defined(KERNELS_VNNI)

template <int kLargest, int kSteps>
struct ByteSum {
    static constexpr bool kLimitsPairs = false;
    static constexpr int kTokensAtOnce = kRegisters == 32 ? 6 : 4;  // enough sums to cover the instruction's latency

    KERNELS_INLINE void add(int, Words weights, Words token) { total = add_byte_products(weights, token, total); }
    Ints total{};
};

#else

// Without VNNI, two neighbouring products add in 16 bits, and saturate. Small weights leave room for several such
// sums before they are widened. Full bytes leave room for one, if the token's two bytes add up to at most 128.
template <int kLargest, int kSteps>
struct ByteSum {
    static constexpr int kRoom = 32767 / (2 * kLargest * 127);
    static constexpr int kRun = min(kRoom >= 8 ? 8 : kRoom >= 4 ? 4 : kRoom >= 2 ? 2 : 1, kSteps);
    static constexpr bool kLimitsPairs = kRoom == 0;
    static constexpr int kTokensAtOnce = kRun == 1 || kRun == kSteps ? 4 : 3;

    KERNELS_INLINE void add(int step, Words weights, Words token) {
        const Shorts pairs = pair_products(weights, token);
        narrow = step % kRun ? narrow + pairs : pairs;
        if ((step + 1) % kRun) return settle(narrow);
        const Ints wide = short_products(Words(narrow), Words(Shorts{} + 1));
        total = step < kRun ? wide : total + wide;
        settle(total);
    }
    Shorts narrow{};
    Ints total{};
};

#endif

// Within each 16 bytes, word j of vector i and word i of vector j change places.
KERNELS_INLINE void transpose_quads(Words (&words)[4]) {
    const Words even_low = zip_low(words[0], words[2]), odd_low = zip_low(words[1], words[3]);
    const Words even_high = zip_high(words[0], words[2]), odd_high = zip_high(words[1], words[3]);
    words[0] = zip_low(even_low, odd_low);
    words[1] = zip_high(even_low, odd_low);
    words[2] = zip_low(even_high, odd_high);
    words[3] = zip_high(even_high, odd_high);
}

// Reads four words from each of kLanes rows. Vector j of the result has word j of every row.
KERNELS_INLINE void load_transposed(const void* from, size_t stride, Words (&words)[4]) {
    UNROLLED_FOR (int i = 0; i < 4; ++i) words[i] = load_quads(static_cast<const char*>(from) + i * stride, 4 * stride);
    transpose_quads(words);
}

// From rows[row][column] to a tile[column][vector] whose lanes are the rows, and back.
KERNELS_INLINE void rows_to_tile(const void* rows, size_t stride, int columns, void* tile) {
    for (int v = 0; v < kTileVectors; ++v) {
        for (int at = 0; at < columns; at += 4) {
            Words four[4];
            load_transposed(static_cast<const char*>(rows) + v * kLanes * stride + 4 * at, stride, four);
            UNROLLED_FOR (int i = 0; i < 4; ++i) static_cast<Words*>(tile)[(at + i) * kTileVectors + v] = four[i];
        }
    }
}

KERNELS_INLINE void tile_to_rows(const void* tile, int columns, void* rows, size_t stride) {
    for (int v = 0; v < kTileVectors; ++v) {
        for (int at = 0; at < columns; at += 4) {
            Words four[4];
            UNROLLED_FOR (int i = 0; i < 4; ++i) four[i] = static_cast<const Words*>(tile)[(at + i) * kTileVectors + v];
            transpose_quads(four);
            UNROLLED_FOR (int i = 0; i < 4; ++i)
                store_quads(static_cast<char*>(rows) + (v * kLanes + i) * stride + 4 * at, 4 * stride, four[i]);
        }
    }
}

// A NaN rounds to the lowest integer, so such sums may overflow.
template <class Integers>
KERNELS_INLINE Integers wrapping_sum(Integers a, Integers b) {
    typedef uint32_t Unsigned __attribute__((vector_size(sizeof a)));
    return Integers(Unsigned(a) + Unsigned(b));
}

// Compares bits, so that a NaN wins and reaches the result.
template <class Integers, class Values>
KERNELS_INLINE Integers larger_magnitude(Integers largest, Values values) {
    return max(largest, Integers(values) & 0x7fffffff);
}

// e^x for x up to 88, to a few parts in ten million near 0. It is exactly 0 below -88, and keeps a NaN.
KERNELS_INLINE Floats exp(Floats x) {
    const Floats to_base_two = splat(1.44269504f), bounded = larger(splat(-88), x);
    const Floats rounder = splat(0x1.8p23f + 127);  // leaves a biased exponent in the low bits of a sum
    const Floats shifted = fma(bounded, to_base_two, rounder), rest = fma(bounded, to_base_two, rounder - shifted);
    Floats fit = splat(0.00132647271f);  // of 2^rest, from -1/2 to 1/2
    constexpr float kTerms[] = {0.00967151286f, 0.0555073375f, 0.240222421f, 0.693146978f, 1};
    UNROLLED_FOR (const float term : kTerms) fit = fma(fit, rest, splat(term));
    return fit * Floats(Words(shifted) << 23);
}

// e^-x for any x, where e^88 will do for infinity.
KERNELS_INLINE Floats exp_of_negated(Floats x) { return exp(-larger(splat(-88), x)); }

KERNELS_INLINE Floats silu(Floats x) { return x / (1 + exp_of_negated(x)); }

// The tanh approximation, which is ggml's GELU, written with 1 + tanh(y) = 2 / (1 + e^-2y).
KERNELS_INLINE Floats gelu(Floats x) {
    constexpr float kSlope = 2 * 0.7978845608f;
    return x / (1 + exp_of_negated(x * fma(x * x, splat(0.044715f * kSlope), splat(kSlope))));
}

// The closed form cancels near 0, where the series is exact instead.
KERNELS_INLINE Floats tanh(Floats x) {
    const Floats square = x * x;
    const Floats series =
        x * fma(square, fma(square, fma(square, splat(-17.f / 315), splat(2.f / 15)), splat(-1.f / 3)), splat(1));
    return square < 0.04f ? series : 2 / (1 + exp_of_negated(2 * x)) - 1;
}

// With e = e^-|x|, this is max(x, 0) + log(1 + e), and that logarithm is 2 artanh(e / (2 + e)).
KERNELS_INLINE Floats softplus(Floats x) {
    const Floats e = exp(-larger(-x, x)), ratio = e / (2 + e), square = ratio * ratio;
    Floats series{};
    UNROLLED_FOR (int odd = 13; odd > 0; odd -= 2) series = fma(series, square, splat(2.f / float(odd)));
    return fma(series, ratio, larger(Floats{}, x));
}

}  // namespace
}  // namespace kernels

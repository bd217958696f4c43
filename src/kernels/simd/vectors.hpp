// Vectors, and the few operations in which the instruction sets differ. The rest is GCC's vector syntax.
//
// Everything in this folder has internal linkage and calls no inline library code. Otherwise the linker
// could keep one set's copy of a function, and hand it to a CPU that has only another.
#pragma once

#include <immintrin.h>

#include <cstring>

#include "../instruction_set.hpp"

#define KERNELS_INLINE inline __attribute__((always_inline))
#define UNROLLED_FOR _Pragma("GCC unroll 17") for
#define PAIRED_FOR _Pragma("GCC unroll 2") for

#if defined(KERNELS_AVX512) || defined(KERNELS_AVX512_VNNI)
#define KERNELS_WIDE
#endif

namespace kernels {
namespace {

#if defined(KERNELS_WIDE)
constexpr int kLanes = 16, kRegisters = 32;
#else
constexpr int kLanes = 8, kRegisters = 16;
#endif
constexpr int kTileVectors = 2, kTileRows = kTileVectors * kLanes;
constexpr int kCacheLine = 64;
constexpr float kInfinity = __builtin_inff();

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = uint16_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));  // four unsigned bytes in each lane

template <class T>
KERNELS_INLINE T load(const void* from) {
    struct __attribute__((packed, may_alias)) Anywhere {
        T value;
    };
    return static_cast<const Anywhere*>(from)->value;
}

template <class T>
KERNELS_INLINE void store(void* to, T value) {
    std::memcpy(to, &value, sizeof value);
}

template <class T>
constexpr KERNELS_INLINE T min(T a, T b) {
    return a < b ? a : b;
}
template <class T>
constexpr KERNELS_INLINE T max(T a, T b) {
    return a > b ? a : b;
}

// Makes the compiler have the value ready here. Left alone, it regroups a chain of sums into a tree, whose
// branches then spill out of the registers.
template <class Vector>
KERNELS_INLINE void settle([[maybe_unused]] Vector& value) {
#if defined(__AVX512F__) || !defined(KERNELS_WIDE)  // the tests also build those sets for narrower registers
    asm volatile("" : "+v"(value));
#endif
}

KERNELS_INLINE Floats splat(float value) { return value - Floats{}; }
KERNELS_INLINE Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }

#if defined(KERNELS_WIDE)

KERNELS_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
KERNELS_INLINE Floats larger(Floats a, Floats b) { return _mm512_max_ps(a, b); }
KERNELS_INLINE Floats load_halves(const void* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }
KERNELS_INLINE Floats load_bytes(const void* from) {
    return to_floats(Ints(_mm512_cvtepi8_epi32(load<__m128i>(from))));
}
KERNELS_INLINE Floats low_halves(Words words) { return _mm512_cvtph_ps(_mm512_cvtepi32_epi16(__m512i(words))); }
KERNELS_INLINE Words look_up(__m128i table, Words indexes) {
    return Words(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(table), __m512i(indexes)));
}
KERNELS_INLINE Words zip_low(Words a, Words b) { return Words(_mm512_unpacklo_epi32(__m512i(a), __m512i(b))); }
KERNELS_INLINE Words zip_high(Words a, Words b) { return Words(_mm512_unpackhi_epi32(__m512i(a), __m512i(b))); }
KERNELS_INLINE Shorts pair_products(Words a, Words b) { return Shorts(_mm512_maddubs_epi16(__m512i(a), __m512i(b))); }
KERNELS_INLINE Ints pair_sums(Shorts values) { return Ints(_mm512_madd_epi16(__m512i(values), __m512i(Shorts{} + 1))); }
// Four words from each of several places, `stride` bytes apart.
KERNELS_INLINE Words load_quads(const char* from, size_t stride) {
    __m512i words = _mm512_broadcast_i32x4(load<__m128i>(from));
    words = _mm512_inserti32x4(words, load<__m128i>(from + stride), 1);
    words = _mm512_inserti32x4(words, load<__m128i>(from + 2 * stride), 2);
    return Words(_mm512_inserti32x4(words, load<__m128i>(from + 3 * stride), 3));
}
KERNELS_INLINE __m256 fold(Floats values) {
    return load<__m256>(&values) + load<__m256>(reinterpret_cast<const char*>(&values) + sizeof(__m256));
}

#else

KERNELS_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
KERNELS_INLINE Floats larger(Floats a, Floats b) { return _mm256_max_ps(a, b); }  // b, if either is a NaN
KERNELS_INLINE Floats load_halves(const void* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
KERNELS_INLINE Floats load_bytes(const void* from) {
    return to_floats(Ints(_mm256_cvtepi8_epi32(_mm_loadl_epi64(static_cast<const __m128i*>(from)))));
}
KERNELS_INLINE Floats low_halves(Words words) {
    const __m256i low = __m256i(words & 0xffff);
    return _mm256_cvtph_ps(_mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
}
KERNELS_INLINE Words look_up(__m128i table, Words indexes) {
    return Words(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(table), __m256i(indexes)));
}
KERNELS_INLINE Words zip_low(Words a, Words b) { return Words(_mm256_unpacklo_epi32(__m256i(a), __m256i(b))); }
KERNELS_INLINE Words zip_high(Words a, Words b) { return Words(_mm256_unpackhi_epi32(__m256i(a), __m256i(b))); }
KERNELS_INLINE Shorts pair_products(Words a, Words b) { return Shorts(_mm256_maddubs_epi16(__m256i(a), __m256i(b))); }
KERNELS_INLINE Ints pair_sums(Shorts values) { return Ints(_mm256_madd_epi16(__m256i(values), __m256i(Shorts{} + 1))); }
KERNELS_INLINE Words load_quads(const char* from, size_t stride) {
    return Words(_mm256_set_m128i(load<__m128i>(from + stride), load<__m128i>(from)));
}
KERNELS_INLINE __m256 fold(Floats values) { return values; }

#endif

// In each lane, a running sum of unsigned bytes up to kLargest times signed bytes from -127 to 127.
#if defined(KERNELS_AVX2) || defined(KERNELS_AVX512)

// Without VNNI, two neighbouring products add in 16 bits, and saturate. Small weights leave room for several such
// sums before they are widened. Full bytes leave room for one, if the token's two bytes add up to at most 128.
template <int kLargest>
struct ByteSum {
    static constexpr int kRoom = 32767 / (2 * kLargest * 127), kRun = max(kRoom, 1);
    static constexpr bool kLimitsPairs = kRoom == 0;
    static constexpr int kTokensAtOnce = kRun == 1 || kRun == 8 ? 4 : 3;

    KERNELS_INLINE void add(int step, Words weights, Words token) {
        const Shorts pairs = pair_products(weights, token);
        narrow = step % kRun ? narrow + pairs : pairs;
        if ((step + 1) % kRun) return settle(narrow);
        const Ints wide = pair_sums(narrow);
        total = step < kRun ? wide : total + wide;
        settle(total);
    }
    Shorts narrow{};
    Ints total{};
};

#else

template <int kLargest>
struct ByteSum {
    static constexpr bool kLimitsPairs = false;
    static constexpr int kTokensAtOnce =
        kRegisters == 32 ? 6 : 4;  // enough separate sums to cover the instruction's latency

    KERNELS_INLINE void add(int, Words weights, Words token) {
#if defined(KERNELS_AVX512_VNNI)
        total = Ints(_mm512_dpbusd_epi32(__m512i(total), __m512i(weights), __m512i(token)));
#else
        total = Ints(_mm256_dpbusd_avx_epi32(__m256i(total), __m256i(weights), __m256i(token)));
#endif
    }
    Ints total{};
};

#endif

// Reads four words from each of kLanes rows. Vector j of the result has word j of every row.
KERNELS_INLINE void load_transposed(const char* from, size_t stride, Words (&words)[4]) {
    Words rows[4];
    UNROLLED_FOR (int i = 0; i < 4; ++i) rows[i] = load_quads(from + i * stride, 4 * stride);
    const Words even_low = zip_low(rows[0], rows[2]), odd_low = zip_low(rows[1], rows[3]);
    const Words even_high = zip_high(rows[0], rows[2]), odd_high = zip_high(rows[1], rows[3]);
    words[0] = zip_low(even_low, odd_low);
    words[1] = zip_high(even_low, odd_low);
    words[2] = zip_low(even_high, odd_high);
    words[3] = zip_high(even_high, odd_high);
}

KERNELS_INLINE float sum_of(Floats values) {
    const __m256 eight = fold(values);
    __m128 four = _mm256_castps256_ps128(eight) + _mm256_extractf128_ps(eight, 1);
    four += _mm_movehl_ps(four, four);
    return four[0] + four[1];
}

KERNELS_INLINE float max_of(Floats values) {
    const char* bytes = reinterpret_cast<const char*>(&values);
    __m128 four = load<__m128>(bytes);
    UNROLLED_FOR (size_t at = sizeof four; at < sizeof values; at += sizeof four)
        four = max(four, load<__m128>(bytes + at));
    four = max(four, _mm_movehl_ps(four, four));
    return max(four[0], four[1]);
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

}  // namespace
}  // namespace kernels

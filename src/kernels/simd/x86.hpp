// Every x86 intrinsic: the operations that GCC's vector syntax lacks. Another processor needs only this file anew.
#pragma once

#include <immintrin.h>

#include "types.hpp"

namespace kernels {
namespace {

void pause() { _mm_pause(); }

// Makes the compiler have the value ready here. Left alone, it regroups a chain of sums into a tree, whose
// branches then spill out of the registers.
template <class Vector>
KERNELS_INLINE void settle([[maybe_unused]] Vector& value) {
#if defined(__AVX512F__) || !defined(KERNELS_WIDE)  // the tests also build those sets for narrower registers
    asm volatile("" : "+v"(value));
#endif
}

#if defined(KERNELS_WIDE)
#define X86(name) _mm512_##name
using Register = __m512i;
#else
#define X86(name) _mm256_##name
using Register = __m256i;
#endif

KERNELS_INLINE Floats fma(Floats a, Floats b, Floats c) { return X86(fmadd_ps)(a, b, c); }
KERNELS_INLINE Floats square_root(Floats x) { return X86(sqrt_ps)(x); }
KERNELS_INLINE Floats larger(Floats a, Floats b) { return X86(max_ps)(a, b); }  // b, if either is a NaN
KERNELS_INLINE Words zip_low(Words a, Words b) { return Words(X86(unpacklo_epi32)(Register(a), Register(b))); }
KERNELS_INLINE Words zip_high(Words a, Words b) { return Words(X86(unpackhi_epi32)(Register(a), Register(b))); }
// Unsigned bytes times signed ones. Two neighbouring products add in 16 bits, and saturate.
KERNELS_INLINE Shorts pair_products(Words a, Words b) { return Shorts(X86(maddubs_epi16)(Register(a), Register(b))); }
// Signed shorts times signed shorts. The two products of a lane add.
KERNELS_INLINE Ints short_products(Words a, Words b) { return Ints(X86(madd_epi16)(Register(a), Register(b))); }

#if defined(KERNELS_AVX512_VNNI)
#define X86_VNNI(name) _mm512_##name##_epi32
#else
#define X86_VNNI(name) _mm256_##name##_avx_epi32
#endif

#if defined(KERNELS_VNNI)
KERNELS_INLINE Ints add_byte_products(Words a, Words b, Ints sums) {
    return Ints(X86_VNNI(dpbusd)(Register(sums), Register(a), Register(b)));
}
KERNELS_INLINE Ints add_short_products(Words a, Words b, Ints sums) {
    return Ints(X86_VNNI(dpwssd)(Register(sums), Register(a), Register(b)));
}
#else
KERNELS_INLINE Ints add_short_products(Words a, Words b, Ints sums) { return sums + short_products(a, b); }
#endif

#if defined(KERNELS_WIDE)

KERNELS_INLINE Floats load_halves(const void* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }
KERNELS_INLINE Ints load_signed_bytes(const void* from) { return Ints(_mm512_cvtepi8_epi32(load<__m128i>(from))); }
KERNELS_INLINE Floats low_halves(Words words) { return _mm512_cvtph_ps(_mm512_cvtepi32_epi16(__m512i(words))); }
KERNELS_INLINE void store_low_shorts(void* to, Words words) { store(to, _mm512_cvtepi32_epi16(__m512i(words))); }
KERNELS_INLINE Words look_up(const uint8_t (&table)[16], Words bytes) {
    return Words(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(table)), __m512i(bytes)));
}
// Each short is an index. A permutation reaches 64 entries, and the higher bits choose among those.
template <int kEntries>
KERNELS_INLINE Words look_up(const uint16_t* table, Words shorts) {
    if constexpr (kEntries == 64) {
        return Words(_mm512_permutex2var_epi16(load<__m512i>(table), __m512i(shorts), load<__m512i>(table + 32)));
    } else {
        constexpr uint16_t kHalf = kEntries / 2;
        const __mmask32 is_high = _mm512_test_epi16_mask(__m512i(shorts), __m512i(Shorts{} + kHalf));
        return Words(_mm512_mask_blend_epi16(is_high, __m512i(look_up<kHalf>(table, shorts)),
                                             __m512i(look_up<kHalf>(table + kHalf, shorts))));
    }
}
// Four words from each of several places, `stride` bytes apart.
KERNELS_INLINE Words load_quads(const char* from, size_t stride) {
    __m512i words = _mm512_broadcast_i32x4(load<__m128i>(from));
    words = _mm512_inserti32x4(words, load<__m128i>(from + stride), 1);
    words = _mm512_inserti32x4(words, load<__m128i>(from + 2 * stride), 2);
    return Words(_mm512_inserti32x4(words, load<__m128i>(from + 3 * stride), 3));
}
KERNELS_INLINE void store_quads(char* to, size_t stride, Words words) {
    store(to, _mm512_extracti32x4_epi32(__m512i(words), 0));
    store(to + stride, _mm512_extracti32x4_epi32(__m512i(words), 1));
    store(to + 2 * stride, _mm512_extracti32x4_epi32(__m512i(words), 2));
    store(to + 3 * stride, _mm512_extracti32x4_epi32(__m512i(words), 3));
}
KERNELS_INLINE EightFloats fold(Floats values) {
    return load<EightFloats>(&values) + load<EightFloats>(reinterpret_cast<const float*>(&values) + 8);
}

#else

KERNELS_INLINE Floats load_halves(const void* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
KERNELS_INLINE Ints load_signed_bytes(const void* from) {
    return Ints(_mm256_cvtepi8_epi32(_mm_loadl_epi64(static_cast<const __m128i*>(from))));
}
KERNELS_INLINE __m128i low_shorts(Words words) {
    const __m256i low = __m256i(words & 0xffff);
    return _mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1));
}
KERNELS_INLINE Floats low_halves(Words words) { return _mm256_cvtph_ps(low_shorts(words)); }
KERNELS_INLINE void store_low_shorts(void* to, Words words) { store(to, low_shorts(words)); }
KERNELS_INLINE Words look_up(const uint8_t (&table)[16], Words bytes) {
    return Words(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)), __m256i(bytes)));
}
// It reads one short past the table.
template <int kEntries>
KERNELS_INLINE Words look_up(const uint16_t* table, Words shorts) {
    const auto gather = [table](Words indexes) KERNELS_LAMBDA {
        return Words(_mm256_i32gather_epi32(reinterpret_cast<const int*>(table), __m256i(indexes), 2));
    };
    return (gather(shorts & 0xffff) & 0xffff) | gather(shorts >> 16) << 16;
}
KERNELS_INLINE Words load_quads(const char* from, size_t stride) {
    return Words(_mm256_set_m128i(load<__m128i>(from + stride), load<__m128i>(from)));
}
KERNELS_INLINE void store_quads(char* to, size_t stride, Words words) {
    store(to, _mm256_castsi256_si128(__m256i(words)));
    store(to + stride, _mm256_extracti128_si256(__m256i(words), 1));
}
KERNELS_INLINE EightFloats fold(Floats values) { return values; }

#endif

KERNELS_INLINE float from_half(uint16_t half) { return _cvtsh_ss(half); }
KERNELS_INLINE void store_halves(void* to, EightFloats values) {
    store(to, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}
KERNELS_INLINE EightInts round_to_ints(EightFloats values) { return EightInts(_mm256_cvtps_epi32(values)); }

// Within each pair of neighbours.
KERNELS_INLINE EightFloats swapped(EightFloats pairs) { return _mm256_permute_ps(pairs, 0b10110001); }
KERNELS_INLINE EightFloats complex_products(EightFloats a, EightFloats b) {
    return _mm256_fmaddsub_ps(a, _mm256_moveldup_ps(b), swapped(a) * _mm256_movehdup_ps(b));
}
KERNELS_INLINE EightFloats fma_eight(EightFloats a, EightFloats b, EightFloats c) { return _mm256_fmadd_ps(a, b, c); }

// 32 values as signed bytes. With `kTransposed`, each 16 are a square whose rows and columns change places.
template <bool kTransposed>
KERNELS_INLINE EightInts to_bytes(const EightInts (&values)[4]) {
    const auto shorts = [&](int i)
                            KERNELS_LAMBDA { return _mm256_packs_epi32(__m256i(values[i]), __m256i(values[i + 1])); };
    const __m256i bytes = _mm256_permutevar8x32_epi32(_mm256_packs_epi16(shorts(0), shorts(2)),
                                                      _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
    const __m128i square = _mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
    return EightInts(kTransposed ? _mm256_shuffle_epi8(bytes, _mm256_broadcastsi128_si256(square)) : bytes);
}

// Combines all the lanes, four at a time.
template <class Combine>
KERNELS_INLINE int32_t reduce(EightInts values, Combine combine) {
    using Four = int32_t __attribute__((vector_size(16)));
    Four four =
        combine(Four(_mm256_castsi256_si128(__m256i(values))), Four(_mm256_extracti128_si256(__m256i(values), 1)));
    four = combine(four, Four(_mm_shuffle_epi32(__m128i(four), 0b01001110)));
    return combine(four, Four(_mm_shuffle_epi32(__m128i(four), 0b10110001)))[0];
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

// Lane i is the sum of vector i.
KERNELS_INLINE EightFloats sum_each(const EightFloats* eight) {
    const auto pairs = [](__m256 a, __m256 b) KERNELS_LAMBDA {
        return _mm256_shuffle_ps(a, b, 0b10001000) + _mm256_shuffle_ps(a, b, 0b11011101);
    };
    const __m256 low = pairs(pairs(eight[0], eight[1]), pairs(eight[2], eight[3]));
    const __m256 high = pairs(pairs(eight[4], eight[5]), pairs(eight[6], eight[7]));
    return _mm256_permute2f128_ps(low, high, 0x20) + _mm256_permute2f128_ps(low, high, 0x31);
}

}  // namespace
}  // namespace kernels

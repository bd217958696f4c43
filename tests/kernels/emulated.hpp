// Plain loops in place of the instructions that AVX2 lacks, written from Intel's descriptions of them.
// Included before a kernel's source, this lets any AVX2 machine test the other instruction sets' code.
#pragma once

#include <immintrin.h>

#include <cstdint>
#include <cstring>

namespace emulated {

template <class Element, class Vector>
static Element at(const Vector& vector, int index) {
    Element element;
    std::memcpy(&element, reinterpret_cast<const char*>(&vector) + index * sizeof element, sizeof element);
    return element;
}

template <class Vector, class Element, class Each>
static Vector make(Each each) {
    Element elements[sizeof(Vector) / sizeof(Element)];
    for (int index = 0; index < int(sizeof(Vector) / sizeof(Element)); ++index) elements[index] = Element(each(index));
    return at<Vector>(elements, 0);
}

#define EMULATED __attribute__((noinline, unused)) static

template <class Vector>
EMULATED Vector dpbusd(Vector sums, Vector unsigned_bytes, Vector signed_bytes) {
    return make<Vector, int32_t>([&](int i) {
        int32_t sum = at<int32_t>(sums, i);
        for (int j = 4 * i; j < 4 * i + 4; ++j) sum += at<uint8_t>(unsigned_bytes, j) * at<int8_t>(signed_bytes, j);
        return sum;
    });
}
template <class Vector>
EMULATED Vector dpwssd(Vector sums, Vector a, Vector b) {
    return make<Vector, uint32_t>([&](int i) {
        uint32_t sum = at<uint32_t>(sums, i);
        for (int j = 2 * i; j < 2 * i + 2; ++j) sum += at<int16_t>(a, j) * at<int16_t>(b, j);
        return sum;
    });
}
EMULATED __m512i permute(__m512i low, __m512i indexes, __m512i high) {
    return make<__m512i, uint16_t>([&](int i) {
        const uint16_t index = at<uint16_t>(indexes, i);
        return at<uint16_t>(index & 32 ? high : low, index % 32);
    });
}
EMULATED __mmask32 test(__m512i a, __m512i b) {
    __mmask32 mask = 0;
    for (int i = 0; i < 32; ++i) mask |= __mmask32((at<uint16_t>(a, i) & at<uint16_t>(b, i)) != 0) << i;
    return mask;
}
EMULATED __m512i blend(__mmask32 mask, __m512i a, __m512i b) {
    return make<__m512i, uint16_t>([&](int i) { return at<uint16_t>(mask >> i & 1 ? b : a, i); });
}
EMULATED __m128i extract(__m512i from, int place) { return at<__m128i>(from, place); }
EMULATED __m512i maddubs(__m512i unsigned_bytes, __m512i signed_bytes) {
    return make<__m512i, int16_t>([&](int i) {
        int sum = 0;
        for (int j = 2 * i; j < 2 * i + 2; ++j) sum += at<uint8_t>(unsigned_bytes, j) * at<int8_t>(signed_bytes, j);
        return sum < INT16_MIN ? INT16_MIN : sum > INT16_MAX ? INT16_MAX : sum;
    });
}
EMULATED __m512i madd(__m512i a, __m512i b) {
    return make<__m512i, int32_t>([&](int i) {
        return at<int16_t>(a, 2 * i) * at<int16_t>(b, 2 * i) + at<int16_t>(a, 2 * i + 1) * at<int16_t>(b, 2 * i + 1);
    });
}
EMULATED __m512 fmadd(__m512 a, __m512 b, __m512 c) {
    return make<__m512, float>([&](int i) { return __builtin_fmaf(a[i], b[i], c[i]); });
}
EMULATED __m512 max(__m512 a, __m512 b) {
    return make<__m512, float>([&](int i) { return a[i] > b[i] ? a[i] : b[i]; });
}
EMULATED __m512 sqrt(__m512 a) {
    return make<__m512, float>([&](int i) { return __builtin_sqrtf(a[i]); });
}
EMULATED __m512 cvtph(__m256i halves) {
    return make<__m512, float>([&](int i) { return _cvtsh_ss(at<uint16_t>(halves, i)); });
}
EMULATED __m512i cvtepi8(__m128i bytes) {
    return make<__m512i, int32_t>([&](int i) { return at<int8_t>(bytes, i); });
}
EMULATED __m256i cvtepi32(__m512i words) {
    return make<__m256i, uint16_t>([&](int i) { return at<uint32_t>(words, i); });
}
EMULATED __m512i shuffle(__m512i table, __m512i indexes) {
    return make<__m512i, uint8_t>([&](int i) {
        const uint8_t index = at<uint8_t>(indexes, i);
        return index & 0x80 ? 0 : at<uint8_t>(table, i / 16 * 16 + index % 16);
    });
}
EMULATED __m512i broadcast(__m128i four) {
    return make<__m512i, int32_t>([&](int i) { return at<int32_t>(four, i % 4); });
}
EMULATED __m512i insert(__m512i into, __m128i four, int place) {
    return make<__m512i, int32_t>(
        [&](int i) { return i / 4 == place ? at<int32_t>(four, i % 4) : at<int32_t>(into, i); });
}
template <int kFirst>
EMULATED __m512i unpack(__m512i a, __m512i b) {
    return make<__m512i, int32_t>([&](int i) { return at<int32_t>(i % 2 ? b : a, i / 4 * 4 + kFirst + i % 4 / 2); });
}

}  // namespace emulated

#undef _mm256_dpbusd_avx_epi32
#undef _mm256_dpwssd_avx_epi32
#undef _mm512_inserti32x4
#undef _mm512_extracti32x4_epi32
#undef _mm512_mask_blend_epi16
#define _mm256_dpwssd_avx_epi32 emulated::dpwssd
#define _mm512_dpwssd_epi32 emulated::dpwssd
#define _mm512_permutex2var_epi16 emulated::permute
#define _mm512_test_epi16_mask emulated::test
#define _mm512_mask_blend_epi16 emulated::blend
#define _mm512_extracti32x4_epi32 emulated::extract
#define _mm256_dpbusd_avx_epi32 emulated::dpbusd
#define _mm512_dpbusd_epi32 emulated::dpbusd
#define _mm512_maddubs_epi16 emulated::maddubs
#define _mm512_madd_epi16 emulated::madd
#define _mm512_fmadd_ps emulated::fmadd
#define _mm512_max_ps emulated::max
#define _mm512_sqrt_ps emulated::sqrt
#define _mm512_cvtph_ps emulated::cvtph
#define _mm512_cvtepi8_epi32 emulated::cvtepi8
#define _mm512_cvtepi32_epi16 emulated::cvtepi32
#define _mm512_shuffle_epi8 emulated::shuffle
#define _mm512_broadcast_i32x4 emulated::broadcast
#define _mm512_inserti32x4 emulated::insert
#define _mm512_unpacklo_epi32 emulated::unpack<0>
#define _mm512_unpackhi_epi32 emulated::unpack<2>

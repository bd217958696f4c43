// The vectors of one instruction set, in GCC's vector syntax.
//
// Everything in this folder has internal linkage and calls no inline library code. Otherwise the linker
// could keep one set's copy of a function, and hand it to a CPU that has only another.
#pragma once

#include <cstring>

#include "../instruction_set.hpp"

#define KERNELS_INLINE inline __attribute__((always_inline))
#define KERNELS_LAMBDA __attribute__((always_inline))
#define UNROLLED_FOR _Pragma("GCC unroll 17") for
#define PAIRED_FOR _Pragma("GCC unroll 2") for

#if defined(KERNELS_AVX512) || defined(KERNELS_AVX512_VNNI)
#define KERNELS_WIDE
#endif
#if defined(KERNELS_AVX_VNNI) || defined(KERNELS_AVX512_VNNI)
#define KERNELS_VNNI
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
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));  // four bytes in each lane, or two shorts
// For work in pieces that may be narrower than a vector.
using EightFloats = float __attribute__((vector_size(32)));
using EightInts = int32_t __attribute__((vector_size(32)));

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

KERNELS_INLINE Floats splat(float value) { return value - Floats{}; }
KERNELS_INLINE Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }

// Into the second-level cache: the first has so few slots for misses that the arithmetic would wait.
KERNELS_INLINE void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }

}  // namespace
}  // namespace kernels

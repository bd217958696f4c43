// What the machine can do at best: read memory, and multiply bytes. Prints JSON. Built with -march=native -fopenmp.

#include <immintrin.h>
#include <omp.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace {

#ifdef __AVX512BW__
constexpr int kBytes = 64;
#else
constexpr int kBytes = 32;
#endif
using Ints = int __attribute__((vector_size(kBytes)));
using Floats = float __attribute__((vector_size(kBytes)));

// Billions a second, in the best of several tries.
template <class Work>
double rate(int threads, double count_each, Work work) {
    double best = 0;
    for (int attempt = 0; attempt < 15; ++attempt) {
        const double start = omp_get_wtime();
#pragma omp parallel num_threads(threads)
        work(omp_get_thread_num());
        best = std::max(best, threads * count_each / (omp_get_wtime() - start) / 1e9);
    }
    return best;
}

template <class Vector, class Step>
double multiply_adds(int threads, int each, Step step) {
    constexpr int kChains = 12, kTurns = 4'000'000;
    return rate(threads, double(each) * kChains * kTurns, [&](int) {
        Vector sums[kChains]{}, factor{};
        for (int turn = 0; turn < kTurns; ++turn) {
#pragma GCC unroll 12
            for (Vector& sum : sums) {
                asm volatile("" : "+v"(factor), "+v"(sum));
                sum = step(sum, factor);
            }
        }
    });
}

Ints add_byte_products(Ints sum, Ints bytes) {
#if defined(__AVX512VNNI__)
    return Ints(_mm512_dpbusd_epi32(__m512i(sum), __m512i(bytes), __m512i(bytes)));
#elif defined(__AVXVNNI__)
    return Ints(_mm256_dpbusd_avx_epi32(__m256i(sum), __m256i(bytes), __m256i(bytes)));
#elif defined(__AVX512BW__)
    return sum + Ints(_mm512_madd_epi16(_mm512_maddubs_epi16(__m512i(bytes), __m512i(bytes)), _mm512_set1_epi16(1)));
#else
    return sum + Ints(_mm256_madd_epi16(_mm256_maddubs_epi16(__m256i(bytes), __m256i(bytes)), _mm256_set1_epi16(1)));
#endif
}

// Without VNNI, products of small weights can be added in 16 bits.
Ints add_nibble_products(Ints sum, Ints bytes) {
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
    return add_byte_products(sum, bytes);
#elif defined(__AVX512BW__)
    return Ints(_mm512_add_epi16(__m512i(sum), _mm512_maddubs_epi16(__m512i(bytes), __m512i(bytes))));
#else
    return Ints(_mm256_add_epi16(__m256i(sum), _mm256_maddubs_epi16(__m256i(bytes), __m256i(bytes))));
#endif
}

double read_memory(int threads) {
    const size_t share = (size_t(1) << 30) / threads / 4096 * 4096;
    char* memory = static_cast<char*>(std::aligned_alloc(2 << 20, 1 << 30));
    madvise(memory, 1 << 30, MADV_HUGEPAGE);
    std::memset(memory, 1, 1 << 30);
    return rate(threads, double(share), [&](int thread) {
        const Ints* own = reinterpret_cast<const Ints*>(memory + thread * share);
        Ints sum{};
        for (size_t i = 0; i < share / kBytes; ++i) {
            __builtin_prefetch(own + i + 2048 / kBytes);
            sum += own[i];
        }
        asm volatile("" : "+v"(sum));
    });
}

}  // namespace

int main(int, char** arguments) {
    const int threads = std::atoi(arguments[1]);
    std::printf(
        R"({"GB/s read from memory": %.1f, "billion 8-bit multiply-adds/s": %.0f, )", read_memory(threads),
        multiply_adds<Ints>(threads, kBytes, [](Ints sum, Ints bytes) { return add_byte_products(sum, bytes); }));
    std::printf(
        R"("with 4-bit weights": %.0f, "in single precision": %.0f})"
        "\n",
        multiply_adds<Ints>(threads, kBytes, [](Ints sum, Ints bytes) { return add_nibble_products(sum, bytes); }),
        multiply_adds<Floats>(threads, kBytes / 4, [](Floats sum, Floats factor) { return sum + factor * factor; }));
}

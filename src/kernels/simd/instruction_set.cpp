// One instruction set's table. The build defines which, as in -DKERNELS_AVX2, and passes the matching flags.

#include "attention.hpp"
#include "dense.hpp"
#include "quantized.hpp"

#if defined(KERNELS_AVX512_VNNI)
#define KERNELS_TABLE kernels_avx512_vnni
#define KERNELS_NAME "avx512-vnni"
#elif defined(KERNELS_AVX512)
#define KERNELS_TABLE kernels_avx512
#define KERNELS_NAME "avx512"
#elif defined(KERNELS_AVX_VNNI)
#define KERNELS_TABLE kernels_avx_vnni
#define KERNELS_NAME "avx-vnni"
#else
#define KERNELS_TABLE kernels_avx2
#define KERNELS_NAME "avx2"
#endif

namespace kernels {
namespace {

// The numbers of tokens are where `python -m benchmarks.products --mapped` finds that packing on the way pays.
constexpr Product kProducts[] = {
    quantized_product<Q8_0>(6), quantized_product<Q4_0>(2), quantized_product<IQ4_NL>(2), quantized_product<Q5_0>(3),
    quantized_product<Q5_1>(2), quantized_product<Q4_K>(3), quantized_product<Q5_K>(3),   quantized_product<Q6_K>(6),
    dense_product<F16>(64),     dense_product<BF16>(64),    dense_product<F32>(64),
};

}  // namespace

// A constant, so that nothing here runs before the CPU has been checked.
extern "C" constexpr InstructionSet KERNELS_TABLE = {
    KERNELS_NAME, kTileRows, kProducts, sizeof kProducts / sizeof *kProducts, transform, rotate,
    to_halves,    kFewRows,  attend,
};

}  // namespace kernels

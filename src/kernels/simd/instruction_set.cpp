// One instruction set's table. The build defines which, as in -DKERNELS_AVX2, and passes the matching flags.

#include "attention.hpp"
#include "codebooks.hpp"
#include "dense.hpp"
#include "quantized.hpp"
#include "recurrence.hpp"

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

// The numbers of tokens are where `python -m benchmarks.products` finds that converting the weights pays.
constexpr Product kProducts[] = {
    quantized_product<Q8_0>(),    quantized_product<Q4_0>(),    quantized_product<Q4_1>(),
    quantized_product<Q5_0>(),    quantized_product<Q5_1>(),    quantized_product<Q2_K>(),
    quantized_product<Q3_K>(),    quantized_product<Q4_K>(),    quantized_product<Q5_K>(),
    quantized_product<Q6_K>(),    quantized_product<IQ4_NL>(),  quantized_product<IQ4_XS>(),
    quantized_product<MXFP4>(),   quantized_product<IQ3_XXS>(), quantized_product<IQ3_S>(),
    quantized_product<IQ2_XXS>(), quantized_product<IQ2_XS>(),  quantized_product<IQ2_S>(),
    dense_product<F16>(64),       dense_product<BF16>(64),      dense_product<F32>(1),
};

}  // namespace

// A constant, so that nothing here runs before the CPU has been checked.
extern "C" constexpr InstructionSet KERNELS_TABLE = {
    KERNELS_NAME, kTileRows, kProducts, sizeof kProducts / sizeof *kProducts, transform, rotate,
    to_halves,    kFewRows,  attend,    convolve,                             recur,     pause,
};

}  // namespace kernels

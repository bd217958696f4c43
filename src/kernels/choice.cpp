// Which kernels can run here, and which this thread has chosen. The only file of a build without kernels.

#include "kernels.hpp"

#ifndef KERNELS_ABSENT
#include <cpuid.h>

#include "instruction_set.hpp"

// Weak, since a compiler may be too old for one of them.
extern "C" __attribute__((weak)) const kernels::InstructionSet kernels_avx512_vnni, kernels_avx512, kernels_avx_vnni,
    kernels_avx2;
#endif

namespace kernels {
namespace {

thread_local Choice chosen;

}  // namespace

Scope::Scope(const Choice& choice) : outer_(chosen) { chosen = choice; }
Scope::~Scope() { chosen = outer_; }
const Choice& Scope::current() { return chosen; }

#ifdef KERNELS_ABSENT

std::vector<Offer> offers() {
    return {{"avx512-vnni", nullptr, KERNELS_ABSENT},
            {"avx512", nullptr, KERNELS_ABSENT},
            {"avx-vnni", nullptr, KERNELS_ABSENT},
            {"avx2", nullptr, KERNELS_ABSENT}};
}

void install() {}

#else

std::vector<Offer> offers() {
    const auto eax_and_ecx = [](unsigned leaf, unsigned subleaf) {
        unsigned eax = 0, ebx, ecx = 0, edx;
        __get_cpuid_count(leaf, subleaf, &eax, &ebx, &ecx, &edx);
        return std::pair(eax, ecx);
    };
    // The built-in also checks that the system saves the registers. Older compilers lack the other two names.
    const bool f16c = eax_and_ecx(1, 0).second >> 29 & 1, avx_vnni = eax_and_ecx(7, 1).first >> 4 & 1;
    const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && f16c;
    const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    const bool avx512_vnni = avx512 && __builtin_cpu_supports("avx512vnni");

    const auto offer = [](const char* name, const InstructionSet* set, bool runs, const char* lack) {
        if (!runs) return Offer{name, nullptr, lack};
        return Offer{name, set, set ? "" : "the compiler was too old to build them"};
    };
    return {offer("avx512-vnni", &kernels_avx512_vnni, avx512_vnni, "this CPU has no AVX-512 VNNI"),
            offer("avx512", &kernels_avx512, avx512, "this CPU has no AVX-512"),
            offer("avx-vnni", &kernels_avx_vnni, avx2 && avx_vnni, "this CPU has no AVX-VNNI"),
            offer("avx2", &kernels_avx2, avx2, "this CPU has no AVX2 with FMA and F16C")};
}

#endif

}  // namespace kernels

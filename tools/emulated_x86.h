// Included first by kernel_builds.sh, so that an AVX2 processor runs the kernels' other x86 paths.
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <cpuid.h>
#include <omp.h>
#include <simde/x86/avx512.h>

#include <algorithm>
#include <atomic>
#include <string_view>
#include <vector>

#define asm(...)
#define __builtin_cpu_supports(feature) true
#define __get_cpuid_count(leaf, subleaf, eax, ...) (*(eax) = ~0u)

#if defined(EMULATED_AVXVNNI)
#define __AVXVNNI__
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
#define _mm256_dpwssd_avx_epi32 simde_mm256_dpwssd_epi32
#endif

#if defined(EMULATED_AVX512F)
#define __AVX512F__

// SIMDe lacks these in 512 bits, so each is two of the real 256-bit instruction.
#undef _mm512_cvtph_ps
#define _mm512_cvtph_ps(x) by_halves<__m512, __m128i>(x, [](__m128i half) { return _mm256_cvtph_ps(half); })
#define _mm512_cvtps_ph(x, mode) \
    by_halves<__m256i, __m256>(x, [](__m256 half) { return _mm256_cvtps_ph(half, mode); })

template <class Result, class Half, class Whole, class Convert>
Result by_halves(Whole whole, Convert convert) {
    Half halves[2];
    __builtin_memcpy(halves, &whole, sizeof whole);
    decltype(convert(halves[0])) results[] = {convert(halves[0]), convert(halves[1])};
    Result result;
    __builtin_memcpy(&result, results, sizeof result);
    return result;
}
#endif

#if defined(EMULATED_AVX512VNNI)
#define __AVX512VNNI__
#endif

#if defined(EMULATED_AVX512BF16)
#define __AVX512BF16__
#endif

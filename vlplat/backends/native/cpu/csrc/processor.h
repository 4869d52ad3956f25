// Which instructions the processor has.
#pragma once

#include <string_view>

#if defined(__x86_64__)
#include <cpuid.h>

inline const bool IS_INTEL = (__builtin_cpu_init(), __builtin_cpu_is("intel"));

inline bool processor_has(std::string_view variant) {
    unsigned newer = 0, unused;  // older compilers have no names for these
    __get_cpuid_count(7, 1, &newer, &unused, &unused, &unused);
    bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    bool avx512 = avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                  __builtin_cpu_supports("avx512vl");
    bool vnni = avx512 && __builtin_cpu_supports("avx512vnni");
    return variant == "portable" || (variant == "avx2" && avx2) ||
           (variant == "avx2-vnni" && avx2 && newer >> 4 & 1) || (variant == "avx512" && avx512) ||
           (variant == "avx512-vnni" && vnni) || (variant == "avx512-bf16" && vnni && newer >> 5 & 1);
}

#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>

constexpr bool IS_INTEL = false;

inline bool processor_has(std::string_view variant) {
    bool dot = getauxval(AT_HWCAP) >> 20 & 1, bf16 = getauxval(AT_HWCAP2) >> 14 & 1;
    return variant == "portable" || (variant == "arm-dot" && dot) || (variant == "arm-bf16" && dot && bf16);
}

#else
constexpr bool IS_INTEL = false;

inline bool processor_has(std::string_view variant) { return variant == "portable"; }
#endif

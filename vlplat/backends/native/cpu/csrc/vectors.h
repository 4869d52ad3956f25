// Vectors as wide as the target's registers, and the functions that the kernels need of them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#if defined(__AVX512F__)
constexpr int LANES = 16, REGISTERS = 32;
#elif defined(__AVX2__)
constexpr int LANES = 8, REGISTERS = 16;
#elif defined(__aarch64__)
constexpr int LANES = 4, REGISTERS = 32;
#else
constexpr int LANES = 4, REGISTERS = 16;
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

using Index = int64_t;
using Floats = float __attribute__((vector_size(4 * LANES)));
using Ints = int32_t __attribute__((vector_size(4 * LANES)));
using Words = uint32_t __attribute__((vector_size(4 * LANES)));
using Shorts = int16_t __attribute__((vector_size(4 * LANES)));
using HalfWords = uint16_t __attribute__((vector_size(2 * LANES)));

struct Half {
    uint16_t bits;
};

template <class Vector = Floats>
INLINE Vector load(const void* from) {
    Vector vector;
    std::memcpy(&vector, from, sizeof vector);
    return vector;
}

INLINE void store(float* to, Floats vector) { std::memcpy(to, &vector, sizeof vector); }

// These two touch `count` floats at most. The lanes past them are zero.
INLINE Floats load_some(const float* from, Index count) {
    if (count >= LANES) return load(from);
    Floats vector = {};
    for (int lane = 0; lane < count; lane++) vector[lane] = from[lane];
    return vector;
}

INLINE void store_some(float* to, Floats vector, Index count) {
    if (count >= LANES) return store(to, vector);
    for (int lane = 0; lane < count; lane++) to[lane] = vector[lane];
}

INLINE Floats splat(float value) { return value - Floats{}; }
INLINE Floats to_floats(Ints vector) { return __builtin_convertvector(vector, Floats); }
INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }
INLINE Index whole_parts(Index count, Index size) { return (count + size - 1) / size; }

INLINE Floats widened(const float* from) { return load(from); }

INLINE Floats widened(const Half* from) {
#if defined(__AVX512F__)
    return _mm512_cvtph_ps(load<__m256i>(from));
#elif defined(__AVX2__)
    return _mm256_cvtph_ps(load<__m128i>(from));
#elif defined(__aarch64__)
    return vcvt_f32_f16(load<float16x4_t>(from));
#else
    Words bits = __builtin_convertvector(load<HalfWords>(from), Words);
    Floats size = (Floats)((bits & 0x7fff) << 13) * 0x1p112f;  // the exponents' biases differ by 112
    return (Floats)((Words)size | (bits & 0x8000) << 16 | ((Words)(size > 65504.0f) & 0x7f800000));
#endif
}

// To the nearest float16 that is finite. A NaN stays one.
INLINE HalfWords to_halves(Floats x) {
    x = x > 65504.0f ? splat(65504) : x < -65504.0f ? splat(-65504) : x;
#if defined(__AVX512F__)
    return (HalfWords)_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__AVX2__)
    return (HalfWords)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__aarch64__)
    return (HalfWords)vcvt_f16_f32(x);
#else
    Words size = (Words)x & 0x7fffffff, normal = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    Words subnormal = (Words)((Floats)size + 0.5f) & 0x7ff;  // a half's last place is 2^-24, as is theirs
    Words bits = x != x ? 0x7e00 - Words{} : (Floats)size < 0x1p-14f ? subnormal : normal;
    return __builtin_convertvector(bits | ((Words)x >> 16 & 0x8000), HalfWords);
#endif
}

// Halves are joined, which takes log(LANES) steps.
template <class Join>
INLINE float fold(Floats x, Join join) {
#if defined(__AVX512F__)
    auto eight = join(_mm512_castps512_ps256(x), _mm512_extractf32x8_ps(x, 1));
#elif defined(__AVX2__)
    auto eight = x;
#endif
#if defined(__AVX2__)
    auto four = join(_mm256_castps256_ps128(eight), _mm256_extractf128_ps(eight, 1));
#else
    auto four = x;
#endif
    return join(join(four[0], four[2]), join(four[1], four[3]));
}

INLINE float sum_of(Floats x) {
    return fold(x, [](auto a, auto b) { return a + b; });
}
INLINE float largest_of(Floats x) {
    return fold(x, [](auto a, auto b) { return a > b ? a : b; });
}

// Added to a small number, it rounds that to an integer, and leaves the integer in the lowest bits.
constexpr float ROUNDER = 0x1.8p23f;

// e^x = 2^n e^r, where r is small enough for Taylor's series to be good to a unit in the last place.
INLINE Floats exponential(Floats x) {
    Floats capped = x > 88.0f ? splat(88.0f) : x;
    Floats rounded = capped * 1.44269504f + ROUNDER, n = rounded - ROUNDER;
    Floats r = capped - n * 0.693145752f - n * 1.42860682e-6f, series = splat(1.0f / 5040);
    UNROLLED for (float factorial : {720.0f, 120.0f, 24.0f, 6.0f, 2.0f, 1.0f, 1.0f}) series =
        series * r + 1 / factorial;
    return x < -87.0f ? Floats{} : series * (Floats)(((Words)rounded + 127) << 23);
}

INLINE Floats silu(Floats x) { return x / (1 + exponential(-x)); }
INLINE Floats tanh_gelu(Floats x) {
    return x / (1 + exponential(x * (-1.59576912f - 0.0713548163f * x * x)));
}

// With formula 7.1.26 of Abramowitz and Stegun for erfc, whose error is under 1.5e-7.
INLINE Floats exact_gelu(Floats x) {
    Floats z = larger(x, -x) * 0.707106781f, t = 1 / (1 + 0.3275911f * z), series = splat(1.061405429f);
    UNROLLED for (float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f}) series =
        series * t + term;
    Floats tail = 0.5f * series * t * exponential(-z * z);
    return x * (x > 0.0f ? 1 - tail : tail);
}

// What RMS norm multiplies a row by.
INLINE float inverse_rms(const float* x, Index count, float eps) {
    Floats squares = {};
    for (Index at = 0; at < count; at += LANES) {
        Floats some = load_some(x + at, count - at);
        squares += some * some;
    }
    return 1 / __builtin_sqrtf(sum_of(squares) / count + eps);
}

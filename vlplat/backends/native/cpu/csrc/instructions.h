// The processor's dot products. Each adds to every lane the products of the two or four numbers in its word.
#pragma once

#include "vectors.h"

#if defined(__AVX2__)
#define HAS_SHORT_DOT

// Left to itself, the compiler regroups the additions until it runs out of registers, and loads a weight
// again for each row.
INLINE Words in_register(Words words) {
    asm("" : "+v"(words));
    return words;
}

INLINE Words dot_shorts(Words sums, Words a, Words b) {
#if defined(__AVX512VNNI__)
    return (Words)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)a, (__m512i)b);
#elif defined(__AVX512F__)
    return in_register(sums + (Words)_mm512_madd_epi16((__m512i)a, (__m512i)b));
#elif defined(__AVXVNNI__)
    return (Words)_mm256_dpwssd_avx_epi32((__m256i)sums, (__m256i)a, (__m256i)b);
#else
    return in_register(sums + (Words)_mm256_madd_epi16((__m256i)a, (__m256i)b));
#endif
}
#else
INLINE Words in_register(Words words) { return words; }
#endif

// `dot_bytes` takes `a` as from 0 to 255 less BYTE_OFFSET, and `b` as signed.
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__) || defined(__ARM_FEATURE_DOTPROD)
#define HAS_BYTE_DOT
#define HAS_WIDE_BYTE_SUMS

INLINE Words dot_bytes(Words sums, Words a, Words b) {
#if defined(__AVX512VNNI__)
    return (Words)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)a, (__m512i)b);
#elif defined(__AVXVNNI__)
    return (Words)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)a, (__m256i)b);
#else
    return (Words)vdotq_s32((int32x4_t)sums, (int8x16_t)a, (int8x16_t)b);
#endif
}

INLINE Words dot_nibbles(Words sums, Words a, Words b) { return dot_bytes(sums, a, b); }
INLINE Words nibble_totals(Words sums) { return sums; }

#elif defined(__AVX2__)
#define HAS_BYTE_DOT

// Two products are added in 16 bits, and so one side may have only 7.
INLINE Words byte_pairs(Words a, Words b) {
#if defined(__AVX512F__)
    return (Words)_mm512_maddubs_epi16((__m512i)a, (__m512i)b);
#else
    return (Words)_mm256_maddubs_epi16((__m256i)a, (__m256i)b);
#endif
}

INLINE Words dot_bytes(Words sums, Words a, Words b) {
    return dot_shorts(sums, byte_pairs(a, b), 0x10001 - Words{});
}

// Where `a` has 4 bits, the sums of eight calls fit in 16.
INLINE Words dot_nibbles(Words sums, Words a, Words b) {
    return in_register((Words)((Shorts)sums + (Shorts)byte_pairs(a, b)));
}

INLINE Words nibble_totals(Words sums) { return dot_shorts(Words{}, sums, 0x10001 - Words{}); }
#endif

#if defined(__aarch64__)
constexpr int BYTE_OFFSET = 128;
#else
constexpr int BYTE_OFFSET = 0;
#endif

#if defined(__AVX512BF16__) || defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
#define HAS_BFLOAT_DOT

INLINE Floats dot_bfloats(Floats sums, Words a, Words b) {
#if defined(__AVX512BF16__)
    return _mm512_dpbf16_ps(sums, load<__m512bh>(&a), load<__m512bh>(&b));
#else
    return vbfdotq_f32(sums, load<bfloat16x8_t>(&a), load<bfloat16x8_t>(&b));
#endif
}
#endif

// How weights lie in memory, and how each kind is widened to float32. matrix.py writes these layouts.
//
// A matrix is cut into panels of PANEL outputs. A panel holds its weights input by input, or for two or four
// inputs at a time, so it is read once, from start to end. Each sum is taken in one order, whatever else is
// in the batch.
#pragma once

#include "vectors.h"

constexpr int PANEL = 2 * LANES;
constexpr int CHUNK = 128;  // inputs

struct FloatChunk {
    float values[CHUNK];

    INLINE void put(const float* from) { std::memcpy(values, from, sizeof values); }
};

#if defined(__x86_64__)
inline const bool READS_IN_ORDER = (__builtin_cpu_init(), __builtin_cpu_is("amd"));
#else
constexpr bool READS_IN_ORDER = false;
#endif

// A Zen core reads a tenth faster in order, and past its larger caches. A Skylake core is quicker when the
// lines of the next two pages are asked for by turns, with its first-level cache left to many rows' inputs.
template <int BYTES, int ROWS>
INLINE void read_ahead(const char* weights) {
    constexpr uintptr_t PAGE = 4096;
    if (ROWS <= 4 && READS_IN_ORDER) {
        UNROLLED for (int line = 0; line < BYTES; line += 64) __builtin_prefetch(weights + PAGE + line, 0, 0);
        return;
    }
    UNROLLED for (int line = 0; line < BYTES; line += 128) {
        uintptr_t at = reinterpret_cast<uintptr_t>(weights) + line, within = at % (2 * PAGE);
        const char* ahead = reinterpret_cast<const char*>(at - within + 2 * PAGE + within / 2);
        __builtin_prefetch(ahead, 0, ROWS <= 4 ? 3 : 2);
        __builtin_prefetch(ahead + PAGE, 0, ROWS <= 4 ? 3 : 2);
    }
}

// Weights that are widened to float32 in registers. A `Format` is made from its group's scales, and gives
// `widen`, for one of the 4 inputs that it is pointed at, and `scale`.
template <class Format, int BITS, int SCALE_WORDS = 0>
struct Widened {
    using Input = FloatChunk;
    static constexpr int ROWS = REGISTERS * 3 / 8, INPUT_BYTES = PANEL * BITS / 8,
                         SCALES = SCALE_WORDS * PANEL;

    Floats scale(int) const { return splat(1); }

    template <int rows>
    static void add(const Input* x, int from, int to, const char* weights, const float* scales,
                    Floats* sums) {
        const Format format(scales);
        Floats own[rows][2] = {};
        for (const float *at = x->values + from, *end = x->values + to; at < end; at += 4) {
            read_ahead<4 * INPUT_BYTES, rows>(weights);
            UNROLLED for (int input = 0; input < 4; input++) {
                Floats left = format.widen(weights, input, 0), right = format.widen(weights, input, 1);
                UNROLLED for (int row = 0; row < rows; row++) {
                    own[row][0] += left * at[row * CHUNK + input];
                    own[row][1] += right * at[row * CHUNK + input];
                }
            }
            weights += 4 * INPUT_BYTES;
        }
        UNROLLED for (int row = 0; row < rows; row++) UNROLLED for (int half = 0; half < 2; half++)
            sums[2 * row + half] += own[row][half] * format.scale(half);
    }
};

struct Float32 : Widened<Float32, 32> {
    explicit Float32(const float*) {}
    INLINE Floats widen(const char* w, int input, int half) const {
        return load(w + (2 * input + half) * 4 * LANES);
    }
};

// A word holds two inputs' weights.
struct BFloat16 : Widened<BFloat16, 16> {
    explicit BFloat16(const float*) {}
    INLINE Words pairs(const char* w, int pair, int half) const {
        return load<Words>(w + (2 * pair + half) * 4 * LANES);
    }
    INLINE Floats widen(const char* w, int input, int half) const {
        Words both = pairs(w, input / 2, half);
        return (Floats)(input % 2 ? both & 0xffff0000 : both << 16);
    }
};

struct Float16 : Widened<Float16, 16> {
    explicit Float16(const float*) {}
    INLINE Floats widen(const char* w, int input, int half) const {
        return widened(reinterpret_cast<const Half*>(w) + (2 * input + half) * LANES);
    }
};

// Integers with a scale for each group. A `Format` gives `pairs`: two inputs' codes in each word.
template <class Format, int BITS, int SCALE_WORDS>
struct InPairs : Widened<Format, BITS, SCALE_WORDS> {
    const float* scales;
    explicit InPairs(const float* scales) : scales(scales) {}
    INLINE Floats scale(int half) const { return load(scales + half * LANES); }
    INLINE Floats widen(const char* w, int input, int half) const {
        Words both = static_cast<const Format*>(this)->pairs(w, input / 2, half);
        return to_floats((Ints)(input % 2 ? both : both << 16) >> 16);
    }
};

struct Int16 : InPairs<Int16, 16, 1> {
    static constexpr int MOST = 2047;
    using InPairs::InPairs;
    INLINE Words pairs(const char* w, int pair, int half) const {
        return load<Words>(w + (2 * pair + half) * 4 * LANES);
    }
};

// Any zeros follow their group's scales, each twice in a word.
template <bool HAS_ZEROS>
struct Int8 : InPairs<Int8<HAS_ZEROS>, 8, 1 + HAS_ZEROS> {
    using Int8::InPairs::InPairs;
    INLINE Words pairs(const char* w, int pair, int half) const {
        w += (2 * pair + half) * 2 * LANES;
#if defined(__AVX512F__)
        Shorts codes = (Shorts)_mm512_cvtepi8_epi16(load<__m256i>(w));
#elif defined(__AVX2__)
        Shorts codes = (Shorts)_mm256_cvtepi8_epi16(load<__m128i>(w));
#else
        using Bytes = int8_t __attribute__((vector_size(2 * LANES)));
        Shorts codes = __builtin_convertvector(load<Bytes>(w), Shorts);
#endif
        return (Words)(HAS_ZEROS ? codes - load<Shorts>(this->scales + PANEL + half * LANES) : codes);
    }
};

// E4M3. Its bits are moved into a float16, where they mean 1/256 as much, subnormal ones too.
struct Float8 : Widened<Float8, 8, 1> {
    const float* scales;
    explicit Float8(const float* scales) : scales(scales) {}
    INLINE Floats scale(int half) const { return load(scales + half * LANES) * 256; }
    INLINE Floats widen(const char* w, int input, int half) const {
        w += (2 * input + half) * LANES;
#if defined(__AVX512F__)
        __m256i bits = _mm256_slli_epi16(_mm256_cvtepi8_epi16(load<__m128i>(w)), 7);
        return _mm512_cvtph_ps(bits & _mm256_set1_epi16(~0x4000));
#elif defined(__AVX2__)
        __m128i bits = _mm_cvtepi8_epi16(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(w)));
        return _mm256_cvtph_ps(_mm_slli_epi16(bits, 7) & _mm_set1_epi16(~0x4000));
#else
        using Bytes = int8_t __attribute__((vector_size(LANES)));
        return (Floats)((Words) __builtin_convertvector(load<Bytes>(w), Ints) << 20 & 0x87f00000) * 0x1p112f;
#endif
    }
};

// A word holds four inputs' codes for each half. A scale's lowest four bits are its group's zero.
struct Int4 : Widened<Int4, 4, 1> {
    const float* scales;
    Floats zeros[2];
    static INLINE Floats raised(Words codes) { return (Floats)((codes & 15) | 0x4b000000); }  // by 2^23
    explicit Int4(const float* scales)
        : scales(scales), zeros{raised(load<Words>(scales)), raised(load<Words>(scales + LANES))} {}
    INLINE Floats scale(int half) const { return (Floats)(load<Words>(scales + half * LANES) & ~15u); }
    INLINE Floats widen(const char* w, int input, int half) const {
        return raised(load<Words>(w) >> (8 * input + 4 * half)) - zeros[half];
    }
};

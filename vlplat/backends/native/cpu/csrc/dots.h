// The innermost loops that round their inputs and use a dot product. Where this build has none for a format,
// its name here stands for the loop that widens it.
#pragma once

#include "chunks.h"

// Without an instruction that also adds, a register is needed for each product.
#if defined(HAS_WIDE_BYTE_SUMS)
constexpr int DOT_ROWS = REGISTERS * 3 / 8;
#else
constexpr int DOT_ROWS = REGISTERS == 32 ? 12 : 5;
#endif

// Two inputs at a time. `dot` takes the sums, the inputs and the weights.
template <int rows, class Format, class Input, class Sums, class Dot>
INLINE void add_pairs(const Format& format, const Input* x, int from, int to, const char* weights,
                      Sums (&own)[rows][2], Dot dot) {
    for (const auto *at = x->codes + from, *end = x->codes + to; at < end; at += 4) {
        read_ahead<4 * Format::INPUT_BYTES, rows>(weights);
        UNROLLED for (int pair = 0; pair < 2; pair++) {
            Words left = in_register(format.pairs(weights, pair, 0)),
                  right = in_register(format.pairs(weights, pair, 1));
            UNROLLED for (int row = 0; row < rows; row++) {
                Words inputs =
                    in_every_lane(reinterpret_cast<const char*>(at + 2 * pair) + row * sizeof(Input));
                own[row][0] = dot(own[row][0], inputs, left);
                own[row][1] = dot(own[row][1], inputs, right);
            }
        }
        weights += 4 * Format::INPUT_BYTES;
    }
}

#if defined(HAS_SHORT_DOT)
template <class Format>
struct ShortDot {
    using Input = ShortChunk;
    static constexpr int ROWS = REGISTERS * 3 / 8, INPUT_BYTES = Format::INPUT_BYTES, SCALES = Format::SCALES;

    template <int rows>
    static void add(const Input* x, int from, int to, const char* weights, const float* scales,
                    Floats* __restrict sums) {
        const Format format(scales);
        Words own[rows][2] = {};
        add_pairs(format, x, from, to, weights, own, [](auto... all) { return dot_shorts(all...); });
        UNROLLED for (int row = 0; row < rows; row++) UNROLLED for (int half = 0; half < 2; half++)
            sums[2 * row + half] += to_floats((Ints)own[row][half]) * (format.scale(half) * x[row].step);
    }
};
#else
template <class Format>
using ShortDot = Format;
#endif

#if defined(HAS_BFLOAT_DOT)
struct BFloatDot {
    using Input = BFloatChunk;
    static constexpr int ROWS = DOT_ROWS, INPUT_BYTES = BFloat16::INPUT_BYTES, SCALES = 0;

    template <int rows>
    static void add(const Input* x, int from, int to, const char* weights, const float*,
                    Floats* __restrict sums) {
        Floats own[rows][2] = {};
        add_pairs(BFloat16(nullptr), x, from, to, weights, own,
                  [](auto... all) { return dot_bfloats(all...); });
        UNROLLED for (int row = 0; row < rows; row++) UNROLLED for (int half = 0; half < 2; half++)
            sums[2 * row + half] += own[row][half];
    }
};
#else
using BFloatDot = BFloat16;
#endif

// A word holds four inputs' weights. A group is a chunk. Its scale is a bfloat16, and the lower half of that
// word is the sum of its codes.
struct Int8Quads : Widened<Int8Quads, 8, 1> {
    const float* scales;
    explicit Int8Quads(const float* scales) : scales(scales) {}
    INLINE Floats scale(int half) const { return (Floats)(load<Words>(scales + half * LANES) & 0xffff0000); }
    INLINE Floats total(int half) const {
        return to_floats((Ints)(load<Words>(scales + half * LANES) << 16) >> 16);
    }
    INLINE Floats widen(const char* w, int input, int half) const {
        return to_floats((Ints)(load<Words>(w + half * 4 * LANES) << (24 - 8 * input)) >> 24);
    }
};

#if defined(HAS_BYTE_DOT)
struct ByteDot {
    using Input = ByteChunk;
    static constexpr int ROWS = DOT_ROWS, INPUT_BYTES = Int8Quads::INPUT_BYTES, SCALES = Int8Quads::SCALES;

    template <int rows>
    static void add(const Input* x, int from, int to, const char* weights, const float* scales,
                    Floats* __restrict sums) {
        Words own[rows][2] = {};
        for (int at = from; at < to; at += 4, weights += 4 * INPUT_BYTES) {
            read_ahead<4 * INPUT_BYTES, rows>(weights);
            Words left = in_register(load<Words>(weights)),
                  right = in_register(load<Words>(weights + 4 * LANES));
            UNROLLED for (int row = 0; row < rows; row++) {
                Words inputs = in_every_lane(x[row].codes + at);
                own[row][0] = dot_bytes(own[row][0], inputs, left);
                own[row][1] = dot_bytes(own[row][1], inputs, right);
            }
        }
        const Int8Quads format(scales);
        UNROLLED for (int row = 0; row < rows; row++) UNROLLED for (int half = 0; half < 2; half++)
            sums[2 * row + half] +=
            (to_floats((Ints)own[row][half]) * x[row].step + format.total(half) * x[row].origin) *
            format.scale(half);
    }
};

// For groups of whole blocks.
struct NibbleDot {
    using Input = BlockChunk;
    static constexpr int ROWS = DOT_ROWS - (DOT_ROWS == 6), INPUT_BYTES = Int4::INPUT_BYTES,
                         SCALES = Int4::SCALES;

    template <int rows>
    static void add(const Input* x, int from, int to, const char* weights, const float* scales,
                    Floats* __restrict sums) {
        for (int block = from / Input::BLOCK; block < to / Input::BLOCK; block++) {
            Words own[rows][2] = {};
            read_ahead<Input::BLOCK * INPUT_BYTES, rows>(weights);
            UNROLLED for (int at = 0; at < Input::BLOCK; at += 4, weights += 4 * INPUT_BYTES) {
                Words both = load<Words>(weights), left = both & 0x0f0f0f0f, right = both >> 4 & 0x0f0f0f0f;
                UNROLLED for (int row = 0; row < rows; row++) {
                    Words inputs = in_every_lane(x[row].codes + block * Input::BLOCK + at);
                    own[row][0] = dot_nibbles(own[row][0], left, inputs);
                    own[row][1] = dot_nibbles(own[row][1], right, inputs);
                }
            }
            UNROLLED for (int half = 0; half < 2; half++) {
                Words both = load<Words>(scales + half * LANES);
                Floats scale = (Floats)(both & ~15u), zero = to_floats((Ints)(both & 15));
                UNROLLED for (int row = 0; row < rows; row++) sums[2 * row + half] +=
                    (to_floats((Ints)nibble_totals(own[row][half])) - zero * x[row].totals[block]) *
                    (scale * x[row].steps[block]);
            }
        }
    }
};
#else
using ByteDot = Int8Quads;
using NibbleDot = Int4;
#endif

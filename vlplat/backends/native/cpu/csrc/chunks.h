// A row's inputs, rounded for a dot product. A NaN is never rounded away.
#pragma once

#include "formats.h"
#include "instructions.h"

// The step that makes the largest of the values `most` steps from zero.
INLINE float step_for(const float* values, int count, float most) {
    Ints largest = {};  // as integers, a NaN is the largest of all
    for (int at = 0; at < count; at += LANES) {
        Ints size = load<Ints>(values + at) & 0x7fffffff;
        largest = size > largest ? size : largest;
    }
    float poison = sum_of((Floats)largest * 0.0f);
    return std::max(largest_of((Floats)largest) / most, 1e-30f) + poison;
}

// The nearest integer is in a word's lower half.
INLINE Words nearest(Floats x) { return (Words)(x + ROUNDER); }

INLINE Words nearest_bfloats(Floats x) {
    Words bits = (Words)x;
    return x != x ? 0x7fc0 - Words{} : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

INLINE void store_narrowed(void* to, Words codes) {
    HalfWords narrow = __builtin_convertvector(codes, HalfWords);
    std::memcpy(to, &narrow, sizeof narrow);
}

// A whole chunk at once, since the compiler narrows one vector to bytes lane by lane.
template <class Byte>
INLINE void store_bytes(Byte* __restrict to, const Words (&codes)[CHUNK / LANES]) {
    for (int at = 0; at < CHUNK; at++) to[at] = load<uint32_t>(reinterpret_cast<const char*>(codes) + 4 * at);
}

INLINE Words in_every_lane(const void* word) { return load<uint32_t>(word) - Words{}; }

struct BFloatChunk {
    uint16_t codes[CHUNK];

    INLINE void put(const float* values) {
        for (int at = 0; at < CHUNK; at += LANES)
            store_narrowed(codes + at, nearest_bfloats(load(values + at)));
    }
};

// value = code * step
struct ShortChunk {
    static constexpr int MOST = 8191;
    static_assert(Index(MOST) * Int16::MOST * CHUNK < Index(1) << 31, "a chunk's sum must fit a word");

    int16_t codes[CHUNK];
    float step;

    INLINE void put(const float* values) {
        float inverse = 1 / (step = step_for(values, CHUNK, MOST));
        for (int at = 0; at < CHUNK; at += LANES)
            store_narrowed(codes + at, nearest(load(values + at) * inverse));
    }
};

// value = code * its block's step. The blocks are short, since a decoder's inputs have outliers.
struct BlockChunk {
    static constexpr int BLOCK = 32;

    int8_t codes[CHUNK];
    float steps[CHUNK / BLOCK], totals[CHUNK / BLOCK];  // the second of each block's codes

    INLINE void put(const float* values) {
        Words rounded[CHUNK / LANES];
        for (int block = 0; block < CHUNK / BLOCK; block++) {
            float inverse = 1 / (steps[block] = step_for(values + block * BLOCK, BLOCK, 127));
            Floats total = {};
            for (int at = block * BLOCK; at < (block + 1) * BLOCK; at += LANES) {
                rounded[at / LANES] = nearest(load(values + at) * inverse);
                total += (Floats)rounded[at / LANES] - ROUNDER;
            }
            totals[block] = sum_of(total);
        }
        store_bytes(codes, rounded);
    }
};

// value = origin + code * step, since what follows a GELU is nearly all on one side of zero.
struct ByteChunk {
    uint8_t codes[CHUNK];
    float origin, step;

    INLINE void put(const float* values) {
        Floats most = load(values), least = most, poison = {};
        for (int at = 0; at < CHUNK; at += LANES) {
            Floats some = load(values + at);
            most = larger(most, some), least = some < least ? some : least, poison += some * 0.0f;
        }
        float lowest = -largest_of(-least);
        step = std::max((largest_of(most) - lowest) / 255, 1e-30f);
        origin = lowest + BYTE_OFFSET * step + sum_of(poison);
        float inverse = 1 / step;
        Words rounded[CHUNK / LANES];
        for (int at = 0; at < CHUNK; at += LANES)
            rounded[at / LANES] = nearest((load(values + at) - lowest) * inverse) - BYTE_OFFSET;
        store_bytes(codes, rounded);
    }
};

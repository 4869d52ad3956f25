// A vision encoder's attention, in which every query sees every key. It takes the keys a chunk at a time,
// with a running softmax, so it never holds more than a tile of scores.
#pragma once

#include "matmul.h"

// [image][head][token][dimension], of which the last lies side by side.
struct Strided {
    float* values;
    Index image, head, token;

    float* at(Index heads, Index pair, Index index) const {
        return values + pair / heads * image + pair % heads * head + index * token;
    }
};

struct FullAttention {
    Strided queries, keys, values, output;
    Index images, heads, query_count, key_count;
    Index size;  // a multiple of 4, and a chunk at most
    Index rounds;
    double scale;
    float* packed;  // for each chunk of each head's keys, room for them and their values in float32 panels
};

namespace full_attention {

// These write a panel of so many inputs from one in float32: its weights, and then any scales.

inline void convert(const Floats* from, Index depth, char* to, FloatChunk*) {
    std::memcpy(to, from, depth * 2 * sizeof(Floats));
}

template <class Round>
INLINE void write_pairs(const Floats* from, Index depth, int half, char* to, Round round) {
    for (Index at = 0; at < depth; at += 2) {
        Words both = (round(from[2 * at + half]) & 0xffff) | round(from[2 * at + 2 + half]) << 16;
        std::memcpy(to + (at + half) * sizeof both, &both, sizeof both);
    }
}

inline void convert(const Floats* from, Index depth, char* to, BFloatChunk*) {
    for (int half = 0; half < 2; half++) write_pairs(from, depth, half, to, nearest_bfloats);
}

inline void convert(const Floats* from, Index depth, char* to, ShortChunk*) {
    for (int half = 0; half < 2; half++) {
        Floats largest = splat(1e-30f), poison = {};
        for (const Floats* at = from + half; at < from + 2 * depth; at += 2)
            largest = larger(largest, larger(*at, -*at)), poison += *at * 0.0f;
        Floats inverse = float(Int16::MOST) / largest;
        write_pairs(from, depth, half, to, [&](Floats x) { return nearest(x * inverse); });
        store(reinterpret_cast<float*>(to + depth * Int16::INPUT_BYTES) + half * LANES, 1 / inverse + poison);
    }
}

// 2^x, for x under 100, to one part in 10,000: as good as the 16 bits that it is rounded to.
INLINE Floats rough_power_of_two(Floats x) {
    x = x < -100.0f ? splat(-100) : x;
    Floats rounded = x + ROUNDER, r = x - (rounded - ROUNDER);
    Floats series = ((0.0551717f * r + 0.2426111f) * r + 0.6932610f) * r + 0.9999281f;
    return (Floats)((Words)series + ((Words)rounded << 23));
}

// These write a row's shares of a chunk of keys, and give their sum by lane. `own` is the largest score in
// the chunk, and `peak` the largest so far. Scores are powers of e in float32, and otherwise of 2.

template <class Score>
INLINE Floats put_shares(FloatChunk& shares, Score score, float, float peak) {
    Floats total = {};
    for (int at = 0; at < CHUNK / LANES; at++) {
        Floats share = exponential(score(at) - peak);
        store(shares.values + at * LANES, share), total += share;
    }
    return total;
}

template <class Score>
INLINE Floats put_shares(BFloatChunk& shares, Score score, float, float peak) {
    Floats total = {};
    for (int at = 0; at < CHUNK / LANES; at++) {
        Floats share = rough_power_of_two(score(at) - peak);
        store_narrowed(shares.codes + at * LANES, nearest_bfloats(share)), total += share;
    }
    return total;
}

// By the chunk's own scale, or one key that draws much attention would round thousands of others to nothing.
template <class Score>
INLINE Floats put_shares(ShortChunk& shares, Score score, float own, float peak) {
    constexpr float BITS = 12.99f;  // under ShortChunk::MOST
    Floats total = {};
    for (int at = 0; at < CHUNK / LANES; at++) {
        Floats share = rough_power_of_two(score(at) - own + BITS);
        store_narrowed(shares.codes + at * LANES, nearest(share)), total += share;
    }
    shares.step = exponential(splat((own - peak - BITS) * 0.693147181f))[0];
    return total * shares.step;
}

template <class F>
struct Kernel : FullAttention {
    using Input = typename F::Input;
    static constexpr bool IS_EXACT = std::is_same_v<Input, FloatChunk>;
    static constexpr int ROWS = F::ROWS, BLOCK = 8 * ROWS, KEY_PANELS = CHUNK / PANEL;
    static constexpr float UNIT = IS_EXACT ? 1 : 1.44269504f;  // of the scores

    Index chunks() const { return whole_parts(key_count, CHUNK); }
    Index value_panels() const { return whole_parts(size, PANEL); }
    static Index panel_bytes(Index depth) { return depth * F::INPUT_BYTES + 4 * F::SCALES; }
    Index values_start() const { return KEY_PANELS * panel_bytes(size); }

    char* chunk_at(Index pair, Index chunk) const {
        Index bytes = values_start() + value_panels() * panel_bytes(CHUNK);
        return reinterpret_cast<char*>(packed) + (pair * chunks() + chunk) * bytes;
    }

    // The keys and then the values, each as a matrix in panels.
    void pack(Index pair, Index chunk) const {
        Index first = chunk * CHUNK, count = std::min<Index>(CHUNK, key_count - first);
        Floats panel[2 * CHUNK];
        auto* floats = reinterpret_cast<float*>(panel);
        char* to = chunk_at(pair, chunk);
        for (Index top = 0; top < count; top += PANEL) {
            if (count - top < PANEL) std::fill_n(panel, 2 * size, Floats{});
            for (Index index = 0; index < std::min<Index>(PANEL, count - top); index++) {
                const float* key = keys.at(heads, pair, first + top + index);
                for (Index at = 0; at < size; at++) floats[at * PANEL + index] = key[at];
            }
            convert(panel, size, to + top / PANEL * panel_bytes(size), static_cast<Input*>(nullptr));
        }
        to += values_start();
        std::fill(panel + 2 * count, panel + 2 * CHUNK, Floats{});
        for (Index at = 0; at < size; at += PANEL, to += panel_bytes(CHUNK)) {
            for (Index index = 0; index < count; index++) {
                const float* value = values.at(heads, pair, first + index) + at;
                panel[2 * index] = load_some(value, size - at);
                panel[2 * index + 1] = load_some(value + LANES, size - at - LANES);
            }
            convert(panel, CHUNK, to, static_cast<Input*>(nullptr));
        }
    }

    struct Tile {
        Floats sums[CHUNK / PANEL][ROWS][2], totals[ROWS];
        Input queries[ROWS];
        float peaks[ROWS];
    };

    static INLINE void add(Index rows, const Input* x, Index used, const char* panel, Index depth,
                           Floats* sums) {
        auto* scales = reinterpret_cast<const float*>(panel + depth * F::INPUT_BYTES);
        matmul::add_rows<F>(rows, x, 0, int(used), panel, scales, sums);
    }

    void add_chunk(Tile& tile, Index rows, const char* chunk, Index count) const {
        Floats scores[KEY_PANELS][ROWS][2] = {};
        Input shares[ROWS];
        for (int panel = 0; panel * PANEL < count; panel++)
            add(rows, tile.queries, size, chunk + panel * panel_bytes(size), size, scores[panel][0]);
        float peaks[ROWS];
        for (Index row = 0; row < rows; row++) {
            for (Index at = count; at < CHUNK; at++)
                scores[at / PANEL][row][at / LANES % 2][at % LANES] = -__builtin_inff();
            Floats left = scores[0][row][0], right = scores[0][row][1];
            UNROLLED for (int panel = 1; panel < KEY_PANELS; panel++)
                left = larger(scores[panel][row][0], left),
                right = larger(scores[panel][row][1], right);
            peaks[row] = largest_of(larger(left, right));
        }
        for (Index row = 0; row < rows; row++) {
            if (peaks[row] > tile.peaks[row]) {
                Floats shrink = exponential(splat((tile.peaks[row] - peaks[row]) / UNIT));
                tile.peaks[row] = peaks[row], tile.totals[row] *= shrink;
                for (Index at = 0; at < 2 * value_panels(); at++) tile.sums[at / 2][row][at % 2] *= shrink;
            }
            auto score = [&](int at) { return scores[at / 2][row][at % 2]; };
            tile.totals[row] += put_shares(shares[row], score, peaks[row], tile.peaks[row]);
        }
        for (Index panel = 0; panel < value_panels(); panel++)
            add(rows, shares, (count + 3) / 4 * 4, chunk + values_start() + panel * panel_bytes(CHUNK), CHUNK,
                tile.sums[panel][0]);
    }

    void attend(Index pair, Index first) const {
        Index rows = std::min<Index>(BLOCK, query_count - first), count = whole_parts(rows, ROWS);
        auto* tiles = static_cast<Tile*>(std::memset(scratch(count * sizeof(Tile)), 0, count * sizeof(Tile)));
        float scaled[CHUNK] = {};
        for (Index row = 0; row < rows; row++) {
            Tile& tile = tiles[row / ROWS];
            const float* query = queries.at(heads, pair, first + row);
            for (Index at = 0; at < size; at++) scaled[at] = query[at] * (float(scale) * UNIT);
            tile.queries[row % ROWS].put(scaled);
            tile.peaks[row % ROWS] = -__builtin_inff();
        }
        for (Index chunk = 0; chunk < chunks(); chunk++)
            for (Index tile = 0; tile < count; tile++)
                add_chunk(tiles[tile], std::min<Index>(ROWS, rows - tile * ROWS), chunk_at(pair, chunk),
                          std::min<Index>(CHUNK, key_count - chunk * CHUNK));
        for (Index row = 0; row < rows; row++) {
            const Tile& tile = tiles[row / ROWS];
            float inverse = 1 / sum_of(tile.totals[row % ROWS]), *to = output.at(heads, pair, first + row);
            for (Index at = 0; at < size; at += LANES)
                store_some(to + at, tile.sums[at / PANEL][row % ROWS][at / LANES % 2] * inverse, size - at);
        }
    }

    void run(Team& team) const {
        Index blocks = whole_parts(query_count, BLOCK);
        team.share(images * heads * chunks(), [&](Index item) { pack(item / chunks(), item % chunks()); });
        team.share(images * heads * blocks,
                   [&](Index item) { attend(item / blocks, item % blocks * BLOCK); });
    }
};

#if defined(HAS_SHORT_DOT)
using Rounding = Kernel<ShortDot<Int16>>;
#elif defined(HAS_BFLOAT_DOT)
using Rounding = Kernel<BFloatDot>;
#else
using Rounding = Kernel<Float32>;
#endif

}  // namespace full_attention

// Every thread of the team calls it.
inline void attend_fully(Team& team, const FullAttention& attention) {
    if (attention.rounds) full_attention::Rounding{attention}.run(team);
    else full_attention::Kernel<Float32>{attention}.run(team);
}

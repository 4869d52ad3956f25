// Attention over the paged cache, which holds float32 or float16.
//
// For each key head, a block holds its values as [token][dimension], and then its keys as [dimension][token].
// So both products run along vectors, and a value's last vector, read whole, stays inside the block.
#pragma once

#include "team.h"

constexpr int BLOCK = 16;  // tokens

struct Heads {
    Index queries, keys, size;
    Index gates;   // after the values, in a row
    Index window;  // the most tokens that one sees

    Index row_width() const { return (queries + 2 * keys + gates) * size; }

    template <class Cached>
    Cached* values_of(Cached* cache, Index block, Index head) const {
        return cache + (block * keys + head) * 2 * BLOCK * size;
    }
};

// One token of a step.
struct Place {
    int32_t position;  // in its sequence
    int32_t visible;   // the end of the tokens that it sees
    int32_t table;     // where that sequence's blocks begin in `Step::blocks`
};

struct Cache {
    void* values;
    Index is_half;

    template <class Use>
    void visit(Use use) const {
        if (is_half) use(static_cast<Half*>(values));
        else use(static_cast<float*>(values));
    }
};

struct Step {
    const Place* places;
    const int32_t* blocks;
    Index rows;
};

namespace attention {

constexpr int MOST_QUERIES = 12;  // that share one pass over the cache

// sums[q] (+)= the sum over i of factors[q][i] * vectors[i]
template <int QUERIES, class Cached>
INLINE void add_products(Floats (&sums)[QUERIES], const float* factors, const Cached* vectors, Index stride,
                         Index count) {
    for (Index i = 0; i < count; i++) {
        Floats vector = widened(vectors + i * stride);
        UNROLLED for (int q = 0; q < QUERIES; q++) sums[q] += vector * factors[q * BLOCK + i];
    }
}

struct Query {
    const float* input;
    float* output;
    Index first, visible;
};

// The queries are of one sequence and one key head. The first sees the earliest token, and the last the
// latest.
template <int QUERIES, class Cached>
void attend(const Heads& heads, const Query* queries, Cached* cache, const int32_t* table, Index head) {
    Index size = heads.size, slices = whole_parts(size, BLOCK), passed = queries[0].first / BLOCK * BLOCK;
    Index length = queries[QUERIES - 1].visible - passed;
    table += passed / BLOCK;
    Index blocks = whole_parts(length, BLOCK);
    using Tile = float[QUERIES][BLOCK];
    Tile* scores = static_cast<Tile*>(scratch((blocks + 2 * slices) * sizeof(Tile)));
    Tile *inputs = scores + blocks, *outputs = inputs + slices;
    float scale = 1 / __builtin_sqrtf(size);
    for (int q = 0; q < QUERIES; q++)
        for (Index at = 0; at < size; at += LANES)
            store(&inputs[at / BLOCK][q][at % BLOCK], load_some(queries[q].input + at, size - at) * scale);

    for (Index block = 0; block < blocks; block++) {
        const Cached* keys = heads.values_of(cache, table[block], head) + BLOCK * size;
        const Cached* next = heads.values_of(cache, table[std::min(block + 1, blocks - 1)], head);
        for (int lane = 0; lane < BLOCK; lane += LANES) {
            Floats sums[QUERIES] = {};
            for (Index at = 0; at < size; at += BLOCK) {
                UNROLLED for (int line = 0; line < 2 * BLOCK * BLOCK; line += 64 / sizeof(Cached))
                    __builtin_prefetch(next + 2 * at * BLOCK + line, 0, 2);
                add_products(sums, inputs[at / BLOCK][0], keys + at * BLOCK + lane, BLOCK,
                             std::min<Index>(BLOCK, size - at));
            }
            UNROLLED for (int q = 0; q < QUERIES; q++) store(scores[block][q] + lane, sums[q]);
        }
    }

    float totals[QUERIES];
    for (int q = 0; q < QUERIES; q++) {
        // These are overwritten, not added to: an unwritten slot can hold NaN.
        for (Index at = 0; at < queries[q].first - passed; at++)
            scores[at / BLOCK][q][at % BLOCK] = -__builtin_inff();
        for (Index at = queries[q].visible - passed; at < blocks * BLOCK; at++)
            scores[at / BLOCK][q][at % BLOCK] = -__builtin_inff();
        Floats most = splat(-__builtin_inff()), total = {};
        for (Index at = 0; at < blocks * BLOCK; at += LANES)
            most = larger(load(&scores[at / BLOCK][q][at % BLOCK]), most);
        float peak = largest_of(most);
        for (Index at = 0; at < blocks * BLOCK; at += LANES) {
            float* some = &scores[at / BLOCK][q][at % BLOCK];
            store(some, exponential(load(some) - peak));
            total += load(some);
        }
        totals[q] = sum_of(total);
    }

    std::memset(outputs, 0, slices * sizeof(Tile));
    for (Index block = 0; block < blocks; block++) {
        const Cached* values = heads.values_of(cache, table[block], head);
        for (Index at = 0; at < size; at += LANES) {
            Floats sums[QUERIES];
            UNROLLED for (int q = 0; q < QUERIES; q++) sums[q] = load(&outputs[at / BLOCK][q][at % BLOCK]);
            add_products(sums, scores[block][0], values + at, size,
                         std::min<Index>(BLOCK, length - block * BLOCK));
            UNROLLED for (int q = 0; q < QUERIES; q++) store(&outputs[at / BLOCK][q][at % BLOCK], sums[q]);
        }
    }
    for (int q = 0; q < QUERIES; q++)
        for (Index at = 0; at < size; at += LANES)
            store_some(queries[q].output + at, load(&outputs[at / BLOCK][q][at % BLOCK]) / totals[q],
                       size - at);
}

template <int QUERIES = MOST_QUERIES, class... Arguments>
INLINE void attend_some(Index count, Arguments... arguments) {
    if (count == QUERIES) attend<QUERIES>(arguments...);
    else if constexpr (QUERIES > 1) attend_some<QUERIES - 1>(count, arguments...);
}

inline void write(const float* from, Index count, float* to, Index stride) {
    for (Index at = 0; at < count; at++) to[at * stride] = from[at];
}

inline void write(const float* from, Index count, Half* to, Index stride) {
    for (Index at = 0; at < count; at += LANES) {
        HalfWords some = to_halves(load_some(from + at, count - at));
        for (int lane = 0; lane < std::min<Index>(LANES, count - at); lane++)
            to[(at + lane) * stride].bits = some[lane];
    }
}

}  // namespace attention

inline void write_cache(const Heads& heads, const Step& step, Index row, const float* keys_values,
                        const Cache& cache) {
    Place place = step.places[row];
    Index block = step.blocks[place.table + place.position / BLOCK], slot = place.position % BLOCK;
    for (Index head = 0; head < heads.keys; head++)
        cache.visit([&](auto* cached) {
            const float *key = keys_values + head * heads.size, *value = key + heads.keys * heads.size;
            auto *values = heads.values_of(cached, block, head), *keys = values + BLOCK * heads.size;
            attention::write(value, heads.size, values + slot * heads.size, 1);
            attention::write(key, heads.size, keys + slot, BLOCK);
        });
}

// Every thread of the team calls it. A key head's queries are numbered token by token, and an item is a run
// of them.
inline void attend(Team& team, const Heads& heads, const Step& step, const float* input, Index stride,
                   const Cache& cache, float* output) {
    using namespace attention;
    Index group = heads.queries / heads.keys, total = step.rows * group;
    Index run = std::clamp<Index>(total * heads.keys / team.size(), 1, MOST_QUERIES),
          runs = whole_parts(total, run);
    team.share(heads.keys * runs, [&](Index item) {
        Index head = item / runs, first = item % runs * run, end = std::min(first + run, total), count = 0;
        Query queries[MOST_QUERIES];
        for (Index at = first; at < end; at++) {
            Index row = at / group, offset = (head * group + at % group) * heads.size;
            Place place = step.places[row];
            queries[count++] = {input + row * stride + offset,
                                output + row * heads.queries * heads.size + offset,
                                std::max<Index>(0, place.position + 1 - heads.window), place.visible};
            if (at + 1 == end || step.places[(at + 1) / group].table != place.table) {
                const int32_t* table = step.blocks + place.table;
                cache.visit([&](auto* cached) { attend_some(count, heads, queries, cached, table, head); });
                count = 0;
            }
        }
    });
}

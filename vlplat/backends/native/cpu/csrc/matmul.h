// Rows times a packed matrix, with the steps before and after it done while the rows are in cache.
#pragma once

#include <type_traits>

#include "amx.h"
#include "team.h"

enum Format : Index { FLOAT32, BFLOAT16, FLOAT16, INT16, INT8, INT8_WITH_ZEROS, INT8_QUADS, INT4, FP8 };
enum Finish : Index { STORE, ADD, TANH_GELU, EXACT_GELU };

struct Matrix {
    const char* weights;
    const float* scales;
    const float* bias;     // whole panels of it
    const int32_t* order;  // the input that each weight multiplies, where they are not in order
    const Amx* amx;        // where the processor has it
    Index format, rounds_inputs, outputs;
    Index depth;  // inputs, padded to a multiple of 4
    Index group;  // inputs that share a scale, also a multiple of 4
};

struct Rows {
    const float* values;
    Index count, width;
    const float* norm = nullptr;  // RMS norm's weight
    float eps = 0;
    bool gated = false;               // a row is `width` gates, and then as many values
    bool gelu = false;                // opens the gates, in the place of SiLU
    const int32_t* picked = nullptr;  // which rows of the values these are, where not all
};

namespace matmul {

constexpr Index TILES = 8, PANELS = 8;  // of a work item, at most
constexpr Index CACHED_BYTES = (REGISTERS == 32 ? 288 : 128)
                               << 10;  // of inputs, well inside a core's L2 cache

// `line` has room for two rows. The chunks of one row lie `stride` apart.
template <class Input>
void pack_row(const Rows& x, Index row, const Matrix& matrix, float* line, Input* chunks, Index stride) {
    const float* values = x.values + (x.picked ? x.picked[row] : row) * x.width * (1 + x.gated);
    Index width = x.width;
    if (x.norm || x.gated) {
        float scale = x.norm ? inverse_rms(values, width, x.eps) : 0;
        for (Index at = 0; at < width; at += LANES) {
            Floats some = load_some(values + at, width - at);
            Floats factor = load_some((x.norm ? x.norm : values + width) + at, width - at);
            store(line + at, (x.norm ? some * scale : x.gelu ? tanh_gelu(some) : silu(some)) * factor);
        }
        values = line;
    }
    if (matrix.order) {
        for (Index at = 0; at < matrix.depth; at++) line[width + at] = values[matrix.order[at]];
        values = line + width, width = matrix.depth;
    }
    Index at = 0;
    for (; at + CHUNK <= width; at += CHUNK) chunks[at / CHUNK * stride].put(values + at);
    if (at < width) {
        float rest[CHUNK] = {};
        std::copy(values + at, values + width, rest);
        chunks[at / CHUNK * stride].put(rest);
    }
}

template <class F, int ROWS = F::ROWS, class... Arguments>
INLINE void add_rows(Index rows, Arguments... arguments) {
    if (rows >= ROWS) F::template add<ROWS>(arguments...);
    else if constexpr (ROWS > 1) add_rows<F, ROWS - 1>(rows, arguments...);
}

// Inputs `from` to `to` of one panel.
template <class F>
void add_panel(const Matrix& matrix, Index panel, Index from, Index to, const typename F::Input* x,
               Index rows, Floats* sums) {
    Index groups = whole_parts(matrix.depth, matrix.group), group = from / matrix.group;
    Index tile =
        whole_parts(rows, whole_parts(rows, F::ROWS));  // even, since a thin one waits on its own sums
    while (from < to) {
        Index start = from / CHUNK * CHUNK, end = std::min({to, start + CHUNK, (group + 1) * matrix.group});
        const char* weights = matrix.weights + (panel * matrix.depth + from) * F::INPUT_BYTES;
        const float* scales = matrix.scales + (panel * groups + group) * F::SCALES;
        Index row = 0;
        if constexpr (std::is_same_v<typename F::Input, BFloatChunk>)
            if (matrix.amx && rows >= Amx::LEAST_ROWS && end - from == CHUNK)
                matrix.amx->add(x + start / CHUNK * rows, row = rows, weights, sums);
        for (; row < rows; row += tile)
            add_rows<F>(std::min(tile, rows - row), x + start / CHUNK * rows + row, int(from - start),
                        int(end - start), weights, scales, sums + 2 * row);
        group += end == (group + 1) * matrix.group;
        from = end;
    }
}

inline void finish_row(const Matrix& matrix, Index first, Index panels, const Floats* sums, Index rows,
                       Finish finish, float* y) {
    for (Index half = 0, at = first * PANEL; half < 2 * panels && at < matrix.outputs; half++, at += LANES) {
        Floats value = sums[half / 2 * 2 * rows + half % 2];
        if (matrix.bias) value += load(matrix.bias + at);
        if (finish == ADD) value += load_some(y + at, matrix.outputs - at);
        else if (finish == TANH_GELU) value = tanh_gelu(value);
        else if (finish == EXACT_GELU) value = exact_gelu(value);
        store_some(y + at, value, matrix.outputs - at);
    }
}

// A work item is a block of rows and a few panels. Each thread packs the block for itself, and so waits for
// none.
template <class F>
void run(Team& team, const Rows& x, const Matrix& matrix, Finish finish, float* y, Index y_stride) {
    using Input = typename F::Input;
    Index block = std::min(x.count, TILES * F::ROWS), blocks = whole_parts(x.count, block);
    Index panels = whole_parts(matrix.outputs, PANEL), chunks = whole_parts(matrix.depth, CHUNK);
    Index wide = std::clamp<Index>(panels * blocks / (8 * team.size()), 1, PANELS),
          strips = whole_parts(panels, wide);
    Index deep = CHUNK * std::max<Index>(1, CACHED_BYTES / (block * sizeof(Input)));

    size_t line_bytes = 4 * (x.width + matrix.depth + LANES), sums_bytes = 4 * wide * block * PANEL;
    auto* sums = static_cast<Floats*>(scratch(sums_bytes + chunks * block * sizeof(Input) + line_bytes));
    auto* packed = reinterpret_cast<Input*>(sums + 2 * wide * block);
    auto* line = reinterpret_cast<float*>(packed + chunks * block);
    Index held = -1;
    team.share(blocks * strips, [&](Index item) {
        Index top = item / strips * block, rows = std::min(block, x.count - top);
        Index first = item % strips * wide, count = std::min(wide, panels - first);
        for (Index row = 0; held != top && row < rows; row++)
            pack_row(x, top + row, matrix, line, packed + row, rows);
        held = top;
        std::fill_n(sums, 2 * count * rows, Floats{});
        for (Index from = 0; from < matrix.depth; from += deep)
            for (Index panel = 0; panel < count; panel++)
                add_panel<F>(matrix, first + panel, from, std::min(from + deep, matrix.depth), packed, rows,
                             sums + 2 * panel * rows);
        for (Index row = 0; row < rows; row++)
            finish_row(matrix, first, count, sums + 2 * row, rows, finish, y + (top + row) * y_stride);
    });
    if (matrix.amx && block >= Amx::LEAST_ROWS)
        matrix.amx->release(true);  // torch's operators set their own tiles
}

}  // namespace matmul

// Every thread of the team calls it.
inline void multiply(Team& team, const Rows& x, const Matrix& matrix, Finish finish, float* y,
                     Index y_stride) {
    using matmul::run;
    constexpr decltype(&run<Float32>) ways[][2] = {
        {run<Float32>, run<Float32>},
        {run<BFloat16>, run<BFloatDot>},
        {run<Float16>, run<Float16>},
        {run<Int16>, run<ShortDot<Int16>>},
        {run<Int8<false>>, run<ShortDot<Int8<false>>>},
        {run<Int8<true>>, run<ShortDot<Int8<true>>>},
        {run<ByteDot>, run<ByteDot>},
        {run<Int4>, run<NibbleDot>},
        {run<Float8>, run<Float8>},
    };
    ways[matrix.format][matrix.rounds_inputs](team, x, matrix, finish, y, y_stride);
}

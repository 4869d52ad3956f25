// AMX, through the oneDNN inside torch, whose tiles take a bfloat16 panel just as it lies.
#pragma once

#include "dots.h"

// at::native::cpublas::brgemm and brgemm_release
struct Amx {
    void (*multiply)(Index m, Index n, Index k, Index a_stride, Index b_stride, Index c_stride, bool adds,
                     const void* a, const void* b, float* c, bool in_pairs);
    void (*release)(bool in_pairs);

    static constexpr Index LEAST_ROWS = 16;  // fewer wait on memory

    // An exception must not leave an OpenMP thread. The NaNs fail the check at load, or else the request.
    void add(const BFloatChunk* x, Index rows, const char* weights, Floats* sums) const {
        try {
            multiply(rows, PANEL, CHUNK, CHUNK, PANEL, PANEL, true, x, weights,
                     reinterpret_cast<float*>(sums), true);
        } catch (...) {
            std::fill_n(sums, 2 * rows, splat(__builtin_nanf("")));
        }
    }
};

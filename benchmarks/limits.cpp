// What this machine's cores can do at best, together: read memory, and multiply numbers that are in
// registers.
//
//   c++ -O3 -march=native -fopenmp -std=c++17 benchmarks/limits.cpp -o /tmp/limits && /tmp/limits
#include <omp.h>
#include <sys/mman.h>

#include <cstdio>

#include "../vlplat/backends/native/cpu/csrc/instructions.h"

// The best of several runs of `work` on every thread, in units of 10^9 a second.
template <class Work>
double best_rate(double amount, Work work) {
    double best = 0;
    for (int run = 0; run < 9; run++) {
        double start = omp_get_wtime();
#pragma omp parallel
        work();
        best = std::max(best, amount * omp_get_max_threads() / (omp_get_wtime() - start) / 1e9);
    }
    return best;
}

template <class Vector>
INLINE void hide(Vector& vector) {
#if defined(__x86_64__)
    asm volatile("" : "+v"(vector));
#else
    asm volatile("" : "+w"(vector));
#endif
}

template <class Sums, class Dot>
void report(const char* name, int in_word, Dot dot) {
    constexpr int SUMS = 12, STEPS = 20'000'000;
    double rate = best_rate(2.0 * in_word * LANES * SUMS * STEPS, [&] {
        Sums sums[SUMS] = {};
        Words a = {}, b = {};
        for (int step = 0; step < STEPS; step++)
            UNROLLED for (Sums& own : sums) hide(a), own = dot(own, a, b), hide(own), hide(b);
    });
    std::printf("%s: %.0f GOP/s\n", name, rate);
}

int main() {
    constexpr size_t BYTES = 1 << 30;  // for each thread
    size_t all = BYTES * omp_get_max_threads();
    void* memory = mmap(nullptr, all, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) return std::perror("1 GiB for each thread"), 1;
    madvise(memory, all, MADV_HUGEPAGE);
    std::memset(memory, 1, all);
    double rate = best_rate(BYTES, [&] {
        const char* own = static_cast<char*>(memory) + BYTES * omp_get_thread_num();
        Words total = {};
        for (size_t at = 0; at < BYTES; at += sizeof total) {
            if (at % 64 == 0) __builtin_prefetch(own + at + 4096, 0, 0);
            total += load<Words>(own + at);
        }
        hide(total);
    });
    std::printf("reading memory: %.1f GB/s\n", rate);

    report<Floats>("float32", 1, [](Floats sums, Words a, Words b) { return sums + (Floats)a * (Floats)b; });
#if defined(HAS_BFLOAT_DOT)
    report<Floats>("bfloat16", 2, [](auto... all) { return dot_bfloats(all...); });
#endif
#if defined(HAS_SHORT_DOT)
    report<Words>("16-bit integers", 2, [](auto... all) { return dot_shorts(all...); });
#endif
#if defined(HAS_BYTE_DOT)
    report<Words>("8-bit integers", 4, [](auto... all) { return dot_bytes(all...); });
    report<Words>("4 by 8 bits", 4, [](auto... all) { return dot_nibbles(all...); });
#endif
}

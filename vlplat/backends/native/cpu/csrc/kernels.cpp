// What Python calls. library.py mirrors the structures, and checks what it passes.
#include "attention.h"
#include "delta_net.h"
#include "experts.h"
#include "full_attention.h"
#include "processor.h"
#include "projection.h"

#define EXPORTED extern "C" __attribute__((visibility("default")))

struct Mixer {
    Projection input, output;
    const float* qk_norm;
    Heads heads;
    const DeltaNet* delta_net;  // in the place of attention
};

struct Layer {
    Mixer mixer;
    Mlp mlp;
    const Mixture* mixture;  // in its place
    const float *mixer_norm, *feed_forward_norm;
    Index hidden;
    double eps;
};

// QK norm, then RoPE. A head's elements come in pairs, as do the rotation's cosines and sines.
static void turn(const Mixer& mixer, float eps, float* qkv, const float* rotation, bool rotation_by_head) {
    Index size = mixer.heads.size;
    for (Index head = 0; head < mixer.heads.queries + mixer.heads.keys; head++) {
        float* __restrict x = qkv + head * size;
        if (mixer.qk_norm) {
            float scale = inverse_rms(x, size, eps);
            for (Index at = 0; at < size; at++) x[at] = x[at] * scale * mixer.qk_norm[head * size + at];
        }
        const float* by = rotation + rotation_by_head * head * size;
        for (Index at = 0; at < size; at += 2) {
            float real = x[at], imaginary = x[at + 1];
            x[at] = real * by[at] - imaginary * by[at + 1];
            x[at + 1] = real * by[at + 1] + imaginary * by[at];
        }
    }
}

static void gate(float* attended, const float* gates, Index width) {
    for (Index at = 0; at < width; at += LANES) {
        Floats open = 1 + exponential(-load_some(gates + at, width - at));
        store_some(attended + at, load_some(attended + at, width - at) / open, width - at);
    }
}

// These add their result to `hidden`, which may be what `x` reads through a norm.

static void add_attention(Team& team, const Mixer& mixer, const Rows& x, const Step& step, Cache cache,
                          const float* rotation, Index rotated_heads, float* work, float* hidden) {
    const Heads& heads = mixer.heads;
    Index width = heads.row_width(), attended_width = heads.queries * heads.size;
    float* attended = work + x.count * width;
    project(team, x, mixer.input, STORE, work, width);
    team.share(x.count, [&](Index row) {
        turn(mixer, x.eps, work + row * width, rotation + row * rotated_heads * heads.size,
             rotated_heads > 1);
        write_cache(heads, step, row, work + row * width + attended_width, cache);
    });
    attend(team, heads, step, work, width, cache, attended);
    if (heads.gates)
        team.share(x.count, [&](Index row) {
            gate(attended + row * attended_width, work + (row + 1) * width - attended_width, attended_width);
        });
    project(team, {attended, x.count, attended_width}, mixer.output, ADD, hidden, x.width);
}

static void add_delta_net(Team& team, const Mixer& mixer, const Rows& x, const RecurrentStep& step,
                          float* states, float* work, float* hidden) {
    const DeltaNet& net = *mixer.delta_net;
    float *mixed = work + x.count * net.row_width(), *read = mixed + x.count * net.channels();
    project(team, x, mixer.input, STORE, work, net.row_width());
    run_delta_net(team, net, step, work, mixed, states, x.eps, read);
    project(team, {read, x.count, net.values()}, mixer.output, ADD, hidden, x.width);
}

static void add_mlp(Team& team, const Mlp& mlp, const Rows& x, float* work, float* hidden) {
    mlp.widen(team, x, work);
    mlp.narrow(team, work, x.count, ADD, hidden, x.width);
}

EXPORTED Index panel_width() { return PANEL; }

// Whether this processor can run one of build.py's variants.
EXPORTED Index can_run(const char* variant) { return processor_has(variant); }

// Those of this build that beat float32 on this processor, as library.py's `Dot`.
EXPORTED Index dot_products() {
    Index dots = 0;
#if defined(HAS_SHORT_DOT)
    dots |= 1;
#endif
#if defined(HAS_BYTE_DOT)
    dots |= 2;
#endif
#if defined(HAS_WIDE_BYTE_SUMS)
    dots |= 4;
#endif
#if defined(HAS_BFLOAT_DOT)
    dots |= 8 * !IS_INTEL;  // there it has half the rate of the one for shorts, or less
#endif
    return dots;
}

EXPORTED void linear(const Matrix* matrix, const float* x, Index rows, Index width, Index finish, float* y,
                     Index threads) {
    with_team(threads, [&](Team& team) {
        multiply(team, {x, rows, width}, *matrix, Finish(finish), y, matrix->outputs);
    });
}

EXPORTED void attend_fully(const FullAttention* attention, Index threads) {
    with_team(threads, [&](Team& team) { attend_fully(team, *attention); });
}

// A mixer alone, for a layer that is written in torch. With no keys and values, the cache is only read.
EXPORTED void attend_paged(const Heads* heads, const Step* step, const float* queries, Index query_stride,
                           const float* keys_values, Index stride, Cache cache, float* output,
                           Index threads) {
    with_team(threads, [&](Team& team) {
        if (keys_values)
            team.share(step->rows, [&](Index row) {
                write_cache(*heads, *step, row, keys_values + row * stride, cache);
            });
        attend(team, *heads, *step, queries, query_stride, cache, output);
    });
}

EXPORTED void mix_recurrently(const DeltaNet* net, const RecurrentStep* step, float* projected, float* work,
                              float* states, double eps, float* output, Index threads) {
    with_team(threads,
              [&](Team& team) { run_delta_net(team, *net, *step, projected, work, states, eps, output); });
}

enum Halves : Index { MIXER = 1, FEED_FORWARD = 2 };

// `step` is of the mixer's kind. `work` has room, for each row, for what the larger half of the layer needs.
// The results are added to `output`: the hidden states themselves, or a rank's term of one half's sum.
EXPORTED void run_layer(const Layer* layer, Cache cache, const void* step, Index rows, const float* hidden,
                        const float* rotation, Index rotated_heads, float* work, Index threads, Index halves,
                        float* output) {
    const Mixer& mixer = layer->mixer;
    with_team(threads, [&](Team& team) {
        Rows x = {hidden, rows, layer->hidden, layer->mixer_norm, float(layer->eps)};
        if (halves & MIXER && mixer.delta_net)
            add_delta_net(team, mixer, x, *static_cast<const RecurrentStep*>(step),
                          static_cast<float*>(cache.values), work, output);
        else if (halves & MIXER)
            add_attention(team, mixer, x, *static_cast<const Step*>(step), cache, rotation, rotated_heads,
                          work, output);
        if (!(halves & FEED_FORWARD)) return;
        x.norm = layer->feed_forward_norm;
        if (layer->mixture) add_mixture(team, *layer->mixture, x, work, output);
        else add_mlp(team, layer->mlp, x, work, output);
    });
}

EXPORTED void run_experts(const Experts* experts, const float* x, Index rows, Index width,
                          const int32_t* chosen, const float* shares, float* work, float* y, Index threads) {
    with_team(threads,
              [&](Team& team) { add_experts(team, *experts, {x, rows, width}, chosen, shares, work, y); });
}

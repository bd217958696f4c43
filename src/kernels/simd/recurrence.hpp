// What carries a state from token to token: a short convolution, and the recurrences of linear attention.
//
// Each token meets the same operations whatever its batch, so a draft changes no logit.
#pragma once

#include "rows.hpp"

namespace kernels {
namespace {

template <int kTaps>
void convolve_with(const Convolution& job, const Output& output) {
    constexpr int kKept = kTaps - 1, kMost = Convolution::kMostChannels;
    alignas(kCacheLine) float taps[kTaps][kMost], window[kKept][kMost];
    Floats values[kMost / kLanes];
    const int channels = job.channels;
    for (int channel = 0; channel < channels; ++channel) {
        for (int tap = 0; tap < kTaps; ++tap) taps[tap][channel] = job.weights[channel * kTaps + tap];
    }
    for (int channel = 0; channel < channels; ++channel) {
        for (int tap = 0; tap < kKept; ++tap) window[tap][channel] = job.state.before[channel * kKept + tap];
    }
    for (int token = 0; token < job.tokens; ++token) {
        const float* input = job.inputs + token * job.input_stride;
        float* result = output.data + (job.first_row + token) * output.stride + job.first_channel;
        for (int at = 0; at < channels; at += kLanes) {
            prefetch(input + 4 * job.input_stride + at);
            prefetch(result + 4 * output.stride + at);
            Floats later = load<Floats>(input + at), sum = later * load<Floats>(taps[kKept] + at);
            UNROLLED_FOR (int tap = kKept - 1; tap >= 0; --tap) {
                const Floats earlier = load<Floats>(window[tap] + at);
                store(window[tap] + at, later);
                sum = fma(later = earlier, load<Floats>(taps[tap] + at), sum);
            }
            values[at / kLanes] = sum;
        }
        apply_stages(output, {job.first_row + token}, 1, job.first_channel, channels / kLanes, values);
        for (int at = 0; at < channels; at += kLanes) store(result + at, values[at / kLanes]);
        if (float* __restrict kept = job.state.after(job.tokens - 1 - token)) {
            for (int channel = 0; channel < channels; ++channel) {
                for (int tap = 0; tap < kKept; ++tap) kept[channel * kKept + tap] = window[tap][channel];
            }
        }
    }
}

void convolve(const Convolution& job, const Output& output) {
    job.taps == 3 ? convolve_with<3>(job, output) : convolve_with<4>(job, output);
}

// A lane is one of the values' dimensions, so no sum crosses lanes. With S the state, each token does
//     S = decay * S,    change = strength * (value - key . S),    S += key x change,    output = query . S
// in one pass over S, which also takes the next token's key . S. Mamba's scan lacks that term.
template <bool kCorrects>
class Recurring {
public:
    explicit Recurring(const Recurrence& job) : job_(job), size_(job.size) {}

    void run() {
        const size_t stride = size_ * sizeof(float);
        rows_to_tile(job_.state.before, stride, size_, state_);
        Floats recalled[kTileVectors]{};
        prepare(0);
        if constexpr (kCorrects) {
            for (int i = 0; i < size_; ++i) {
                UNROLLED_FOR (int v = 0; v < kTileVectors; ++v)
                    recalled[v] = fma(state_[i][v], splat(probe_[i]), recalled[v]);
            }
        }
        for (int token = 0; token < job_.tokens; ++token) {
            if (token + 1 < job_.tokens) prepare(token + 1);
            token ? step<false>(token, recalled) : step<true>(token, recalled);
            if (float* kept = job_.state.after(job_.tokens - 1 - token)) tile_to_rows(state_, size_, kept, stride);
        }
    }

private:
    static constexpr int kMost = Recurrence::kLargestSize, kAhead = 4;

    // Its decays, and what its key recalls from a state that has yet to decay.
    KERNELS_INLINE void prepare(int token) {
        const float *gates = job_.gates.at(token), *key = job_.keys.at(token);
        const Floats given = splat(*gates), strength = splat(*job_.strengths.at(token));
        const Floats own = kCorrects ? strength : softplus(strength), shared = exp(kCorrects ? given : given * own);
        strengths_[token % 2] = own;
        for (int i = 0; i < size_; i += kLanes) {
            const Floats decay = job_.has_gate_for_each_key ? exp(load<Floats>(gates + i)) : shared;
            store(decays_[token % 2] + i, decay);
            if (kCorrects) store(probe_ + i, decay * load<Floats>(key + i));
            prefetch(job_.keys.at(token + kAhead) + i);
            prefetch(job_.queries.at(token + kAhead) + i);
        }
    }

    template <bool kFetchesState>
    KERNELS_INLINE void step(int token, Floats (&recalled)[kTileVectors]) {
        const float *key = job_.keys.at(token), *query = job_.queries.at(token), *decays = decays_[token % 2];
        float* result = job_.outputs + token * job_.output_stride;
        Floats change[kTileVectors], output[kTileVectors]{};
        UNROLLED_FOR (int v = 0; v < kTileVectors; ++v) {
            prefetch(job_.values.at(token + kAhead) + v * kLanes);
            prefetch(result + kAhead * job_.output_stride + v * kLanes);
            change[v] = (load<Floats>(job_.values.at(token) + v * kLanes) - recalled[v]) * strengths_[token % 2];
            recalled[v] = Floats{};
        }
        PAIRED_FOR (int i = 0; i < size_; ++i) {
            UNROLLED_FOR (int v = 0; v < kTileVectors; ++v) {
                if (kFetchesState) prefetch(job_.state.before + (size_ + i) * kTileRows + v * kLanes);  // the next tile's
                const Floats entry = state_[i][v] = fma(splat(key[i]), change[v], state_[i][v] * decays[i]);
                output[v] = fma(entry, splat(query[i]), output[v]);
                if (kCorrects) recalled[v] = fma(entry, splat(probe_[i]), recalled[v]);
            }
        }
        UNROLLED_FOR (int v = 0; v < kTileVectors; ++v) store(result + v * kLanes, output[v] * job_.scale);
    }

    const Recurrence& job_;
    const int size_;
    Floats state_[kMost][kTileVectors], strengths_[2];
    alignas(kCacheLine) float decays_[2][kMost], probe_[kMost];
};

void recur(const Recurrence& job) { job.corrects ? Recurring<true>(job).run() : Recurring<false>(job).run(); }

}  // namespace
}  // namespace kernels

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
template <bool kCorrects, bool kGatesEachKey>
class Recurring {
public:
    explicit Recurring(const Recurrence& job) : job_(job), size_(job.size) {}

    void run() {
        const size_t stride = size_ * sizeof(float);
        rows_to_tile(job_.state.before, stride, size_, state_);
        Sums recalled{};
        const float* probe = prepare(0);
        if constexpr (kCorrects) {
            each([&](int i, int turn, int v) KERNELS_LAMBDA {
                recalled[turn][v] = fma(state_[i][v], splat(probe[i]), recalled[turn][v]);
            });
        }
        for (int token = 0; token < job_.tokens; ++token) {
            if (token + 1 < job_.tokens) probe = prepare(token + 1);
            token ? step<false>(token, probe, recalled) : step<true>(token, probe, recalled);
            if (float* kept = job_.state.after(job_.tokens - 1 - token)) tile_to_rows(state_, size_, kept, stride);
        }
    }

private:
    static constexpr int kMost = Recurrence::kLargestSize, kAhead = 4;
    using Sums = Floats[2][kTileVectors];  // two take turns, to cover the latency

    template <class Visit>
    KERNELS_INLINE void each(Visit visit) const {
        for (int i = 0; i < size_; i += 2) {
            UNROLLED_FOR (int turn = 0; turn < 2; ++turn) {
                UNROLLED_FOR (int v = 0; v < kTileVectors; ++v) visit(i + turn, turn, v);
            }
        }
    }

    // Works out its decays. Returns its key, which must decay too if each dimension does so at its own rate.
    KERNELS_INLINE const float* prepare(int token) {
        const float *gates = job_.gates.at(token), *key = job_.keys.at(token);
        const Floats given = splat(*job_.strengths.at(token)), strength = kCorrects ? given : softplus(given);
        strengths_[token % 2] = strength;
        if (!kGatesEachKey) store(decays_[token % 2], exp(kCorrects ? splat(*gates) : *gates * strength));
        for (int i = 0; i < size_; i += kLanes) {
            prefetch(job_.keys.at(token + kAhead) + i);
            prefetch(job_.queries.at(token + kAhead) + i);
            if (!kGatesEachKey) continue;
            const Floats decay = exp(load<Floats>(gates + i));
            store(decays_[token % 2] + i, decay);
            store(probe_ + i, decay * load<Floats>(key + i));
        }
        return kGatesEachKey ? probe_ : key;
    }

    template <bool kFetchesState>
    KERNELS_INLINE void step(int token, const float* probe, Sums& recalled) {
        const float *key = job_.keys.at(token), *query = job_.queries.at(token), *decays = decays_[token % 2];
        const float* next_tile = job_.state.before + size_ * kTileRows;
        const Floats shared_decay = kGatesEachKey ? splat(1) : load<Floats>(decays);
        float* result = job_.outputs + token * job_.output_stride;
        Floats change[kTileVectors];
        Sums output{};
        UNROLLED_FOR (int v = 0; v < kTileVectors; ++v) {
            prefetch(job_.values.at(token + kAhead) + v * kLanes);
            prefetch(result + kAhead * job_.output_stride + v * kLanes);
            const Floats value = load<Floats>(job_.values.at(token) + v * kLanes);
            change[v] = fma(recalled[0][v] + recalled[1][v], -shared_decay, value) * strengths_[token % 2];
            recalled[0][v] = recalled[1][v] = Floats{};
        }
        each([&](int i, int turn, int v) KERNELS_LAMBDA {
            if (kFetchesState) prefetch(next_tile + i * kTileRows + v * kLanes);
            const Floats decayed = state_[i][v] * (kGatesEachKey ? splat(decays[i]) : shared_decay);
            const Floats entry = state_[i][v] = fma(splat(key[i]), change[v], decayed);
            output[turn][v] = fma(entry, splat(query[i]), output[turn][v]);
            if (kCorrects) recalled[turn][v] = fma(entry, splat(probe[i]), recalled[turn][v]);
        });
        UNROLLED_FOR (int v = 0; v < kTileVectors; ++v)
            store(result + v * kLanes, (output[0][v] + output[1][v]) * job_.scale);
    }

    const Recurrence& job_;
    const int size_;
    Floats state_[kMost][kTileVectors], strengths_[2];
    alignas(kCacheLine) float decays_[2][kMost], probe_[kMost];
};

void recur(const Recurrence& job) {
    if (!job.corrects) return Recurring<false, false>(job).run();
    job.has_gate_for_each_key ? Recurring<true, true>(job).run() : Recurring<true, false>(job).run();
}

}  // namespace
}  // namespace kernels

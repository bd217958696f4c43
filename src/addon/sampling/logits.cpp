// The inner loops have fixed lengths and no branches, so that compilers vectorise them without intrinsics.
#include "logits.hpp"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstring>

#if defined(__x86_64__) && defined(__GLIBC__)
#define VECTORISED __attribute__((target_clones("avx2", "default")))
#else
#define VECTORISED
#endif

namespace addon {
namespace {

constexpr size_t kBlock = 32;

struct Entry {
    float logit;
    int32_t id;
};

constexpr auto better = [](const Entry& a, const Entry& b) {
    return a.logit > b.logit || (a.logit == b.logit && a.id < b.id);
};

// exp(x) for x <= 0, to 3e-7 relative; 0 below the normal floats and for NaN.
inline float exp_of_negative(float x) {
    const float clamped = x > -87.0f ? x : -87.0f;
    const int32_t power = int32_t(clamped * 1.44269504f - 0.5f);
    const float r = clamped - float(power) * 0.693359375f + float(power) * 2.12194440e-4f;  // ln 2, in two parts
    const float series =
        1 + r * (1 + r * (1 / 2.f + r * (1 / 6.f + r * (1 / 24.f + r * (1 / 120.f + r * (1 / 720.f))))));
    const int32_t bits = x > -87.0f ? (power + 127) << 23 : 0;
    float scale;
    std::memcpy(&scale, &bits, sizeof scale);
    return series * scale;
}

// The first block at or after `start` that has a logit above `bar`; else the start of the row's ragged end.
VECTORISED size_t next_block_above(const float* row, size_t start, size_t size, float bar) {
    for (; start + kBlock <= size; start += kBlock) {
        int32_t above = 0;
#pragma GCC unroll 1
        for (size_t i = 0; i < kBlock; ++i) above |= -int32_t(row[start + i] > bar);
        if (above) break;
    }
    return start;
}

VECTORISED double weigh_into(const float* row, size_t size, float top, float scale, float* weights) {
    for (size_t i = 0; i < size; ++i) weights[i] = exp_of_negative((row[i] - top) * scale);
    double lanes[kBlock] = {};
    size_t done = 0;
    for (; done + kBlock <= size; done += kBlock) {
        for (size_t i = 0; i < kBlock; ++i) lanes[i] += weights[done + i];
    }
    double sum = 0;
    for (; done < size; ++done) sum += weights[done];
    for (const double lane : lanes) sum += lane;
    return sum;
}

VECTORISED float highest_in(const float* row, size_t size) {
    float lanes[kBlock];
    std::fill_n(lanes, kBlock, -INFINITY);
    size_t done = 0;
    for (; done + kBlock <= size; done += kBlock) {
#pragma GCC unroll 1
        for (size_t i = 0; i < kBlock; ++i) lanes[i] = row[done + i] > lanes[i] ? row[done + i] : lanes[i];
    }
    float top = -INFINITY;
    for (; done < size; ++done) top = std::max(top, row[done]);
    for (const float lane : lanes) top = std::max(top, lane);
    return top;
}

// A value that at least `count` logits exceed, or -inf. Each lane's highest is a different token,
// so one pass over the row's start spares the selection most of the bar's slow climb.
VECTORISED float first_bar(const float* row, size_t size, size_t count) {
    constexpr size_t kLanes = 128, kSurveyed = 16384;
    if (count < 2 || count > kLanes) return -INFINITY;
    float lanes[kLanes];
    std::fill_n(lanes, kLanes, -INFINITY);
    for (size_t done = 0; done + kLanes <= std::min(size, kSurveyed); done += kLanes) {
#pragma GCC unroll 1
        for (size_t i = 0; i < kLanes; ++i) lanes[i] = row[done + i] > lanes[i] ? row[done + i] : lanes[i];
    }
    std::nth_element(lanes, lanes + kLanes - count, lanes + kLanes);
    return std::nextafter(lanes[kLanes - count], -INFINITY);
}

}  // namespace

float highest(const float* row, size_t size) { return highest_in(row, size); }

// Keeps what beats the worst of the best so far. That bar soon rises above nearly every block.
void select_best(const float* row, size_t size, size_t count, Candidates& out) {
    thread_local std::vector<Entry> storage;
    storage.resize(2 * count + kBlock);
    Entry* const kept = storage.data();
    size_t held = 0;
    float bar = first_bar(row, size, count);
    for (size_t start = 0; (start = next_block_above(row, start, size, bar)) < size; start += kBlock) {
        for (size_t i = start; i < std::min(start + kBlock, size); ++i) {
            kept[held] = {row[i], int32_t(i)};
            held += row[i] > bar;
        }
        if (held >= 2 * count) {
            std::nth_element(kept, kept + count - 1, kept + held, better);
            held = count;
            bar = kept[count - 1].logit;
        }
    }
    std::sort(kept, kept + held, better);
    out.resize(std::min(held, count));
    for (size_t i = 0; i < out.size(); ++i) {
        out.ids[i] = kept[i].id;
        out.logits[i] = kept[i].logit;
    }
}

void select_from(const float* row, size_t size, float floor, Candidates& out) {
    const float bar = std::nextafter(std::max(floor, -FLT_MAX), -INFINITY);
    size_t held = 0;
    for (size_t start = 0; (start = next_block_above(row, start, size, bar)) < size; start += kBlock) {
        if (out.size() < held + kBlock) out.resize(2 * held + kBlock);
        for (size_t i = start; i < std::min(start + kBlock, size); ++i) {
            out.ids[held] = int32_t(i);
            out.logits[held] = row[i];
            held += row[i] > bar;
        }
    }
    out.resize(held);
}

// Sorts only the tokens near the cut: a histogram of the weights finds where that is.
void select_nucleus(const float* row, size_t size, double share, Candidates& out) {
    thread_local std::vector<float> weights;
    const float top = highest(row, size);
    if (std::isinf(top)) return select_best(row, size, 1, out);
    const double total = weigh(row, size, top, 1.0f, weights);
    const double wanted = share * total;

    // The tokens below this floor cannot together weigh as much as what the cut leaves out.
    select_from(row, size, top + float(std::log((total - wanted) / double(size))) - 0.01f, out);
    if (out.size() < 2) return;
    weigh(out.logits.data(), out.size(), top, 1.0f, weights);

    constexpr int kBins = 1024;
    const float lowest = *std::min_element(out.logits.begin(), out.logits.end());
    const float bins_per_logit = float(kBins - 1) / std::max(top - lowest, 1e-6f);
    const auto bin_of = [&](size_t i) { return int(std::min(float(kBins - 1), (top - out.logits[i]) * bins_per_logit)); };
    double bins[kBins] = {};
    const float* const weight = weights.data();
    for (size_t i = 0; i < out.size(); ++i) bins[bin_of(i)] += weight[i];
    double reached = 0;
    int cut = 0;
    while (cut < kBins - 1 && reached + bins[cut] < wanted) reached += bins[cut++];

    std::vector<Entry> edge;
    out.keep_if([&](size_t i) {
        const int bin = bin_of(i);
        if (bin == cut) edge.push_back({out.logits[i], out.ids[i]});
        return bin < cut;
    });
    if (!std::is_sorted(edge.begin(), edge.end(), better)) std::sort(edge.begin(), edge.end(), better);
    for (const Entry& entry : edge) {
        out.ids.push_back(entry.id);
        out.logits.push_back(entry.logit);
        if ((reached += exp_of_negative(entry.logit - top)) >= wanted) break;
    }
}

double weigh(const float* row, size_t size, float top, float temperature, std::vector<float>& weights) {
    if (weights.size() < size) weights.resize(size);
    return weigh_into(row, size, top, std::min(1.0f / temperature, FLT_MAX), weights.data());
}

void apply_bitmask(float* row, size_t size, const uint32_t* bits) {
    for (size_t start = 0; start < size; start += 32) {
        const uint32_t word = bits[start / 32];
        const size_t count = std::min<size_t>(32, size - start);
        if (word == 0) {
            std::fill_n(row + start, count, -INFINITY);
        } else if (word != UINT32_MAX) {
            for (size_t i = 0; i < count; ++i) row[start + i] = word >> i & 1 ? row[start + i] : -INFINITY;
        }
    }
}

double log_total(const float* row, size_t size) {
    thread_local std::vector<float> weights;
    const float top = highest(row, size);
    return top + std::log(weigh(row, size, top, 1.0f, weights));
}

}  // namespace addon

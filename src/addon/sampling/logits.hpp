// Vectorised passes over one row of logits. NaN and -inf are never selected and weigh nothing.
#pragma once

#include <stddef.h>
#include <stdint.h>

#include <vector>

namespace addon {

// Tokens with their logits, as parallel arrays so that the kernels can run over them.
struct Candidates {
    std::vector<int32_t> ids;
    std::vector<float> logits;

    size_t size() const { return ids.size(); }
    void resize(size_t size) {
        ids.resize(size);
        logits.resize(size);
    }
    // Drops those for which `keep(index)` is false; the rest stay in order.
    template <class Keep>
    void keep_if(Keep keep) {
        size_t kept = 0;
        for (size_t i = 0; i < size(); ++i) {
            const bool wanted = keep(i);
            ids[kept] = ids[i];
            logits[kept] = logits[i];
            kept += wanted;
        }
        resize(kept);
    }
};

float highest(const float* row, size_t size);

// The `count` highest, best first; among equals the lowest id wins.
void select_best(const float* row, size_t size, size_t count, Candidates& out);

// Every token whose logit is at least `floor`, in order of id.
void select_from(const float* row, size_t size, float floor, Candidates& out);

// The fewest of the highest tokens whose softmax reaches `share`, in no particular order.
void select_nucleus(const float* row, size_t size, double share, Candidates& out);

// Fills `weights` with exp((logit - top) / temperature) and returns their sum.
double weigh(const float* row, size_t size, float top, float temperature, std::vector<float>& weights);

// Sets to -inf each logit whose bit is clear.
void apply_bitmask(float* row, size_t size, const uint32_t* bits);

// What to subtract from a logit for the natural logarithm of its share of the row's softmax.
double log_total(const float* row, size_t size);

}  // namespace addon

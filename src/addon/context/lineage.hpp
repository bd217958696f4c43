// Tells whether two sequences, or one at two times, begin with the very same cells, even if no tokens describe those.
#pragma once

#include <atomic>
#include <cstdint>
#include <iterator>
#include <map>

#include "llama.h"

namespace addon {

class Lineage {
public:
    // The cells from this position on are no longer those that any other lineage has. Appending changes nothing.
    void branch(llama_pos position) {
        branches_.erase(branches_.lower_bound(position), branches_.end());
        branches_.emplace(position, ++count_);
    }

    // Of two that both reach `position`.
    bool agrees_through(llama_pos position, const Lineage& other) const { return at(position) == other.at(position); }

private:
    // A branch ends all later ones, so the number at a position also stands for everything before it.
    uint64_t at(llama_pos position) const { return std::prev(branches_.upper_bound(position))->second; }

    static inline std::atomic<uint64_t> count_{0};
    std::map<llama_pos, uint64_t> branches_{{0, ++count_}};  // by first position
};

}  // namespace addon

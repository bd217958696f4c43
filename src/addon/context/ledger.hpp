// What one sequence holds. llama.cpp reports only its lowest and highest position.
#pragma once

#include <algorithm>
#include <vector>

#include "llama.h"

namespace addon {

class Ledger {
public:
    struct Cell {
        llama_pos position;
        llama_token token;  // -1 when unknown
    };

    std::vector<Cell> cells;  // by position
    bool counted = true;      // false after a restore, which may hide gaps

    // Whether evaluating exactly these tokens, from position 0 and with no adapter, gives this state.
    bool is_reproduced_by(const std::vector<llama_token>& tokens) const {
        const auto same = [](const Cell& cell, llama_token token) { return cell.token == token; };
        return plain_ == cells.size() && std::equal(cells.begin(), cells.end(), tokens.begin(), tokens.end(), same);
    }

    // Whether both have the cells that the same tokens alone give, up to this position.
    bool agrees_through(llama_pos position, const Ledger& other) const {
        const auto same = [](const Cell& a, const Cell& b) { return a.token == b.token; };
        const size_t count = position + 1;
        return std::min(plain_, other.plain_) >= count && std::equal(cells.begin(), cells.begin() + count, other.cells.begin(), same);
    }

    // Whether it is known to have a cell there.
    bool holds(llama_pos position) const {
        return std::any_of(cells.rbegin(), cells.rend(), [&](const Cell& cell) { return cell.position == position; });
    }

    void append(Cell cell, bool plain) {
        if (plain && cell.token != LLAMA_TOKEN_NULL && plain_ == cells.size() && size_t(cell.position) == plain_) ++plain_;
        cells.push_back(cell);
    }

    void remove(llama_pos start, llama_pos end) {
        const auto first = from(start), last = from(end);
        if (first >= last) return;
        plain_ = std::min(plain_, size_t(first - cells.begin()));
        cells.erase(first, last);
        if (cells.empty()) counted = true;
    }

    // A position that a shift would put two cells on, or -1.
    llama_pos collision(llama_pos start, llama_pos end, llama_pos delta) {
        for (auto moved = from(start); counted && moved < from(end); ++moved) {
            const llama_pos target = moved->position + delta;
            const auto there = from(target);
            if ((target < start || target >= end) && there != cells.end() && there->position == target) return target;
        }
        return -1;
    }

    void shift(llama_pos start, llama_pos end, llama_pos delta) {
        const auto first = from(start), last = from(end);
        if (first >= last) return;
        plain_ = 0;
        std::for_each(first, last, [&](Cell& cell) { cell.position += delta; });
        std::sort(cells.begin(), cells.end(), [](const Cell& a, const Cell& b) { return a.position < b.position; });
        cells.erase(cells.begin(), from(0));
    }

    // For a state from elsewhere. Its last position is enough to keep track of what follows.
    void restart_at(llama_pos last) {
        *this = {};
        if (last < 0) return;
        cells.push_back({last, LLAMA_TOKEN_NULL});
        counted = false;
    }

    // For a restored state that is known to come from these tokens alone.
    void assume(const std::vector<llama_token>& tokens) {
        *this = {};
        for (const llama_token token : tokens) append({llama_pos(cells.size()), token}, true);
    }

private:
    std::vector<Cell>::iterator from(llama_pos position) {
        return std::partition_point(cells.begin(), cells.end(), [&](const Cell& cell) { return cell.position < position; });
    }

    size_t plain_ = 0;  // how many of the first cells their tokens alone reproduce
};

}  // namespace addon

// Attention over a list of cells, a block at a time, with a running maximum so that no score is kept.
// Each key and value is read from memory once, for all the rows that share it.
//
// With many rows, a lane is a row: both products are those of dense.hpp, in 16 bits, and no sum crosses lanes.
// With few, a lane is one of a head's dimensions, and the cache is read where it lies.
#pragma once

#include "dense.hpp"

namespace kernels {
namespace {

constexpr int kFewRows = kTileRows * 5 / 8;
constexpr float kLowest = -3e38f;  // the maximum before any score; -inf would give NaN against a hidden cell

struct HalfCells {
    static constexpr int bytes(int size) { return 2 * size; }
    static KERNELS_INLINE Floats read(const char* head, size_t at) { return load_halves(head + 2 * at); }
};

struct QuantizedCells {
    static constexpr int bytes(int size) { return size / 32 * 34; }
    static KERNELS_INLINE Floats read(const char* head, size_t at) {
        const char* block = head + at / 32 * 34;
        return load_bytes(block + 2 + at % 32) * from_half(load<uint16_t>(block));
    }
};

KERNELS_INLINE const char* head_at(const Attention::Cache& cache, int32_t cell, int head) {
    return cache.data + cell * cache.cell_stride + head * cache.head_stride;
}

template <class Cells>
KERNELS_INLINE void prefetch_head(const char* start, int size) {
    prefetch(start);  // two lines make the commonest head, and need no loop
    prefetch(start + kCacheLine);
    for (int at = 2 * kCacheLine; at < Cells::bytes(size); at += kCacheLine) prefetch(start + at);
}

// Copies a head's queries to rows[row][dimension], scaled.
void gather_queries(const Attention& job, int head, int first_row, int count, float* rows) {
    constexpr int kTokensAhead = 16;
    for (int row = first_row; row < first_row + count; ++row, rows += job.keys.size) {
        const char* query =
            job.queries + row / job.group * job.token_stride + (head * job.group + row % job.group) * job.head_stride;
        for (int at = 0; at < job.keys.size; at += kLanes) {
            prefetch(query + kTokensAhead * job.token_stride + at * sizeof(float));
            store(rows + at, load<Floats>(query + at * sizeof(float)) * job.scale);
        }
    }
}

void cap_scores(Floats* scores, int count, float cap) {
    for (int i = 0; cap != 0 && i < count; ++i) scores[i] = cap * tanh(scores[i] * (1 / cap));
}

// x * factor, rounded, in the low short of each lane.
KERNELS_INLINE Words to_shorts(Floats x, Floats factor) { return Words(fma(x, factor, splat(0x1.8p23f))); }
KERNELS_INLINE Words paired(Words low, Words high) { return (low & 0xffff) | high << 16; }

// A query or a key is rounded to shorts at a length of 2^15, so no product can overflow. Each lane is one of them.
struct Rounding {
    explicit KERNELS_INLINE Rounding(Floats squares)
        : scale(square_root(squares) * (1.f / 32760)), factor(1 / larger(splat(1e-22f), scale)) {}
    Floats scale, factor;
};

// Within a block, weights are scaled by each row's largest, and values by each dimension's.
template <class Cells>
class ManyRows {
public:
    explicit ManyRows(const Attention& job)
        : job_(job),
          rows_(job.tokens * job.group),
          tiles_((rows_ + kTileRows - 1) / kTileRows),
          pairs_(job.keys.size / 2),
          size_(job.values.size),
          queries_(reinterpret_cast<Words*>(job.scratch)),
          totals_(reinterpret_cast<Floats*>(queries_ + tiles_ * pairs_ * kTileVectors)),
          keys_(reinterpret_cast<uint32_t*>(totals_ + tiles_ * size_ * kTileVectors)),
          values_(keys_ + kBlock * kKeyStride) {}

    void run() {
        for (int tile = 0; tile < tiles_; ++tile) begin(tile);
        for (int first = 0; first < job_.cell_count; first += kBlock) {
            const int count = min(kBlock, job_.cell_count - first);
            round_keys(first, count);
            round_values(first, count);
            for (int tile = 0; tile < tiles_; ++tile) add_block(tile, first, visible(tile, first, count));
        }
        for (int tile = 0; tile < tiles_; ++tile) deliver(tile);
    }

private:
    static constexpr int kBlock = 60, kMostVectors = Attention::kMostRows / kLanes;
    static constexpr int kKeyStride = Attention::kLargestHead / 2;  // fixed, or each key in use would take a register
    static constexpr float kLargestWeight = 8191, kLargestValue = 4368;
    static_assert(kBlock * double(kLargestWeight) * kLargestValue < 0x1p31 && kBlock % kDenseTokens == 0);

    void begin(int tile) {
        const int size = job_.keys.size;
        float* rows = reinterpret_cast<float*>(keys_);  // which is not in use yet
        Floats* columns = reinterpret_cast<Floats*>(rows + kTileRows * size);
        for (int row = tile * kTileRows, own = 0; own < kTileRows; ++row, ++own) {
            gather_queries(job_, 0, min(row, rows_ - 1), 1, rows + own * size);
            slopes_[row / kLanes][row % kLanes] = job_.slopes[row % job_.group];
        }
        rows_to_tile(rows, size * sizeof(float), size, columns);
        for (int v = 0; v < kTileVectors; ++v) {
            const auto column = [&](int at) KERNELS_LAMBDA { return columns[at * kTileVectors + v]; };
            Floats even{}, odd{};
            for (int at = 0; at < size; at += 2)
                even = fma(column(at), column(at), even), odd = fma(column(at + 1), column(at + 1), odd);
            const auto [scale, factor] = Rounding(even + odd);
            scales_[tile * kTileVectors + v] = scale;
            for (int at = 0; at < size; at += 2) {
                queries_[(tile * pairs_ + at / 2) * kTileVectors + v] =
                    paired(to_shorts(column(at), factor), to_shorts(column(at + 1), factor));
            }
        }
        for (int v = tile * kTileVectors; v < (tile + 1) * kTileVectors; ++v)
            highest_[v] = splat(kLowest), weights_[v] = Floats{};
        std::memset(totals_ + tile * size_ * kTileVectors, 0, size_ * kTileRows * sizeof(float));
    }

    KERNELS_INLINE const char* head_of(const Attention::Cache& cache, int index) const {
        if (index + kBlock < job_.cell_count)
            prefetch_head<Cells>(head_at(cache, job_.cells[index + kBlock], 0), cache.size);
        return head_at(cache, job_.cells[index], 0);
    }

    void round_keys(int first, int count) {
        const int size = job_.keys.size;
        for (int start = 0; start < count; start += kLanes) {
            const int keys = min(kLanes, count - start);
            const char* heads[kLanes];
            EightFloats parts[kLanes]{};
            for (int i = 0; i < keys; ++i) {
                const char* head = heads[i] = head_of(job_.keys, first + start + i);
                Floats sum{};
                for (int at = 0; at < size; at += kLanes) sum = fma(Cells::read(head, at), Cells::read(head, at), sum);
                parts[i] = fold(sum);
            }
            Floats squares;
            for (int i = 0; i < kLanes; i += 8) store(reinterpret_cast<float*>(&squares) + i, sum_each(parts + i));
            const auto [scale, factor] = Rounding(squares);
            store(key_scales_ + start, scale);
            for (int i = 0; i < keys; ++i) {
                uint32_t* pairs = keys_ + (start + i) * kKeyStride;
                for (int at = 0; at < size; at += kLanes)
                    store_low_shorts(pairs + at / 2, to_shorts(Cells::read(heads[i], at), splat(factor[i])));
            }
        }
    }

    void round_values(int first, int count) {
        const char* heads[kBlock + 1];
        for (int i = 0; i < count; ++i) heads[i] = head_of(job_.values, first + i);
        heads[count] = heads[count - 1];  // to fill a pair, with no weight
        for (int at = 0; at < size_; at += kLanes) {
            Floats column[kBlock + 1];
            Ints largest{};
            PAIRED_FOR(int i = 0; i <= count; ++i)
            largest = larger_magnitude(largest, column[i] = Cells::read(heads[i], at));
            const Floats factor = kLargestValue / larger(splat(1e-30f), Floats(largest));
            store(value_scales_ + at, Floats(largest) * (1 / (kLargestValue * kLargestWeight)));
            uint32_t* pairs = values_ + at * (kBlock / 2);
            for (int i = 0; i < count; i += 2, pairs += kLanes)
                store(pairs, paired(to_shorts(column[i], factor), to_shorts(column[i + 1], factor)));
        }
    }

    const float* bias(int tile, int cell) const {
        return job_.bias + size_t(cell - job_.open_count) * job_.bias_stride + tile * kTileRows;
    }

    // How many of a block's cells are left without those at its end that this tile cannot see.
    int visible(int tile, int first, int count) const {
        for (; count > 0 && first + count > job_.open_count; --count) {
            const float* row = bias(tile, first + count - 1);
            const Floats best = larger(load<Floats>(row), load<Floats>(row + kLanes));
            if (sum_of(to_floats(best != -kInfinity)) != 0) break;
        }
        return count;
    }

    // Neither this nor `weigh` is inlined, or the products' sums would spill out of the registers.
    __attribute__((noinline)) void add_block(int tile, int first, int count) {
        if (count == 0) return;
        const auto zero = [](int, int) KERNELS_LAMBDA { return Ints{}; };
        Floats scores[kBlock + 1][kTileVectors], fading[kTileVectors], share[kTileVectors];
        Words weights[kBlock / 2][kTileVectors];
        const Floats* scales = scales_ + tile * kTileVectors;
        multiply_panel(queries_ + tile * pairs_ * kTileVectors, pairs_, Scalars<uint32_t>{keys_, kKeyStride, 1},
                       count, zero, [&](int cell, int v, Ints dot) KERNELS_LAMBDA {
                           scores[cell][v] = to_floats(dot) * scales[v] * key_scales_[cell];
                       });
        weigh(tile, first, count, scores, weights, fading, share);
        for (int at = 0; at < size_; at += kLanes) {
            Floats* totals = totals_ + (tile * size_ + at) * kTileVectors;
            multiply_panel<false, kLanes / 2>(
                weights[0], (count + 1) / 2, Scalars<uint32_t>{values_ + at * (kBlock / 2), 1, kLanes}, kLanes, zero,
                [&](int dimension, int v, Ints dot) KERNELS_LAMBDA {
                    Floats& total = totals[dimension * kTileVectors + v];
                    total = fma(to_floats(dot), share[v] * value_scales_[at + dimension], total * fading[v]);
                });
        }
    }

    // Turns scores into pairs of weights. The earlier blocks then count for `fading`, and this one for its `share`.
    __attribute__((noinline)) void weigh(int tile, int first, int count, Floats (*scores)[kTileVectors],
                                         Words (*weights)[kTileVectors], Floats* fading, Floats* share) {
        const auto each = [](int begin, int end, int step, auto visit) KERNELS_LAMBDA {
            PAIRED_FOR (int i = begin; i < end; i += step) {
                UNROLLED_FOR (int v = 0; v < kTileVectors; ++v) visit(i, v);
            }
        };
        const int own = tile * kTileVectors;
        cap_scores(scores[0], count * kTileVectors, job_.cap);
        each(max(job_.open_count - first, 0), count, 1, [&](int i, int v) {
            scores[i][v] = fma(load<Floats>(bias(tile, first + i) + v * kLanes), slopes_[own + v], scores[i][v]);
        });
        Floats best[kTileVectors], sums[kTileVectors]{};
        each(0, 1, 1, [&](int, int v) { best[v] = splat(kLowest), scores[count][v] = splat(-kInfinity); });
        each(0, count, 1, [&](int i, int v) { best[v] = larger(scores[i][v], best[v]); });
        each(0, count, 2, [&](int i, int v) KERNELS_LAMBDA {
            const Floats even = exp(scores[i][v] - best[v]), odd = exp(scores[i + 1][v] - best[v]);
            sums[v] += even + odd;
            weights[i / 2][v] = paired(to_shorts(even, splat(kLargestWeight)), to_shorts(odd, splat(kLargestWeight)));
        });
        each(0, 1, 1, [&](int, int v) {
            const Floats highest = larger(best[v], highest_[own + v]);
            fading[v] = exp(highest_[own + v] - highest);
            share[v] = exp(best[v] - highest);
            weights_[own + v] = fma(sums[v], share[v], weights_[own + v] * fading[v]);
            highest_[own + v] = highest;
        });
    }

    void deliver(int tile) const {
        const int stride = size_ + 2, first = tile * kTileRows;
        tile_to_rows(totals_ + tile * size_ * kTileVectors, size_, job_.results + first * stride,
                     stride * sizeof(float));
        for (int row = first; row < first + kTileRows; ++row) {
            job_.results[row * stride + size_] = highest_[row / kLanes][row % kLanes];
            job_.results[row * stride + size_ + 1] = weights_[row / kLanes][row % kLanes];
        }
    }

    const Attention& job_;
    const int rows_, tiles_, pairs_, size_;
    Words* const queries_;  // [tile][pair of dimensions][row]
    Floats* const totals_;  // [tile][dimension][row]
    uint32_t* const keys_;    // [cell of the block][pair of dimensions]
    uint32_t* const values_;  // [run of kLanes dimensions][pair of cells][dimension]
    Floats scales_[kMostVectors], highest_[kMostVectors], weights_[kMostVectors], slopes_[kMostVectors];
    float key_scales_[kBlock + kLanes], value_scales_[Attention::kLargestHead];
};

template <class Cells>
class FewRows {
public:
    explicit FewRows(const Attention& job) : job_(job), rows_(job.tokens * job.group) {}

    // Neighbouring heads lie side by side in a cell, so taking them in turn reads memory in order.
    void run() {
        for (int head = 0; head < job_.heads; ++head) {
            gather_queries(job_, head, 0, rows_, query(head, 0));
            for (int row = 0; row < rows_; ++row) {
                std::memset(result(head, row), 0, (job_.values.size + 2) * sizeof(float));
                result(head, row)[job_.values.size] = kLowest;
            }
        }
        for (first_ = 0; first_ < job_.cell_count; first_ += kBlock) {
            count_ = min(kBlock, job_.cell_count - first_);
            for (int head = 0; head < job_.heads; ++head) add_rows<4>(head, 0);
        }
    }

private:
    static constexpr int kBlock = 32, kBlockVectors = kBlock / kLanes;
    template <int kRows>
    static constexpr int kHeld = 5 * kRows < kRegisters ? 4 : 2;  // sums that each row keeps in registers
    using Scores = Floats[kBlockVectors];

    float* query(int head, int row) const { return job_.scratch + (head * rows_ + row) * job_.keys.size; }
    float* result(int head, int row) const { return job_.results + (head * rows_ + row) * (job_.values.size + 2); }

    // Each head's turn fetches a share of the next block, in the order of memory.
    KERNELS_INLINE const char* ahead(const Attention::Cache& cache, int cell, int head) const {
        const unsigned piece = head * kBlock + cell, whole = piece * reciprocal_ >> 16;  // divided by the heads
        const int next = min(first_ + kBlock + int(whole), job_.cell_count - 1);
        return head_at(cache, job_.cells[next], piece - whole * job_.heads);
    }

    template <int kRows>
    __attribute__((noinline)) void add_rows(int head, int row) const {
        for (; row + kRows <= rows_; row += kRows) {
            Scores scores[kRows];
            float fading[kRows];
            score<kRows>(head, row, scores);
            for (int r = 0; r < kRows; ++r) fading[r] = weigh(head, row + r, scores[r]);
            add_values<kRows, kHeld<kRows>>(head, row, 0, scores, fading);
        }
        if constexpr (kRows > 1) add_rows<kRows - 1>(head, row);
    }

    template <int kRows>
    KERNELS_INLINE void score(int head, int row, Scores* scores) const {
        constexpr int kCells = kHeld<kRows>;
        const size_t size = job_.keys.size;
        const float* queries = query(head, row);
        const bool fetches = row == 0 && first_ + kBlock < job_.cell_count;
        EightFloats parts[kRows][kBlock];
        for (int cell = 0; cell < (count_ + 7) / 8 * 8; cell += kCells) {
            const char* keys[kCells];
            UNROLLED_FOR (int c = 0; c < kCells; ++c) {
                const int32_t own = job_.cells[first_ + min(cell + c, count_ - 1)];
                keys[c] = head_at(job_.keys, own, head);
                if (fetches) prefetch_head<Cells>(ahead(job_.keys, cell + c, head), job_.keys.size);
                if (row == 0 && first_ == 0) prefetch_head<Cells>(head_at(job_.values, own, head), job_.values.size);
            }
            Floats dots[kRows][kCells];  // GCC leaves it in memory if it is cleared as a whole
            UNROLLED_FOR (int r = 0; r < kRows; ++r) {
                UNROLLED_FOR (int c = 0; c < kCells; ++c) dots[r][c] = Floats{};
            }
            for (size_t at = 0; at < size; at += kLanes) {
                Floats own[kRows];
                UNROLLED_FOR (int r = 0; r < kRows; ++r) settle(own[r] = load<Floats>(queries + r * size + at));
                UNROLLED_FOR (int c = 0; c < kCells; ++c) {
                    const Floats key = Cells::read(keys[c], at);
                    UNROLLED_FOR (int r = 0; r < kRows; ++r) settle(dots[r][c] = fma(key, own[r], dots[r][c]));
                }
            }
            UNROLLED_FOR (int r = 0; r < kRows; ++r) {
                UNROLLED_FOR (int c = 0; c < kCells; ++c) parts[r][cell + c] = fold(dots[r][c]);
            }
        }
        for (int r = 0; r < kRows; ++r) {
            for (int cell = 0; cell < kBlock; cell += 8) {
                store(reinterpret_cast<float*>(scores[r]) + cell,
                      cell < count_ ? sum_each(parts[r] + cell) : EightFloats{});
            }
        }
    }

    // Turns scores into weights. Returns what the earlier blocks' weights are to be multiplied by.
    float weigh(int head, int row, Scores& scores) const {
        float* each = reinterpret_cast<float*>(scores);
        float& highest = result(head, row)[job_.values.size];
        float& weight = result(head, row)[job_.values.size + 1];
        cap_scores(scores, kBlockVectors, job_.cap);
        for (int i = max(job_.open_count - first_, 0); i < count_; ++i) {
            const float bias = job_.bias[size_t(first_ + i - job_.open_count) * job_.bias_stride + row];
            each[i] += bias * job_.slopes[head * job_.group + row % job_.group];
        }
        for (int i = count_; i < kBlock; ++i) each[i] = -kInfinity;

        Floats best = splat(highest), sum{};
        for (const Floats& vector : scores) best = larger(vector, best);
        const float previous = highest;
        highest = max_of(best);
        for (Floats& vector : scores) sum += vector = exp(vector - highest);
        const float fading = previous == highest ? 1 : exp(splat(previous - highest))[0];
        weight = weight * fading + sum_of(sum);
        return fading;
    }

    template <int kRows, int kVectors>
    KERNELS_INLINE void add_values(int head, int row, size_t at, const Scores* weights, const float* fading) const {
        const Attention::Cache values = job_.values;
        const int32_t* cells = job_.cells + first_;
        constexpr int kLines = (Cells::bytes(max(kVectors * kLanes, 32)) + kCacheLine - 1) / kCacheLine;
        const bool fetches = row + kRows == rows_ && first_ + kBlock < job_.cell_count;
        const char* next[kBlock];
        for (int cell = 0; fetches && cell < count_; ++cell) next[cell] = ahead(values, cell, head);
        for (; at + kVectors * kLanes <= size_t(values.size); at += kVectors * kLanes) {
            Floats totals[kRows][kVectors];
            UNROLLED_FOR (int r = 0; r < kRows; ++r) {
                UNROLLED_FOR (int v = 0; v < kVectors; ++v)
                    totals[r][v] = load<Floats>(result(head, row + r) + at + v * kLanes) * fading[r];
            }
            for (int cell = 0; cell < count_; ++cell) {
                UNROLLED_FOR (int line = 0; line < kLines; ++line) {
                    if (fetches) prefetch(next[cell] + Cells::bytes(int(at)) + line * kCacheLine);
                }
                const char* source = head_at(values, cells[cell], head);
                UNROLLED_FOR (int v = 0; v < kVectors; ++v) {
                    const Floats value = Cells::read(source, at + v * kLanes);
                    UNROLLED_FOR (int r = 0; r < kRows; ++r) {
                        settle(totals[r][v] =
                                   fma(value, splat(reinterpret_cast<const float*>(weights[r])[cell]), totals[r][v]));
                    }
                }
            }
            UNROLLED_FOR (int r = 0; r < kRows; ++r) {
                UNROLLED_FOR (int v = 0; v < kVectors; ++v)
                    store(result(head, row + r) + at + v * kLanes, totals[r][v]);
            }
        }
        if constexpr (kVectors > 1) add_values<kRows, (kVectors + 1) / 2>(head, row, at, weights, fading);
    }

    const Attention& job_;
    const int rows_;
    const unsigned reciprocal_ = 65535 / job_.heads + 1;
    int first_ = 0, count_ = 0;  // the block of cells
};

template <class Cells>
void attend_to(const Attention& job) {
    job.row_by_row ? FewRows<Cells>(job).run() : ManyRows<Cells>(job).run();
}

void attend(const Attention& job) { job.quantized ? attend_to<QuantizedCells>(job) : attend_to<HalfCells>(job); }

}  // namespace
}  // namespace kernels

// Attention over a list of cells, a block at a time, with a running maximum so that no score is kept.
// Each key and value is read from memory once, for all the rows that share it.
//
// With many rows, a lane is a row: both products are those of dense.hpp, and the softmax never crosses lanes.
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
        return load_bytes(block + 2 + at % 32) * _cvtsh_ss(load<uint16_t>(block));
    }
};

KERNELS_INLINE const char* head_at(const Attention::Cache& cache, int32_t cell, int head) {
    return cache.data + cell * cache.cell_stride + head * cache.head_stride;
}

template <class Cells>
KERNELS_INLINE void prefetch_head(const Attention::Cache& cache, int32_t cell, int head) {
    const char* start = head_at(cache, cell, head);
    __builtin_prefetch(start, 0, 2);  // two lines make the commonest head, and need no loop
    __builtin_prefetch(start + kCacheLine, 0, 2);
    for (int at = 2 * kCacheLine; at < Cells::bytes(cache.size); at += kCacheLine) __builtin_prefetch(start + at, 0, 2);
}

// Copies a head's queries to rows[row][dimension], scaled.
void gather_queries(const Attention& job, int head, int first_row, int count, float* rows) {
    for (int row = first_row; row < first_row + count; ++row, rows += job.keys.size) {
        const char* query =
            job.queries + row / job.group * job.token_stride + (head * job.group + row % job.group) * job.head_stride;
        for (int at = 0; at < job.keys.size; at += kLanes)
            store(rows + at, load<Floats>(query + at * sizeof(float)) * job.scale);
    }
}

void cap_scores(Floats* scores, int count, float cap) {
    for (int i = 0; cap != 0 && i < count; ++i) {
        // The closed form cancels near 0, where the series is exact instead.
        const Floats x = scores[i] * (1 / cap), square = x * x;
        const Floats series =
            x * fma(square, fma(square, fma(square, splat(-17.f / 315), splat(2.f / 15)), splat(-1.f / 3)), splat(1));
        scores[i] = cap * (square < 0.04f ? series : 2 / (1 + exp_of_negated(2 * x)) - 1);
    }
}

template <class Cells>
class ManyRows {
public:
    explicit ManyRows(const Attention& job)
        : job_(job),
          rows_(job.tokens * job.group),
          tiles_((rows_ + kTileRows - 1) / kTileRows),
          queries_(reinterpret_cast<Floats*>(job.scratch)),
          totals_(queries_ + tiles_ * job.keys.size * kTileVectors),
          keys_(reinterpret_cast<float*>(totals_ + tiles_ * job.values.size * kTileVectors)),
          values_(keys_ + kBlock * job.keys.size) {}

    void run() {
        for (int tile = 0; tile < tiles_; ++tile) begin(tile);
        for (int first = 0; first < job_.cell_count; first += kBlock) {
            const int count = min(kBlock, job_.cell_count - first);
            widen(job_.keys, first, count, keys_);
            widen(job_.values, first, count, values_);
            for (int tile = 0; tile < tiles_; ++tile) add_block(tile, first, visible(tile, first, count));
        }
        for (int row = 0; row < rows_; ++row) deliver(row);
    }

private:
    static constexpr int kBlock = 48, kMostVectors = Attention::kMostRows / kLanes;

    void begin(int tile) {
        const int size = job_.keys.size, count = min(kTileRows, rows_ - tile * kTileRows);
        gather_queries(job_, 0, tile * kTileRows, count, keys_);
        std::memset(keys_ + count * size, 0, (kTileRows - count) * size * sizeof(float));
        for (int v = 0; v < kTileVectors; ++v) {
            for (int at = 0; at < size; at += 4) {
                Words four[4];
                load_transposed(reinterpret_cast<const char*>(keys_ + v * kLanes * size + at), size * sizeof(float),
                                four);
                UNROLLED_FOR (int i = 0; i < 4; ++i)
                    queries_[(tile * size + at + i) * kTileVectors + v] = Floats(four[i]);
            }
            const int index = tile * kTileVectors + v;
            highest_[index] = splat(kLowest);
            weights_[index] = Floats{};
            for (int lane = 0; lane < kLanes; ++lane)
                slopes_[index][lane] = job_.slopes[(index * kLanes + lane) % job_.group];
        }
        std::memset(totals_ + tile * job_.values.size * kTileVectors, 0, job_.values.size * kTileRows * sizeof(float));
    }

    void widen(const Attention::Cache& cache, int first, int count, float* to) const {
        for (int i = first; i < first + count; ++i, to += cache.size) {
            if (i + kBlock < job_.cell_count) prefetch_head<Cells>(cache, job_.cells[i + kBlock], 0);
            const char* head = head_at(cache, job_.cells[i], 0);
            for (int at = 0; at < cache.size; at += kLanes) store(to + at, Cells::read(head, at));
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

    void add_block(int tile, int first, int count) {
        if (count == 0) return;
        const int key_size = job_.keys.size, value_size = job_.values.size;
        Floats scores[kBlock * kTileVectors];
        Floats* totals = totals_ + tile * value_size * kTileVectors;
        multiply_panel(queries_ + tile * key_size * kTileVectors, key_size, {keys_, size_t(key_size), 1}, count, scores,
                       true);
        weigh(tile, first, count, scores, totals);
        multiply_panel(scores, count, {values_, 1, size_t(value_size)}, value_size, totals, false);
    }

    // Turns scores[cell][vector] into weights, and fades the earlier blocks' if a maximum has risen.
    void weigh(int tile, int first, int count, Floats* scores, Floats* totals) {
        const auto each = [](int begin, int end, auto visit) {
            PAIRED_FOR (int i = begin; i < end; ++i) {
                UNROLLED_FOR (int v = 0; v < kTileVectors; ++v) visit(i, v, i * kTileVectors + v);
            }
        };
        const int own = tile * kTileVectors;
        cap_scores(scores, count * kTileVectors, job_.cap);
        each(max(job_.open_count - first, 0), count, [&](int i, int v, int at) {
            scores[at] = fma(load<Floats>(bias(tile, first + i) + v * kLanes), slopes_[own + v], scores[at]);
        });
        Floats highest[kTileVectors], fading[kTileVectors], sums[kTileVectors], change{};
        each(0, 1, [&](int, int v, int) { highest[v] = highest_[own + v]; });
        each(0, count, [&](int, int v, int at) { highest[v] = larger(scores[at], highest[v]); });
        each(0, 1, [&](int, int v, int) {
            fading[v] = exp(highest_[own + v] - highest[v]);
            change += 1 - fading[v];
            sums[v] = weights_[own + v] * fading[v];
            highest_[own + v] = highest[v];
        });
        each(0, count, [&](int, int v, int at) { sums[v] += scores[at] = exp(scores[at] - highest[v]); });
        each(0, 1, [&](int, int v, int) { weights_[own + v] = sums[v]; });
        if (first > 0 && sum_of(change) != 0)
            each(0, job_.values.size, [&](int, int v, int at) { totals[at] *= fading[v]; });
    }

    void deliver(int row) const {
        const int size = job_.values.size;
        const float* totals =
            reinterpret_cast<const float*>(totals_) + row / kTileRows * size * kTileRows + row % kTileRows;
        float* result = job_.results + row * (size + 2);
        for (int at = 0; at < size; ++at) result[at] = totals[at * kTileRows];
        result[size] = highest_[row / kLanes][row % kLanes];
        result[size + 1] = weights_[row / kLanes][row % kLanes];
    }

    const Attention& job_;
    const int rows_, tiles_;
    Floats *const queries_, *const totals_;  // [tile][dimension][row]
    float *const keys_, *const values_;      // [cell of the block][dimension]
    Floats highest_[kMostVectors], weights_[kMostVectors], slopes_[kMostVectors];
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
    KERNELS_INLINE void prefetch_next(const Attention::Cache& cache, int cell, int head) const {
        const unsigned piece = head * kBlock + cell, whole = piece * reciprocal_ >> 16;  // divided by the heads
        const int next = first_ + kBlock + whole;
        if (next < job_.cell_count) prefetch_head<Cells>(cache, job_.cells[next], piece - whole * job_.heads);
    }

    template <int kRows>
    void add_rows(int head, int row) const {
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
        __m256 parts[kRows][kBlock];
        for (int cell = 0; cell < (count_ + 7) / 8 * 8; cell += kCells) {
            const char* keys[kCells];
            UNROLLED_FOR (int c = 0; c < kCells; ++c) {
                keys[c] = head_at(job_.keys, job_.cells[first_ + min(cell + c, count_ - 1)], head);
                if (row == 0) prefetch_next(job_.keys, cell + c, head);
            }
            Floats dots[kRows][kCells]{};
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
                store(reinterpret_cast<float*>(scores[r]) + cell, cell < count_ ? sum_each(parts[r] + cell) : __m256{});
            }
        }
    }

    static KERNELS_INLINE __m256 sum_each(const __m256* eight) {
        const auto pairs = [](__m256 a, __m256 b) {
            return _mm256_shuffle_ps(a, b, 0b10001000) + _mm256_shuffle_ps(a, b, 0b11011101);
        };
        const __m256 low = pairs(pairs(eight[0], eight[1]), pairs(eight[2], eight[3]));
        const __m256 high = pairs(pairs(eight[4], eight[5]), pairs(eight[6], eight[7]));
        return _mm256_permute2f128_ps(low, high, 0x20) + _mm256_permute2f128_ps(low, high, 0x31);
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
        for (; at + kVectors * kLanes <= size_t(values.size); at += kVectors * kLanes) {
            Floats totals[kRows][kVectors];
            UNROLLED_FOR (int r = 0; r < kRows; ++r) {
                UNROLLED_FOR (int v = 0; v < kVectors; ++v)
                    totals[r][v] = load<Floats>(result(head, row + r) + at + v * kLanes) * fading[r];
            }
            for (int cell = 0; cell < count_; ++cell) {
                if (row == 0 && at == 0) prefetch_next(values, cell, head);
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

#include "team.hpp"

#include <algorithm>
#include <thread>

namespace kernels {

void Team::reset() {
    for (Counter& counter : claimed_) counter.value.store(0, std::memory_order_relaxed);
    done_.value.store(0, std::memory_order_relaxed);
}

void Team::work(int thread, int threads) noexcept {
    try {
        do_steps(thread, threads);
    } catch (const std::bad_alloc&) {
        outcome_.status = GGML_STATUS_ALLOC_FAILED;
    }
}

void Team::do_steps(int thread, int threads) {
    const int shares = std::min(threads, kMostShares);
    uint64_t due = 0;
    for (size_t number = 0; number < steps_.size() && outcome_.goes_on(); ++number) {
        const Step& step = steps_[number];
        const size_t count = step.count(threads);
        size_t finished = 0;
        for (int turn = 0; turn < shares; ++turn) {
            const int share = (thread + turn) % shares;
            const size_t begin = (count * share + shares - 1) / shares,
                         end = (count * (share + 1) + shares - 1) / shares;
            for (size_t index; claim(share, number, end - begin, index); ++finished) {
                if (!(thread == 0 ? outcome_.poll() : outcome_.goes_on())) return;
                step.run(begin + index, threads);
            }
        }
        if (finished) done_.value.fetch_add(finished, std::memory_order_release);
        if (!wait_for(due += count)) return;
    }
}

bool Team::claim(int share, uint64_t step, size_t size, size_t& index) {
    if (size == 0) return false;
    std::atomic<uint64_t>& counter = claimed_[share].value;
    const uint64_t start = step << 32;
    for (uint64_t seen = counter.load(std::memory_order_relaxed); seen < start + size;) {
        const uint64_t next = std::max(seen, start);
        index = next - start;
        if (counter.compare_exchange_weak(seen, next + 1, std::memory_order_relaxed)) return true;
    }
    return false;
}

bool Team::wait_for(uint64_t tasks) const {
    constexpr int kSpins = 2000;  // longer than a small task; after that its thread may be waiting for this core
    for (int spins = 0; done_.value.load(std::memory_order_acquire) < tasks;) {
        if (!outcome_.goes_on()) return false;
        if (spins < kSpins) {
            ++spins;
            __builtin_ia32_pause();
        } else {
            std::this_thread::yield();
        }
    }
    return true;
}

}  // namespace kernels

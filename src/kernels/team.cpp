#include "team.hpp"

#include <algorithm>
#include <thread>

namespace kernels {

void Uses::add(const ggml_tensor* tensor, bool is_written) {
    if (tensor) spans_.push_back({uintptr_t(tensor->data), uintptr_t(tensor->data) + ggml_nbytes(tensor), is_written});
}

void Uses::add(const void* object, bool is_written) {
    if (object) spans_.push_back({uintptr_t(object), uintptr_t(object) + 1, is_written});
}

bool Uses::conflict(const Uses& other) const {
    for (const Span& a : spans_) {
        for (const Span& b : other.spans_) {
            if ((a.is_written || b.is_written) && a.begin < b.end && b.begin < a.end) return true;
        }
    }
    return false;
}

void Team::add(Step step) {
    constexpr size_t kFarthestBack = 6;  // phases
    size_t phase = phases_.size();
    for (; phase > 0 && phases_.size() - phase < kFarthestBack; --phase) {
        std::vector<Step>& steps = phases_[phase - 1];
        const auto is_awaited = [&](const Step& other) { return step.uses.conflict(other.uses); };
        const auto awaited = std::find_if(steps.begin(), steps.end(), is_awaited);
        if (awaited == steps.end()) continue;
        if (step.count || awaited->count || std::any_of(awaited + 1, steps.end(), is_awaited)) break;
        awaited->uses.include(step.uses);
        awaited->run = [first = std::move(awaited->run), then = std::move(step.run)](size_t, int threads) {
            first(0, threads);
            then(0, threads);
        };
        return;
    }
    while (phase < phases_.size() && phases_[phase].size() == kMostSteps) ++phase;
    if (phase == phases_.size()) phases_.emplace_back();
    std::vector<Step>& steps = phases_[phase];
    steps.insert(step.count ? steps.end() : steps.begin(), std::move(step));  // what cannot be shared starts first
}

void Team::reset() {
    for (Counter& counter : claimed_) counter.value.store(0, std::memory_order_relaxed);
    done_.value.store(0, std::memory_order_relaxed);
}

void Team::work(int thread, int threads) noexcept {
    try {
        do_phases(thread, threads);
    } catch (const std::bad_alloc&) {
        outcome_.status = GGML_STATUS_ALLOC_FAILED;
    }
}

void Team::do_phases(int thread, int threads) {
    const uint32_t shares = std::min(threads, kMostShares);
    uint64_t due = 0;
    for (size_t phase = 0; phase < phases_.size() && outcome_.goes_on(); ++phase) {
        const std::vector<Step>& steps = phases_[phase];
        uint32_t counts[kMostSteps];
        for (size_t i = 0; i < steps.size(); ++i) due += counts[i] = steps[i].count ? steps[i].count(threads) : 1;
        for (uint32_t turn = 0; turn < shares && !(turn && is_done(due)); ++turn) {
            // A share has the same part of every step, and so mostly the tokens that are in its core's cache.
            const uint32_t share = (thread + turn) % shares;
            uint32_t firsts[kMostSteps], starts[kMostSteps + 1] = {0};
            for (uint32_t i = 0; i < steps.size(); ++i) {
                const uint64_t count = counts[i], part = count < shares ? (share + i) % shares : share;
                firsts[i] = (count * part + shares - 1) / shares;
                starts[i + 1] = starts[i] + (count * (part + 1) + shares - 1) / shares - firsts[i];
            }
            size_t finished = 0;
            for (size_t index, step = 0; claim(share, phase, starts[steps.size()], index); ++finished) {
                if (!(thread == 0 ? outcome_.poll() : outcome_.goes_on())) return;
                while (starts[step + 1] <= index) ++step;
                steps[step].run(firsts[step] + index - starts[step], threads);
            }
            if (finished) done_.value.fetch_add(finished, std::memory_order_release);
        }
        if (!wait_for(due)) return;
    }
}

bool Team::claim(int share, uint64_t phase, size_t size, size_t& index) {
    if (size == 0) return false;
    std::atomic<uint64_t>& counter = claimed_[share].value;
    const uint64_t start = phase << 32;
    for (uint64_t seen = counter.load(std::memory_order_relaxed); seen < start + size;) {
        const uint64_t next = std::max(seen, start);
        index = next - start;
        if (counter.compare_exchange_weak(seen, next + 1, std::memory_order_relaxed)) return true;
    }
    return false;
}

bool Team::wait_for(uint64_t tasks) const {
    constexpr int kSpins = 2000;  // longer than a small task; after that its thread may be waiting for this core
    for (int spins = 0; !is_done(tasks);) {
        if (!outcome_.goes_on()) return false;
        if (spins < kSpins) {
            ++spins;
            pause_();
        } else {
            std::this_thread::yield();
        }
    }
    return true;
}

}  // namespace kernels

// Shares the tasks of a run of steps among whichever threads turn up.
//
// A step ends when its tasks are done, not when every thread has arrived, so a slow or absent thread holds up
// the others only for a task that it has begun. Each thread starts on a share of its own, which it reads in
// order, and then helps with the rest.
#pragma once

#include <atomic>
#include <functional>
#include <vector>

#include "ggml.h"

namespace kernels {

struct Step {
    // Asked by each thread once the step before is done. It must not change while the graph runs.
    std::function<size_t(int threads)> count;
    std::function<void(size_t task, int threads)> run;
};

// Whether the graph that is being computed is to end early, and why.
struct Outcome {
    bool goes_on() const { return status.load(std::memory_order_relaxed) == GGML_STATUS_SUCCESS; }
    // Asks the caller's callback, so only for the thread that called ggml.
    bool poll() {
        if (should_abort && should_abort(abort_data)) status = GGML_STATUS_ABORTED;
        return goes_on();
    }

    std::atomic<ggml_status> status{GGML_STATUS_SUCCESS};
    ggml_abort_callback should_abort = nullptr;
    void* abort_data = nullptr;
};

class Team {
public:
    explicit Team(Outcome& outcome) : outcome_(outcome) {}

    void add(Step step) { steps_.push_back(std::move(step)); }
    // Before each run, on one thread.
    void reset();
    // On each thread. Thread 0 is the one that called ggml.
    void work(int thread, int threads) noexcept;

private:
    static constexpr int kMostShares = 16;  // a thread looks at every share before it waits
    struct alignas(64) Counter {
        std::atomic<uint64_t> value{0};
    };

    void do_steps(int thread, int threads);
    bool claim(int share, uint64_t step, size_t size, size_t& index);
    bool wait_for(uint64_t tasks) const;

    Outcome& outcome_;
    std::vector<Step> steps_;
    Counter claimed_[kMostShares];  // a step in the high half, and how many tasks of it are taken in the low
    Counter done_;                  // tasks, over all steps
};

}  // namespace kernels

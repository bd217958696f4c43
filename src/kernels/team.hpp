// Shares the tasks of a run of steps among whichever threads turn up.
//
// Steps that touch no memory in common share a phase. A phase ends when its tasks are done, not when every thread
// has arrived, so a slow or absent thread holds up the others only for a task that it has begun. Each thread
// starts on a share of its own, which it reads in order, and then helps with the rest.
#pragma once

#include <atomic>
#include <functional>
#include <vector>

#include "ggml.h"

namespace kernels {

// The memory that a step reads and writes: tensors, or whole objects of the plan. Null is ignored.
class Uses {
public:
    Uses() { spans_.reserve(8); }
    template <class... Each>
    Uses& read(const Each*... each) {
        return (add(each, false), ...), *this;
    }
    template <class... Each>
    Uses& write(const Each*... each) {
        return (add(each, true), ...), *this;
    }
    void include(const Uses& other) { spans_.insert(spans_.end(), other.spans_.begin(), other.spans_.end()); }
    bool conflict(const Uses& other) const;

private:
    struct Span {
        uintptr_t begin, end;
        bool is_written;
    };
    void add(const ggml_tensor* tensor, bool is_written);
    void add(const void* object, bool is_written);
    std::vector<Span> spans_;
};

struct Step {
    Uses uses;
    // Asked by each thread once what the step reads is ready. It must not change while the graph runs.
    // Without it there is one task.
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
    Team(Outcome& outcome, void (*pause)()) : outcome_(outcome), pause_(pause) {}

    // To the earliest phase that it can run in. A single task that waits only for another follows it at once.
    void add(Step step);
    // Before each run, on one thread.
    void reset();
    // On each thread. Thread 0 is the one that called ggml.
    void work(int thread, int threads) noexcept;

private:
    static constexpr int kMostShares = 64;
    static constexpr size_t kMostSteps = 8;  // in a phase
    struct alignas(64) Counter {
        std::atomic<uint64_t> value{0};
    };

    void do_phases(int thread, int threads);
    bool claim(int share, uint64_t phase, size_t size, size_t& index);
    bool is_done(uint64_t tasks) const { return done_.value.load(std::memory_order_acquire) >= tasks; }
    bool wait_for(uint64_t tasks) const;

    Outcome& outcome_;
    void (*const pause_)();
    std::vector<std::vector<Step>> phases_;
    Counter claimed_[kMostShares];  // a phase in the high half, and how many tasks of it are taken in the low
    Counter done_;                  // tasks, over all phases
};

}  // namespace kernels

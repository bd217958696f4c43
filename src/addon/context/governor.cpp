#include "governor.hpp"

#include <algorithm>
#include <chrono>
#include <ctime>

#ifndef _WIN32
#include <sys/resource.h>
#endif

namespace addon {
namespace {

constexpr double kWindow = 0.03;  // several of the system's time slices
constexpr double kShort = 0.8;    // of the cores that the threads asked for
constexpr double kLeastPatience = 0.25, kMostPatience = 4;

}  // namespace

Governor::Clocks Governor::Clocks::now() {
    const double wall = std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
#ifndef _WIN32
    const auto read = [](clockid_t clock) {
        timespec time{};
        clock_gettime(clock, &time);
        return double(time.tv_sec) + double(time.tv_nsec) * 1e-9;
    };
    rusage usage{};
    getrusage(RUSAGE_SELF, &usage);
    return {wall, read(CLOCK_THREAD_CPUTIME_ID), read(CLOCK_PROCESS_CPUTIME_ID), usage.ru_majflt};
#else
    return {wall, wall, wall * kUnlimited, 0};
#endif
}

int Governor::allow(int wanted, double wall) {
    if (wall > last_end_ + kMostPatience && !on_trial_) limit_ = kUnlimited;  // nothing recent speaks against it
    if (limit_ < wanted && wall >= retry_at_ && !on_trial_) {
        limit_ *= 2;
        on_trial_ = true;
        window_ = {};
    }
    return std::min(wanted, limit_);
}

void Governor::observe(int threads, const Clocks& start, const Clocks& end) {
    last_end_ = end.wall;
    if (end.pages_read != start.pages_read) return;  // waiting for a disk looks the same, and fewer threads are no cure
    window_.wall += end.wall - start.wall;
    window_.thread += end.thread - start.thread;
    window_.process += end.process - start.process;
    window_.asked += threads * (end.wall - start.wall);
    if (window_.wall < kWindow) return;

    // The process's clock shows other programs taking any of our cores. The caller's also shows our own threads,
    // such as another context's, taking its core.
    const double share = std::min(window_.process / window_.asked, window_.thread / window_.wall);
    const bool is_short = threads > 1 && share < kShort;
    // One short window may be a pause of the whole process, so it takes two.
    if (is_short && (on_trial_ || last_share_ < kShort)) {
        const double cores = threads * (on_trial_ ? share : std::max(share, last_share_));
        limit_ = std::clamp(int(cores + 0.25), 1, threads - 1);
        patience_ = on_trial_ ? std::min(2 * patience_, kMostPatience) : kLeastPatience;
        retry_at_ = end.wall + patience_;
    }
    last_share_ = is_short ? share : 1;
    on_trial_ = false;
    window_ = {};
}

}  // namespace addon

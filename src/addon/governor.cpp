#include "governor.hpp"

#include <algorithm>
#include <chrono>
#include <ctime>

namespace addon {
namespace {

constexpr double kWindow = 0.04;  // several of the system's time slices
constexpr double kShort = 0.8, kStarved = 0.6, kWhole = 0.9;  // shares of the cores that the threads asked for
constexpr double kLeastPatience = 0.25, kMostPatience = 4;

}  // namespace

Governor::Clocks Governor::Clocks::now() {
    const double wall = std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
#ifdef CLOCK_THREAD_CPUTIME_ID
    const auto read = [](clockid_t clock) {
        timespec time{};
        clock_gettime(clock, &time);
        return double(time.tv_sec) + double(time.tv_nsec) * 1e-9;
    };
    return {wall, read(CLOCK_THREAD_CPUTIME_ID), read(CLOCK_PROCESS_CPUTIME_ID)};
#else
    return {wall, wall, wall * kUnlimited};
#endif
}

int Governor::allow(int wanted, double wall) {
    if (limit_ < wanted && !on_trial_ && wall >= retry_at_) {
        limit_ *= 2;
        on_trial_ = true;
        window_ = {};
        thread_seconds_ = 0;
    }
    return std::min(wanted, limit_);
}

void Governor::observe(int threads, const Clocks& start, const Clocks& end) {
    window_.wall += end.wall - start.wall;
    window_.thread += end.thread - start.thread;
    window_.process += end.process - start.process;
    thread_seconds_ += threads * (end.wall - start.wall);
    if (window_.wall < kWindow) return;

    // The process's clock shows other programs taking any of our cores. The caller's also shows our own threads,
    // such as another context's, taking its core.
    const double share = std::min(window_.process / thread_seconds_, window_.thread / window_.wall);
    const bool is_short = share < kShort;
    if (threads > 1 && is_short && (on_trial_ || suspicious_ || share < kStarved)) {
        limit_ = std::clamp(int(share * threads + 0.25), 1, threads - 1);
        patience_ = on_trial_ ? std::min(2 * patience_, kMostPatience) : kLeastPatience;
        retry_at_ = end.wall + patience_;
    } else if (share < kWhole) {
        retry_at_ = std::max(retry_at_, end.wall + kLeastPatience);  // no core is spare yet
    }
    suspicious_ = is_short;
    on_trial_ = false;
    window_ = {};
    thread_seconds_ = 0;
}

}  // namespace addon

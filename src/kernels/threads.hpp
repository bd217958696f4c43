// Work on a few threads that last only as long as it does, for when ggml's are not at hand.
#pragma once

#include <algorithm>
#include <future>
#include <thread>
#include <vector>

namespace kernels {

// Calls work(part) for each part at once, the first on this thread. Throws what one of them threw.
template <class Work>
void in_parts(size_t parts, const Work& work) {
    std::vector<std::future<void>> helpers;
    for (size_t part = 1; part < parts; ++part) helpers.push_back(std::async([&work, part] { work(part); }));
    work(0);
    for (std::future<void>& helper : helpers) helper.get();
}

// For filling new memory, where most of the time goes to the system's clearing of its pages.
inline size_t parts_to_fill(size_t bytes) {
    constexpr size_t kBytesWorthAThread = 2 << 20, kMostThreads = 8;
    static const size_t cores = std::thread::hardware_concurrency();
    return std::max<size_t>(std::min({bytes / kBytesWorthAThread, cores, kMostThreads}), 1);
}

}  // namespace kernels

// Drives the governor with made-up clocks. Reads "duration cores pages idle" for each step of 16 threads,
// and prints how many threads that step was allowed.

#include <algorithm>
#include <iostream>

#include "governor.hpp"

int main() {
    addon::Governor governor;
    addon::Governor::Clocks now{100, 0, 0, 0};
    for (double duration, cores, pages, idle; std::cin >> duration >> cores >> pages >> idle;) {
        now.wall += idle;
        const int threads = governor.allow(16, now.wall);
        const addon::Governor::Clocks start = now;
        const double share = std::min(cores / threads, 1.0);
        now = {now.wall + duration, now.thread + share * duration, now.process + share * threads * duration,
               now.pages_read + long(pages)};
        governor.observe(threads, start, now);
        std::cout << threads << '\n';
    }
}

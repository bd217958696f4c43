// Receives llama.cpp's log and its failed assertions. Never touches Python.
#pragma once

#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

namespace addon {

// Levels are the addon's, not ggml's: 1 fatal, 2 error, 3 warning, 4 info, 5 plain, 6 debug.
using LogEntry = std::pair<int, std::string>;

void install_log_hooks();
void set_log_level(int level);
bool log_is_pending();
std::vector<LogEntry> take_log();

// What the calling thread has logged between the two calls, whatever the log level.
void start_transcript(bool privately = false);  // `privately` keeps its entries out of the queue
std::vector<LogEntry> take_transcript();

// While one of these lives, a failed llama.cpp assertion on this thread throws instead of aborting.
// That is sound only where llama.cpp works on the calling thread alone, so never around a compute graph.
class AssertionsThrow {
public:
    AssertionsThrow();
    AssertionsThrow(const AssertionsThrow&) = delete;
    ~AssertionsThrow();
};

struct DeviceExhausted {};

// While one of these lives, CUDA or HIP running out of memory on this thread throws that instead of aborting.
// Both take scratch memory as they compute, and they compute from the calling thread alone.
class ExhaustionThrows {
public:
    ExhaustionThrows();
    ExhaustionThrows(const ExhaustionThrows&) = delete;
    ~ExhaustionThrows();
};

// Whether that has ever happened while CUDA or HIP was recording a batch as a graph.
bool recording_was_cut_short();

}  // namespace addon

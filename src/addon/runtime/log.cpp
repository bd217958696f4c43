#include "log.hpp"

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstring>
#include <deque>
#include <initializer_list>
#include <mutex>

#include "llama.h"

#ifndef _WIN32
#include <pthread.h>
#endif

namespace addon {
namespace {

constexpr size_t kCapacity = 16384;  // one load of a large model logs a few thousand fragments

struct Queue {
    std::mutex mutex;
    std::deque<LogEntry> entries;
    std::atomic<bool> pending{false};
    std::atomic<int> level{5};
};

// Never destroyed: back ends still log while static destructors run.
Queue& queue = *new Queue;

std::atomic<bool> cut_short{false};

thread_local int previous_level = 5;
thread_local std::vector<LogEntry>* transcript = nullptr;
thread_local bool is_private = false;  // the transcript's entries stay out of the queue
thread_local int assertions_throw = 0;
thread_local bool exhaustion_throws = false;
// The errors since this thread last logged anything else. A GPU back end logs its reason and then asserts.
thread_local char last_errors[1024] = "";

int addon_level(ggml_log_level level) {
    switch (level) {
        case GGML_LOG_LEVEL_ERROR: return 2;
        case GGML_LOG_LEVEL_WARN: return 3;
        case GGML_LOG_LEVEL_INFO: return 4;
        case GGML_LOG_LEVEL_NONE: return 5;
        case GGML_LOG_LEVEL_DEBUG: return 6;
        case GGML_LOG_LEVEL_CONT: return previous_level;
    }
    return 1;
}

void on_log(ggml_log_level ggml_level, const char* text, void*) {
    const int level = previous_level = addon_level(ggml_level);
    if (transcript) transcript->emplace_back(level, text);
    if (level > 2 || std::strlen(last_errors) + std::strlen(text) >= sizeof last_errors) last_errors[0] = '\0';
    if (level <= 2) std::strncat(last_errors, text, sizeof last_errors - 1 - std::strlen(last_errors));
    if (level > queue.level || (transcript && is_private)) return;
    std::lock_guard lock(queue.mutex);
    if (queue.entries.size() == kCapacity) queue.entries.pop_front();
    queue.entries.emplace_back(level, text);
    queue.pending = true;
}

bool errors_mention(std::initializer_list<const char*> phrases) {
    return std::any_of(phrases.begin(), phrases.end(), [](const char* text) { return std::strstr(last_errors, text); });
}

// cuBLAS on a full card may say only that it could not start, so its constructors count whatever they say.
bool reports_exhaustion() {
    return errors_mention({" error: out of memory", " error: the resource allocation failed", "_STATUS_ALLOC_FAILED",
                           "blasCreate", "blasLtCreate"});
}

void on_failed_assertion(const char* message) {
    if (exhaustion_throws && reports_exhaustion()) {
        if (errors_mention({"cudaGraph", "hipGraph", "Capture("})) cut_short = true;
        throw DeviceExhausted();
    }
    if (!assertions_throw) {
        std::fprintf(stderr, "%sllama.cpp: %s\n", last_errors, message);  // it aborts when this returns
        return;
    }
    const std::string located = message;
    const size_t slash = located.find_last_of("/\\", located.find(": "));
    throw std::runtime_error(located.substr(slash == std::string::npos ? 0 : slash + 1));
}

}  // namespace

void install_log_hooks() {
    llama_log_set(on_log, nullptr);
    ggml_set_abort_callback(on_failed_assertion);
#ifndef _WIN32
    // A child must not inherit the mutex from a thread that does not exist there.
    const auto unlock = [] { queue.mutex.unlock(); };
    pthread_atfork([] { queue.mutex.lock(); }, unlock, unlock);
#endif
}

void set_log_level(int level) { queue.level = level; }

bool log_is_pending() { return queue.pending; }

std::vector<LogEntry> take_log() {
    std::lock_guard lock(queue.mutex);
    std::vector<LogEntry> entries(queue.entries.begin(), queue.entries.end());
    queue.entries.clear();
    queue.pending = false;
    return entries;
}

void start_transcript(bool privately) {
    is_private = privately;
    delete transcript;
    transcript = new std::vector<LogEntry>;
}

std::vector<LogEntry> take_transcript() {
    std::vector<LogEntry> entries;
    if (transcript) entries.swap(*transcript);
    delete std::exchange(transcript, nullptr);
    return entries;
}

AssertionsThrow::AssertionsThrow() { ++assertions_throw; }

AssertionsThrow::~AssertionsThrow() { --assertions_throw; }

ExhaustionThrows::ExhaustionThrows() {
    last_errors[0] = '\0';
    exhaustion_throws = true;
}

ExhaustionThrows::~ExhaustionThrows() { exhaustion_throws = false; }

bool recording_was_cut_short() { return cut_short; }

}  // namespace addon

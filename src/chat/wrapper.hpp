// The C interface over llama.cpp's chat formats. llamaaddon/_formats/library.py is its only caller.
#pragma once

#include <string>

#include "chat.h"

#ifdef _WIN32
#define EXPORTED extern "C" __declspec(dllexport)
#else
#define EXPORTED extern "C" __attribute__((visibility("default")))
#endif

namespace chat {

struct Parser;

// Holds what parsing needs, and not what writing a grammar does.
common_json save(const common_peg_arena& arena);
common_peg_arena load(const common_json& saved);

// What `work` returns, or {"error": why}. The text lasts until this thread's next call.
template <class Work>
const char* answer(Work work) {
    thread_local std::string text;
    try {
        text = work().dump_safe();
    } catch (const std::exception& error) {
        text = common_json{{"error", error.what()}}.dump_safe();
    }
    return text.c_str();
}

}  // namespace chat

// Runs the template in `request`, with no bound on time or memory.
EXPORTED const char* llamaaddon_format_describe(const char* request);
// The same holds for this. If the request's `variables` are null, the template is only compiled.
EXPORTED const char* llamaaddon_format_render(const char* request);

// Null unless `saved` is the parser of a description. Threads may share the result.
EXPORTED chat::Parser* llamaaddon_format_open(const char* saved);
EXPORTED void llamaaddon_format_close(chat::Parser* parser);
// `tokens` has an entry for each byte: a token's id at its first byte, and -1 at the others.
EXPORTED const char* llamaaddon_format_parse(const chat::Parser* parser, const char* text, const int32_t* tokens,
                                             size_t size, bool is_whole);

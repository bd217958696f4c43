// Many BPE vocabularies split a text with std::regex, which recurses for each character of a match. A long word
// would overflow the caller's stack, so it is tokenized on a thread whose stack is large enough.
#include <algorithm>
#include <functional>
#include <future>
#include <new>
#include <stdexcept>

#include "model.hpp"

#ifndef _WIN32
#include <pthread.h>
#endif

namespace addon {
namespace {

constexpr size_t kShortRun = 512, kLongestRun = 128 << 10;  // bytes
constexpr size_t kStackPerByte = 4096;                      // reserved; only what is used takes memory
constexpr size_t kLongestMarker = 64;

// No pattern's match goes on through two such places. The lead bytes that Unicode's spaces have do not count.
bool starts_a_word(unsigned char before, unsigned char byte) {
    const bool is_alphanumeric = (byte >= '0' && byte <= '9') || ((byte | 32) >= 'a' && (byte | 32) <= 'z');
    return (before == ' ' || before == '\n') && (is_alphanumeric || (byte > 0xC2 && (byte < 0xE1 || byte > 0xE3)));
}

// Where to end a run that is too long: between characters, and not inside the spelling of a control token.
size_t seam_before(std::string_view text, size_t end) {
    for (size_t at = end; at > end - kLongestMarker; --at)
        if (text[at] == '<' || text[at] == '[') return at;
    while ((text[end] & 0xC0) == 0x80) --end;
    return end;
}

void run_with_stack([[maybe_unused]] size_t bytes, std::function<void()> work) {
#ifdef _WIN32
    work();  // its std::regex throws before the stack runs out
#else
    std::packaged_task<void()> task(std::move(work));
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, GGML_PAD(bytes, 64 << 10));  // macOS takes only whole pages
    pthread_t thread;
    const auto start = [](void* given) -> void* { return (*static_cast<decltype(task)*>(given))(), nullptr; };
    const int failed = pthread_create(&thread, &attributes, start, &task);
    pthread_attr_destroy(&attributes);
    if (failed) throw std::bad_alloc();
    pthread_join(thread, nullptr);
    task.get_future().get();
#endif
}

void append_tokens(const llama_vocab* vocab, std::string_view text, bool special, std::vector<llama_token>& tokens) {
    const size_t start = tokens.size();
    int count = -int(text.size() + 8);
    while (count < 0) {
        if (count == INT32_MIN) throw std::invalid_argument("the text has too many tokens");
        tokens.resize(start + -count);
        count = llama_tokenize(vocab, text.data(), int(text.size()), tokens.data() + start, -count, false, special);
    }
    tokens.resize(start + count);
}

}  // namespace

std::vector<llama_token> tokenize(const llama_vocab* vocab, std::string_view text, bool special) {
    std::vector<llama_token> tokens;
    const bool may_recurse = llama_vocab_type(vocab) == LLAMA_VOCAB_TYPE_BPE;
    while (!text.empty()) {
        size_t end = may_recurse ? 1 : text.size(), run = 0, longest = 0;
        for (; end < text.size() && run < kLongestRun; ++end) {
            run = starts_a_word(text[end - 1], text[end]) ? 0 : run + 1;
            longest = std::max(longest, run);
        }
        if (end < text.size()) end = seam_before(text, end);
        const auto work = [&] { append_tokens(vocab, text.substr(0, end), special, tokens); };
        if (longest <= kShortRun)
            work();
        else
            run_with_stack((longest + kShortRun) * kStackPerByte, work);
        text.remove_prefix(end);
    }
    return tokens;
}

}  // namespace addon

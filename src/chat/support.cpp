// What the chat part of llama.cpp's `common` needs from the rest, which we do not build.

#include <cstdarg>
#include <cstdio>
#include <string_view>

#include "chat-tts-norm.h"
#include "log.h"
#include "sampling.h"
#include "wrapper.hpp"

namespace {

std::string formatted(const char* layout, va_list values) {
    va_list again;
    va_copy(again, values);
    std::string text(std::max(vsnprintf(nullptr, 0, layout, again), 0), '\0');
    va_end(again);
    vsnprintf(text.data(), text.size() + 1, layout, values);
    return text;
}

[[noreturn]] void needs_a_model() { throw std::logic_error("the chat wrapper has no model"); }

}  // namespace

// In place of ggml_abort.
extern "C" [[noreturn]] void llamaaddon_chat_abort(const char*, int, const char* layout, ...) {
    va_list values;
    va_start(values, layout);
    const std::string message = formatted(layout, values);
    va_end(values);
    throw std::runtime_error(message);
}

std::string string_format(const char* layout, ...) {
    va_list values;
    va_start(values, layout);
    std::string text = formatted(layout, values);
    va_end(values);
    return text;
}

std::string string_join(const std::vector<std::string>& parts, const std::string& separator) {
    std::string text;
    for (const std::string& part : parts) text += (&part == parts.data() ? "" : separator) + part;
    return text;
}

std::vector<std::string> string_split(const std::string& text, const std::string& separator) {
    if (separator.empty()) return {text};
    std::vector<std::string> parts;
    for (size_t start = 0, end = 0; end != text.npos; start = end + separator.size()) {
        end = text.find(separator, start);
        parts.push_back(text.substr(start, end - start));
    }
    return parts;
}

std::string string_repeat(const std::string& text, size_t count) {
    return string_join(std::vector<std::string>(count, text), "");
}

void string_replace_all(std::string& text, const std::string& old, const std::string& replacement) {
    text = string_join(string_split(text, old), replacement);
}

std::string regex_escape(const std::string& text) {
    std::string escaped;
    for (const char letter : text) {
        if (std::string_view("\\^$.|?*+()[]{}").find(letter) != text.npos) escaped += '\\';
        escaped += letter;
    }
    return escaped;
}

// Nothing is logged: each failure also arrives as an exception.
int common_log_get_verbosity_thold() { return -1; }
common_log* common_log_main() { return nullptr; }
void common_log_add(common_log*, ggml_log_level, const char*, ...) {}

std::vector<llama_token> common_tokenize(const llama_vocab*, const std::string&, bool, bool) { needs_a_model(); }
std::string common_token_to_piece(const llama_vocab*, llama_token, bool) { needs_a_model(); }
void common_sampling_add_preserved_tokens(common_params_sampling&, const llama_vocab*, const std::vector<std::string>&) {
    needs_a_model();
}
void common_sampling_add_grammar_triggers(common_params_sampling&, const llama_vocab*, std::vector<common_grammar_trigger>) {
    needs_a_model();
}
void common_chat_tts_norm_add_builtins(jinja::context&, std::shared_ptr<const common_tts_dicts>, common_tts_g2p) {
    needs_a_model();
}

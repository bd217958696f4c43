// Reads an answer with llama.cpp's parser, within a budget of steps and of stack.

#include <set>

#include "chat-peg-parser.h"
#include "wrapper.hpp"

namespace chat {

struct Parser {
    common_peg_arena arena;
    int format;
    std::set<std::string> call_rules;
};

namespace {

constexpr size_t kFreeWork = 500'000, kWorkPerByte = 200;
constexpr size_t kMostStack = 384 << 10;  // a thread has 512 KiB on macOS

size_t apart(size_t a, size_t b) { return a > b ? a - b : b - a; }

// Work is steps, plus the bytes moved over between them. Only the parsing of an answer has a budget.
struct Budget {
    explicit Budget(size_t size) : most(kFreeWork + kWorkPerByte * size) { current = this; }
    ~Budget() { current = nullptr; }

    static size_t stack_position() {
#ifdef __GNUC__
        return size_t(__builtin_frame_address(0));  // a sanitizer may keep variables elsewhere
#else
        char here;
        return size_t(&here);
#endif
    }

    static inline thread_local Budget* current = nullptr;
    const size_t most, stack = stack_position();
    size_t work = 0, position = 0;
};

std::unique_ptr<common_chat_peg_mapper> mapper_for(int format, common_chat_msg& message) {
    if (format == COMMON_CHAT_FORMAT_PEG_GEMMA4) return std::make_unique<common_chat_peg_gemma4_mapper>(message);
    if (format == COMMON_CHAT_FORMAT_PEG_MINIMAX_M3) return std::make_unique<common_chat_peg_minimax_m3_mapper>(message);
    return std::make_unique<common_chat_peg_mapper>(message);
}

// Where the parts lie, in order: [tag, start, end, is partial]. The tag "calls" is for a run of them.
common_json spans_of(const Parser& parser, const common_peg_ast_arena& tree, const common_peg_parse_result& result) {
    static const std::set<std::string> wanted{"reasoning", "content",   "tool",      "tool-open",
                                              "tool-name", "tool-args", "tool-close"};
    common_json spans = common_json::array();
    tree.visit(result, [&](const common_peg_ast_node& node) {
        const bool is_calls = parser.call_rules.count(node.rule);
        if (!is_calls && !wanted.count(node.tag)) return;
        spans.push_back(common_json::array({is_calls ? "calls" : node.tag, node.start, node.end, node.is_partial}));
    });
    return spans;
}

common_json parse(const Parser& parser, common_peg_parse_context context) {
    Budget budget(context.input.size());
    const common_peg_parse_result result = parser.arena.parse(context);
    common_chat_msg message;
    mapper_for(parser.format, message)->from_ast(context.ast, result);
    common_json calls = common_json::array();
    for (const auto& call : message.tool_calls) calls.push_back(common_json::array({call.id, call.name, call.arguments}));
    return {
        {"failed", result.fail()},
        {"end", result.success() ? result.end : context.input.size()},
        {"work", budget.work + context.input.size()},
        {"reasoning", message.reasoning_content},
        {"content", message.content},
        {"calls", std::move(calls)},
        {"spans", spans_of(parser, context.ast, result)},
    };
}

}  // namespace
}  // namespace chat

// llama.cpp's parser calls this at each step; see vendor/llama.cpp/chat.cmake.
void llamaaddon_parse_step(size_t position) {
    chat::Budget* budget = chat::Budget::current;
    if (!budget) return;
    budget->work += 1 + chat::apart(position, budget->position);
    budget->position = position;
    if (budget->work > budget->most) throw std::runtime_error("the answer can be read in too many ways");
    if (chat::apart(budget->stack, budget->stack_position()) > chat::kMostStack) {
        throw std::runtime_error("the answer is nested too deeply");
    }
}

chat::Parser* llamaaddon_format_open(const char* text) try {
    const common_json saved = common_json::parse(text);
    chat::Parser parser{chat::load(saved), saved.at("format").get<int>(), {}};
    for (size_t id = 0; id < parser.arena.size(); ++id) {
        const auto* rule = std::get_if<common_peg_rule_parser>(&parser.arena.get(id));
        if (rule && rule->trigger) parser.call_rules.insert(rule->name);
    }
    return new chat::Parser(std::move(parser));
} catch (const std::exception&) {
    return nullptr;
}

void llamaaddon_format_close(chat::Parser* parser) { delete parser; }

const char* llamaaddon_format_parse(const chat::Parser* parser, const char* text, const int32_t* tokens, size_t size,
                                    bool is_whole) {
    const auto flags = COMMON_PEG_PARSE_FLAG_LENIENT | (is_whole ? COMMON_PEG_PARSE_FLAG_COMPLETE : COMMON_PEG_PARSE_FLAG_NONE);
    return chat::answer([&] { return chat::parse(*parser, {{text, size}, {tokens, tokens + size}, flags}); });
}

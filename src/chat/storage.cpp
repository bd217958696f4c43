// A parser as JSON, so that the process which ran the template need not be the one that reads answers.

#include <algorithm>
#include <type_traits>

#include "wrapper.hpp"

namespace chat {
namespace {

// Calls `field` with the name and the place of each field that parsing reads. Returns the name of the kind.
template <class Node, class Field>
const char* fields(Node& node, Field field) {
#define KIND(name) constexpr(std::is_same_v<std::remove_const_t<Node>, common_peg_##name##_parser>)
#define FIELD(name) field(#name, node.name)
    if KIND (epsilon) return "epsilon";
    else if KIND (start) return "start";
    else if KIND (end) return "end";
    else if KIND (any) return "any";
    else if KIND (space) return "space";
    else if KIND (literal) return FIELD(literal), "literal";
    else if KIND (token) return FIELD(token), FIELD(piece), "token";
    else if KIND (token_not) return FIELD(tokens), "token_not";
    else if KIND (sequence) return FIELD(children), "sequence";
    else if KIND (choice) return FIELD(children), "choice";
    else if KIND (repetition) return FIELD(child), FIELD(min_count), FIELD(max_count), "repetition";
    else if KIND (and) return FIELD(child), "and";
    else if KIND (not) return FIELD(child), "not";
    else if KIND (chars) return FIELD(ranges), FIELD(negated), FIELD(min_count), FIELD(max_count), "chars";
    else if KIND (string) return FIELD(delimiter), "string";
    else if KIND (until) return FIELD(branches), FIELD(include), FIELD(optional), FIELD(content), FIELD(matcher), "until";
    else if KIND (schema) return FIELD(child), "schema";
    else if KIND (rule) return FIELD(name), FIELD(child), FIELD(trigger), "rule";
    else if KIND (ref) return "ref";  // nothing points to one once the parser is built
    else if KIND (atomic) return FIELD(child), "atomic";
    else if KIND (tag) return FIELD(child), FIELD(tag), "tag";
    else if KIND (gbnf) return FIELD(child), "gbnf";
    else static_assert(!sizeof(Node), "a new kind of parser");
#undef FIELD
#undef KIND
}

using Range = common_peg_chars_parser::char_range;
using Symbol = common_trie::symbol;

// An index that is missing becomes -1.
template <class Number, class = std::enable_if_t<std::is_integral_v<Number>>>
common_json written(Number number) { return int64_t(number); }
common_json written(const std::string& text) { return text; }
common_json written(const Range& range) { return common_json::array({range.start, range.end}); }
common_json written(const common_peg_until_branch& branch) {
    return common_json::array({written(branch.delimiter), written(branch.rest)});
}
template <class Item>
common_json written(const std::vector<Item>& items) {
    common_json list = common_json::array();
    for (const Item& item : items) list.push_back(written(item));
    return list;
}

// Each delimiter as a list of code points, where token t is -1 - t.
common_json written(const common_trie& trie) {
    common_json paths = common_json::array();
    std::vector<std::pair<size_t, std::vector<int>>> todo{{0, {}}};
    while (!todo.empty()) {
        const auto [index, path] = std::move(todo.back());
        todo.pop_back();
        if (trie.nodes[index].pattern >= 0) paths.push_back(written(path));
        for (const auto& [symbol, child] : trie.nodes[index].children) {
            todo.emplace_back(child, path).second.push_back(symbol.is_token() ? -1 - int(symbol.value) : int(symbol.value));
        }
    }
    return paths;
}

template <class Number, class = std::enable_if_t<std::is_integral_v<Number>>>
void read(const common_json& saved, Number& number) { number = Number(saved.get<long long>()); }
void read(const common_json& saved, std::string& text) { text = saved.get<std::string>(); }
void read(const common_json& saved, Range& range) { read(saved[0], range.start), read(saved[1], range.end); }
void read(const common_json& saved, common_peg_until_branch& branch) {
    read(saved[0], branch.delimiter), read(saved[1], branch.rest);
}
template <class Item>
void read(const common_json& saved, std::vector<Item>& items) {
    for (const auto& item : saved) read(item, items.emplace_back());
}

void read(const common_json& saved, common_trie& trie) {
    for (const auto& path : saved) {
        std::vector<Symbol> symbols;
        for (const int code : path.get<std::vector<int>>()) {
            symbols.push_back(code < 0 ? Symbol::token(-1 - code) : Symbol::codepoint(code));
        }
        trie.insert(symbols);
    }
}

template <size_t index = 0>
common_peg_parser_variant node_of_kind(const std::string& kind) {
    if constexpr (index == std::variant_size_v<common_peg_parser_variant>) {
        throw std::invalid_argument("no parser is of the kind " + kind);
    } else {
        std::variant_alternative_t<index, common_peg_parser_variant> node{};
        if (kind == fields(node, [](const char*, auto&) {})) return node;
        return node_of_kind<index + 1>(kind);
    }
}

}  // namespace

common_json save(const common_peg_arena& arena) {
    common_json nodes = common_json::array();
    for (size_t id = 0; id < arena.size(); ++id) {
        common_json saved = common_json::object();
        const auto write = [&](const char* name, const auto& value) { saved[name] = written(value); };
        const char* kind = std::visit([&](const auto& node) { return fields(node, write); }, arena.get(id));
        saved["kind"] = kind;
        nodes.push_back(std::move(saved));
    }
    return {{"root", written(arena.root())}, {"nodes", std::move(nodes)}};
}

common_peg_arena load(const common_json& saved) {
    const common_json& nodes = saved.at("nodes");
    common_peg_parser_builder builder;  // the only way to make room in an arena
    for (size_t id = 0; id < nodes.size(); ++id) builder.eps();
    common_peg_arena arena = builder.build();
    for (size_t id = 0; id < nodes.size(); ++id) {
        const auto fill = [&](const char* name, auto& value) { read(nodes[id].at(name), value); };
        std::visit([&](auto& node) { fields(node, fill); }, arena.get(id) = node_of_kind(nodes[id].at("kind")));
        // llama.cpp uses this one as an index without checking it.
        const auto* rule = std::get_if<common_peg_rule_parser>(&arena.get(id));
        if (rule && rule->child >= nodes.size()) throw std::out_of_range("a rule has no parser");
    }
    arena.set_root(saved.at("root").get<long long>());
    return arena;
}

}  // namespace chat

#include "token_tree.hpp"

#include <algorithm>
#include <string_view>
#include <unordered_map>

namespace addon {
namespace {

constexpr size_t kLongestShortToken = 16;

// Well-formed UTF-8 without NUL, except that the last character may be cut short.
bool starts_valid_text(std::string_view text) {
    int owed = 0;
    unsigned char lowest = 0x80;
    for (const unsigned char byte : text) {
        if (owed > 0) {
            if (byte < lowest || byte > 0xBF) return false;
            lowest = 0x80;
            --owed;
        } else if (byte >= 0xC2 && byte <= 0xF4) {
            owed = byte >= 0xF0 ? 3 : byte >= 0xE0 ? 2 : 1;
            lowest = byte == 0xE0 ? 0xA0 : byte == 0xF0 ? 0x90 : 0x80;  // no overlong forms
        } else if (byte == 0 || byte >= 0x80) {
            return false;
        }
    }
    return !text.empty();
}

}  // namespace

TokenTree::TokenTree(const Model& model) : nodes(model.vocabulary_size) {
    byte_tokens.fill(LLAMA_TOKEN_NULL);
    std::vector<std::string> pieces(nodes.size());
    std::unordered_map<std::string_view, llama_token> by_piece(nodes.size());
    for (llama_token token = 0; token < model.vocabulary_size; ++token) {
        // A grammar judges an end-of-generation token by its role, not by its spelling.
        if (llama_vocab_is_eog(model.vocab, token)) continue;
        const std::string& piece = pieces[token] = model.piece(token, true);
        if (piece.size() == 1 && piece[0] != '\0') byte_tokens[static_cast<unsigned char>(piece[0])] = token;
        if (starts_valid_text(piece)) by_piece.emplace(piece, token);
    }
    const auto is_ascii_token = [&](unsigned char byte) { return byte < 0x80 && byte_tokens[byte] >= 0; };
    for (llama_token token = 0; token < model.vocabulary_size; ++token) {
        std::string_view prefix = pieces[token];
        nodes[token].is_long =
            prefix.size() > kLongestShortToken && std::all_of(prefix.begin(), prefix.end(), is_ascii_token);
        auto parent = by_piece.end();
        if (starts_valid_text(prefix)) {
            nodes[token].ends_in_ascii = static_cast<unsigned char>(prefix.back()) < 0x80;
            while (prefix.size() > 1 && parent == by_piece.end()) {
                prefix.remove_suffix(1);
                parent = by_piece.find(prefix);
            }
        }
        (parent == by_piece.end() ? roots : nodes[parent->second].children).push_back(token);
    }
}

}  // namespace addon

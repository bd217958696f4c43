// The vocabulary arranged by prefix. A grammar that refuses a token refuses every token that starts with it.
#pragma once

#include <array>
#include <vector>

#include "model/model.hpp"

namespace addon {

class TokenTree {
public:
    explicit TokenTree(const Model& model);

    struct Node {
        std::vector<llama_token> children;  // the tokens whose longest prefix in the vocabulary is this one
        bool ends_in_ascii = true;
        bool is_long = false;  // over 16 ASCII characters, each of which has a token of its own
    };

    std::vector<Node> nodes;  // by token id
    std::vector<llama_token> roots;
    std::array<llama_token, 256> byte_tokens;  // the token that spells each byte alone, or -1
};

}  // namespace addon

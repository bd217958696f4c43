// A position in a GBNF grammar. llama.cpp does the matching; this decides what to ask, and bounds the time.
#pragma once

#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "model/model.hpp"

namespace addon {

struct GrammarTooSlow : std::runtime_error {
    using std::runtime_error::runtime_error;
};

struct GrammarSource {
    std::string text;
    std::string root;
    bool names_tokens = false;       // then a token's spelling does not decide its verdict
    bool negates_non_ascii = false;  // then llama.cpp may refuse part of a character that it allows whole
    std::vector<llama_token> named;  // sorted; these few are not decided by their spelling, whatever the flag says
};

// A value: copies share llama.cpp's state, which is never changed in place.
class Grammar {
public:
    // Returns null when llama.cpp refuses the grammar, which logs the reason.
    static std::shared_ptr<Grammar> start(std::shared_ptr<Model> model, const GrammarSource& source);

    bool allows(llama_token token) const;
    // Sets the logit of each refused candidate to -inf.
    void test(std::vector<llama_token_data>& candidates) const;
    // Sets the logit of each refused token of the vocabulary to -inf.
    void mask(float* row) const;

    // The token must be allowed. If this throws, the position is as it was.
    void accept(llama_token token);
    // Like accept, by spelling; false when the grammar refuses it. Every byte must have a token.
    bool accept_bytes(const std::string& text);
    // Whether that holds for the text.
    bool can_spell(const std::string& text) const;

    // Also allowed as the next token, and then it leaves the position as it is.
    llama_token detour = LLAMA_TOKEN_NULL;

private:
    bool spelling_decides(llama_token token) const;
    std::shared_ptr<llama_sampler> copy_state() const;

    std::shared_ptr<Model> model_;
    std::shared_ptr<llama_sampler> state_;
    std::shared_ptr<const std::vector<llama_token>> named_;
    double seconds_to_accept_ = 0;  // one character
    bool names_tokens_ = false;
    bool negates_non_ascii_ = false;
};

}  // namespace addon

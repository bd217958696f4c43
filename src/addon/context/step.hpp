// One step of generation for many sequences, done without Python so that the GIL is retaken only once.
#pragma once

#include "context.hpp"
#include "sampling/sampler.hpp"

namespace addon {

struct Draw {
    Sampler* sampler;
    Constraint constraint;
    int index;                       // of the first row of logits in the batch
    std::vector<llama_token> draft;  // the guesses that were evaluated after that row
    std::vector<llama_token> tokens;
    std::string failure;
};

// Each token is sampled as if there were no draft; a guess only decides whether the next row is valid.
// So a draft changes neither the distribution nor the random stream.
inline int step(Context& context, const Batch& batch, bool encode, std::vector<Draw>& draws) {
    const int code = context.process(batch, encode);
    if (code != 0) return code;
    for (Draw& draw : draws) {
        try {
            for (size_t row = 0; row <= draw.draft.size(); ++row) {
                const float* logits = llama_get_logits_ith(context.context, draw.index + int(row));
                if (!logits) throw std::runtime_error("the model gave no logits");
                const llama_token token = draw.sampler->sample(logits, draw.constraint, nullptr, false);
                draw.tokens.push_back(token);
                if (row == draw.draft.size() || token != draw.draft[row]) break;
            }
        } catch (const GrammarTooSlow& error) {
            draw.failure = error.what();
        }
    }
    return 0;
}

}  // namespace addon

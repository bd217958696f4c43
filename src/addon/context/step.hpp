// Steps of generation for many sequences, done without Python so that the GIL is retaken only once.
#pragma once

#include <chrono>

#include "context.hpp"
#include "kernels/threads.hpp"
#include "sampling/sampler.hpp"

namespace addon {

struct Draw {
    Sampler* sampler;
    Constraint constraint;
    int index;                       // of the first row of logits in the batch
    std::vector<llama_token> draft;  // the tokens that were evaluated after that row
    std::string halts;               // bytes: a token that has one of them is the last
    std::vector<llama_token> tokens;
    std::string failure;
};

inline bool can_go_on(const Draw& draw, const Model& model) {
    if (!draw.failure.empty() || draw.constraint.bitmask) return false;
    const llama_token token = draw.tokens.back();
    if (token < 0 || llama_vocab_is_eog(model.vocab, token)) return false;
    return draw.halts.empty() || model.piece(token, true).find_first_of(draw.halts) == std::string::npos;
}

// Each token is sampled as if there were no draft; a drafted token only decides whether the next row is valid.
// So a draft changes neither the distribution nor the random stream.
inline void sample(Draw& draw, const float* const* rows, const Model& model) {
    try {
        for (size_t row = 0; row <= draw.draft.size(); ++row) {
            const llama_token token = draw.sampler->sample(rows[row], draw.constraint, nullptr, false);
            draw.sampler->record_logprobs(rows[row], token);
            draw.tokens.push_back(token);
            if (row == draw.draft.size() || token != draw.draft[row] || !can_go_on(draw, model)) break;
        }
    } catch (const GrammarTooSlow& error) {
        draw.failure = error.what();
    }
}

// A GPU computes many rows about as quickly as one, and leaves the cores idle. GBNF needs the worker's deep stack.
inline size_t sampling_threads(const Context& context, const std::vector<Draw>& draws) {
    constexpr size_t kLogitsWorthAThread = 1 << 19;
    const auto has_grammar = [](const Draw& draw) { return draw.constraint.grammar != nullptr; };
    if (!context.model->local_gpu() || std::any_of(draws.begin(), draws.end(), has_grammar)) return 1;
    return std::min<size_t>(draws.size() * context.model->vocabulary_size / kLogitsWorthAThread, context.batch_threads);
}

inline int step(Context& context, const Batch& batch, bool encode, std::vector<Draw>& draws) {
    const int code = context.process(batch, encode);
    if (code != 0) return code;
    std::vector<const float*> rows(batch.entries.size());
    for (const Draw& draw : draws) {
        for (int row = draw.index; row <= draw.index + int(draw.draft.size()); ++row) {
            if (!(rows[row] = llama_get_logits_ith(context.context, row)))
                throw std::runtime_error("the model gave no logits");
        }
    }
    std::atomic<size_t> next{0};
    kernels::in_parts(sampling_threads(context, draws), [&](size_t) {
        for (size_t at; (at = next++) < draws.size();) sample(draws[at], &rows[draws[at].index], *context.model);
    });
    return 0;
}

// Up to `most` steps, each on the tokens that the last one sampled, if every entry of the batch has a draw.
// It returns in time to show them: a step that would end later than kLongestRun after the start is not begun.
inline int steps(Context& context, Batch& batch, bool encode, std::vector<Draw>& draws, int most,
                 const std::atomic<bool>& interrupted) {
    constexpr std::chrono::milliseconds kLongestRun{33};
    const auto start = std::chrono::steady_clock::now();
    for (int done = 1;; ++done) {
        const int code = step(context, batch, encode, draws);
        if (code != 0 || done >= most || interrupted || draws.size() != batch.entries.size()) return code;
        if ((std::chrono::steady_clock::now() - start) / done * (done + 1) > kLongestRun) return 0;
        for (const Draw& draw : draws) {
            if (!can_go_on(draw, *context.model)) return 0;
            batch.entries[draw.index].token = draw.tokens.back();
            ++batch.entries[draw.index].position;
        }
    }
}

}  // namespace addon

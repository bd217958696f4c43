// Chooses a token from a row of logits. It keeps the same candidates as llama.cpp's chain of
// bias, penalties, DRY, grammar, top-k, top-p, min-p, XTC and temperature, without listing the vocabulary.
#pragma once

#include <deque>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "grammar.hpp"
#include "logits.hpp"

namespace addon {

struct DryConfig {
    float strength = 0;  // 0 is off
    float base = 1.75f;
    int allowed_length = 2;
    int window = 0;
    std::vector<std::string> breakers;
};

struct SamplerConfig {
    float temperature = 0;  // 0 is greedy
    int top_k = 0;
    float top_p = 1;
    float min_p = 0;
    float xtc_probability = 0;
    float xtc_threshold = 1;
    std::vector<llama_token> bias_tokens;
    std::vector<float> bias_values;
    std::vector<llama_token> penalty_tokens;
    int penalty_window = 0;  // 0 is off
    float repeat_penalty = 1;
    float frequency_penalty = 0;
    float presence_penalty = 0;
    DryConfig dry;
};

// What may come next, as a GBNF position or as one bit for each token. Either may be absent.
struct Constraint {
    std::shared_ptr<Grammar> grammar;
    const uint32_t* bitmask = nullptr;
};

struct Distribution {
    std::vector<llama_token> tokens;  // most likely first, if sorted
    std::vector<float> probabilities;
    std::vector<float> logits;  // not yet divided by `temperature`
    float temperature = 1;
    double total_weight = 0;  // the softmax's denominator, to which the likeliest token adds 1
};

// A token's log-probability under the model, and those of the likeliest tokens in its place.
struct Logprobs {
    float logprob;
    Candidates top;
};

class Sampler {
public:
    explicit Sampler(std::shared_ptr<Model> model);

    // The same configuration and histories, which then go their own way.
    std::unique_ptr<Sampler> fork() const;

    void configure(const SamplerConfig& config);
    void seed(uint64_t seed) { random_ = seed; }

    // Chooses a token and accepts it; -1 when every token is ruled out. If this throws, nothing has changed.
    // `distribution`, when given, receives what the token was drawn from, and never changes the draw.
    llama_token sample(const float* logits, const Constraint& constraint, Distribution* distribution, bool sorted);
    // Drafts the token after those proposed so far, from a drafter's logits, and gives the drafter's confidence.
    // One that is drawn `at_random` is verified by rejection sampling, which keeps `sample`'s distribution.
    std::pair<llama_token, float> propose(const float* logits, size_t size, bool at_random);
    void forget_proposals() { proposals_.clear(); }
    // Adds a token that was chosen elsewhere to the histories of the penalties.
    void remember(llama_token token);
    // Takes back the last call of `sample`.
    void undo(const Constraint& constraint);
    // The `count` highest logits that biases, penalties and the constraint leave, best first. Accepts none.
    const Candidates& best(const float* logits, const Constraint& constraint, size_t count);
    // Adds to `logprobs`, unless `top_logprobs` is negative.
    void record_logprobs(const float* logits, llama_token token);

    std::vector<llama_token> forbidden;  // for the time being, whatever the configuration
    // OpenAI's penalties. They count every token that has been accepted, and none that was configured.
    float answer_presence_penalty = 0, answer_frequency_penalty = 0;
    int top_logprobs = -1;
    std::vector<Logprobs> logprobs;

private:
    struct Proposal {
        llama_token token;
        std::unordered_map<llama_token, float> chances;  // that it was drawn from; empty once it is verified
    };

    const float* adjust(const float* logits, const uint32_t* bitmask);
    float* writable(const float* row);
    void penalise_repeats(float* row) const;
    void penalise_runs(float* row) const;
    void select(const float* row, const Grammar* grammar);
    void select_exactly(const float* row, size_t count, const Grammar* grammar);
    bool select_best_allowed(const float* row, size_t count, const Grammar& grammar);
    void keep_allowed(const Grammar& grammar);
    bool is_cut_settled(size_t count, float ceiling);
    size_t count_kept();
    void exclude_top_choices();
    llama_token draw(const float* row, const Grammar* grammar, bool excluding);
    llama_token draw_selected();
    llama_token draw_weighted(double total);
    llama_token verify(Proposal& proposal, double total);
    void describe(const float* row, const Grammar* grammar, bool excluding, Distribution& out, bool sorted);
    double uniform();

    bool penalises_answer() const { return answer_presence_penalty != 0 || answer_frequency_penalty != 0; }
    bool greedy() const { return config_.temperature <= 0; }
    bool truncates() const { return !greedy() && (config_.top_k > 0 || config_.top_p < 1 || config_.min_p > 0); }

    const std::shared_ptr<Model> model_;
    const size_t size_;
    SamplerConfig config_;
    uint64_t random_ = 0;
    // Each history may hold one token more than its window, for `undo`.
    std::deque<llama_token> penalised_;
    std::deque<llama_token> dry_history_;
    std::unordered_map<llama_token, int> answered_;  // counts, kept only for those penalties
    std::shared_ptr<llama_sampler> dry_;

    struct Before {
        uint64_t random;
        std::optional<Grammar> grammar;
    };
    std::optional<Before> before_;
    std::deque<Proposal> proposals_;

    static inline thread_local std::vector<float> row_;  // one for all of a thread's samplers stays in its cache
    std::vector<float> weights_;
    Candidates candidates_;
};

}  // namespace addon

// Drafting with a sampler, and verifying such a draft by rejection sampling.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "sampler.hpp"

namespace addon {

std::pair<llama_token, float> Sampler::propose(const float* logits, size_t size, bool at_random) {
    constexpr int kMostCandidates = 40;
    row_.assign(logits, logits + std::min(size, size_));  // a drafter's padding may differ
    row_.resize(size_, -INFINITY);
    select_best(adjust(row_.data(), nullptr), size_, kMostCandidates, candidates_);
    if (!candidates_.size()) return {LLAMA_TOKEN_NULL, 0.0f};
    const std::vector<float>& best = candidates_.logits;
    const float confidence = float(1 / weigh(best.data(), best.size(), best[0], 1.0f, weights_));
    if (greedy() || !at_random) return {candidates_.ids[0], confidence};

    if (config_.top_k > 0) candidates_.resize(std::min<size_t>(config_.top_k, best.size()));
    candidates_.resize(count_kept());
    const double total = weigh(best.data(), best.size(), best[0], config_.temperature, weights_);
    Proposal& proposal = proposals_.emplace_back(Proposal{draw_weighted(total), {}});
    if (proposal.token == LLAMA_TOKEN_NULL) proposal.token = candidates_.ids[0];
    for (size_t i = 0; i < best.size(); ++i) proposal.chances[candidates_.ids[i]] = float(weights_[i] / total);
    return {proposal.token, confidence};
}

// Keeps the token as often as our distribution has room for it, and else draws from what the drafter's falls short of.
llama_token Sampler::verify(Proposal& proposal, double total) {
    const auto chances = std::exchange(proposal.chances, {});
    const std::vector<int32_t>& ids = candidates_.ids;
    const size_t own = std::find(ids.begin(), ids.end(), proposal.token) - ids.begin();
    if (own < ids.size() && uniform() * chances.at(proposal.token) * total < weights_[own]) return proposal.token;
    for (size_t i = 0; i < ids.size(); ++i) {
        if (const auto found = chances.find(ids[i]); found != chances.end())
            weights_[i] = std::max(weights_[i] - float(found->second * total), 0.0f);
    }
    return draw_weighted(std::accumulate(weights_.begin(), weights_.begin() + ids.size(), 0.0));
}

}  // namespace addon

#include "sampler.hpp"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <numeric>
#include <tuple>

namespace addon {
namespace {

bool same(const DryConfig& a, const DryConfig& b) {
    return std::tie(a.strength, a.base, a.allowed_length, a.window, a.breakers) ==
           std::tie(b.strength, b.base, b.allowed_length, b.window, b.breakers);
}

void append(std::deque<llama_token>& history, llama_token token, int window) {
    history.push_back(token);
    if (history.size() > size_t(window) + 1) history.pop_front();
}

std::vector<llama_token> sorted_tail(const std::deque<llama_token>& history, int window) {
    std::vector<llama_token> tail(history.end() - std::min<size_t>(history.size(), window), history.end());
    std::sort(tail.begin(), tail.end());
    return tail;
}

}  // namespace

Sampler::Sampler(std::shared_ptr<Model> model) : model_(model), size_(model->vocabulary_size) {}

std::unique_ptr<Sampler> Sampler::fork() const {
    auto other = std::make_unique<Sampler>(model_);
    other->config_ = config_;
    other->top_logprobs = top_logprobs;
    other->answer_presence_penalty = answer_presence_penalty;
    other->answer_frequency_penalty = answer_frequency_penalty;
    other->answered_ = answered_;
    other->penalised_ = penalised_;
    other->dry_history_ = dry_history_;
    if (dry_) other->dry_.reset(llama_sampler_clone(dry_.get()), llama_sampler_free);
    return other;
}

void Sampler::configure(const SamplerConfig& config) {
    if (!same(config.dry, config_.dry)) {
        const DryConfig& dry = config.dry;
        std::vector<const char*> breakers;
        for (const std::string& breaker : dry.breakers) breakers.push_back(breaker.c_str());
        dry_.reset();
        dry_history_.clear();
        if (dry.strength != 0) {
            dry_.reset(llama_sampler_init_dry(model_->vocab, dry.strength, dry.base, dry.allowed_length, dry.window,
                                              breakers.data(), breakers.size()),
                       llama_sampler_free);
        }
    }
    config_ = config;
    config_.top_k = std::min(config.top_k, int(size_));
    penalised_.clear();
    for (const llama_token token : config.penalty_tokens) append(penalised_, token, config.penalty_window);
    before_.reset();
}

llama_token Sampler::sample(const float* logits, const Constraint& constraint, Distribution* distribution,
                            bool sorted) {
    Grammar* const grammar = constraint.grammar.get();
    Before before{random_, grammar ? std::optional(*grammar) : std::nullopt};
    before_.reset();
    llama_token token;
    try {
        const bool excluding =
            config_.xtc_probability > 0 && config_.xtc_threshold <= 0.5f && uniform() < config_.xtc_probability;
        const float* row = adjust(logits, constraint.bitmask);
        token = draw(row, grammar, excluding);
        if (distribution) describe(row, grammar, excluding, *distribution, sorted);
        if (token == LLAMA_TOKEN_NULL) return token;
        if (grammar) grammar->accept(token);
    } catch (...) {
        random_ = before.random;
        throw;
    }
    remember(token);
    before_ = std::move(before);
    return token;
}

void Sampler::remember(llama_token token) {
    append(penalised_, token, config_.penalty_window);
    if (!proposals_.empty()) proposals_.front().token == token ? proposals_.pop_front() : proposals_.clear();
    if (penalises_answer()) ++answered_[token];
    if (!dry_) return;
    append(dry_history_, token, config_.dry.window);
    llama_sampler_accept(dry_.get(), token);
}

void Sampler::undo(const Constraint& constraint) {
    if (!before_) return;
    random_ = before_->random;
    if (constraint.grammar && before_->grammar) *constraint.grammar = *before_->grammar;
    if (penalises_answer() && --answered_[penalised_.back()] <= 0) answered_.erase(penalised_.back());
    penalised_.pop_back();
    if (dry_) {
        dry_history_.pop_back();
        llama_sampler_reset(dry_.get());
        for (const llama_token token : dry_history_) llama_sampler_accept(dry_.get(), token);
    }
    before_.reset();
}

const Candidates& Sampler::best(const float* logits, const Constraint& constraint, size_t count) {
    select_exactly(adjust(logits, constraint.bitmask), count, constraint.grammar.get());
    return candidates_;
}

void Sampler::record_logprobs(const float* logits, llama_token token) {
    if (top_logprobs < 0 || token == LLAMA_TOKEN_NULL) return;
    const double total = log_total(logits, size_);
    Logprobs entry{float(logits[token] - total), {}};
    if (top_logprobs > 0) select_best(logits, size_, top_logprobs, entry.top);
    for (float& logit : entry.top.logits) logit = float(logit - total);
    logprobs.push_back(std::move(entry));
}

// The row after biases, penalties and the bitmask; the logits themselves when there are none.
const float* Sampler::adjust(const float* logits, const uint32_t* bitmask) {
    const bool has_biases = !config_.bias_tokens.empty() || !forbidden.empty();
    if (!has_biases && config_.penalty_window == 0 && answered_.empty() && !dry_ && !bitmask) return logits;
    float* row = writable(logits);
    for (size_t i = 0; i < config_.bias_tokens.size(); ++i) {
        float& logit = row[config_.bias_tokens[i]];
        logit = std::min(logit + config_.bias_values[i], FLT_MAX);
    }
    penalise_repeats(row);
    for (const auto [token, count] : answered_) {
        row[token] = std::min(row[token] - (float(count) * answer_frequency_penalty + answer_presence_penalty), FLT_MAX);
    }
    if (dry_) penalise_runs(row);
    for (const llama_token token : forbidden) row[token] = -INFINITY;
    if (bitmask) apply_bitmask(row, size_, bitmask);
    return row;
}

float* Sampler::writable(const float* row) {
    if (row != row_.data()) row_.assign(row, row + size_);
    return row_.data();
}

void Sampler::penalise_repeats(float* row) const {
    const std::vector<llama_token> recent = sorted_tail(penalised_, config_.penalty_window);
    for (auto first = recent.begin(); first != recent.end();) {
        const auto last = std::upper_bound(first, recent.end(), *first);
        float& logit = row[*first];
        logit = logit > 0 ? logit / config_.repeat_penalty : logit * config_.repeat_penalty;
        logit = std::min(logit - (float(last - first) * config_.frequency_penalty + config_.presence_penalty), FLT_MAX);
        first = last;
    }
}

// DRY touches only tokens that are in its history, so llama.cpp is shown just those.
void Sampler::penalise_runs(float* row) const {
    std::vector<llama_token_data> seen;
    for (const llama_token token : sorted_tail(dry_history_, config_.dry.window)) {
        if (seen.empty() || seen.back().id != token) seen.push_back({token, row[token], 0.0f});
    }
    llama_token_data_array array{seen.data(), seen.size(), -1, false};
    llama_sampler_apply(dry_.get(), &array);
    for (const llama_token_data& entry : seen) row[entry.id] = entry.logit;
}

llama_token Sampler::draw(const float* row, const Grammar* grammar, bool excluding) {
    if (greedy() && !excluding) {
        select_exactly(row, 1, grammar);
        return candidates_.size() ? candidates_.ids[0] : LLAMA_TOKEN_NULL;
    }
    if (grammar && !truncates() && !excluding) {
        // Drawing from the whole row until the grammar agrees is the same as drawing from the masked row.
        select(row, nullptr);
        for (int attempt = 0; attempt < 4 && candidates_.size(); ++attempt) {
            const llama_token token = draw_selected();
            if (grammar->allows(token)) return token;
        }
    }
    select(row, grammar);
    if (excluding) exclude_top_choices();
    return candidates_.size() ? draw_selected() : LLAMA_TOKEN_NULL;
}

// Fills `candidates_` with what the grammar, top-k, top-p and min-p leave.
void Sampler::select(const float* row, const Grammar* grammar) {
    const bool by_count = truncates() && config_.top_k > 0;
    const bool by_share = truncates() && config_.top_p < 1;
    const float below_best = truncates() ? std::log(config_.min_p) : -INFINITY;
    if (grammar) {
        if (by_count && select_best_allowed(row, config_.top_k, *grammar)) return candidates_.resize(count_kept());
        if (truncates() && !by_count && !by_share && select_best_allowed(row, 1, *grammar)) {
            if (candidates_.size()) select_from(row, size_, candidates_.logits[0] + below_best, candidates_);
            return keep_allowed(*grammar);
        }
        grammar->mask(writable(row));
        row = row_.data();
    }
    if (by_count) {
        select_best(row, size_, config_.top_k, candidates_);
        return candidates_.resize(count_kept());
    }
    const float floor = below_best == -INFINITY ? below_best : highest(row, size_) + below_best;
    if (!by_share) return select_from(row, size_, floor, candidates_);
    select_nucleus(row, size_, config_.top_p, candidates_);
    if (floor != -INFINITY) candidates_.keep_if([&](size_t i) { return candidates_.logits[i] >= floor; });
}

// Fills `candidates_` with the best `count` that the grammar allows.
void Sampler::select_exactly(const float* row, size_t count, const Grammar* grammar) {
    if (grammar && select_best_allowed(row, count, *grammar) && candidates_.size() == count) return;
    if (grammar) grammar->mask(writable(row));
    select_best(grammar ? row_.data() : row, size_, count, candidates_);
}

// Tests only the likeliest tokens. False when that does not settle which of the best `count` allowed ones are kept.
bool Sampler::select_best_allowed(const float* row, size_t count, const Grammar& grammar) {
    for (const size_t tried : {count + count / 2, 4 * count + 124}) {
        select_best(row, size_, tried, candidates_);
        const bool saw_all = candidates_.size() < tried;
        const float lowest = saw_all ? -INFINITY : candidates_.logits.back();
        keep_allowed(grammar);
        if (candidates_.size() >= count || saw_all || is_cut_settled(count, lowest)) {
            candidates_.resize(std::min(count, candidates_.size()));
            return true;
        }
    }
    return false;
}

void Sampler::keep_allowed(const Grammar& grammar) {
    std::vector<llama_token_data> tested;
    for (const llama_token token : candidates_.ids) tested.push_back({token, 0.0f, 0.0f});
    grammar.test(tested);
    candidates_.keep_if([&](size_t i) { return tested[i].logit != -INFINITY; });
}

// Whether the same candidates are kept whatever fills them up to `count`, given that its logits are at most `ceiling`.
// More weight behind them can only move the cut back, so it is enough to try the least and the most.
bool Sampler::is_cut_settled(size_t count, float ceiling) {
    const size_t fewest = count_kept();
    candidates_.logits.resize(count, ceiling);
    const size_t most = count_kept();
    candidates_.logits.resize(candidates_.size());
    return most == fewest;
}

// How many candidates top-p and then min-p keep, when they stand best first.
size_t Sampler::count_kept() {
    const std::vector<float>& logits = candidates_.logits;
    if (logits.empty()) return 0;
    const double total = weigh(logits.data(), logits.size(), logits[0], 1.0f, weights_);
    const double wanted = config_.top_p < 1 ? config_.top_p * total : INFINITY;
    const float floor = logits[0] + std::log(config_.min_p);
    size_t kept = 1;
    for (double reached = weights_[0]; kept < logits.size() && reached < wanted && logits[kept] >= floor;) {
        reached += weights_[kept++];
    }
    return kept;
}

// XTC: of the candidates at or above the threshold, only the least likely stays.
void Sampler::exclude_top_choices() {
    const std::vector<float>& logits = candidates_.logits;
    const double total = weigh(logits.data(), logits.size(), highest(logits.data(), logits.size()), 1.0f, weights_);
    const auto is_top = [&](size_t i) { return weights_[i] >= config_.xtc_threshold * total; };
    std::optional<size_t> least;
    for (size_t i = 0; i < logits.size(); ++i) {
        if (is_top(i) && (!least || logits[i] <= logits[*least])) least = i;
    }
    candidates_.keep_if([&](size_t i) { return !is_top(i) || i == least; });
}

llama_token Sampler::draw_selected() {
    const std::vector<float>& logits = candidates_.logits;
    const float top = highest(logits.data(), logits.size());
    if (!greedy()) {
        const double total = weigh(logits.data(), logits.size(), top, config_.temperature, weights_);
        const bool is_proposed = !proposals_.empty() && !proposals_.front().chances.empty();
        const llama_token token = is_proposed ? verify(proposals_.front(), total) : draw_weighted(total);
        if (token != LLAMA_TOKEN_NULL) return token;
    }
    return candidates_.ids[std::find(logits.begin(), logits.end(), top) - logits.begin()];
}

// Null if rounding leaves none.
llama_token Sampler::draw_weighted(double total) {
    double remaining = uniform() * total;
    for (size_t i = 0; i < candidates_.size(); ++i) {
        if ((remaining -= weights_[i]) < 0) return candidates_.ids[i];
    }
    return LLAMA_TOKEN_NULL;
}

void Sampler::describe(const float* row, const Grammar* grammar, bool excluding, Distribution& out, bool sorted) {
    if (!truncates() && !excluding) {  // nothing is cut, so banned tokens are listed too, with probability 0
        candidates_.logits.assign(row, row + size_);
        if (grammar) grammar->mask(candidates_.logits.data());
        candidates_.ids.resize(size_);
        std::iota(candidates_.ids.begin(), candidates_.ids.end(), 0);
    }
    const std::vector<float>& logits = candidates_.logits;
    out.temperature = greedy() ? 1.0f : config_.temperature;
    const double total = weigh(logits.data(), logits.size(), highest(logits.data(), logits.size()), out.temperature, weights_);
    out.total_weight = total > 0 ? total : 0;
    std::vector<size_t> order(logits.size());
    std::iota(order.begin(), order.end(), 0);
    if (sorted) std::stable_sort(order.begin(), order.end(), [&](size_t a, size_t b) { return weights_[a] > weights_[b]; });
    for (const size_t i : order) {
        out.tokens.push_back(candidates_.ids[i]);
        out.logits.push_back(logits[i]);
        out.probabilities.push_back(total > 0 ? float(weights_[i] / total) : 0.0f);
    }
}

// SplitMix64: its whole state is one word, which makes a draw cheap to take back.
double Sampler::uniform() {
    uint64_t mixed = random_ += 0x9E3779B97F4A7C15;
    mixed = (mixed ^ mixed >> 30) * 0xBF58476D1CE4E5B9;
    mixed = (mixed ^ mixed >> 27) * 0x94D049BB133111EB;
    return double((mixed ^ mixed >> 31) >> 11) * 0x1p-53;
}

}  // namespace addon

#include "grammar.hpp"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <ctime>
#include <utility>

#include "token_tree.hpp"

namespace addon {
namespace {

constexpr size_t kCandidatesPerTest = 1024;
constexpr double kAcceptsPerTest = 4;  // the time allowed for those candidates, over that for one character

// A long list of alternatives is slow without being ambiguous, so a large grammar gets more time.
double seconds_to_accept(const std::string& text) { return std::min(0.25 + 0.25 * double(text.size()) / 10000, 4.0); }

// Processor time, so that a loaded machine does not make a sound grammar look ambiguous.
double thread_seconds() {
#ifdef CLOCK_THREAD_CPUTIME_ID
    timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return double(now.tv_sec) + double(now.tv_nsec) * 1e-9;
#else
    return double(std::clock()) / CLOCKS_PER_SEC;
#endif
}

double wall_seconds() {
    return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// Reading the processor time costs more than most steps do, so a recent reading stands in for a new one.
template <class Step>
void within(double seconds, Step step) {
    thread_local double read_at = -INFINITY, reading = 0;
    const double start = wall_seconds();
    if (start - read_at > 0.01) read_at = start, reading = thread_seconds();
    step();
    if (wall_seconds() - start > seconds && thread_seconds() - reading > seconds) {
        throw GrammarTooSlow("the grammar is too ambiguous: one matching step took over " +
                             std::to_string(int(seconds * 1000)) +
                             " ms; rewrite it so that a text can be read in fewer ways");
    }
}

}  // namespace

std::shared_ptr<Grammar> Grammar::start(std::shared_ptr<Model> model, const GrammarSource& source) {
    llama_sampler* state = llama_sampler_init_grammar(model->vocab, source.text.c_str(), source.root.c_str());
    if (!state) return nullptr;
    auto grammar = std::make_shared<Grammar>();
    grammar->state_.reset(state, llama_sampler_free);
    grammar->model_ = std::move(model);
    grammar->seconds_to_accept_ = seconds_to_accept(source.text);
    grammar->named_ = std::make_shared<std::vector<llama_token>>(source.named);
    grammar->names_tokens_ = source.names_tokens;
    grammar->negates_non_ascii_ = source.negates_non_ascii;
    return grammar;
}

bool Grammar::spelling_decides(llama_token token) const {
    return !names_tokens_ && !std::binary_search(named_->begin(), named_->end(), token);
}

bool Grammar::can_spell(const std::string& text) const {
    const auto& byte_tokens = model_->token_tree().byte_tokens;
    return std::all_of(text.begin(), text.end(), [&](unsigned char byte) { return byte_tokens[byte] != LLAMA_TOKEN_NULL; });
}

bool Grammar::allows(llama_token token) const {
    std::vector<llama_token_data> candidate{{token, 0.0f, 0.0f}};
    test(candidate);
    return candidate[0].logit != -INFINITY;
}

void Grammar::test(std::vector<llama_token_data>& candidates) const {
    // llama.cpp tries every reading of a token in turn, which can take time exponential in its length.
    // Accepting bytes merges the readings and can be timed, so long tokens are set aside for that.
    const TokenTree& tree = model_->token_tree();
    std::vector<std::pair<size_t, llama_token>> aside;
    std::vector<std::pair<size_t, llama_token_data>> detours;
    for (size_t i = 0; i < candidates.size(); ++i) {
        if (candidates[i].id == detour) detours.emplace_back(i, candidates[i]);
        if (!tree.nodes[candidates[i].id].is_long || !spelling_decides(candidates[i].id)) continue;
        aside.emplace_back(i, candidates[i].id);
        const unsigned char first = model_->piece(candidates[i].id, true)[0];
        candidates[i].id = tree.byte_tokens[first];  // most long tokens fail here already
    }
    for (size_t done = 0; done < candidates.size(); done += kCandidatesPerTest) {
        llama_token_data_array part{&candidates[done], std::min(kCandidatesPerTest, candidates.size() - done), -1, false};
        within(kAcceptsPerTest * seconds_to_accept_, [&] { llama_sampler_apply(state_.get(), &part); });
    }
    for (const auto& [i, token] : aside) {
        candidates[i].id = token;
        if (candidates[i].logit != -INFINITY && !Grammar(*this).accept_bytes(model_->piece(token, true))) {
            candidates[i].logit = -INFINITY;
        }
    }
    for (const auto& [i, candidate] : detours) candidates[i] = candidate;
}

// Walks the token tree a level at a time, so the cost follows the number of allowed tokens.
void Grammar::mask(float* row) const {
    const TokenTree& tree = model_->token_tree();
    std::vector<std::pair<llama_token, float>> allowed;
    std::vector<llama_token_data> level, next;
    for (const llama_token token : tree.roots) level.push_back({token, 0.0f, 0.0f});
    // A refused token does not rule these out, though they begin with it.
    for (const llama_token token : *named_) level.push_back({token, 0.0f, 0.0f});
    if (detour != LLAMA_TOKEN_NULL) level.push_back({detour, 0.0f, 0.0f});
    for (; !level.empty(); level.swap(next), next.clear()) {
        test(level);
        for (const llama_token_data& tested : level) {
            const TokenTree::Node& node = tree.nodes[tested.id];
            if (tested.logit != -INFINITY) {
                allowed.emplace_back(tested.id, row[tested.id]);
            } else if (spelling_decides(tested.id) && (node.ends_in_ascii || !negates_non_ascii_)) {
                continue;
            }
            for (const llama_token child : node.children) next.push_back({child, 0.0f, 0.0f});
        }
    }
    std::fill_n(row, model_->vocabulary_size, -INFINITY);
    for (const auto& [token, logit] : allowed) row[token] = logit;
}

void Grammar::accept(llama_token token) {
    if (std::exchange(detour, LLAMA_TOKEN_NULL) == token || llama_vocab_is_eog(model_->vocab, token)) return;

    // Byte by byte where that means the same, since the time can be checked only between calls.
    const std::string piece = model_->piece(token, true);
    if (spelling_decides(token) && can_spell(piece) && accept_bytes(piece)) return;

    auto state = copy_state();
    within(seconds_to_accept_, [&] { llama_sampler_accept(state.get(), token); });
    state_ = std::move(state);
}

bool Grammar::accept_bytes(const std::string& text) {
    const auto& byte_tokens = model_->token_tree().byte_tokens;
    auto state = copy_state();
    try {
        for (const unsigned char byte : text) {
            within(seconds_to_accept_, [&] { llama_sampler_accept(state.get(), byte_tokens[byte]); });
        }
    } catch (const GrammarTooSlow&) {
        throw;
    } catch (const std::runtime_error&) {  // llama.cpp's way to refuse
        return false;
    }
    state_ = std::move(state);
    return true;
}

std::shared_ptr<llama_sampler> Grammar::copy_state() const {
    return {llama_sampler_clone(state_.get()), llama_sampler_free};
}

}  // namespace addon

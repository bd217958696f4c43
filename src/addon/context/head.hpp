// A model's own draft head (multi-token prediction), which follows every sequence of the model's context.
//
// It drafts from the model's last hidden row. Most heads also have cells of their own, each made from a token and
// the row before it; Gemma's read the model's instead. Whatever goes wrong here costs drafts, and never an answer.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "model/model.hpp"

namespace addon {

struct Batch;

class Head {
public:
    // Null when llama.cpp refuses, which logs the reason. `params` are the target's.
    static std::unique_ptr<Head> create(std::shared_ptr<Model> model, llama_context* target,
                                        llama_context_params params);
    ~Head();

    // Before and after each batch of the target. Its tokens are read later, many at a time.
    void catch_up_if_behind();
    void observe(const Batch& batch);

    // The logits after each token, or null. The first token of a sequence is the next that the target will read,
    // and each later one a draft. Any other call ends the draft.
    std::vector<const float*> draft(const std::vector<std::pair<llama_seq_id, llama_token>>& tokens);

    void share(llama_seq_id source, llama_seq_id target, llama_pos start, llama_pos end);
    void trim(llama_seq_id sequence, llama_pos start);
    void wipe();

    // What goes before the target's own state. It is empty if there is nothing to keep.
    size_t state_size(llama_seq_id sequence, bool partial);
    void read_state(llama_seq_id sequence, bool partial, uint8_t* data, size_t size);
    void write_state(llama_seq_id sequence, bool partial, std::string_view part);
    // The head's part of a state, which may be empty.
    static std::string_view part_of(std::string_view state);

    std::shared_ptr<Model> model;
    kernels::Shortlist shortlist;

private:
    struct Token {
        llama_token id = LLAMA_TOKEN_NULL;
        llama_pos position = -1;
        std::vector<float> hidden{};  // empty if unknown
    };
    struct Track {
        Token read;  // the last before those that are `unread`
        std::vector<Token> unread;
        Token drafted;  // the last of a draft, with the head's own hidden row
        llama_pos draft_start = -1;

        const Token& last() const { return unread.empty() ? read : unread.back(); }
    };

    bool reads_target_cells() const { return llama_get_ctx_other(context_) == target_; }
    void end_drafts();
    void catch_up(llama_seq_id sequence);
    void catch_up_past(size_t most);
    void queue_unread(llama_seq_id sequence, bool output);
    int queue(llama_seq_id sequence, llama_token token, llama_pos position, const Token& before, bool output);
    bool evaluate();

    const int process_ = current_process();
    llama_context *target_ = nullptr, *context_ = nullptr;
    llama_memory_t cells_ = nullptr;  // null if it reads the target's
    llama_batch_ext* batch_ = nullptr;
    size_t queued_ = 0;
    bool exhausted_ = false;  // as a Context can be
    std::vector<float> zeros_;  // stand in for a hidden row that is unknown
    std::vector<Track> tracks_;
};

}  // namespace addon

// A llama.cpp context that keeps the promise: after a failed batch, each sequence is unchanged or empty.
// Arguments are validated by the Cython class, which also lets only one thread in at a time.
#pragma once

#include <limits>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "governor.hpp"
#include "head.hpp"
#include "ledger.hpp"
#include "lineage.hpp"
#include "runtime/log.hpp"
#include "model/model.hpp"

namespace addon {

constexpr llama_pos kPositionLimit = 1 << 30;  // sums of two positions still fit in 32 bits

struct Batch {
    struct Entry {
        llama_token token;  // -1 when the input is a row of `embeddings`
        llama_pos position;
        llama_seq_id sequence;
        bool output;
        int row = -1, column = -1;  // in a picture whose cells all have one `position`, for M-RoPE
    };
    std::vector<Entry> entries;
    std::vector<float> embeddings;
    size_t room = 0;  // the most entries that it may have
    bool is_whole = false;  // each entry also attends to those after it
    bool may_skip = false;  // positions, as the text after such a picture does
};

struct Checkpoint {
    std::string state;   // empty for an empty sequence
    bool whole = false;  // or else the state is partial, and needs the sequence's other cells
    llama_pos first = -1, last = -1;
    Ledger ledger;
    Lineage lineage;
};

class Context {
public:
    // Returns null when llama.cpp refuses, which logs the reason. `abort` must outlive the context.
    static std::unique_ptr<Context> create(std::shared_ptr<Model> model, llama_context_params params,
                                           const std::atomic<bool>* abort);
    ~Context();

    // Evaluates a batch and returns llama.cpp's code.
    int process(const Batch& batch, bool encode);
    // Takes back the successful `process` that had this version, in each sequence that has not changed since.
    void undo(uint64_t version);
    bool has_output(size_t index) const { return index < outputs.size() && outputs[index]; }

    llama_pos first_position(llama_seq_id sequence) const;
    llama_pos last_position(llama_seq_id sequence) const;
    // False, with nothing removed, when what would be left could not be continued.
    bool remove(llama_seq_id sequence, llama_pos start, llama_pos end);
    bool can_shift() const;
    void shift(llama_seq_id sequence, llama_pos start, llama_pos end, llama_pos delta);

    std::string save(llama_seq_id sequence);
    // Returns why the state was refused, in which case the sequence is as it was; else "".
    // A state that no checksum vouches for is `suspect`: it is tried out, which discards the last batch's results.
    std::string restore(llama_seq_id sequence, std::string_view state, bool suspect);

    Checkpoint checkpoint(llama_seq_id sequence, bool whole);
    // Makes the sequence what the checkpoint's was up to `last`. False, with nothing changed, if that cannot be done.
    bool rewind(llama_seq_id sequence, const Checkpoint& checkpoint, llama_pos last);
    // False, with nothing changed, if there is no room.
    bool copy(llama_seq_id source, llama_seq_id target);

    // The Engine's cache keeps its own account of every sequence, so these check and repair nothing.
    // A `partial` state is what cannot be rewound: the recurrent state, and the cells of a sliding window.
    size_t state_size(llama_seq_id sequence, bool partial);
    void read_state(llama_seq_id sequence, bool partial, uint8_t* data, size_t size);
    bool write_state(llama_seq_id sequence, bool partial, const uint8_t* data, size_t size);
    void share(llama_seq_id source, llama_seq_id target, llama_pos start, llama_pos end);
    bool trim(llama_seq_id sequence, llama_pos start);
    void wipe();

    // False when llama.cpp refuses. Only the calls of the Engine's cache keep a head in step.
    bool add_head(std::shared_ptr<Model> weights);

    void set_embeddings(bool enabled);
    void set_adapters(std::vector<std::shared_ptr<Adapter>> adapters, std::vector<float> scales);
    void drop_disposed_adapters();
    bool has_adapters() const;

    std::shared_ptr<Model> model;
    llama_context* context = nullptr;
    std::unique_ptr<Head> head;
    kernels::Shortlist shortlist;
    std::vector<Ledger> ledgers;
    std::vector<bool> outputs;  // for each token of the last batch; empty when its results are gone
    std::vector<int> last_rows;  // for each sequence, its last index in that batch, or -1
    bool embeddings = false;
    int threads = 1, batch_threads = 1;  // for one token, and for several
    bool threads_are_fixed = false;      // or else fewer are used while the machine is busy
    int last_threads = 0;                // what the last batch had
    uint64_t version = 0;  // counts the batches
    // A GPU ran out of memory in a batch, and no other is tried: CUDA would record the second try as a graph,
    // and a failure while it records leaves every card stuck.
    bool exhausted = false;
    bool spoiled = false;    // a batch gave NaN, which even a freed cell passes on
    bool rolls_back = true;  // or else the caller repairs its sequences after a failed batch

private:
    struct Mark {
        llama_seq_id sequence;
        llama_pos first, last;
        uint64_t version;  // of the batch; 0 for none
    };

    static constexpr llama_pos kEnd = std::numeric_limits<llama_pos>::max();

    bool rotates_keys() const { return llama_model_rope_type(model->model) != LLAMA_ROPE_TYPE_NONE; }
    static bool should_abort(void* self);
    int evaluate(llama_process_type type, size_t tokens);
    void fill(const Batch& batch, bool output_all);
    void roll_back();
    void take_back(Mark mark);
    void try_token(llama_seq_id sequence);
    bool erase(llama_seq_id sequence, llama_pos start, llama_pos end);
    void note_change(llama_seq_id sequence);
    bool has_forgotten_window(llama_seq_id sequence, llama_pos position) const;
    void apply_pending_shift();
    bool load(llama_seq_id sequence, std::string_view state);
    const char* load_and_inspect(llama_seq_id sequence, std::string_view state, bool suspect);
    void rebuild_without(llama_seq_id sequence);
    std::string partial_state(llama_seq_id sequence);
    bool load_partial(llama_seq_id sequence, const Checkpoint& checkpoint, llama_pos last);
    void inherit(llama_seq_id sequence, const Ledger& ledger, const Lineage& lineage, llama_pos last);

    const int process_ = current_process();
    llama_context_params params_{};
    Governor governor_;
    llama_memory_t memory_ = nullptr;
    llama_batch_ext* batch_ = nullptr;
    const std::atomic<bool>* abort_ = nullptr;
    std::vector<Lineage> lineages_;
    std::vector<Mark> marks_;  // the batch's sequences as they were before it
    std::vector<Mark> undoable_;  // for each sequence, its mark while that batch is still its last change
    std::optional<AssertionsThrow> planning_;  // from the start of a batch until its graph computes
    std::vector<std::shared_ptr<Adapter>> adapters_;
    std::vector<float> scales_;
    bool recurrent_ = false;
    bool replans_ = false;        // the next batch plans its graph anew
    bool shift_pending_ = false;  // llama.cpp rotates shifted keys only at the start of the next batch
    bool trying_ = false;         // the batch is our own, and is neither aborted nor kept
};

}  // namespace addon

// A llama.cpp context that keeps the promise: after a failed batch, each sequence is unchanged or empty.
// Arguments are validated by the Cython class, which also lets only one thread in at a time.
#pragma once

#include <string>
#include <vector>

#include "ledger.hpp"
#include "model.hpp"

namespace addon {

constexpr llama_pos kPositionLimit = 1 << 30;  // sums of two positions still fit in 32 bits

struct Batch {
    struct Entry {
        llama_token token;  // -1 when the input is a row of `embeddings`
        llama_pos position;
        llama_seq_id sequence;
        bool output;
    };
    std::vector<Entry> entries;
    std::vector<float> embeddings;
};

class Context {
public:
    // Returns null when llama.cpp refuses, which logs the reason. `abort` must outlive the context.
    static std::unique_ptr<Context> create(std::shared_ptr<Model> model, llama_context_params params,
                                           const std::atomic<bool>* abort);
    ~Context();

    // Evaluates a batch and returns llama.cpp's code.
    int process(const Batch& batch, bool encode);
    // Takes back the last successful `process`, unless the memory has changed since `version`.
    void undo(uint64_t version);
    bool has_output(size_t index) const { return index < outputs.size() && outputs[index]; }

    llama_pos first_position(llama_seq_id sequence) const;
    llama_pos last_position(llama_seq_id sequence) const;
    bool remove(llama_seq_id sequence, llama_pos start, llama_pos end);
    bool can_shift() const;
    void shift(llama_seq_id sequence, llama_pos start, llama_pos end, llama_pos delta);

    std::string save(llama_seq_id sequence);
    // Returns why the state was refused, in which case the sequence is as it was; else "".
    std::string restore(llama_seq_id sequence, const uint8_t* state, size_t size);
    void copy(llama_seq_id source, llama_seq_id target);

    void set_embeddings(bool enabled);
    void set_adapters(std::vector<std::shared_ptr<Adapter>> adapters, std::vector<float> scales);
    void drop_disposed_adapters();
    bool has_adapters() const;

    std::shared_ptr<Model> model;
    llama_context* context = nullptr;
    std::vector<Ledger> ledgers;
    std::vector<bool> outputs;  // for each token of the last batch; empty when its results are gone
    std::vector<int> last_rows;  // for each sequence, its last index in that batch, or -1
    bool embeddings = false;
    uint64_t version = 0;  // rises whenever the memory changes

private:
    struct Mark {
        llama_seq_id sequence;
        llama_pos first, last;
    };

    static bool should_abort(void* self);
    void fill(const Batch& batch, bool output_all);
    void roll_back(bool finished);
    void apply_pending_shift();
    bool load(llama_seq_id sequence, const std::string& state);
    void rebuild_without(llama_seq_id sequence);

    const int process_ = current_process();
    llama_memory_t memory_ = nullptr;
    llama_batch_ext* batch_ = nullptr;
    const std::atomic<bool>* abort_ = nullptr;
    std::vector<Mark> marks_;  // the batch's sequences as they were before it
    std::vector<std::shared_ptr<Adapter>> adapters_;
    std::vector<float> scales_;
    bool recurrent_ = false;
    bool replans_ = false;        // the next batch plans its graph anew
    bool shift_pending_ = false;  // llama.cpp rotates shifted keys only at the start of the next batch
    bool flushing_ = false;
};

}  // namespace addon

// Rewrites a ggml graph. Each run of operations that we cover becomes one custom node, whose steps a Team carries
// out on ggml's threads. All other nodes stay as they are.
#pragma once

#include <array>
#include <deque>
#include <map>
#include <memory>

#include "ggml-backend.h"
#include "graph.hpp"
#include "instruction_set.hpp"
#include "kernels.hpp"
#include "team.hpp"

namespace kernels {

// Memory that only grows, is aligned for any vector, and forgets its contents when it does grow.
class Scratch {
public:
    void reserve(size_t bytes);
    template <class T>
    T* as() const {
        return reinterpret_cast<T*>(lines_.get());
    }
    // The calling thread's own.
    static float* of_thread(size_t floats);

private:
    struct alignas(64) Line {
        char bytes[64];
    };
    std::unique_ptr<Line[]> lines_;
    size_t size_ = 0;
};

// What a back end keeps from one graph to the next.
struct Workspace {
    static constexpr size_t kPreparedInputs = 3;
    const InstructionSet& set;
    ggml_backend_t lone_cpu;  // ggml's own, with one thread
    const Shortlist* shortlist;
    Outcome outcome{};
    Scratch prepared[kPreparedInputs]{}, partial_attention{};
    std::map<const ggml_tensor*, std::vector<char>> unpacked{};  // weights that one of ggml's own operations reads
};

// A node's result in rows of `width`, and the element-wise nodes that are applied to them before they are written.
struct Fusion {
    // The `input`, unless null, is read row by row while the result is written.
    Fusion(const ggml_tensor& node, size_t width, const ggml_tensor* input)
        : output{static_cast<float*>(node.data), width}, result(&node), read{input} {}

    // Whether the node, which reads the result so far as `input`, could become a stage.
    bool add(const ggml_tensor& node, const ggml_tensor& input);
    Uses uses() const;

    Output output;
    const ggml_tensor* result;
    std::vector<const ggml_tensor*> read;
    const ggml_tensor* experts = nullptr;  // which one each row is from

private:
    bool place_operand(const ggml_tensor& node, const ggml_tensor& operand, Stage& stage) const;
};

struct PreparedTokens;
struct MaskIndex;
struct Angles;
struct States;

class Plan {
public:
    Plan(const ggml_cgraph& graph, Workspace& workspace);
    ggml_status compute(ggml_backend_t cpu);

private:
    // Each adds the steps for a node, or returns false having added nothing.
    bool add_product(const ggml_tensor& node);    // products.cpp
    bool add_lookup(const ggml_tensor& node);     // products.cpp
    bool add_attention(const ggml_tensor& node);  // attention.cpp
    bool add_transform(const ggml_tensor& node);  // rows.cpp
    bool add_rotation(const ggml_tensor& node);   // rows.cpp
    bool add_narrowing(const ggml_tensor& node);  // rows.cpp
    bool add_padding(const ggml_tensor& node);    // rows.cpp
    bool add_choice(const ggml_tensor& node);     // rows.cpp
    bool add_small(ggml_tensor& node);            // small.cpp

    // recurrent.cpp. Each `match` looks for a subgraph from one node on, and enters its nodes in `matched_`.
    void match_states(int index);
    void match_scan(int index);
    std::shared_ptr<States> match_convolution(const Reader& join, const ggml_tensor& extra);
    std::shared_ptr<States> match_delta_net(const Reader& user, const ggml_tensor& extra);
    void add_moves(const std::shared_ptr<States>& states, const ggml_tensor& ids);
    void add_convolution(const ggml_tensor& node, const ggml_tensor& inputs, const std::shared_ptr<States>& states);
    template <class Describe>
    void add_recurrence(const ggml_tensor& node, const ggml_tensor& values, int key_size,
                        const std::shared_ptr<States>& states, Describe describe);

    std::shared_ptr<PreparedTokens> prepare(const ggml_tensor& node, const Product& product);
    std::shared_ptr<MaskIndex> mask_index(const ggml_tensor& node);
    const ggml_tensor& angles(const ggml_tensor& node);

    // Takes over the element-wise nodes that follow the current one, while their result may be written early.
    void fuse(Fusion& fusion);  // stages.cpp

    void add_step(Step step);
    template <class Run>
    void add_step(Uses uses, size_t count, Run run);
    // Calls `run` for each row, in tasks that are worth handing out.
    template <class Run>
    void add_row_step(Uses uses, size_t rows, size_t width, Run run);
    void leave_to_ggml(ggml_tensor* node);
    ggml_tensor* keep(const ggml_tensor& tensor) { return &tensors_.emplace_back(tensor); }
    void forget_prepared(const ggml_tensor& written);  // products.cpp

    Workspace& workspace_;
    const InstructionSet& set_;
    ggml_cgraph graph_;  // the original while planning, and then the rewritten one
    int current_ = 0;
    std::map<const ggml_tensor*, std::function<void()>> matched_;  // what adds the steps at a node, if any
    std::vector<ggml_tensor*> nodes_;
    std::deque<ggml_tensor> tensors_;
    std::deque<Team> teams_;
    bool team_is_open_ = false;

    // Work that several nodes share.
    std::array<std::shared_ptr<PreparedTokens>, Workspace::kPreparedInputs> prepared_;
    size_t prepared_count_ = 0;
    std::vector<std::shared_ptr<MaskIndex>> mask_indexes_;
    std::vector<std::shared_ptr<Angles>> angles_;
};

template <class Run>
void Plan::add_step(Uses uses, size_t count, Run run) {
    Step step{std::move(uses), nullptr, [run = std::move(run)](size_t task, int) { run(task); }};
    if (count != 1) step.count = [count](int) { return count; };
    add_step(std::move(step));
}

template <class Run>
void Plan::add_row_step(Uses uses, size_t rows, size_t width, Run run) {
    const size_t each = divide_up(8192, width);
    add_step(std::move(uses), divide_up(rows, each), [=](size_t task) {
        for (size_t row = task * each; row < std::min(rows, (task + 1) * each); ++row) run(row);
    });
}

}  // namespace kernels

// Rewrites a ggml graph. Each run of operations that we cover becomes one custom node, whose steps a Team carries
// out on ggml's threads. All other nodes stay as they are.
#pragma once

#include <deque>
#include <map>
#include <memory>

#include "ggml-backend.h"
#include "ggml-impl.h"
#include "instruction_set.hpp"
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
    const InstructionSet& set;
    Outcome outcome{};
    Scratch prepared{}, partial_attention{};
    std::map<const ggml_tensor*, std::vector<char>> unpacked{};  // weights that one of ggml's own operations reads
};

struct PreparedTokens;
struct MaskIndex;
struct Angles;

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

    std::shared_ptr<PreparedTokens> prepare(const ggml_tensor& node, const Product& product);
    std::shared_ptr<MaskIndex> mask_index(const ggml_tensor& node);
    const float* angles(const ggml_tensor& node);

    // Takes over the element-wise nodes that follow the current one, while their result may be written early.
    // What is in `read`, unless null, is read row by row while that is written.
    Output fuse(const ggml_tensor& node, Output output, std::vector<const ggml_tensor*> read);

    void add_step(Step step);
    void add_step(size_t count, std::function<void(size_t task)> run);
    // Calls `run` for each row, in tasks that are worth handing out.
    template <class Run>
    void add_row_step(size_t rows, size_t width, Run run);
    void leave_to_ggml(ggml_tensor* node);
    ggml_tensor* keep(const ggml_tensor& tensor) { return &tensors_.emplace_back(tensor); }
    void note_written(const ggml_tensor& node);

    Workspace& workspace_;
    const InstructionSet& set_;
    ggml_cgraph graph_;  // the original while planning, and then the rewritten one
    int current_ = 0;
    std::vector<ggml_tensor*> nodes_;
    std::deque<ggml_tensor> tensors_;
    std::deque<Team> teams_;
    bool team_is_open_ = false;

    // Work that several nodes share.
    std::shared_ptr<PreparedTokens> prepared_;
    const ggml_tensor* prepared_from_ = nullptr;
    std::vector<std::shared_ptr<MaskIndex>> mask_indexes_;
    std::vector<std::shared_ptr<Angles>> angles_;
};

constexpr size_t divide_up(size_t total, size_t part) { return (total + part - 1) / part; }

// The start of a row, counting through the three outer dimensions.
inline char* row_of(const ggml_tensor& tensor, size_t row) {
    char* data = static_cast<char*>(tensor.data);
    if (row < size_t(tensor.ne[1])) return data + row * tensor.nb[1];
    const size_t plane = row / tensor.ne[1];
    return data + row % tensor.ne[1] * tensor.nb[1] + plane % tensor.ne[2] * tensor.nb[2] +
           plane / tensor.ne[2] * tensor.nb[3];
}

inline bool has_float_rows(const ggml_tensor& tensor) {
    return tensor.type == GGML_TYPE_F32 && tensor.nb[0] == sizeof(float);
}

bool overlap(const ggml_tensor& a, const ggml_tensor& b);

// Whether a node is an element-wise operation on `input` that a stage can do; `operand` is its other source.
bool as_stage(const ggml_tensor& node, const ggml_tensor& input, Stage& stage, const ggml_tensor*& operand);

template <class Run>
void Plan::add_row_step(size_t rows, size_t width, Run run) {
    const size_t each = divide_up(8192, width);
    add_step(divide_up(rows, each), [=](size_t task) {
        for (size_t row = task * each; row < std::min(rows, (task + 1) * each); ++row) run(row);
    });
}

}  // namespace kernels

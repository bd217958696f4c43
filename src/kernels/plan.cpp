#include "plan.hpp"

#include <algorithm>

#include "ggml-backend-impl.h"
#include "weights.hpp"

namespace kernels {
namespace {

bool computes(const ggml_tensor& node) {
    return !ggml_op_is_empty(node.op) && !ggml_is_empty(&node) && node.flags & GGML_TENSOR_FLAG_COMPUTE;
}

// Writing one row of `result` at a time spoils nothing of `source` that is yet to be read.
bool may_overwrite(const ggml_tensor& result, const ggml_tensor& source) {
    return !overlap(result, source) ||
           (result.data == source.data && ggml_are_same_shape(&result, &source) && ggml_is_contiguous(&source));
}

}  // namespace

void Scratch::reserve(size_t bytes) {
    if (bytes <= size_) return;
    lines_.reset();
    size_ = 0;
    lines_.reset(new Line[divide_up(bytes, sizeof(Line))]);
    size_ = bytes;
}

float* Scratch::of_thread(size_t floats) {
    thread_local Scratch own;
    own.reserve(floats * sizeof(float));
    return own.as<float>();
}

bool overlap(const ggml_tensor& a, const ggml_tensor& b) {
    const uintptr_t first = uintptr_t(a.data), second = uintptr_t(b.data);
    return first < second + ggml_nbytes(&b) && second < first + ggml_nbytes(&a);
}

Plan::Plan(const ggml_cgraph& graph, Workspace& workspace) : workspace_(workspace), set_(workspace.set), graph_(graph) {
    for (; current_ < graph.n_nodes; ++current_) {
        ggml_tensor& node = *graph.nodes[current_];
        if (!computes(node)) continue;
        const bool taken = add_product(node) || add_lookup(node) || add_attention(node) || add_transform(node) ||
                           add_rotation(node) || add_narrowing(node) || add_padding(node);
        if (!taken) leave_to_ggml(&node);
        note_written(*graph.nodes[current_]);
    }
    graph_.nodes = nodes_.data();
    graph_.n_nodes = int(nodes_.size());
}

ggml_status Plan::compute(ggml_backend_t cpu) {
    Outcome& outcome = workspace_.outcome;
    outcome.status = GGML_STATUS_SUCCESS;
    for (Team& team : teams_) team.reset();
    const ggml_status status = cpu->iface.graph_compute(cpu, &graph_);
    return outcome.goes_on() ? status : outcome.status.load();
}

Output Plan::fuse(const ggml_tensor& node, Output output, std::vector<const ggml_tensor*> read) {
    for (const ggml_tensor* last = &node; output.stage_count < Output::kMostStages && current_ + 1 < graph_.n_nodes;) {
        const ggml_tensor &next = *graph_.nodes[current_ + 1], *operand;
        Stage stage;
        if (!computes(next) || !as_stage(next, *last, stage, operand) || !ggml_node_has_n_uses(&graph_, current_, 1))
            break;
        read.push_back(operand);
        if (!std::all_of(read.begin(), read.end(),
                         [&](const ggml_tensor* source) { return !source || may_overwrite(next, *source); }))
            break;
        output.stages[output.stage_count++] = stage;
        output.data = static_cast<float*>(next.data);
        last = &next;
        ++current_;
    }
    return output;
}

void Plan::add_step(Step step) {
    if (!team_is_open_) {
        const auto work = [](ggml_tensor*, int thread, int threads, void* team) {
            static_cast<Team*>(team)->work(thread, threads);
        };
        const ggml_custom_op_params call{work, GGML_N_TASKS_MAX, &teams_.emplace_back(workspace_.outcome)};
        ggml_tensor* node = keep({});
        node->op = GGML_OP_CUSTOM;
        node->flags = GGML_TENSOR_FLAG_COMPUTE;
        std::fill_n(node->ne, GGML_MAX_DIMS, 1);
        ggml_set_op_params(node, &call, sizeof call);
        nodes_.push_back(node);
        team_is_open_ = true;
    }
    teams_.back().add(std::move(step));
}

void Plan::add_step(size_t count, std::function<void(size_t task)> run) {
    add_step({[count](int) { return count; }, [run = std::move(run)](size_t task, int) { run(task); }});
}

// An architecture may slice or reshape a weight, or give it to another operation. ggml then gets a plain copy.
void Plan::leave_to_ggml(ggml_tensor* node) {
    for (int index = 0; index < GGML_MAX_SRC; ++index) {
        const ggml_tensor* source = node->src[index];
        if (!source || !is_packed(*source)) continue;
        const ggml_tensor* whole = source->view_src ? source->view_src : source;
        std::vector<char>& bytes = workspace_.unpacked[whole];
        if (bytes.empty()) {
            bytes.resize(ggml_nbytes(whole));
            ggml_backend_tensor_get(whole, bytes.data(), 0, bytes.size());
        }
        ggml_tensor* plain = keep(*source);
        plain->data = bytes.data() + source->view_offs;
        plain->buffer = nullptr;
        plain->view_src = nullptr;
        node = keep(*node);
        node->src[index] = plain;
    }
    nodes_.push_back(node);
    team_is_open_ = false;
}

void Plan::note_written(const ggml_tensor& node) {
    if (prepared_from_ && overlap(node, *prepared_from_)) prepared_from_ = nullptr;
}

}  // namespace kernels

#include "plan.hpp"

#include <algorithm>

#include "ggml-backend-impl.h"
#include "weights.hpp"

namespace kernels {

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

// How many of a graph's nodes are needed. A draft head reads a prompt only to fill its cells.
static int needed_nodes(const ggml_cgraph& graph, const Shortlist* shortlist) {
    int count = graph.n_nodes;
    if (!shortlist || !shortlist->only_cells || !count) return count;
    if (const ggml_tensor* last = graph.nodes[count - 1]; !are_logits(*last) || !ggml_is_empty(last)) return count;
    while (count > 0 && graph.nodes[count - 1]->op != GGML_OP_SET_ROWS) --count;
    return count;
}

Plan::Plan(const ggml_cgraph& graph, Workspace& workspace) : workspace_(workspace), set_(workspace.set), graph_(graph) {
    for (int index = 0; index < graph.n_nodes; ++index) {
        if (computes(*graph.nodes[index])) match_states(index);
    }
    for (const int needed = needed_nodes(graph, workspace.shortlist); current_ < needed; ++current_) {
        ggml_tensor& node = *graph.nodes[current_];
        if (!computes(node)) continue;
        if (const auto found = matched_.find(&node); found != matched_.end()) {
            if (found->second) found->second();
        } else if (!(add_product(node) || add_lookup(node) || add_attention(node) || add_transform(node) ||
                     add_rotation(node) || add_narrowing(node) || add_padding(node) || add_choice(node) ||
                     add_small(node))) {
            leave_to_ggml(&node);
        }
        forget_prepared(*graph.nodes[current_]);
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

void Plan::add_step(Step step) {
    if (!team_is_open_) {
        const auto work = [](ggml_tensor*, int thread, int threads, void* team) {
            static_cast<Team*>(team)->work(thread, threads);
        };
        const ggml_custom_op_params call{work, GGML_N_TASKS_MAX, &teams_.emplace_back(workspace_.outcome, set_.pause)};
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

// An architecture may slice or reshape a weight, or give it to another operation. ggml then gets a plain copy.
void Plan::leave_to_ggml(ggml_tensor* node) {
    for (int index = 0; index < GGML_MAX_SRC; ++index) {
        const ggml_tensor* source = node->src[index];
        if (!source || !is_packed(*source)) continue;
        const ggml_tensor* whole = &base_of(*source);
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

}  // namespace kernels

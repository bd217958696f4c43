// A small node that we have no kernel for becomes one task, in which ggml computes it on that thread alone.
// Left to ggml as a node, it would end a team's run, and make every thread wait at two barriers.

#include "ggml-backend-impl.h"
#include "plan.hpp"
#include "weights.hpp"

namespace kernels {
namespace {

constexpr int64_t kMostValues = 4096;

bool is_small(const ggml_tensor& node) {
    switch (node.op) {
        case GGML_OP_MUL_MAT: return ggml_nelements(&node) * node.src[0]->ne[0] <= 16 * kMostValues;
        case GGML_OP_SET_ROWS:
        case GGML_OP_SUM_ROWS:
        case GGML_OP_ARGSORT: return ggml_nelements(node.src[0]) <= kMostValues;
        case GGML_OP_ADD:
        case GGML_OP_MUL:
        case GGML_OP_DIV:
        case GGML_OP_SCALE:
        case GGML_OP_CLAMP:
        case GGML_OP_UNARY:
        case GGML_OP_SOFT_MAX:
        case GGML_OP_GET_ROWS:
        case GGML_OP_REPEAT:
        case GGML_OP_CONT:
        case GGML_OP_CPY:
        case GGML_OP_ARANGE:
        case GGML_OP_ROPE: return ggml_nelements(&node) <= kMostValues;
        default: return false;
    }
}

struct Planned {
    Planned(ggml_backend_t own, ggml_cgraph graph, ggml_tensor* only) : cpu(own), node(only) {
        graph.nodes = &node;
        graph.n_nodes = 1;
        plan = cpu->iface.graph_plan_create(cpu, &graph);
    }
    Planned(const Planned&) = delete;
    ~Planned() { cpu->iface.graph_plan_free(cpu, plan); }

    ggml_backend_t cpu;
    ggml_tensor* node;
    ggml_backend_graph_plan_t plan;
};

}  // namespace

bool Plan::add_small(ggml_tensor& node) {
    if (!is_small(node)) return false;
    Uses uses;
    for (const ggml_tensor* source : node.src) {
        if (source && source->buffer && !ggml_backend_buffer_is_host(source->buffer)) return false;
        if (source && is_packed(*source)) return false;
        uses.read(source);
    }
    const auto planned = std::make_shared<Planned>(workspace_.lone_cpu, graph_, &node);
    add_step(uses.write(&node), 1,
             [planned](size_t) { planned->cpu->iface.graph_plan_compute(planned->cpu, planned->plan); });
    return true;
}

}  // namespace kernels

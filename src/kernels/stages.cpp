// Fuses element-wise nodes into the step that makes their input.

#include <algorithm>

#include "plan.hpp"

namespace kernels {
namespace {

std::optional<Stage::Kind> kind_of(const ggml_tensor& node, bool is_first) {
    if (node.op == GGML_OP_ADD || node.op == GGML_OP_ADD_ID) return Stage::kAdd;
    if (node.op == GGML_OP_MUL) return Stage::kMultiply;
    if (node.op == GGML_OP_SCALE) return Stage::kAffine;
    if (node.op == GGML_OP_UNARY) {
        switch (ggml_get_unary_op(&node)) {
            case GGML_UNARY_OP_GELU: return Stage::kGelu;
            case GGML_UNARY_OP_SILU: return Stage::kSilu;
            case GGML_UNARY_OP_SIGMOID: return Stage::kSigmoid;
            case GGML_UNARY_OP_SOFTPLUS: return Stage::kSoftplus;
            case GGML_UNARY_OP_TANH: return Stage::kTanh;
            default: return {};
        }
    }
    if (node.op != GGML_OP_GLU || is_first) return {};
    switch (ggml_get_glu_op(&node)) {
        case GGML_GLU_OP_GEGLU: return Stage::kGeluGate;
        case GGML_GLU_OP_SWIGLU: return Stage::kSiluGate;
        case GGML_GLU_OP_SWIGLU_OAI: return Stage::kClampedGate;
        default: return {};
    }
}

// Writing one row of `result` at a time spoils nothing of `source` that is yet to be read.
bool may_overwrite(const ggml_tensor& result, const ggml_tensor* source) {
    return !source || !overlap(result, *source) || coincide(result, *source);
}

}  // namespace

bool Fusion::add(const ggml_tensor& node, const ggml_tensor& input) {
    const bool is_first = node.src[0] == &input;
    const auto kind = kind_of(node, is_first);
    if (!kind || output.stage_count == Output::kMostStages || !is_plain(node) || !ggml_are_same_shape(&node, &input))
        return false;
    const ggml_tensor* operand = node.src[is_first];
    Stage stage{*kind, operand ? static_cast<const float*>(operand->data) : nullptr};
    stage.a = ggml_get_op_params_f32(&node, node.op == GGML_OP_GLU ? 2 : 0);
    stage.b = ggml_get_op_params_f32(&node, node.op == GGML_OP_GLU ? 3 : 1);
    if (operand && !place_operand(node, *operand, stage)) return false;
    // Where no expert was chosen, the product leaves zeros, and no stage runs.
    if (experts && node.op != GGML_OP_ADD_ID && node.op != GGML_OP_MUL && node.op != GGML_OP_GLU) return false;
    const auto is_safe = [&](const ggml_tensor* source) { return may_overwrite(node, source); };
    if (!is_safe(operand) || !std::all_of(read.begin(), read.end(), is_safe)) return false;

    read.push_back(operand);
    output.stages[output.stage_count++] = stage;
    output.data = static_cast<float*>(node.data);
    result = &node;
    return true;
}

bool Fusion::place_operand(const ggml_tensor& node, const ggml_tensor& operand, Stage& stage) const {
    const std::optional<size_t> stride = row_stride(operand);
    const bool has_its_rows = size_t(node.ne[0]) == output.stride, is_whole = ggml_are_same_shape(&operand, &node);
    if (!stride) return false;
    if (node.op == GGML_OP_ADD_ID) {
        stage.expert_stride = *stride;
        return has_its_rows && node.src[2] == experts && &operand == node.src[1];
    }
    stage.stride = ggml_nrows(&operand) == 1 && !is_whole ? 0 : has_its_rows ? *stride : output.stride;
    stage.is_scalar = operand.ne[0] == 1 && !is_whole;
    if (!has_its_rows) return is_whole && is_plain(operand);
    return (stage.is_scalar || operand.ne[0] == node.ne[0]) &&
           (!stage.stride || ggml_nrows(&operand) == ggml_nrows(&node));
}

Uses Fusion::uses() const {
    Uses uses;
    for (const ggml_tensor* source : read) uses.read(source);
    return uses.write(result);
}

void Plan::fuse(Fusion& fusion) {
    for (int next = current_ + 1; next < graph_.n_nodes; ++next) {
        if (!computes(*graph_.nodes[next])) continue;
        if (!kind_of(*graph_.nodes[next], false)) break;
        const std::vector<Reader> readers = readers_of(graph_, current_);
        if (readers.size() != 1 || readers[0].index != next || !coincide(*readers[0].source, *fusion.result) ||
            !fusion.add(*readers[0].node, *readers[0].source))
            break;
        current_ = next;
    }
}

}  // namespace kernels

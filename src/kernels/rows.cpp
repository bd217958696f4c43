// The steps for small operations between the products. Each is cheap, but left to ggml it would end a team's run
// with two barriers, and make a pass of its own through memory.

#include <algorithm>
#include <cstring>

#include "plan.hpp"

namespace kernels {
namespace {

bool is_plain(const ggml_tensor& tensor) { return tensor.type == GGML_TYPE_F32 && ggml_is_contiguous(&tensor); }

}  // namespace

bool as_stage(const ggml_tensor& node, const ggml_tensor& input, Stage& stage, const ggml_tensor*& operand) {
    if (!is_plain(node) || !ggml_are_same_shape(&node, &input)) return false;
    const bool is_first = node.src[0] == &input;
    operand = node.src[is_first];
    if (!is_first && node.src[1] != &input) return false;
    if (node.op == GGML_OP_ADD || node.op == GGML_OP_MUL) {
        stage.kind = node.op == GGML_OP_ADD ? Stage::kAdd : Stage::kMultiply;
    } else if (node.op == GGML_OP_UNARY) {
        const ggml_unary_op function = ggml_get_unary_op(&node);
        if (function != GGML_UNARY_OP_GELU && function != GGML_UNARY_OP_SILU) return false;
        stage = {function == GGML_UNARY_OP_GELU ? Stage::kGelu : Stage::kSilu, nullptr, 0};
        return true;
    } else if (node.op == GGML_OP_GLU && !is_first) {
        const ggml_glu_op function = ggml_get_glu_op(&node);
        if (function != GGML_GLU_OP_GEGLU && function != GGML_GLU_OP_SWIGLU) return false;
        stage.kind = function == GGML_GLU_OP_GEGLU ? Stage::kGeluGate : Stage::kSiluGate;
    } else {
        return false;
    }
    const bool is_shared = ggml_nrows(operand) == 1;
    if (!is_plain(*operand) || operand->ne[0] != node.ne[0] || !(is_shared || ggml_are_same_shape(operand, &node)))
        return false;
    stage.operand = static_cast<const float*>(operand->data);
    stage.stride = is_shared ? 0 : size_t(node.ne[0]);
    return true;
}

// A norm or a stage, and the stages after it.
bool Plan::add_transform(const ggml_tensor& node) {
    const ggml_tensor *input = node.src[node.op == GGML_OP_GLU], *operand = nullptr;
    const int width = int(node.ne[0]);
    if (!input || !has_float_rows(*input) || !is_plain(node) || node.ne[0] % InstructionSet::kRowStep ||
        node.ne[0] > 1 << 20)
        return false;
    const auto norm = node.op == GGML_OP_RMS_NORM ? InstructionSet::kRootMeanSquare
                      : node.op == GGML_OP_NORM   ? InstructionSet::kStandard
                                                  : InstructionSet::kNone;
    Output output{static_cast<float*>(node.data), size_t(width), 0, {}};
    if (norm == InstructionSet::kNone) {
        if (!as_stage(node, *input, output.stages[output.stage_count++], operand)) return false;
    }
    output = fuse(node, output, {input, operand});
    const float epsilon = norm == InstructionSet::kNone ? 0 : ggml_get_op_params_f32(&node, 0);
    add_row_step(ggml_nrows(&node), width, [=, transform = set_.transform](size_t row) {
        transform(reinterpret_cast<const float*>(row_of(*input, row)), width, norm, epsilon, int(row), output,
                  Scratch::of_thread(width));
    });
    return true;
}

// The cosines and sines of a rotation, for each token. ggml works them out, by rotating unit vectors, so every
// way of scaling positions is right. It does so once for the graph, instead of twice in each layer.
struct Angles {
    const ggml_tensor& node;
    std::vector<float> units, rotated;
};

const float* Plan::angles(const ggml_tensor& node) {
    for (const auto& known : angles_) {
        const ggml_tensor& other = known->node;
        if (other.src[1] == node.src[1] && other.src[2] == node.src[2] && other.ne[0] == node.ne[0] &&
            std::memcmp(other.op_params, node.op_params, sizeof node.op_params) == 0) {
            return known->rotated.data();
        }
    }
    const size_t size = node.ne[0], tokens = node.ne[2], pairs = ggml_get_op_params_i32(&node, 1) / 2;
    Angles& made = *angles_.emplace_back(new Angles{node, std::vector<float>(size), std::vector<float>(size * tokens)});
    const bool adjacent = ggml_get_op_params_i32(&node, 2) == GGML_ROPE_TYPE_NORMAL;
    for (size_t pair = 0; pair < pairs; ++pair) made.units[adjacent ? 2 * pair : pair] = 1;

    const auto one_head = [&](const ggml_tensor& model, float* data, size_t token_stride) {
        ggml_tensor* tensor = keep(model);
        tensor->ne[1] = tensor->ne[3] = 1;
        tensor->nb[2] = token_stride * sizeof(float);
        tensor->data = data;
        return tensor;
    };
    ggml_tensor* rotation = one_head(node, made.rotated.data(), size);
    rotation->src[0] = one_head(*node.src[0], made.units.data(), 0);
    leave_to_ggml(rotation);
    return made.rotated.data();
}

bool Plan::add_rotation(const ggml_tensor& node) {
    if (node.op != GGML_OP_ROPE || !has_float_rows(node) || !has_float_rows(*node.src[0])) return false;
    const int turned = ggml_get_op_params_i32(&node, 1), mode = ggml_get_op_params_i32(&node, 2);
    const bool is_offset = ggml_get_op_params_i32(&node, 15) != 0, adjacent = mode == GGML_ROPE_TYPE_NORMAL;
    if (is_offset || node.ne[3] != 1 || turned % InstructionSet::kRowStep || !(adjacent || mode == GGML_ROPE_TYPE_NEOX))
        return false;
    const float* table = angles(node);
    const size_t size = node.ne[0], heads = node.ne[1];
    add_row_step(node.ne[2], size * heads, [=, &node, &input = *node.src[0], rotate = set_.rotate](size_t token) {
        for (size_t head = 0; head < heads; ++head) {
            const auto* from = reinterpret_cast<const float*>(static_cast<const char*>(input.data) +
                                                              token * input.nb[2] + head * input.nb[1]);
            auto* to = reinterpret_cast<float*>(static_cast<char*>(node.data) + token * node.nb[2] + head * node.nb[1]);
            rotate(from, table + token * size, turned, adjacent, to);
            if (to != from) std::copy(from + turned, from + size, to + turned);
        }
    });
    return true;
}

// Keys and values on their way to half precision: into rows of the cache, or where there is none into a copy.
bool Plan::add_narrowing(const ggml_tensor& node) {
    if (node.op != GGML_OP_SET_ROWS && node.op != GGML_OP_CPY) return false;
    const ggml_tensor &input = *node.src[0], *places = node.op == GGML_OP_SET_ROWS ? node.src[1] : nullptr;
    if (!has_float_rows(input) || input.ne[0] % InstructionSet::kRowStep || node.type != GGML_TYPE_F16 ||
        node.nb[0] != 2)
        return false;
    if (places ? places->type != GGML_TYPE_I64 || !ggml_is_contiguous(places) || !ggml_is_matrix(&input)
               : !ggml_are_same_shape(&input, &node))
        return false;
    if (input.ne[3] != 1) return false;
    // A token's heads go together, as they lie side by side in the input.
    add_row_step(input.ne[1], input.ne[0] * input.ne[2], [=, &node, &input, narrow = set_.to_halves](size_t token) {
        const int64_t place = places ? static_cast<const int64_t*>(places->data)[token] : int64_t(token);
        GGML_ASSERT(place >= 0 && place < node.ne[1]);
        for (int64_t head = 0; head < input.ne[2]; ++head) {
            narrow(reinterpret_cast<const float*>(row_of(input, token) + head * input.nb[2]), int(input.ne[0]),
                   reinterpret_cast<uint16_t*>(row_of(node, place) + head * node.nb[2]));
        }
    });
    return true;
}

// An encoder appends tokens of zeros to its keys and values.
bool Plan::add_padding(const ggml_tensor& node) {
    if (node.op != GGML_OP_PAD) return false;
    const ggml_tensor& input = *node.src[0];
    const int32_t appended[9] = {0, 0, 0, 0, 0, int32_t(node.ne[2] - input.ne[2])};  // at each end of each axis
    if (!is_plain(node) || !is_plain(input) || node.ne[3] != 1 || std::memcmp(node.op_params, appended, sizeof appended))
        return false;
    const size_t width = node.ne[0] * node.ne[1];
    add_row_step(node.ne[2], width, [width, &node, &input](size_t token) {
        float* to = static_cast<float*>(node.data) + token * width;
        token < size_t(input.ne[2]) ? std::copy_n(static_cast<const float*>(input.data) + token * width, width, to)
                                    : std::fill_n(to, width, 0.f);
    });
    return true;
}

}  // namespace kernels

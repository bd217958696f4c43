// The steps for small operations between the products. Each is cheap, but left to ggml it would end a team's run
// with two barriers, and make a pass of its own through memory.

#include <algorithm>
#include <cstring>

#include "plan.hpp"

namespace kernels {

// A norm, a copy or a stage, and the stages after it.
bool Plan::add_transform(const ggml_tensor& node) {
    const ggml_tensor* input = node.src[node.op == GGML_OP_GLU];
    if (!input || !has_float_rows(*input) || !is_plain(node)) return false;
    const auto norm = node.op == GGML_OP_RMS_NORM ? InstructionSet::kRootMeanSquare
                      : node.op == GGML_OP_NORM   ? InstructionSet::kStandard
                                                  : InstructionSet::kNone;
    const bool is_flat = is_plain(*input), joins_rows = is_flat && input->ne[0] == 1 && norm == InstructionSet::kNone;
    const int64_t width = input->ne[joins_rows];
    if (width % InstructionSet::kRowStep || width > 1 << 20) return false;
    Fusion fusion(node, width, input);
    if (norm == InstructionSet::kNone && node.op != GGML_OP_CONT && !fusion.add(node, *input)) return false;
    fuse(fusion);
    const float epsilon = norm == InstructionSet::kNone ? 0 : ggml_get_op_params_f32(&node, 0);
    add_row_step(
        fusion.uses(), ggml_nelements(&node) / width, width, [=, &set = set_, output = fusion.output](size_t row) {
            const void* own =
                is_flat ? static_cast<const char*>(input->data) + row * width * sizeof(float) : row_of(*input, row);
            set.transform(static_cast<const float*>(own), int(width), norm, epsilon, int(row), output,
                          Scratch::of_thread(width));
        });
    return true;
}

// A router sorts all the experts, and looks only at the first few.
bool Plan::add_choice(const ggml_tensor& node) {
    constexpr int64_t kMostChosen = 32;
    if (node.op != GGML_OP_ARGSORT || ggml_get_op_params_i32(&node, 0) != GGML_SORT_ORDER_DESC) return false;
    if (current_ + 1 == graph_.n_nodes || !ggml_node_has_n_uses(&graph_, current_, 1)) return false;
    const ggml_tensor &scores = *node.src[0], &view = *graph_.nodes[current_ + 1];
    if (view.op != GGML_OP_VIEW || view.src[0] != &node || view.view_offs || view.ne[0] > kMostChosen ||
        !std::equal(view.nb, view.nb + GGML_MAX_DIMS, node.nb) || !has_float_rows(scores))
        return false;
    const int count = int(node.ne[0]), wanted = int(view.ne[0]);
    add_row_step(Uses().read(&scores).write(&node), ggml_nrows(&node), 8 * count, [=, &node, &scores](size_t row) {
        const float* own = reinterpret_cast<const float*>(row_of(scores, row));
        int32_t* best = reinterpret_cast<int32_t*>(row_of(node, row));
        for (int index = 0; index < count; ++index) {
            if (index >= wanted && !(own[index] > own[best[wanted - 1]])) continue;
            int at = std::min(index, wanted - 1);
            for (; at > 0 && own[index] > own[best[at - 1]]; --at) best[at] = best[at - 1];
            best[at] = index;
        }
    });
    return true;
}

// The cosines and sines of a rotation, for each token. ggml works them out, by rotating unit vectors, so every
// way of scaling positions is right. It does so once for the graph, instead of twice in each layer.
struct Angles {
    const ggml_tensor& node;
    std::vector<float> units, rotated;
    const ggml_tensor* table = nullptr;
};

const ggml_tensor& Plan::angles(const ggml_tensor& node) {
    for (const auto& known : angles_) {
        const ggml_tensor& other = known->node;
        if (other.src[1] == node.src[1] && other.src[2] == node.src[2] && other.ne[0] == node.ne[0] &&
            std::memcmp(other.op_params, node.op_params, sizeof node.op_params) == 0) {
            return *known->table;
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
    if (!add_small(*rotation)) leave_to_ggml(rotation);
    return *(made.table = rotation);
}

bool Plan::add_rotation(const ggml_tensor& node) {
    if (node.op != GGML_OP_ROPE || !has_float_rows(node) || !has_float_rows(*node.src[0])) return false;
    const int turned = ggml_get_op_params_i32(&node, 1), mode = ggml_get_op_params_i32(&node, 2);
    const bool is_offset = ggml_get_op_params_i32(&node, 15) != 0, adjacent = mode == GGML_ROPE_TYPE_NORMAL;
    const bool in_halves = mode == GGML_ROPE_TYPE_NEOX || mode == GGML_ROPE_TYPE_MROPE || mode == GGML_ROPE_TYPE_IMROPE;
    if (is_offset || node.ne[3] != 1 || turned % InstructionSet::kRowStep || !(adjacent || in_halves)) return false;
    const ggml_tensor& table = angles(node);
    const size_t size = node.ne[0], heads = node.ne[1];
    add_row_step(Uses().read(node.src[0], &table).write(&node), node.ne[2], size * heads,
                 [=, &node, &table, &input = *node.src[0], rotate = set_.rotate](size_t token) {
                     for (size_t head = 0; head < heads; ++head) {
                         const auto* from = reinterpret_cast<const float*>(static_cast<const char*>(input.data) +
                                                                           token * input.nb[2] + head * input.nb[1]);
                         auto* to = reinterpret_cast<float*>(static_cast<char*>(node.data) + token * node.nb[2] +
                                                             head * node.nb[1]);
                         rotate(from, static_cast<const float*>(table.data) + token * size, turned, adjacent, to);
                         if (to != from) std::copy(from + turned, from + size, to + turned);
                     }
                 });
    return true;
}

// An encoder appends tokens of zeros to its keys and values, which are [value][head][token].
static bool appends_tokens(const ggml_tensor& node) {
    if (node.op != GGML_OP_PAD) return false;
    const int32_t appended[9] = {0, 0, 0, 0, 0, int32_t(node.ne[2] - node.src[0]->ne[2])};  // at each end of each axis
    return is_plain(node) && is_plain(*node.src[0]) && node.ne[3] == 1 &&
           !std::memcmp(node.op_params, appended, sizeof appended);
}

// Of a view that is [value][token][head].
static int64_t unpadded_tokens(const ggml_tensor& view) {
    const ggml_tensor* padded = view.op == GGML_OP_PERMUTE ? view.src[0] : nullptr;
    const bool is_padded =
        padded && appends_tokens(*padded) && view.nb[1] == padded->nb[2] && view.ne[1] == padded->ne[2];
    return is_padded ? padded->src[0]->ne[2] : view.ne[1];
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
    const int64_t tokens = ggml_is_contiguous(&node) && !places ? unpadded_tokens(input) : input.ne[1];
    // A token's heads go together, as they lie side by side in the input.
    const auto narrow = [=, &node, &input, to_halves = set_.to_halves](size_t token) {
        const int64_t place = places ? static_cast<const int64_t*>(places->data)[token] : int64_t(token);
        GGML_ASSERT(place >= 0 && place < node.ne[1]);
        for (int64_t head = 0; head < input.ne[2]; ++head) {
            to_halves(reinterpret_cast<const float*>(row_of(input, token) + head * input.nb[2]), int(input.ne[0]),
                      reinterpret_cast<uint16_t*>(row_of(node, place) + head * node.nb[2]));
            if (const size_t padding = input.ne[1] - tokens; padding && int64_t(token) == head % tokens)
                std::memset(row_of(node, tokens) + head * node.nb[2], 0, padding * node.nb[1]);
        }
    };
    add_row_step(Uses().read(&input, places).write(&node), tokens, input.ne[0] * input.ne[2], narrow);
    return true;
}

bool Plan::add_padding(const ggml_tensor& node) {
    if (!appends_tokens(node)) return false;
    const ggml_tensor& input = *node.src[0];
    const size_t width = node.ne[0] * node.ne[1];
    add_row_step(Uses().read(&input).write(&node), node.ne[2], width, [width, &node, &input](size_t token) {
        float* to = static_cast<float*>(node.data) + token * width;
        token < size_t(input.ne[2]) ? std::copy_n(static_cast<const float*>(input.data) + token * width, width, to)
                                    : std::fill_n(to, width, 0.f);
    });
    return true;
}

}  // namespace kernels

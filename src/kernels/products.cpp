// The steps for what reads a matrix of weights: products, those of experts, and looking up embeddings.

#include <algorithm>
#include <cmath>
#include <numeric>

#include "plan.hpp"
#include "weights.hpp"

namespace kernels {

// A product's tokens, in batches that each meet one matrix. Once prepared, they lie in the batches' order.
struct PreparedTokens {
    struct Batch {
        int matrix, first, count;
    };
    const ggml_tensor* input;  // null once that has changed
    Scratch& scratch;
    decltype(Product::prepare) prepare;
    const ggml_tensor* experts;  // chosen for each token; null in a plain product
    int64_t matrices;
    size_t token_bytes;
    int most_in_a_batch;
    std::vector<Batch> batches{};
    std::vector<int> places{};   // with experts, the output row of each prepared token
    std::vector<int> skipped{};  // and the rows for which none was chosen

    void add_batches(int matrix, int first, int count) {
        for (int left = int(divide_up(count, most_in_a_batch)); left > 0; --left) {
            batches.push_back({matrix, first, count / left});
            first += batches.back().count;
            count -= batches.back().count;
        }
    }

    void sort_by_expert() {
        const auto expert_of = [&](int row) {
            return reinterpret_cast<const int32_t*>(row_of(*experts, row / experts->ne[0]))[row % experts->ne[0]];
        };
        const int rows = int(ggml_nelements(experts));
        std::vector<int> starts(matrices + 1);
        batches.clear();
        skipped.clear();
        for (int row = 0; row < rows; ++row) {
            const int32_t expert = expert_of(row);
            expert >= 0 && expert < matrices ? void(++starts[expert + 1]) : skipped.push_back(row);
        }
        std::partial_sum(starts.begin(), starts.end(), starts.begin());
        for (int expert = 0; expert < matrices; ++expert)
            add_batches(expert, starts[expert], starts[expert + 1] - starts[expert]);
        places.resize(starts.back());
        for (int row = 0; row < rows; ++row) {
            if (const int32_t expert = expert_of(row); expert >= 0 && expert < matrices) places[starts[expert]++] = row;
        }
    }

    const float* source_row(const ggml_tensor& input, int index) const {
        if (!experts) return reinterpret_cast<const float*>(row_of(input, index));
        const int64_t token = places[index] / experts->ne[0], slot = places[index] % experts->ne[0];
        return reinterpret_cast<const float*>(row_of(input, token * input.ne[1] + slot % input.ne[1]));
    }
};

// The queries, keys and values of a layer all start from one input, as do its gate and its up-projection.
std::shared_ptr<PreparedTokens> Plan::prepare(const ggml_tensor& node, const Product& product) {
    constexpr size_t kBatchBytes = 256 << 10;  // stays in the second-level cache while the weights pass
    const ggml_tensor &weights = *node.src[0], &input = *node.src[1], *experts = node.src[2];
    for (const auto& known : prepared_) {
        if (known && known->input == &input && known->prepare == product.prepare && known->experts == experts &&
            known->matrices == weights.ne[2])
            return known;
    }
    const size_t columns = input.ne[0], token_bytes = product.prepared_bytes(int(columns)), rows = ggml_nrows(&node);
    // Weights that are not packed are converted again for each batch, which outweighs that.
    const int most =
        std::clamp(int(kBatchBytes / token_bytes), is_packed(weights) ? kMostTokens / 2 : kMostTokens, kMostTokens);
    const size_t slot = prepared_count_++ % prepared_.size();
    Scratch& scratch = workspace_.prepared[slot];
    const auto tokens = std::make_shared<PreparedTokens>(
        PreparedTokens{&input, scratch, product.prepare, experts, weights.ne[2], token_bytes, most});
    if (experts) {
        add_step(Uses().read(experts).write(tokens.get()), 1, [tokens](size_t) { tokens->sort_by_expert(); });
    } else {
        const int matrices = int(weights.ne[2]), turns = matrices > 1 ? matrices * int(input.ne[3]) : 1;
        const int each = int(rows / turns);
        for (int turn = 0; turn < turns; ++turn) tokens->add_batches(turn % matrices, turn * each, each);
    }

    scratch.reserve(rows * token_bytes);
    const size_t run = columns > 2048 ? 4 : 8, runs = divide_up(std::min<size_t>(rows, most), run);
    const auto convert = [=, &input, &scratch](size_t task, int) {
        const PreparedTokens::Batch& batch = tokens->batches[task / runs];
        char* prepared = scratch.as<char>() + batch.first * token_bytes;
        for (int i = int(task % runs * run), end = std::min(i + int(run), batch.count); i < end; ++i) {
            tokens->prepare(tokens->source_row(input, batch.first + i), int(columns), i, batch.count, prepared);
        }
    };
    Step step{Uses().read(&input, tokens.get()).write(&scratch), nullptr, convert};
    if (experts || tokens->batches.size() * runs != 1) step.count = [=](int) { return tokens->batches.size() * runs; };
    add_step(std::move(step));
    return prepared_[slot] = tokens;
}

void Plan::forget_prepared(const ggml_tensor& written) {
    for (const auto& known : prepared_) {
        if (known && known->input && overlap(written, *known->input)) known->input = nullptr;
    }
}

bool Plan::add_product(const ggml_tensor& node) {
    if (node.op != GGML_OP_MUL_MAT && node.op != GGML_OP_MUL_MAT_ID) return false;
    const ggml_tensor &weights = *node.src[0], &input = *node.src[1], *experts = node.src[2];
    const Product* product = product_for(set_, weights);
    if (!product || !has_float_rows(input) || !has_float_rows(node) || !ggml_is_contiguous(&node)) return false;
    if (experts && experts->nb[0] != sizeof(int32_t)) return false;
    if (!weights.buffer || weights.view_src || ggml_get_op_params_i32(&node, 1) != GGML_HINT_NONE) return false;
    if (!is_packed(weights)) {
        const bool is_constant = ggml_backend_buffer_get_usage(weights.buffer) == GGML_BACKEND_BUFFER_USAGE_WEIGHTS;
        const size_t tokens_each = divide_up(ggml_nrows(&node), weights.ne[2]);
        if (!is_constant || !ggml_backend_buffer_is_host(weights.buffer) || weights.ne[1] < set_.tile_rows ||
            tokens_each < size_t(product->fewest_tokens))
            return false;
    }

    const auto tokens = prepare(node, *product);
    Fusion fusion(node, node.ne[0], nullptr);
    fusion.experts = experts;
    // The two tiles that share a ragged matrix's last rows would race for an operand that is also the result.
    if (weights.ne[1] % set_.tile_rows == 0) fuse(fusion);

    constexpr size_t kTaskWeights = 32 << 10;
    const size_t tiles = tile_count(set_, weights), run = divide_up(kTaskWeights, set_.tile_rows * weights.ne[0]);
    const size_t runs = divide_up(tiles, run);
    const Shortlist* shortlist = are_logits(node) ? workspace_.shortlist : nullptr;
    const auto multiply = [=, &weights, &set = set_, output = fusion.output](size_t task, int) {
        if (const size_t products = tokens->batches.size() * runs; task >= products) {
            std::fill_n(output.data + tokens->skipped[task - products] * output.stride, output.stride, 0.f);
            return;
        }
        const PreparedTokens::Batch& batch = tokens->batches[task / runs];
        const Places places{batch.first, experts ? &tokens->places[batch.first] : nullptr, batch.matrix};
        const Tokens some{tokens->scratch.as<char>() + batch.first * tokens->token_bytes, batch.count, places};
        const size_t first = task % runs * run, row = first * set.tile_rows, rows = run * set.tile_rows;
        // The last two tasks may share rows, and always run.
        if (shortlist && task % runs + 2 < runs && !shortlist->has_any(row, row + rows)) {
            for (int token = batch.first; token < batch.first + batch.count; ++token)
                std::fill_n(output.data + token * output.stride + row, rows, -INFINITY);
            return;
        }
        product->multiply(matrix_of(set, weights, batch.matrix), int(first), int(std::min(first + run, tiles)), some,
                          output);
    };
    add_step({fusion.uses().read(tokens.get(), &tokens->scratch),
              [=](int) { return tokens->batches.size() * runs + tokens->skipped.size(); }, multiply});
    return true;
}

bool Plan::add_lookup(const ggml_tensor& node) {
    if (node.op != GGML_OP_GET_ROWS) return false;
    const ggml_tensor &table = *node.src[0], &indexes = *node.src[1];
    if (!is_packed(table) || table.view_src || !ggml_is_vector(&indexes) || !has_float_rows(node)) return false;
    const Matrix matrix = matrix_of(set_, table, 0);
    const auto unpack = product_for(set_, table)->unpack;
    add_row_step(
        Uses().read(&indexes).write(&node), indexes.ne[0], table.ne[0], [=, &node, &table, &indexes](size_t row) {
            const int32_t index =
                *reinterpret_cast<const int32_t*>(static_cast<const char*>(indexes.data) + row * indexes.nb[0]);
            GGML_ASSERT(index >= 0 && index < matrix.rows);
            char* blocks = reinterpret_cast<char*>(Scratch::of_thread(matrix.columns));
            unpack(matrix, index, blocks);
            ggml_get_type_traits(table.type)
                ->to_float(blocks, reinterpret_cast<float*>(row_of(node, row)), matrix.columns);
        });
    return true;
}

}  // namespace kernels

// The steps of flash attention.
//
// An index of the mask, made once for all layers, divides the tokens into runs that see much the same cells,
// and lists those. So hidden cells cost nothing, and the other sequences of a unified cache are never read.
// A task takes one run, some key heads and, when tokens are few, one part of the run's cells.
//
// Among few tokens, each meets the same operations as it would alone: parts begin at fixed places in the list,
// and the cells of later tokens weigh nothing. So while cells lie in order, a draft changes no logit.

#include <algorithm>
#include <cmath>
#include <tuple>

#include "plan.hpp"

namespace kernels {
namespace {

constexpr uint16_t kHidden = 0xfc00;  // -inf in half precision

struct Run {
    int slice, first, tokens;
    std::vector<int32_t> cells{};
    int open_count = 0, bias_stride = 0;
    std::vector<float> bias{};
};

// Where in a run's cells a part begins. Parts double in size after the first eight, and then after every four.
constexpr size_t start_of_part(int part) {
    return part < 8 ? 256 * size_t(part) : (4 + part % 4) * (size_t(128) << part / 4);
}

constexpr int parts_for(size_t cells) {
    int parts = 1;
    while (start_of_part(parts) < cells) ++parts;
    return parts;
}

int group_of(const ggml_tensor& node) { return int(node.src[0]->ne[2] / node.src[1]->ne[2]); }

// ALiBi's slopes: powers of one ratio for the largest power of two of heads, and values between those for the rest.
std::vector<float> slopes_of(int heads, float most_bias) {
    std::vector<float> slopes(heads, 1);
    const int whole = 1 << std::ilogb(heads);
    for (int head = 0; most_bias > 0 && head < heads; ++head) {
        slopes[head] =
            std::exp2(-most_bias / float(whole) * (head < whole ? float(head + 1) : float(head - whole) + 0.5f));
    }
    return slopes;
}

// A mask that is worked out in each layer would need an index in each, and those would fill memory.
bool is_given(const ggml_tensor& mask) {
    if (mask.op == GGML_OP_NONE) return true;
    return (mask.op == GGML_OP_CPY || ggml_op_is_empty(mask.op)) && is_given(*mask.src[0]);
}

bool is_covered(const ggml_tensor& node) {
    const ggml_tensor &queries = *node.src[0], &keys = *node.src[1], &values = *node.src[2], *mask = node.src[3];
    for (const ggml_tensor* cache : {&keys, &values}) {
        if (cache->ne[0] % Attention::kHeadStep || cache->ne[0] > Attention::kLargestHead) return false;
        if (cache->type != keys.type || cache->nb[0] != ggml_type_size(keys.type)) return false;
        if (cache->ne[2] != keys.ne[2] || cache->ne[3] != keys.ne[3]) return false;
    }
    if (mask && !is_given(*mask)) return false;
    if (mask && (mask->type != GGML_TYPE_F16 || mask->ne[2] != 1 || mask->nb[0] != sizeof kHidden)) return false;
    return (keys.type == GGML_TYPE_F16 || keys.type == GGML_TYPE_Q8_0) && has_float_rows(queries) &&
           has_float_rows(node) && ggml_is_contiguous(&node) && group_of(node) <= Attention::kMostRows;
}

}  // namespace

struct MaskIndex {
    const ggml_tensor *mask, *cell_lists;  // either may be null
    int tokens, slices, columns, group;
    std::vector<Run> runs{};

    bool operator==(const MaskIndex& other) const {
        const auto key = [](const MaskIndex& of) {
            return std::tie(of.mask, of.cell_lists, of.tokens, of.slices, of.columns, of.group);
        };
        return key(*this) == key(other);
    }

    const uint16_t* mask_row(int slice, int token) const {
        return reinterpret_cast<const uint16_t*>(static_cast<const char*>(mask->data) + token * mask->nb[1] +
                                                 slice % mask->ne[3] * mask->nb[3]);
    }

    // A token joins a run if it sees the last cell that the run's first token does.
    void find_runs() {
        runs.clear();
        for (int slice = 0; slice < slices; ++slice) {
            for (int first = 0, end; first < tokens; first = end) {
                int last = columns - 1;
                while (mask && last > 0 && mask_row(slice, first)[last] == kHidden) --last;
                const int limit = std::min(tokens, first + Attention::kMostRows / group);
                for (end = first + 1; end < limit && !(mask && mask_row(slice, end)[last] == kHidden);) ++end;
                runs.push_back({slice, first, end - first});
            }
        }
    }

    void list_cells(Run& run, int tile_rows) const {
        std::vector<uint16_t> seen(columns, !mask), biased(columns, 0);
        for (int token = run.first; mask && token < run.first + run.tokens; ++token) {
            const uint16_t* row = mask_row(run.slice, token);
            for (size_t column = 0; column < seen.size(); ++column) {
                seen[column] |= row[column] ^ kHidden;
                biased[column] |= row[column] & 0x7fff;
            }
        }
        const auto* listed = cell_lists ? reinterpret_cast<const int32_t*>(row_of(*cell_lists, run.slice)) : nullptr;
        std::vector<int32_t> mixed;
        for (int column = 0; column < columns; ++column) {
            if (seen[column] && (!listed || listed[column] >= 0))
                (biased[column] ? mixed : run.cells).push_back(column);
        }
        run.open_count = int(run.cells.size());
        run.cells.insert(run.cells.end(), mixed.begin(), mixed.end());
        if (listed)
            std::transform(run.cells.begin(), run.cells.end(), run.cells.begin(),
                           [&](int32_t column) { return listed[column]; });

        run.bias_stride = GGML_PAD(run.tokens * group, tile_rows);
        run.bias.assign(mixed.size() * run.bias_stride, -INFINITY);
        for (int token = 0; !mixed.empty() && token < run.tokens; ++token) {
            const uint16_t* row = mask_row(run.slice, run.first + token);
            for (size_t i = 0; i < mixed.size(); ++i) {
                const uint16_t bias = row[mixed[i]];
                if (bias != kHidden)
                    std::fill_n(&run.bias[i * run.bias_stride + token * group], group,
                                bias ? ggml_fp16_to_fp32(bias) : 0);
            }
        }
    }
};

std::shared_ptr<MaskIndex> Plan::mask_index(const ggml_tensor& node) {
    const ggml_tensor &queries = *node.src[0], *lists = node.src[5];
    const int columns = int(lists ? lists->ne[0] : node.src[1]->ne[1]);
    const MaskIndex wanted{node.src[3], lists, int(queries.ne[1]), int(queries.ne[3]), columns, group_of(node)};
    for (const auto& known : mask_indexes_) {
        if (*known == wanted) return known;
    }
    const auto made = mask_indexes_.emplace_back(std::make_shared<MaskIndex>(wanted));
    add_step(Uses().read(made->mask).write(made.get()), 1, [made](size_t) { made->find_runs(); });
    const auto list = [made, tile_rows = set_.tile_rows](size_t run, int) {
        made->list_cells(made->runs[run], tile_rows);
    };
    add_step({Uses().read(made->mask, lists).write(made.get()), [made](int) { return made->runs.size(); }, list});
    return made;
}

namespace {

class Attending {
public:
    Attending(const InstructionSet& set, const ggml_tensor& node, std::shared_ptr<MaskIndex> mask_index,
              Scratch& partial)
        : set_(set),
          node_(node),
          index_(std::move(mask_index)),
          partial_(partial),
          heads_(int(node.src[1]->ne[2])),
          result_size_(node.ne[0] + 2),
          slopes_(slopes_of(int(node.ne[1]), ggml_get_op_params_f32(&node, 1))) {
        if (may_have_parts()) partial.reserve(parts_for(index_->columns) * part_size() * sizeof(float));
    }

    bool may_have_parts() const { return has_few_tokens() && parts_for(index_->columns) > 1; }
    size_t merge_count() const { return parts() > 1 ? index_->runs.size() * heads_ : 0; }
    size_t task_count(int threads) const {
        const int parts = this->parts();
        return index_->runs.size() * parts * divide_up(heads_, heads_in_a_task(threads, parts));
    }

    void attend(size_t task, int threads) const {
        const int parts = this->parts(), each = heads_in_a_task(threads, parts), sets = int(divide_up(heads_, each));
        const int begin = int(task % sets) * each, end = std::min(begin + each, heads_),
                  part = int(task / sets % parts);
        const Run& run = index_->runs[task / sets / parts];
        const int rows = run.tokens * index_->group, at_once = rows <= set_.few_rows ? end - begin : 1;
        float* scratch =
            Scratch::of_thread(Attention::kScratchFloats + at_once * GGML_PAD(rows, set_.tile_rows) * result_size_);
        for (int head = begin; head < end; head += at_once) {
            Attention job = describe(run, head, part);
            job.heads = at_once;
            job.scratch = scratch;
            job.results = parts > 1 ? partial_results(run, head, part) : scratch + Attention::kScratchFloats;
            set_.attend(job);
            if (parts == 1) deliver(run, head, at_once, job.results, 1);
        }
    }

    void merge(size_t task) const {
        const Run& run = index_->runs[task / heads_];
        const int head = int(task % heads_);
        deliver(run, head, 1, partial_results(run, head, 0), parts());
    }

private:
    bool has_few_tokens() const { return index_->tokens * index_->slices <= 16; }

    // Known once the mask's index has been made.
    int parts() const {
        size_t cells = 0;
        for (size_t run = 0; has_few_tokens() && run < index_->runs.size(); ++run)
            cells = std::max(cells, index_->runs[run].cells.size());
        return parts_for(cells);
    }

    // As many as still leave each thread a few tasks.
    int heads_in_a_task(int threads, int parts) const {
        const size_t fair = heads_ * index_->runs.size() * parts / (2 * threads);
        return std::clamp(int(fair), 1, index_->tokens > set_.few_rows ? 1 : std::min(heads_, Attention::kMostHeads));
    }

    size_t part_size() const { return ggml_nrows(&node_) * result_size_; }

    float* partial_results(const Run& run, int head, int part) const {
        const size_t before = size_t(run.slice * index_->tokens + run.first) * heads_ + head * run.tokens;
        return partial_.as<float>() + part * part_size() + before * index_->group * result_size_;
    }

    Attention describe(const Run& run, int head, int part) const {
        const ggml_tensor& queries = *node_.src[0];
        const auto cache = [&](const ggml_tensor& tensor) {
            const size_t start = head * tensor.nb[2] + run.slice / (queries.ne[3] / tensor.ne[3]) * tensor.nb[3];
            return Attention::Cache{static_cast<const char*>(tensor.data) + start, tensor.nb[1], tensor.nb[2],
                                    int(tensor.ne[0])};
        };
        Attention job{};
        job.keys = cache(*node_.src[1]);
        job.values = cache(*node_.src[2]);
        job.quantized = node_.src[1]->type == GGML_TYPE_Q8_0;
        job.tokens = run.tokens;
        job.group = index_->group;
        job.token_stride = queries.nb[1];
        job.head_stride = queries.nb[2];
        job.queries = static_cast<const char*>(queries.data) + run.first * queries.nb[1] +
                      head * job.group * queries.nb[2] + run.slice * queries.nb[3];
        job.scale = ggml_get_op_params_f32(&node_, 0);
        job.cap = ggml_get_op_params_f32(&node_, 2);
        job.slopes = &slopes_[head * job.group];
        job.row_by_row = has_few_tokens() || run.tokens * job.group <= set_.few_rows;

        const size_t count = run.cells.size();
        const int begin = int(std::min(start_of_part(part), count));
        const int end = int(has_few_tokens() ? std::min(start_of_part(part + 1), count) : count);
        job.cells = run.cells.data() + begin;
        job.cell_count = end - begin;
        job.open_count = std::max(run.open_count - begin, 0);
        job.bias = run.bias.data() + size_t(std::max(begin - run.open_count, 0)) * run.bias_stride;
        job.bias_stride = run.bias_stride;
        return job;
    }

    // Joins the parts of each row, with its head's sink, and divides by the sum of the weights.
    void deliver(const Run& run, int first_head, int heads, const float* results, int parts) const {
        const size_t size = node_.ne[0], stride = parts > 1 ? part_size() : 0;
        const float* sinks = node_.src[4] ? static_cast<const float*>(node_.src[4]->data) : nullptr;
        const auto join = [&](const float* result, float sink, float* to) {
            float highest = sink, total = 0, factors[kMostParts];
            for (int part = 0; part < parts; ++part) highest = std::max(highest, result[part * stride + size]);
            const auto weight = [&](float score) { return score == highest ? 1 : std::exp(score - highest); };
            for (int part = 0; part < parts; ++part) {
                factors[part] = weight(result[part * stride + size]);
                total += factors[part] * result[part * stride + size + 1];
            }
            if (sinks) total += weight(sink);
            for (int part = 0; part < parts; ++part, result += stride) {
                const float factor = total == 0 ? 0 : factors[part] / total;
                for (size_t at = 0; at < size; ++at) to[at] = factor * result[at] + (part ? to[at] : 0);
            }
        };
        for (int head = first_head; head < first_head + heads; ++head) {
            for (int token = run.first; token < run.first + run.tokens; ++token) {
                float* row = static_cast<float*>(node_.data) +
                             (size_t(run.slice) * index_->tokens + token) * node_.ne[1] * size;
                for (int own = head * index_->group; own < (head + 1) * index_->group;
                     ++own, results += result_size_) {
                    join(results, sinks ? sinks[own] : -INFINITY, row + own * size);
                }
            }
        }
    }

    static constexpr int kMostParts = parts_for(size_t(1) << 31);
    const InstructionSet& set_;
    const ggml_tensor& node_;
    const std::shared_ptr<MaskIndex> index_;
    Scratch& partial_;  // [part][run][key head][row] of results
    const int heads_;   // of keys
    const size_t result_size_;
    const std::vector<float> slopes_;
};

}  // namespace

bool Plan::add_attention(const ggml_tensor& node) {
    if (node.op != GGML_OP_FLASH_ATTN_EXT || !is_covered(node)) return false;
    const auto index = mask_index(node);
    const auto work = std::make_shared<Attending>(set_, node, index, workspace_.partial_attention);
    Uses uses;
    uses.read(node.src[0], &base_of(*node.src[1]), &base_of(*node.src[2]), node.src[4], index.get());
    uses.write(&node, &workspace_.partial_attention);
    add_step({uses, [work](int threads) { return work->task_count(threads); },
              [work](size_t task, int threads) { work->attend(task, threads); }});
    if (work->may_have_parts())
        add_step({uses, [work](int) { return work->merge_count(); }, [work](size_t task, int) { work->merge(task); }});
    return true;
}

}  // namespace kernels

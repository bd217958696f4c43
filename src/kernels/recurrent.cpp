// The steps for a layer with a state: its convolution, and Gated DeltaNet's recurrence or Mamba-2's.
//
// llama.cpp's graph gathers the batch's states from the cache, with the "extra" ones that lie among them, copies the
// extra ones back, computes new states, and copies those back. Here each state is updated where it is to end up.

#include <algorithm>
#include <cmath>
#include <cstring>

#include "plan.hpp"

namespace kernels {

// The rows of a cache that a batch reads and writes. Row k * cells + c has cell c as it was k tokens earlier.
struct States {
    const ggml_tensor& cache;
    size_t first;           // the batch's cells are consecutive, and the extra ones follow
    int sequences, copies;  // that the cache has of each
    int tokens;
    std::vector<int32_t> sources;  // for each of those cells
    std::vector<int> moved{};      // those that cannot be read where they are

    size_t width() const { return cache.nb[1] / sizeof(float); }
    size_t cells() const { return cache.ne[1] / copies; }
    float* row(size_t index) const { return static_cast<float*>(cache.data) + index * width(); }

    void find_moves(const int32_t* given) {
        moved.clear();
        for (size_t index = 0; index < sources.size(); ++index) {
            const size_t source = sources[index] = given[index], cell = source % cells();
            GGML_ASSERT(source < size_t(cache.ne[1]));
            const bool is_overwritten = cell != first + index && cell - first < sources.size();
            if (source != first + index && (is_overwritten || int(index) >= sequences)) moved.push_back(int(index));
        }
    }

    void move(size_t start, size_t count) const {
        float* held = Scratch::of_thread(moved.size() * count);
        for (size_t i = 0; i < moved.size(); ++i) std::copy_n(row(sources[moved[i]]) + start, count, held + i * count);
        for (size_t i = 0; i < moved.size(); ++i) std::copy_n(held + i * count, count, row(first + moved[i]) + start);
    }

    // llama.cpp rolls back no sequence that had more tokens in the pass than there are copies.
    State of(int sequence, size_t start) const {
        const bool has_moved = std::binary_search(moved.begin(), moved.end(), sequence);
        return {row(has_moved ? first + sequence : sources[sequence]) + start, row(first + sequence) + start,
                cells() * width(), tokens <= copies ? tokens : 1};
    }
};

namespace {

bool writes_to(const ggml_tensor& node, const ggml_tensor& cache) {
    return (node.op == GGML_OP_CPY || node.op == GGML_OP_SET_ROWS) && node.view_src == &cache;
}

// Null unless `store` writes whole rows of `width` floats, and `extra` the rows after them.
std::shared_ptr<States> states_for(const ggml_tensor& store, const ggml_tensor& extra, int64_t width, int sequences,
                                   int tokens, int copies) {
    const ggml_tensor& cache = *store.view_src;
    if (!is_plain(cache) || cache.ne[0] != width || store.view_offs % cache.nb[1] || !writes_to(extra, cache) ||
        extra.view_offs != store.view_offs + sequences * cache.nb[1] || cache.ne[1] % copies)
        return nullptr;
    const std::vector<int32_t> sources(sequences + ggml_nelements(&extra) / width);
    return std::make_shared<States>(States{cache, store.view_offs / cache.nb[1], sequences, copies, tokens, sources});
}

// A recurrence's result has its outputs and then its states. The one reader of those, if it copies them to the cache.
const ggml_tensor* store_of(const std::vector<Reader>& readers, const ggml_tensor& cache, size_t output_bytes) {
    const ggml_tensor* store = nullptr;
    for (const Reader& reader : readers) {
        if (reader.source->view_src && reader.source->view_offs + ggml_nbytes(reader.source) <= output_bytes) continue;
        if (store || !writes_to(*reader.node, cache) || reader.source->view_offs != output_bytes) return nullptr;
        store = reader.node;
    }
    return store;
}

bool fits_a_tile(const InstructionSet& set, int64_t key_size, int64_t value_size) {
    return key_size % InstructionSet::kRowStep == 0 && key_size <= Recurrence::kLargestSize &&
           value_size % set.tile_rows == 0;
}

// Of a tensor that is [value][head][token][sequence]. Heads and sequences may be shared.
Recurrence::Series series(const ggml_tensor& tensor, int64_t head, int64_t sequence, int64_t start = 0) {
    const char* data = static_cast<const char*>(tensor.data) + head * tensor.nb[1] + sequence * tensor.nb[3];
    return {reinterpret_cast<const float*>(data) + start, tensor.nb[2] / sizeof(float)};
}

}  // namespace

void Plan::add_moves(const std::shared_ptr<States>& states, const ggml_tensor& ids) {
    static constexpr size_t kPiece = 4096;
    GGML_ASSERT(states->sources.size() == size_t(ggml_nelements(&ids)));
    add_step(Uses().read(&ids).write(states.get()), 1,
             [states, &ids](size_t) { states->find_moves(static_cast<const int32_t*>(ids.data)); });
    const auto count = [states](int) { return states->moved.empty() ? 0 : divide_up(states->width(), kPiece); };
    const auto move = [states](size_t task, int) {
        states->move(task * kPiece, std::min(kPiece, states->width() - task * kPiece));
    };
    add_step({Uses().read(states.get()).write(&states->cache), count, move});
}

void Plan::match_states(int index) {
    const ggml_tensor& gather = *graph_.nodes[index];
    if (gather.op == GGML_OP_SSM_SCAN) return match_scan(index);
    if (gather.op != GGML_OP_GET_ROWS || !is_plain(gather) || !gather.src[0]->view_src) return;
    const std::vector<Reader> readers = readers_of(graph_, index);
    if (readers.size() != 2 || !writes_to(*readers[0].node, *gather.src[0]->view_src)) return;
    const Reader &extra = readers[0], &user = readers[1];
    if (user.source->data != gather.data || !is_plain(*user.source) || !ggml_is_contiguous(gather.src[1])) return;
    const auto states = user.node->op == GGML_OP_CONCAT            ? match_convolution(user, *extra.node)
                        : user.node->op == GGML_OP_GATED_DELTA_NET ? match_delta_net(user, *extra.node)
                                                                   : nullptr;
    if (!states) return;
    matched_[extra.node] = nullptr;
    matched_[&gather] = [this, states, &gather] { add_moves(states, *gather.src[1]); };
}

std::shared_ptr<States> Plan::match_convolution(const Reader& join, const ggml_tensor& extra) {
    const ggml_tensor &joined = *join.node, &transposed = *joined.src[1];
    const std::vector<Reader> readers = readers_of(graph_, join.index);
    if (readers.size() != 2 || transposed.op != GGML_OP_TRANSPOSE || ggml_get_op_params_i32(&joined, 0) != 0)
        return nullptr;
    const ggml_tensor &store = *readers[0].node, &node = *readers[1].node, &inputs = *transposed.src[0];
    if (node.op != GGML_OP_SSM_CONV || node.src[0] != &joined || !writes_to(store, *extra.view_src)) return nullptr;
    const int taps = int(node.src[1]->ne[0]), channels = int(node.ne[0]), tokens = int(node.ne[1]);
    const int copies = store.op == GGML_OP_SET_ROWS ? int(store.ne[1]) : 1;
    if (taps < 3 || taps > 4 || channels % InstructionSet::kRowStep || !is_plain(*node.src[1]) || !is_plain(node) ||
        !row_stride(inputs) || !ggml_are_same_shape(&inputs, &node) ||
        readers[0].source->view_offs != (tokens + 1 - std::min(tokens, copies)) * sizeof(float))
        return nullptr;
    const auto states = states_for(store, extra, channels * (taps - 1), int(node.ne[2]), tokens, copies);
    if (!states) return nullptr;

    matched_[&store] = nullptr;
    matched_[&node] = nullptr;
    // ggml lets the inputs' memory go once they are joined. If it is then reused, they wait in that of the joined.
    matched_[&joined] = [this, states, &inputs, &joined, &node, last = readers[1].index] {
        const auto reuses = [&](const ggml_tensor* other) {
            const bool is_never_written = other->op == GGML_OP_GET_ROWS && matched_.count(other);
            return computes(*other) && !is_never_written && overlap(*other, inputs) &&
                   !(other == &node && coincide(node, inputs));
        };
        const ggml_tensor* kept = &inputs;
        if (std::any_of(graph_.nodes + current_ + 1, graph_.nodes + last + 1, reuses)) {
            ggml_tensor* copy = keep(node);
            copy->data = joined.data;
            add_row_step(
                Uses().read(&inputs).write(kept = copy), ggml_nrows(copy), copy->ne[0],
                [copy, &inputs](size_t row) { std::memcpy(row_of(*copy, row), row_of(inputs, row), copy->nb[1]); });
        }
        matched_[&node] = [this, states, kept, &node] { add_convolution(node, *kept, states); };
    };
    return states;
}

void Plan::add_convolution(const ggml_tensor& node, const ggml_tensor& inputs, const std::shared_ptr<States>& states) {
    Fusion fusion(node, node.ne[0], &inputs);
    fuse(fusion);
    const ggml_tensor& weights = *node.src[1];
    const int taps = int(weights.ne[0]), channels = int(node.ne[0]), tokens = int(node.ne[1]);
    const size_t runs = divide_up(channels, Convolution::kMostChannels), stride = *row_stride(inputs);
    const auto convolve = [=, &inputs, &weights, &set = set_, output = fusion.output](size_t task) {
        const int sequence = int(task / runs), first = int(task % runs) * Convolution::kMostChannels;
        const float* own = static_cast<const float*>(inputs.data) + sequence * tokens * stride + first;
        set.convolve({taps, std::min(Convolution::kMostChannels, channels - first), tokens,
                      static_cast<const float*>(weights.data) + first * taps, own, stride,
                      states->of(sequence, first * (taps - 1)), sequence * tokens, first},
                     output);
    };
    add_step(fusion.uses().read(&weights, states.get()).write(&states->cache), runs * states->sequences, convolve);
}

// The node's result begins with an output for each of the `values`.
template <class Describe>
void Plan::add_recurrence(const ggml_tensor& node, const ggml_tensor& values, int key_size,
                          const std::shared_ptr<States>& states, Describe describe) {
    const size_t size = values.ne[0], heads = values.ne[1], tiles = size / set_.tile_rows;
    ggml_tensor* outputs = keep(node);
    outputs->ne[0] = ggml_nelements(&values);
    outputs->ne[1] = 1;
    Uses uses;
    for (const ggml_tensor* source : node.src) {
        if (node.op != GGML_OP_GATED_DELTA_NET || source != node.src[5]) uses.read(source);  // that is never gathered
    }
    add_step(uses.read(states.get()).write(outputs, &states->cache), states->sequences * heads * tiles,
             [=, &values, &set = set_](size_t task) {
                 const size_t first = task % tiles * set.tile_rows, head = task / tiles % heads;
                 const int sequence = int(task / tiles / heads);
                 Recurrence job = describe(head, sequence);
                 job.size = key_size;
                 job.tokens = states->tokens;
                 job.values = series(values, head, sequence, first);
                 job.state = states->of(sequence, (head * size + first) * key_size);
                 job.output_stride = heads * size;
                 job.outputs =
                     static_cast<float*>(outputs->data) + (sequence * job.tokens * heads + head) * size + first;
                 set.recur(job);
             });
}

std::shared_ptr<States> Plan::match_delta_net(const Reader& user, const ggml_tensor& extra) {
    const ggml_tensor &node = *user.node, &values = *node.src[2];
    const int size = int(values.ne[0]);
    const ggml_tensor* store =
        store_of(readers_of(graph_, user.index), *extra.view_src, ggml_nelements(&values) * sizeof(float));
    if (!store || user.source != node.src[5] || !fits_a_tile(set_, size, size)) return nullptr;
    const auto states = states_for(*store, extra, size * size * values.ne[1], int(values.ne[3]), int(values.ne[2]),
                                   ggml_get_op_params_i32(&node, 0));
    if (!states) return nullptr;
    const auto describe = [&node, &values](size_t head, int sequence) {
        const auto shared = [&](const ggml_tensor& tensor) {
            return series(tensor, head % tensor.ne[1], sequence / (values.ne[3] / tensor.ne[3]));
        };
        Recurrence job{};
        job.corrects = true;
        job.has_gate_for_each_key = node.src[3]->ne[0] > 1;
        job.queries = shared(*node.src[0]);
        job.keys = shared(*node.src[1]);
        job.gates = shared(*node.src[3]);
        job.strengths = shared(*node.src[4]);
        job.scale = 1 / std::sqrt(float(values.ne[0]));
        return job;
    };
    matched_[store] = nullptr;
    matched_[&node] = [=, &node, &values] { add_recurrence(node, values, size, states, describe); };
    return states;
}

// Mamba-2 reads the batch's states from the cache itself, and the graph gathers the extra ones afterwards.
void Plan::match_scan(int index) {
    const ggml_tensor &node = *graph_.nodes[index], &cache = base_of(*node.src[0]), &values = *node.src[1];
    const int key_size = int(node.src[0]->ne[0]);
    const ggml_tensor* store = store_of(readers_of(graph_, index), cache, ggml_nelements(&values) * sizeof(float));
    if (!store || node.src[3]->ne[0] != 1 || !fits_a_tile(set_, key_size, values.ne[0])) return;
    const ggml_tensor* gather = nullptr;
    while (!gather && graph_.nodes[++index] != store) {
        if (graph_.nodes[index]->op == GGML_OP_GET_ROWS && graph_.nodes[index]->src[0]->view_src == &cache)
            gather = graph_.nodes[index];
    }
    const std::vector<Reader> readers = gather ? readers_of(graph_, index) : std::vector<Reader>{};
    const ggml_tensor& ids = base_of(*node.src[6]);
    if (readers.size() != 1 || &base_of(*gather->src[1]) != &ids || node.src[6]->data != ids.data) return;
    const auto states = states_for(*store, *readers[0].node, key_size * values.ne[0] * values.ne[1], int(values.ne[3]),
                                   int(values.ne[2]), ggml_get_op_params_i32(&node, 0));
    if (!states) return;
    const auto describe = [&node, &values](size_t head, int sequence) {
        const ggml_tensor &steps = *node.src[2], &rates = *node.src[3];
        const size_t group = head / (values.ne[1] / node.src[4]->ne[1]);
        Recurrence job{};
        job.queries = series(*node.src[5], group, sequence);
        job.keys = series(*node.src[4], group, sequence);
        job.gates = {static_cast<const float*>(rates.data) + head, 0};
        job.strengths = {reinterpret_cast<const float*>(row_of(steps, sequence * steps.ne[1])) + head,
                         steps.nb[1] / sizeof(float)};
        job.scale = 1;
        return job;
    };
    matched_[gather] = matched_[readers[0].node] = matched_[store] = nullptr;
    matched_[&node] = [=, &node, &values, &ids] {
        add_moves(states, ids);
        add_recurrence(node, values, key_size, states, describe);
    };
}

}  // namespace kernels

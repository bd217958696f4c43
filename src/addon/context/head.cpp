#include "head.hpp"

#include <cstring>
#include <utility>

#include "context.hpp"

namespace addon {
namespace {

constexpr size_t kMostUnread = 64;
// Architectures disagree on which hidden rows a batch gives unless each token is an output. So no more than this many
// unread tokens share a pass with a draft, as outputs that nobody reads.
constexpr size_t kMostBesideADraft = 8;
constexpr uint32_t kPassSize = 128;

// A head's part of a state: this, then `row_bytes` of the last hidden row, then llama.cpp's state of its cells.
struct PartHeader {
    char format[4] = {'M', 'T', 'P', '1'};
    uint32_t row_bytes = 0;
    uint64_t size = 0;  // of the whole part
};

}  // namespace

std::unique_ptr<Head> Head::create(std::shared_ptr<Model> model, llama_context* target, llama_context_params params) {
    params.ctx_type = LLAMA_CONTEXT_TYPE_MTP;
    params.ctx_other = target;
    params.n_rs_seq = 0;
    params.n_ubatch = std::max(std::min(params.n_ubatch, kPassSize), params.n_seq_max);
    params.n_batch += kMostUnread + params.n_seq_max;
    params.n_outputs_max = params.n_seq_max + kMostBesideADraft;
    auto self = std::make_unique<Head>();
    self->model = model;
    self->target_ = target;
    self->shortlist.only_cells = true;
    if (!(self->context_ = model->new_context(params, &self->shortlist))) return nullptr;
    self->cells_ = self->reads_target_cells() ? nullptr : llama_get_memory(self->context_);
    self->batch_ = llama_batch_ext_init(self->context_);
    self->zeros_.resize(llama_model_n_embd_out(model->model));
    self->tracks_.resize(params.n_seq_max);
    llama_set_embeddings_nextn(target, true, /*only for outputs*/ !self->cells_);
    llama_set_embeddings_nextn(self->context_, true, true);
    return self;
}

Head::~Head() {
    if (process_ != current_process()) return;
    if (batch_) llama_batch_ext_free(batch_);
    llama_set_embeddings_nextn(target_, false, false);
    model->free_context(context_);
}

void Head::catch_up_if_behind() {
    end_drafts();
    catch_up_past(kMostUnread);
}

void Head::catch_up_past(size_t most) {
    size_t unread = 0;
    for (const Track& track : tracks_) unread += track.unread.size();
    if (unread <= most) return;
    for (size_t sequence = 0; sequence < tracks_.size(); ++sequence) queue_unread(llama_seq_id(sequence), false);
    evaluate();
}

void Head::observe(const Batch& batch) {
    const bool is_picture = !batch.embeddings.empty();
    for (size_t index = 0; index < batch.entries.size(); ++index) {
        const Batch::Entry& entry = batch.entries[index];
        const float* row = cells_ || entry.output ? llama_get_embeddings_nextn_ith(target_, int(index)) : nullptr;
        Token token{entry.token, entry.position, {row, row ? row + zeros_.size() : row}};
        if (is_picture) {  // which gets no cells here
            catch_up(entry.sequence);
            tracks_[entry.sequence].read = std::move(token);
        } else {
            tracks_[entry.sequence].unread.push_back(std::move(token));
        }
    }
}

std::vector<const float*> Head::draft(const std::vector<std::pair<llama_seq_id, llama_token>>& tokens) {
    std::vector<int> rows;
    if (!tokens.empty() && tracks_[tokens[0].first].draft_start < 0) catch_up_past(kMostBesideADraft);
    for (const auto& [sequence, token] : tokens) {
        Track& track = tracks_[sequence];
        if (track.draft_start < 0) {
            queue_unread(sequence, true);
            track.draft_start = llama_memory_seq_pos_max(llama_get_memory(target_), sequence) + 1;
            track.drafted = {token, track.draft_start, track.read.hidden};
        } else if (cells_) {
            ++track.drafted.position;
        }
        const bool has_row = !track.drafted.hidden.empty();
        rows.push_back(has_row ? queue(sequence, token, track.drafted.position, track.drafted, true) : -1);
    }
    const bool is_done = evaluate();
    std::vector<const float*> logits(rows.size());
    for (size_t at = 0; is_done && at < rows.size(); ++at) {
        const float* row = rows[at] < 0 ? nullptr : llama_get_embeddings_nextn_ith(context_, rows[at]);
        if (!row) continue;
        tracks_[tokens[at].first].drafted.hidden.assign(row, row + zeros_.size());
        logits[at] = llama_get_logits_ith(context_, rows[at]);
    }
    return logits;
}

void Head::end_drafts() {
    for (size_t sequence = 0; sequence < tracks_.size(); ++sequence) {
        const llama_pos start = std::exchange(tracks_[sequence].draft_start, -1);
        if (start >= 0) llama_memory_seq_rm(cells_, llama_seq_id(sequence), start, -1);
    }
}

void Head::catch_up(llama_seq_id sequence) {
    end_drafts();
    queue_unread(sequence, false);
    evaluate();
}

void Head::queue_unread(llama_seq_id sequence, bool output) {
    Track& track = tracks_[sequence];
    const llama_pos next = track.unread.empty() ? track.read.position + 1 : track.unread.front().position;
    // llama.cpp leaves no gap in a sequence, such as a picture would make, unless the model has M-RoPE.
    if (cells_ && !model->has_grids() && llama_memory_seq_pos_max(cells_, sequence) + 1 < next)
        llama_memory_seq_rm(cells_, sequence, -1, -1);
    for (Token& token : track.unread) {
        if (cells_) queue(sequence, token.id, token.position, track.read, output);
        track.read = std::move(token);
    }
    track.unread.clear();
}

int Head::queue(llama_seq_id sequence, llama_token token, llama_pos position, const Token& before, bool output) {
    const int index = llama_batch_ext_add_token(batch_, sequence, token);
    if (index < 0) return index;
    const llama_pos positions[4] = {position, position, position, 0};
    const std::vector<float>& row = before.hidden.empty() ? zeros_ : before.hidden;
    llama_batch_ext_set_pos(batch_, index, positions);
    llama_batch_ext_set_embd_state(batch_, index, {row.data(), 1, row.size()});
    llama_batch_ext_set_output_logits(batch_, index, output);
    ++queued_;
    return index;
}

bool Head::evaluate() {
    const std::shared_ptr<void> finally(nullptr, [this](void*) { llama_batch_ext_clear(batch_); });
    if (std::exchange(queued_, 0) == 0 || exhausted_) return false;
    const int single = llama_n_threads(target_), several = llama_n_threads_batch(target_);
    if (single != llama_n_threads(context_) || several != llama_n_threads_batch(context_))
        llama_set_n_threads(context_, single, several);
    try {
        const ExhaustionThrows guard;
        const int code = llama_process(context_, LLAMA_PROCESS_TYPE_DECODE, batch_);
        llama_synchronize(context_);
        return code == 0;
    } catch (const DeviceExhausted&) {
        exhausted_ = true;
        return false;
    }
}

void Head::share(llama_seq_id source, llama_seq_id target, llama_pos start, llama_pos end) {
    catch_up(source);
    catch_up(target);
    llama_memory_seq_cp(cells_, source, target, start, end);
    tracks_[target].read = {};
}

void Head::trim(llama_seq_id sequence, llama_pos start) {
    end_drafts();
    Track& track = tracks_[sequence];
    while (!track.unread.empty() && track.unread.back().position >= start) track.unread.pop_back();
    if (track.read.position >= start) track.read = {};
    llama_memory_seq_rm(cells_, sequence, start, -1);
}

void Head::wipe() {
    llama_memory_clear(cells_, true);
    tracks_.assign(tracks_.size(), {});
}

size_t Head::state_size(llama_seq_id sequence, bool partial) {
    const bool with_cells = cells_ && !partial;
    if (with_cells) catch_up(sequence);
    const size_t size = tracks_[sequence].last().hidden.size() * sizeof(float) +
                        (with_cells ? llama_state_seq_get_size(context_, sequence) : 0);
    return size ? sizeof(PartHeader) + size : 0;
}

void Head::read_state(llama_seq_id sequence, bool partial, uint8_t* data, size_t size) {
    if (size == 0) return;
    const std::vector<float>& row = tracks_[sequence].last().hidden;
    PartHeader header;
    header.row_bytes = uint32_t(row.size() * sizeof(float));
    header.size = size;
    std::memcpy(data, &header, sizeof header);
    std::copy_n(reinterpret_cast<const uint8_t*>(row.data()), header.row_bytes, data + sizeof header);
    const size_t used = sizeof header + header.row_bytes;
    if (cells_ && !partial) llama_state_seq_get_data(context_, data + used, size - used, sequence);
}

std::string_view Head::part_of(std::string_view state) {
    PartHeader header;
    if (state.size() < sizeof header || std::memcmp(state.data(), header.format, sizeof header.format)) return {};
    std::memcpy(&header, state.data(), sizeof header);
    return header.size < sizeof header + header.row_bytes ? std::string_view() : state.substr(0, header.size);
}

// The target's own part has been written. A state from the disk may lack this one, or have another head's.
void Head::write_state(llama_seq_id sequence, bool partial, std::string_view part) {
    if (!partial) trim(sequence, 0);
    if (part.empty()) return;
    PartHeader header;
    std::memcpy(&header, part.data(), sizeof header);
    const std::string_view row = part.substr(sizeof header, header.row_bytes);
    const std::string_view cells = part.substr(sizeof header + row.size());
    if (cells_ && !cells.empty())
        llama_state_seq_set_data(context_, reinterpret_cast<const uint8_t*>(cells.data()), cells.size(), sequence);

    // A parked block has no recurrent state or window, so the target reports no position for it.
    const llama_pos last = llama_memory_seq_pos_max(llama_get_memory(target_), sequence);
    if (partial) trim(sequence, last + 1);
    Track& track = tracks_[sequence];
    if (track.last().position == last || row.size() != zeros_.size() * sizeof(float)) return;
    catch_up(sequence);
    track.read = {LLAMA_TOKEN_NULL, last, zeros_};
    std::memcpy(track.read.hidden.data(), row.data(), row.size());
}

}  // namespace addon

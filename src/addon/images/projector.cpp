#include "projector.hpp"

#include <algorithm>
#include <stdexcept>

#ifndef MTMD_ABSENT
#include "mtmd.h"
#endif

namespace addon {

std::map<std::string, std::string> settings_of(const std::string& path) {
    const AssertionsThrow guard;
    const std::unique_ptr<gguf_context, decltype(&gguf_free)> file(gguf_init_from_file(path.c_str(), {true, nullptr}), gguf_free);
    if (!file) throw std::runtime_error("the file is truncated or damaged");
    std::map<std::string, std::string> settings;
    for (int64_t index = 0; index < gguf_get_n_kv(file.get()); ++index) {
        const char* key = gguf_get_key(file.get(), index);
        const gguf_type type = gguf_get_kv_type(file.get(), index);
        if (type == GGUF_TYPE_STRING) settings[key] = gguf_get_val_str(file.get(), index);
        if (type == GGUF_TYPE_UINT32) settings[key] = std::to_string(gguf_get_val_u32(file.get(), index));
        if (type == GGUF_TYPE_INT32) settings[key] = std::to_string(gguf_get_val_i32(file.get(), index));
        if (type == GGUF_TYPE_FLOAT32) settings[key] = std::to_string(gguf_get_val_f32(file.get(), index));
    }
    return settings;
}

#ifdef MTMD_ABSENT

const bool Projector::kIsBuilt = false;
std::shared_ptr<Projector> Projector::load(std::shared_ptr<Model>, const std::string&, int, int) { return nullptr; }
Projector::~Projector() = default;
Tiles Projector::cut(uint32_t, uint32_t, const unsigned char*) const { return {}; }
bool Projector::encode(const Tiles&, size_t, float*, const std::atomic<bool>&) { return false; }

#else

namespace {

// The width of the grid, if the cells lie as Qwen-VL's do: at one time, and row by row from there.
int columns_of(const mtmd_image_tokens* tile, uint32_t cells) {
    constexpr uint32_t kStart = 1;
    const auto place = [&](uint32_t cell) { return mtmd_image_tokens_get_decoder_pos(tile, kStart, cell); };
    uint32_t columns = 1;
    while (columns < cells && place(columns).y == kStart) ++columns;
    for (uint32_t cell = 0; cell < cells; ++cell) {
        const auto [t, x, y, z] = place(cell);
        if (t != kStart || x != kStart + cell % columns || y != kStart + cell / columns || z != 0) {
            throw std::runtime_error("its kind of M-RoPE is not supported; that of Qwen-VL is");
        }
    }
    return int(columns);
}

Piece describe(const mtmd_context* context, const mtmd_input_chunk* chunk) {
    Piece piece;
    if (mtmd_input_chunk_get_type(chunk) == MTMD_INPUT_CHUNK_TYPE_TEXT) {
        size_t count;
        const llama_token* tokens = mtmd_input_chunk_get_tokens_text(chunk, &count);
        piece.tokens.assign(tokens, tokens + count);
        return piece;
    }
    piece.cells = int(mtmd_input_chunk_get_n_tokens(chunk));
    piece.positions = mtmd_input_chunk_get_n_pos(chunk);
    if (piece.cells <= 0 || piece.positions <= 0) throw std::runtime_error("it makes no embeddings of a tile");
    piece.is_whole = mtmd_decode_use_non_causal(context, chunk);
    if (mtmd_decode_use_mrope(context)) piece.columns = columns_of(mtmd_input_chunk_get_tokens_image(chunk), piece.cells);
    return piece;
}

// ggml finds these out only as it computes, when an assertion cannot be caught.
void check_types(const ggml_tensor& node) {
    const auto is_float = [](ggml_type type) { return type == GGML_TYPE_F32 || type == GGML_TYPE_F16 || type == GGML_TYPE_BF16; };
    const bool is_elementwise = node.op == GGML_OP_ADD || node.op == GGML_OP_SUB || node.op == GGML_OP_MUL;
    const ggml_tensor* weights = is_elementwise ? node.src[1] : node.op == GGML_OP_MUL_MAT ? node.src[0] : nullptr;
    if (!weights || is_float(weights->type) || (!is_elementwise && ggml_is_quantized(weights->type))) return;
    throw std::runtime_error(std::string("its tensor ") + weights->name + " cannot be " + ggml_type_name(weights->type));
}

}  // namespace

const bool Projector::kIsBuilt = true;

std::shared_ptr<Projector> Projector::load(std::shared_ptr<Model> model, const std::string& path, int threads,
                                           int most_tokens) {
    static std::once_flag logging;
    std::call_once(logging, [] {
        ggml_log_callback log;
        void* data;
        llama_log_get(&log, &data);
        mtmd_log_set(log, data);
    });
    auto self = std::make_shared<Projector>();
    self->model_ = model;
    self->width = llama_model_n_embd_inp(model->model);

    mtmd_context_params params = mtmd_context_params_default();
    params.print_timings = false;
    params.n_threads = threads;
    params.image_max_tokens = most_tokens ? most_tokens : -1;
    params.cb_eval = watch;
    params.cb_eval_user_data = self.get();
    const AssertionsThrow guard;
    const kernels::Scope scope({model->kernels});
    // The model was placed without it, so its GPU may have no room left.
    for (params.device = model->local_gpu();; params.device = nullptr) {
        params.use_gpu = params.device != nullptr;
        self->context_ = mtmd_init_from_file(path.c_str(), model->model, params);
        if (self->context_ || !params.use_gpu) break;
    }
    if (self->context_ && !mtmd_support_vision(self->context_)) throw std::runtime_error("it has no vision encoder");
    return self->context_ ? self : nullptr;
}

Projector::~Projector() {
    if (context_ && process_ == current_process() && !model_->is_on_stuck_device()) mtmd_free(context_);
}

Tiles Projector::cut(uint32_t columns, uint32_t rows, const unsigned char* pixels) const {
    const AssertionsThrow guard;
    const mtmd::bitmap_ptr bitmap(mtmd_bitmap_init(columns, rows, pixels));
    const mtmd_input_part part{nullptr, bitmap.get()}, *parts = &part;
    Tiles tiles{{}, {mtmd_input_chunks_init(), mtmd_input_chunks_free}};
    if (mtmd_tokenize_from_parts(context_, tiles.chunks.get(), &parts, 1, false) != 0) return {};
    for (size_t index = 0; index < mtmd_input_chunks_size(tiles.chunks.get()); ++index) {
        tiles.pieces.push_back(describe(context_, mtmd_input_chunks_get(tiles.chunks.get(), index)));
    }
    return tiles;
}

// ggml asks ahead of each node whether to pause after it, computes up to the pause, and asks whether to go on.
// It pauses after each layer's attention, for a cancel, and after what may be the result, which mtmd then checks.
bool Projector::watch(ggml_tensor* node, bool is_ahead, void* pointer) {
    Projector& self = *static_cast<Projector*>(pointer);
    if (!is_ahead) {
        self.checking_.emplace();
        return !*self.abort_;
    }
    check_types(*node);
    self.checking_.reset();
    return node->op == GGML_OP_FLASH_ATTN_EXT || node->op == GGML_OP_SOFT_MAX || node->ne[0] == self.width;
}

bool Projector::encode(const Tiles& tiles, size_t piece, float* rows, const std::atomic<bool>& abort) {
    abort_ = &abort;
    checking_.emplace();
    const std::shared_ptr<void> finally(nullptr, [this](void*) { checking_.reset(); });
    try {
        const ExhaustionThrows guard;
        if (abort || mtmd_encode_chunk(context_, mtmd_input_chunks_get(tiles.chunks.get(), piece)) != 0 || abort) return false;
    } catch (const DeviceExhausted&) {
        throw std::runtime_error("a GPU ran out of memory");
    }
    std::copy_n(mtmd_get_output_embd(context_), size_t(tiles.pieces[piece].cells) * width, rows);
    return true;
}

#endif

}  // namespace addon

#include "model.hpp"

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <stdexcept>
#include <vector>

#include "devices/device.hpp"
#include "devices/uploads.hpp"
#include "runtime/log.hpp"
#include "runtime/pages.hpp"
#include "sampling/token_tree.hpp"

#ifndef _WIN32
#include <pthread.h>
#endif

// llama.cpp exports these, but does not install the header that declares them.
enum llm_arch : int;
std::vector<llm_arch> llama_arch_all();
const char* llama_arch_name(llm_arch architecture);

namespace addon {

int current_process() {
    static std::atomic<int> forks{0};
#ifndef _WIN32
    [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, [] { ++forks; });
#endif
    return forks;
}

Model::Model(llama_model* loaded)
    : model(loaded), vocab(llama_model_get_vocab(loaded)), vocabulary_size(llama_vocab_n_tokens(vocab)) {}

// A forked child frees nothing: the device memory and sockets behind a handle are its parent's.
Model::~Model() {
    if (process_ == current_process()) llama_model_free(model);
}

std::shared_ptr<Model> Model::load(const std::string& path, const llama_model_params& params, kernels::Choice kernels) {
    AssertionsThrow guard;
    const kernels::Scope scope(kernels);
    llama_model* loaded = llama_model_load_from_file(path.c_str(), params);
    if (!loaded) return nullptr;
    auto model = std::make_shared<Model>(loaded);
    model->kernels = kernels.set;
    for (const auto* device = params.devices; device && *device; ++device) model->devices_.push_back(*device);
    std::for_each(model->devices_.begin(), model->devices_.end(), upload_experts_only_for_long_batches);
    return model;
}

std::shared_ptr<Model> Model::of_bytes(const std::string& architecture) {
    std::vector<std::string> spellings;
    for (int byte = 0; byte < 256; ++byte) {
        char escaped[8];
        std::snprintf(escaped, sizeof escaped, "\\x%02x", byte);
        spellings.emplace_back(escaped);
    }
    spellings.emplace_back("<end>");
    std::vector<const char*> tokens;
    for (const std::string& spelling : spellings) tokens.push_back(spelling.c_str());
    std::vector<int32_t> types(tokens.size(), LLAMA_TOKEN_TYPE_NORMAL);
    types.back() = LLAMA_TOKEN_TYPE_CONTROL;

    std::unique_ptr<gguf_context, decltype(&gguf_free)> file(gguf_init_empty(), gguf_free);
    gguf_set_val_str(file.get(), "general.architecture", architecture.c_str());
    gguf_set_val_str(file.get(), "tokenizer.ggml.model", "rwkv");
    gguf_set_arr_str(file.get(), "tokenizer.ggml.tokens", tokens.data(), tokens.size());
    gguf_set_arr_data(file.get(), "tokenizer.ggml.token_type", GGUF_TYPE_INT32, types.data(), types.size());
    gguf_set_val_u32(file.get(), "tokenizer.ggml.eos_token_id", 256);

    llama_model_params params = llama_model_default_params();
    ggml_backend_dev_t no_devices = nullptr;
    params.devices = &no_devices;
    params.vocab_only = true;
    AssertionsThrow guard;
    llama_model* model = llama_model_init_from_user(file.get(), [](ggml_tensor*, void*) {}, nullptr, params);
    return model ? std::make_shared<Model>(model) : nullptr;
}

bool Model::has_grids() const {
    const llama_rope_type type = llama_model_rope_type(model);
    return type == LLAMA_ROPE_TYPE_MROPE || type == LLAMA_ROPE_TYPE_IMROPE;
}

std::string Model::piece(llama_token token, bool special) const {
    std::string text(15, '\0');
    int length = llama_token_to_piece(vocab, token, text.data(), int(text.size()), 0, special);
    if (length < 0) {
        text.resize(-length);
        length = llama_token_to_piece(vocab, token, text.data(), int(text.size()), 0, special);
    }
    text.resize(length);
    return text;
}

std::string Model::text(const std::vector<llama_token>& tokens, bool special) const {
    if (llama_vocab_type(vocab) == LLAMA_VOCAB_TYPE_WPM) return tidied_text(tokens, special);
    std::string joined;
    size_t silent = 0;
    for (const llama_token token : tokens) {
        joined += piece(token, special);
        silent += joined.empty();
    }
    if (joined.empty() || joined[0] != ' ') return joined;
    // llama.cpp does not say whether its tokenizer added this space, so ask with a piece that it would not tidy.
    for (llama_token token = 0; token < vocabulary_size; ++token) {
        const std::string spaced = piece(token, false);
        if (spaced.empty() || spaced[0] != ' ' || spaced.find_first_of("?!.,'") != std::string::npos) continue;
        std::vector<llama_token> probe(tokens.begin(), tokens.begin() + silent);
        probe.push_back(token);
        return tidied_text(probe, special) == spaced ? joined : joined.substr(1);
    }
    return joined;
}

std::string Model::tidied_text(const std::vector<llama_token>& tokens, bool special) const {
    std::string text;
    int length = -int(std::min<size_t>(8 * tokens.size() + 8, INT32_MAX));
    while (length < 0) {
        text.resize(-length);
        length = llama_detokenize(vocab, tokens.data(), int(tokens.size()), text.data(), -length, false, special);
    }
    text.resize(length);
    return text;
}

const TokenTree& Model::token_tree() {
    std::call_once(tree_built_, [this] { tree_ = std::make_unique<TokenTree>(*this); });
    return *tree_;
}

void Model::check_workers() const {
    for (const auto& worker : workers) worker->check();
}

bool Model::is_on_stuck_device() const { return std::any_of(devices_.begin(), devices_.end(), is_stuck); }

llama_context* Model::new_context(const llama_context_params& params, const kernels::Shortlist* shortlist) const {
    AssertionsThrow guard;
    const kernels::Scope scope({kernels, kernels::Choice::kNotLoading, shortlist});
    const LazyPages pages;
    return llama_init_from_model(model, params);
}

void Model::free_context(llama_context* context) const {
    if (context && !is_on_stuck_device()) llama_free(context);
}

std::vector<std::string> architectures() {
    std::vector<std::string> names;
    for (const llm_arch architecture : llama_arch_all()) names.emplace_back(llama_arch_name(architecture));
    names.erase(std::remove(names.begin(), names.end(), "(unknown)"), names.end());
    return names;
}

void keep_workers(Model& model, std::vector<std::shared_ptr<Remote>> workers) { model.workers = std::move(workers); }

std::shared_ptr<Adapter> Adapter::load(std::shared_ptr<Model> model, const std::string& path) {
    auto loaded = std::make_shared<Adapter>();
    loaded->model = model;
    std::unique_lock lock(model->adapter_list);
    AssertionsThrow guard;
    const kernels::Scope scope({model->kernels});  // so that llama.cpp keeps the adapter out of packed memory
    loaded->adapter = llama_adapter_lora_init(model->model, path.c_str());
    model->check_workers();
    return loaded->adapter ? loaded : nullptr;
}

Adapter::~Adapter() {
    if (!adapter || process_ != current_process()) return;
    std::unique_lock lock(model->adapter_list);
    llama_adapter_lora_free(adapter);
}

namespace {

thread_local Quantizing* quantizing = nullptr;
ggml_log_callback pass_on = nullptr;

// Quantizing has no callback, but it logs "[  1/272] name" before each tensor, when none of its threads is running.
void watch_log(ggml_log_level level, const char* text, void* data) {
    pass_on(level, text, data);
    if (quantizing && text[0] == '[' && !quantizing->proceed(quantizing->data)) throw std::runtime_error("stopped");
}

}  // namespace

bool Quantizing::run(const std::string& source, const std::string& target, llama_model_quantize_params params) {
    static std::once_flag watching;
    std::call_once(watching, [] {
        void* log_data;
        llama_log_get(&pass_on, &log_data);
        llama_log_set(watch_log, log_data);
    });
    quantizing = this;
    errno = 0;
    const bool done = llama_model_quantize(source.c_str(), target.c_str(), &params) == 0;
    error_number = errno;
    quantizing = nullptr;
    return done;
}

}  // namespace addon

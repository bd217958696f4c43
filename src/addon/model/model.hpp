// Owners of llama.cpp's models and adapters. Whatever uses one shares it, so any order of release is safe.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <shared_mutex>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/kernels.hpp"
#include "llama.h"
#include "devices/remote.hpp"

namespace addon {

class TokenTree;

// Tells a forked child from the process that created an object.
int current_process();

struct Model {
    explicit Model(llama_model* loaded);
    ~Model();

    // Each returns null when llama.cpp refuses, which logs the reason.
    static std::shared_ptr<Model> load(const std::string& path, const llama_model_params& params, kernels::Choice kernels);
    // A vocabulary alone: token N is the byte N, and token 256 ends the text.
    static std::shared_ptr<Model> of_bytes(const std::string& architecture);

    std::string piece(llama_token token, bool special) const;
    // The text that gives these tokens. WordPiece has lost its spaces, so there llama.cpp guesses at them.
    std::string text(const std::vector<llama_token>& tokens, bool special) const;
    const TokenTree& token_tree();
    // Throws WorkerLost if an RPC worker has failed. Call it before trusting anything read from a device.
    void check_workers() const;
    bool is_on_stuck_device() const;
    // Whether it has M-RoPE, which gives the cells of a picture rows and columns.
    bool has_grids() const;
    bool is_on_the_cpu() const { return devices_.empty(); }
    // The first of its devices, if all are GPUs of this machine; else null.
    ggml_backend_dev_t local_gpu() const { return devices_.empty() || !workers.empty() ? nullptr : devices_[0]; }
    // Null when llama.cpp refuses. The `shortlist` must outlive it.
    llama_context* new_context(const llama_context_params& params, const kernels::Shortlist* shortlist) const;
    // Leaks it if a device is stuck.
    void free_context(llama_context* context) const;

    llama_model* const model;
    const llama_vocab* const vocab;
    const int vocabulary_size;
    // llama.cpp lists a model's adapters without a lock, and reads that list when it plans a graph.
    std::shared_mutex adapter_list;
    std::vector<std::shared_ptr<Remote>> workers;
    const kernels::InstructionSet* kernels = nullptr;

private:
    // llama.cpp's own, which for many vocabularies removes the space before punctuation.
    std::string tidied_text(const std::vector<llama_token>& tokens, bool special) const;

    const int process_ = current_process();
    std::vector<ggml_backend_dev_t> devices_;
    std::once_flag tree_built_;
    std::unique_ptr<TokenTree> tree_;
};

struct Adapter {
    ~Adapter();
    static std::shared_ptr<Adapter> load(std::shared_ptr<Model> model, const std::string& path);

    std::shared_ptr<Model> model;
    llama_adapter_lora* adapter = nullptr;
    std::atomic<bool> disposed{false};  // contexts let go of it before their next batch

private:
    const int process_ = current_process();
};

std::vector<std::string> architectures();

// `text` is valid UTF-8 of less than 1 GiB.
std::vector<llama_token> tokenize(const llama_vocab* vocab, std::string_view text, bool special);

// The workers stay connected until the model is freed.
void keep_workers(Model& model, std::vector<std::shared_ptr<Remote>> workers);

struct Quantizing {
    // False if it failed, which logs the reason, or was stopped.
    bool run(const std::string& source, const std::string& target, llama_model_quantize_params params);

    bool (*proceed)(void* data) = nullptr;  // asked before each tensor
    void* data = nullptr;
    int error_number = 0;  // the last errno, since llama.cpp does not say why a write failed
};

}  // namespace addon

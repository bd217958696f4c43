// The baseline: llama.cpp's C API and its own kernels, in a plain loop that neither samples nor makes text. See protocol.py.

#include <chrono>
#include <iomanip>
#include <iostream>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

#include "llama.h"

namespace {

using Clock = std::chrono::steady_clock;
using Prompts = std::vector<std::vector<llama_token>>;

// Finds values by key at any depth, which is all the JSON that the driver's messages need.
struct Message {
    std::string line;

    bool has(const std::string& key) const { return line.find('"' + key + "\":") != std::string::npos; }

    std::istringstream at(const std::string& key) const {
        if (!has(key)) throw std::runtime_error("the message has no " + key);
        return std::istringstream(line.substr(line.find('"' + key + "\":") + key.size() + 3));
    }

    double number(const std::string& key) const {
        double value = 0;
        at(key) >> value;
        return value;
    }

    std::string text(const std::string& key) const {
        std::string value;
        at(key) >> std::quoted(value);
        return value;
    }

    Prompts prompts() const {
        std::istringstream in = at("prompts");
        Prompts lists;
        char mark;
        for (in >> mark; mark != ']'; in >> mark) {
            lists.emplace_back();
            llama_token token;
            for (in >> mark; mark != ']' && in >> token; in >> mark) lists.back().push_back(token);
        }
        return lists;
    }
};

ggml_type cache_type(const std::string& name) {
    for (int type = 0; type < GGML_TYPE_COUNT; ++type) {
        const char* known = ggml_type_name(ggml_type(type));
        if (known && name == known) return ggml_type(type);
    }
    throw std::runtime_error("unknown cache type " + name);
}

class Loop {
public:
    // The settings are those that llama.cpp logged for the Engine that this loop is compared with.
    void load(const Message& setup) {
        llama_model_params model_params = llama_model_default_params();
        model_params.n_gpu_layers = 0;
        model_params.load_mode = llama_load_mode_from_str(setup.text("load_mode").c_str());
        model_ = llama_model_load_from_file(setup.text("model").c_str(), model_params);
        if (!model_) throw std::runtime_error("cannot load the model");

        llama_context_params params = llama_context_default_params();
        params.n_threads = params.n_threads_batch = int(setup.number("threads"));
        params.n_ctx = uint32_t(setup.number("n_ctx"));
        params.n_seq_max = uint32_t(setup.number("n_seq_max"));
        params.n_batch = uint32_t(setup.number("n_batch"));
        params.n_ubatch = uint32_t(setup.number("n_ubatch"));
        params.n_outputs_max = uint32_t(setup.number("n_outputs_max"));
        params.kv_unified = setup.text("kv_unified") == "true";
        params.type_k = params.type_v = cache_type(setup.text("cache_type"));
        if (setup.text("flash_attn") == "enabled") params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_ENABLED;
        if (setup.text("flash_attn") == "disabled") params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
        params.swa_full = false;
        params.no_perf = true;
        context_ = llama_init_from_model(model_, params);
        if (!context_) throw std::runtime_error("cannot create the context");
        batch_ = llama_batch_ext_init(context_);
    }

    void generate(const Message& job) {
        const Prompts prompts = job.prompts();
        const size_t tokens = size_t(job.number("tokens"));
        const size_t depth = job.has("depth") ? size_t(job.number("depth")) : 0;
        hold({prompts[0].begin(), prompts[0].begin() + depth});
        const auto start = Clock::now();
        for (size_t sequence = 0; sequence < prompts.size(); ++sequence) read(sequence, prompts[sequence], depth);
        process();
        for (size_t step = 1; step < tokens; ++step) {  // the prompt's logits give the first token
            for (size_t sequence = 0; sequence < prompts.size(); ++sequence) {
                const auto& prompt = prompts[sequence];
                add(sequence, prompt.size() + step - 1, scattered(prompt[0], step), true);
            }
            process();
        }
        const double seconds = std::chrono::duration<double>(Clock::now() - start).count();
        std::cout << "= {\"seconds\": " << seconds << ", \"tokens\": " << tokens * prompts.size() << "}" << std::endl;
    }

private:
    // Another token at each step, as in an answer, so that a mixture reads other experts.
    llama_token scattered(llama_token first, size_t step) const {
        return llama_token((first + 7919 * step) % llama_vocab_n_tokens(llama_model_get_vocab(model_)));
    }

    // Leaves just these tokens in sequence 0.
    void hold(const std::vector<llama_token>& tokens) {
        constexpr auto kPartial = LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY;
        if (tokens.empty() || tokens != held_) {
            llama_memory_clear(llama_get_memory(context_), false);
            read(0, held_ = tokens, 0);
            if (queued_) process();
            const bool has_state = !tokens.empty() && (llama_model_is_hybrid(model_) || llama_model_n_swa(model_));
            state_.resize(has_state ? llama_state_seq_get_size_ext(context_, 0, kPartial) : 0);
            if (has_state) llama_state_seq_get_data_ext(context_, state_.data(), state_.size(), 0, kPartial);
        } else if (!state_.empty()) {
            llama_state_seq_set_data_ext(context_, state_.data(), state_.size(), 0, kPartial);
        }
        llama_memory_seq_rm(llama_get_memory(context_), 0, llama_pos(tokens.size()), -1);
    }

    void read(size_t sequence, const std::vector<llama_token>& prompt, size_t from) {
        for (size_t position = from; position < prompt.size(); ++position) {
            if (queued_ == llama_n_batch(context_)) process();
            add(sequence, position, prompt[position], position + 1 == prompt.size());
        }
    }

    void add(size_t sequence, size_t position, llama_token token, bool output) {
        const int index = llama_batch_ext_add_token(batch_, llama_seq_id(sequence), token);
        if (index < 0) throw std::runtime_error("the batch refused a token");
        const llama_pos at = llama_pos(position), positions[4] = {at, at, at, 0};
        llama_batch_ext_set_pos(batch_, index, positions);
        llama_batch_ext_set_output_logits(batch_, index, output);
        ++queued_;
    }

    void process() {
        if (llama_process(context_, LLAMA_PROCESS_TYPE_DECODE, batch_) != 0) throw std::runtime_error("the batch failed");
        llama_synchronize(context_);
        llama_batch_ext_clear(batch_);
        queued_ = 0;
    }

    llama_model* model_ = nullptr;
    llama_context* context_ = nullptr;
    llama_batch_ext* batch_ = nullptr;
    size_t queued_ = 0;
    std::vector<llama_token> held_;
    std::vector<uint8_t> state_;  // after those, of a model that cannot be rewound
};

}  // namespace

int main(int, char** arguments) {
    if (ggml_backend_reg_count() == 0) ggml_backend_load_all_from_path(arguments[1]);
    llama_backend_init();

    Message message;
    Loop loop;
    std::getline(std::cin, message.line);
    loop.load(message);
    std::cout << "= {\"version\": \"ggml " << ggml_version() << "\"}" << std::endl;

    while (std::getline(std::cin, message.line)) {
        if (message.text("do") != "generate") throw std::runtime_error("unknown job " + message.text("do"));
        loop.generate(message);
    }
}

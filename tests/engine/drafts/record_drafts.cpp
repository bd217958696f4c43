// Prints what llama.cpp's own driver drafts along a text, a line for each step. record_drafts.py runs it.
// Arguments: the model, its head's file, the prompt's length, and the text's tokens.
#include <cstdio>

#include "speculative.h"

int main(int count, char** words) {
    common_params params;
    params.speculative.types = {COMMON_SPECULATIVE_TYPE_DRAFT_MTP};
    auto& drafting = params.speculative.draft;
    drafting.n_max = 3, drafting.p_min = 0, drafting.backend_sampling = false;
    llama_model_params loading = llama_model_default_params();
    loading.load_mtp = true;
    llama_context_params settings = llama_context_default_params();
    settings.n_threads = settings.n_threads_batch = 1;
    settings.type_k = settings.type_v = GGML_TYPE_F32;
    drafting.ctx_tgt = llama_init_from_model(llama_model_load_from_file(words[1], loading), settings);
    settings.ctx_type = LLAMA_CONTEXT_TYPE_MTP, settings.ctx_other = drafting.ctx_tgt;
    drafting.ctx_dft = llama_init_from_model(llama_model_load_from_file(words[2], loading), settings);
    common_speculative* driver = common_speculative_init(params.speculative, 1);

    llama_tokens text;
    for (int at = 4; at < count; ++at) text.push_back(std::stoi(words[at]));
    for (int start = 0, end = std::stoi(words[3]); end < int(text.size()); start = end, end += 1 + end % 3) {
        common_batch batch(drafting.ctx_tgt);
        for (int at = start; at < end; ++at) batch.add(text[at], at, 0, true);
        if (llama_process(drafting.ctx_tgt, LLAMA_PROCESS_TYPE_DECODE, batch.get())) return 1;
        if (!common_speculative_process(driver, batch)) return 1;
        llama_tokens read(text.begin(), text.begin() + end), draft;
        auto& asked = common_speculative_get_draft_params(driver, 0);
        asked.drafting = true, asked.pos0 = end, asked.id_last = text[end], asked.prompt = &read, asked.result = &draft;
        common_speculative_draft(driver);
        llama_memory_seq_rm(llama_get_memory(drafting.ctx_dft), 0, end, -1);
        std::printf("%d", end);
        for (const llama_token token : draft) std::printf(" %d", token);
        std::printf("\n");
    }
}

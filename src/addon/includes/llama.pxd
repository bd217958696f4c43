# The parts of llama.h that are called from Cython. `except +` marks the calls that can throw.
from libc.stdint cimport int32_t, int64_t, uint32_t, uint64_t
from libcpp cimport bool as cbool

from ggml cimport ggml_backend_buffer_type, ggml_backend_dev_t, ggml_numa_strategy, ggml_type
from native_errors cimport raise_in_python


cdef extern from "llama.h" nogil:
    ctypedef int32_t llama_token
    ctypedef int32_t llama_pos
    ctypedef int32_t llama_seq_id

    struct llama_vocab
    struct llama_model
    struct llama_context
    struct llama_memory_i

    enum:
        LLAMA_STATE_SEQ_VERSION
        LLAMA_DRY_MAX_SEQ_BREAKERS
        LLAMA_VOCAB_TYPE_NONE
        LLAMA_TOKEN_ATTR_UNKNOWN
        LLAMA_TOKEN_ATTR_CONTROL

    enum llama_ftype:
        LLAMA_FTYPE_GUESSED

    enum llama_load_mode:
        LLAMA_LOAD_MODE_NONE
        LLAMA_LOAD_MODE_MMAP
        LLAMA_LOAD_MODE_MLOCK
        LLAMA_LOAD_MODE_MMAP_MLOCK
        LLAMA_LOAD_MODE_DIRECT_IO

    enum llama_lazy_mode:
        LLAMA_LAZY_MODE_OFF
        LLAMA_LAZY_MODE_AUTO
        LLAMA_LAZY_MODE_ON

    enum pooling_type "llama_pooling_type":
        LLAMA_POOLING_TYPE_NONE
        LLAMA_POOLING_TYPE_LAST
        LLAMA_POOLING_TYPE_RANK

    enum llama_flash_attn_type:
        LLAMA_FLASH_ATTN_TYPE_AUTO
        LLAMA_FLASH_ATTN_TYPE_DISABLED
        LLAMA_FLASH_ATTN_TYPE_ENABLED

    enum llama_model_kv_override_type:
        LLAMA_KV_OVERRIDE_TYPE_INT
        LLAMA_KV_OVERRIDE_TYPE_FLOAT
        LLAMA_KV_OVERRIDE_TYPE_BOOL
        LLAMA_KV_OVERRIDE_TYPE_STR

    enum llama_model_meta_key:
        LLAMA_MODEL_META_KEY_SAMPLING_TOP_K
        LLAMA_MODEL_META_KEY_SAMPLING_TOP_P
        LLAMA_MODEL_META_KEY_SAMPLING_MIN_P
        LLAMA_MODEL_META_KEY_SAMPLING_XTC_PROBABILITY
        LLAMA_MODEL_META_KEY_SAMPLING_XTC_THRESHOLD
        LLAMA_MODEL_META_KEY_SAMPLING_TEMP
        LLAMA_MODEL_META_KEY_SAMPLING_PENALTY_LAST_N
        LLAMA_MODEL_META_KEY_SAMPLING_PENALTY_REPEAT

    struct llama_model_kv_override:
        llama_model_kv_override_type tag
        char key[128]
        int64_t val_i64
        double val_f64
        cbool val_bool
        char val_str[128]

    ctypedef cbool (*llama_progress_callback)(float progress, void* data) noexcept

    struct llama_model_tensor_buft_override:
        const char* pattern
        ggml_backend_buffer_type* buft

    struct llama_model_params:
        ggml_backend_dev_t* devices
        const llama_model_tensor_buft_override* tensor_buft_overrides
        const float* tensor_split
        int32_t n_gpu_layers
        llama_load_mode load_mode
        llama_lazy_mode lazy_mode
        llama_progress_callback progress_callback
        void* progress_callback_user_data
        const llama_model_kv_override* kv_overrides
        cbool vocab_only
        cbool check_tensors
        cbool no_host
        cbool no_alloc
        cbool load_mtp

    struct llama_context_params:
        uint32_t n_ctx
        uint32_t n_batch
        uint32_t n_ubatch
        uint32_t n_seq_max
        uint32_t n_rs_seq
        uint32_t n_outputs_max
        int32_t n_threads
        int32_t n_threads_batch
        pooling_type pooling_type
        llama_flash_attn_type flash_attn_type
        ggml_type type_k
        ggml_type type_v
        cbool embeddings
        cbool no_perf
        cbool swa_full
        cbool kv_unified

    struct llama_model_tensor_override:
        const char* pattern
        ggml_type type

    ctypedef struct llama_model_quantize_params:
        int32_t nthread
        llama_ftype ftype
        const llama_model_tensor_override* tt_overrides

    const char* llama_version()
    void llama_backend_init() except +raise_in_python
    void llama_numa_init(ggml_numa_strategy numa)
    const char* llama_print_system_info() except +raise_in_python
    cbool llama_supports_mmap()
    cbool llama_supports_mlock()
    cbool llama_supports_gpu_offload()
    size_t llama_max_devices()
    size_t llama_max_parallel_sequences()

    llama_model_params llama_model_default_params()
    llama_context_params llama_context_default_params()
    llama_model_quantize_params llama_model_quantize_default_params()

    int32_t llama_model_n_ctx_train(const llama_model* model)
    int32_t llama_model_n_embd_inp(const llama_model* model)
    int32_t llama_model_n_embd_out(const llama_model* model)
    uint32_t llama_model_n_cls_out(const llama_model* model)
    const char* llama_model_cls_label(const llama_model* model, uint32_t index)
    uint64_t llama_model_size(const llama_model* model)
    uint64_t llama_model_n_params(const llama_model* model)
    int32_t llama_model_desc(const llama_model* model, char* text, size_t size)
    llama_ftype llama_model_ftype(const llama_model* model)
    const char* llama_ftype_name(llama_ftype ftype)
    int32_t llama_model_meta_count(const llama_model* model)
    int32_t llama_model_meta_key_by_index(const llama_model* model, int32_t index, char* text, size_t size)
    int32_t llama_model_meta_val_str_by_index(const llama_model* model, int32_t i, char* text, size_t size)
    const char* llama_model_meta_key_str(llama_model_meta_key key)
    cbool llama_model_has_encoder(const llama_model* model)
    cbool llama_model_has_decoder(const llama_model* model)
    cbool llama_model_is_recurrent(const llama_model* model)
    cbool llama_model_is_hybrid(const llama_model* model)
    llama_token llama_model_decoder_start_token(const llama_model* model)

    int llama_vocab_type(const llama_vocab* vocab)
    const char* llama_vocab_get_text(const llama_vocab* vocab, llama_token token) except +raise_in_python
    int llama_vocab_get_attr(const llama_vocab* vocab, llama_token token) except +raise_in_python
    cbool llama_vocab_is_eog(const llama_vocab* vocab, llama_token token)
    llama_token llama_vocab_bos(const llama_vocab* vocab)
    llama_token llama_vocab_eos(const llama_vocab* vocab)
    llama_token llama_vocab_eot(const llama_vocab* vocab)
    llama_token llama_vocab_sep(const llama_vocab* vocab)
    const llama_token* llama_vocab_get_suppress_tokens(const llama_vocab* vocab, int32_t* count)
    int32_t llama_model_n_swa(const llama_model* model)
    llama_token llama_vocab_nl(const llama_vocab* vocab)
    llama_token llama_vocab_fim_pre(const llama_vocab* vocab)
    llama_token llama_vocab_fim_mid(const llama_vocab* vocab)
    llama_token llama_vocab_fim_suf(const llama_vocab* vocab)
    cbool llama_vocab_get_add_bos(const llama_vocab* vocab)
    cbool llama_vocab_get_add_eos(const llama_vocab* vocab)
    cbool llama_vocab_get_add_sep(const llama_vocab* vocab)

    uint32_t llama_n_ctx(const llama_context* context)
    uint32_t llama_n_ctx_seq(const llama_context* context)
    uint32_t llama_n_batch(const llama_context* context)
    uint32_t llama_n_rs_seq(const llama_context* context)
    uint32_t llama_n_ubatch(const llama_context* context)
    llama_memory_i* llama_get_memory(const llama_context* context)
    int llama_pooling_type(const llama_context* context)
    cbool llama_get_causal_attn(const llama_context* context)
    float* llama_get_logits_ith(llama_context* context, int32_t index) except +raise_in_python
    float* llama_get_embeddings_ith(llama_context* context, int32_t index) except +raise_in_python
    float* llama_get_embeddings_seq(llama_context* context, llama_seq_id sequence) except +raise_in_python
    size_t llama_state_get_size(llama_context* context) except +raise_in_python
    void llama_perf_context_print(const llama_context* context)
    void llama_perf_context_reset(llama_context* context)

    struct llama_adapter_lora
    uint64_t llama_adapter_get_alora_n_invocation_tokens(const llama_adapter_lora* adapter)

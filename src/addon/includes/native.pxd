# The C++ of this folder, as Cython sees it. The headers hold the contracts.
from cpython.ref cimport PyObject
from libc.stdint cimport int32_t, uint8_t, uint32_t, uint64_t
from libcpp cimport bool as cbool
from libcpp.atomic cimport atomic
from libcpp.memory cimport shared_ptr, unique_ptr
from libcpp.pair cimport pair
from libcpp.string cimport string
from libcpp.string_view cimport string_view
from libcpp.vector cimport vector

cimport kernels
cimport llama
from native_errors cimport raise_in_python


cdef extern from "runtime/process.hpp" namespace "addon" nogil:
    cbool on_worker_thread
    PyObject* grammar_error
    PyObject* backend_error
    vector[string] linked_libraries()


cdef extern from "runtime/pages.hpp" namespace "addon" nogil:
    const cbool kLazyPages "addon::LazyPages::kAvailable"


cdef extern from "runtime/log.hpp" namespace "addon" nogil:
    void install_log_hooks()
    void set_log_level(int level)
    cbool log_is_pending()
    vector[pair[int, string]] take_log()
    void start_transcript(cbool privately)
    vector[pair[int, string]] take_transcript()


cdef extern from "model/model.hpp" namespace "addon" nogil:
    int current_process()
    vector[string] architectures() except +raise_in_python
    vector[int32_t] tokenize(const llama.llama_vocab*, string_view, cbool special) except +raise_in_python

    cppclass Quantizing:
        cbool run(string source, string target, llama.llama_model_quantize_params) except +raise_in_python
        cbool (*proceed)(void* data) noexcept nogil
        void* data
        int error_number

    cppclass Model:
        @staticmethod
        shared_ptr[Model] load(string path, llama.llama_model_params, kernels.Choice) except +raise_in_python

        @staticmethod
        shared_ptr[Model] of_bytes(string architecture) except +raise_in_python
        string piece(int32_t token, cbool special) except +raise_in_python
        string text(vector[int32_t] tokens, cbool special) except +raise_in_python
        cbool is_on_stuck_device()
        cbool has_grids()
        llama.llama_model* model
        const llama.llama_vocab* vocab
        int vocabulary_size

    cppclass Adapter:
        @staticmethod
        shared_ptr[Adapter] load(shared_ptr[Model] model, string path) except +raise_in_python
        llama.llama_adapter_lora* adapter
        atomic[cbool] disposed


cdef extern from "model/header.hpp" namespace "addon" nogil:
    cppclass Header:
        size_t size
        size_t data_size
        int part
        int parts

        @staticmethod
        Header of_file(string path) except +raise_in_python

        @staticmethod
        Header of_bytes(const void* data, size_t size) except +raise_in_python


cdef extern from "sampling/grammar.hpp" namespace "addon" nogil:
    cppclass GrammarSource:
        string text
        string root
        cbool names_tokens
        cbool negates_non_ascii
        vector[int32_t] named

    cppclass Grammar:
        int32_t detour
        Grammar(Grammar& other)

        @staticmethod
        shared_ptr[Grammar] start(shared_ptr[Model] model, GrammarSource& source) except +raise_in_python
        cbool allows(int32_t token) except +raise_in_python
        void accept(int32_t token) except +raise_in_python
        cbool accept_bytes(string text) except +raise_in_python
        cbool can_spell(string text) except +raise_in_python


cdef extern from "sampling/logits.hpp" namespace "addon" nogil:
    cppclass Candidates:
        vector[int32_t] ids
        vector[float] logits

    float highest(const float* row, size_t size)
    double log_total(const float* row, size_t size) except +raise_in_python


cdef extern from "sampling/sampler.hpp" namespace "addon" nogil:
    cppclass DryConfig:
        float strength
        float base
        int allowed_length
        int window
        vector[string] breakers

    cppclass SamplerConfig:
        float temperature
        int top_k
        float top_p
        float min_p
        float xtc_probability
        float xtc_threshold
        vector[int32_t] bias_tokens
        vector[float] bias_values
        vector[int32_t] penalty_tokens
        int penalty_window
        float repeat_penalty
        float frequency_penalty
        float presence_penalty
        DryConfig dry

    cppclass Constraint:
        shared_ptr[Grammar] grammar
        const uint32_t* bitmask

    cppclass Distribution:
        vector[int32_t] tokens
        vector[float] probabilities
        vector[float] logits
        float temperature
        double total_weight

    cppclass Logprobs:
        float logprob
        Candidates top

    cppclass Sampler:
        vector[int32_t] forbidden
        float answer_presence_penalty, answer_frequency_penalty
        int top_logprobs
        vector[Logprobs] logprobs
        Sampler(shared_ptr[Model] model) except +raise_in_python
        void configure(SamplerConfig& config) except +raise_in_python
        void seed(uint64_t seed)
        int32_t sample(const float* logits, Constraint&, Distribution*, cbool sorted) except +raise_in_python
        pair[int32_t, float] propose(const float* logits, size_t, cbool at_random) except +raise_in_python
        void forget_proposals()
        void remember(int32_t token) except +raise_in_python
        void undo(Constraint& constraint) except +raise_in_python
        unique_ptr[Sampler] fork() except +raise_in_python
        Candidates best(const float* logits, Constraint&, size_t count) except +raise_in_python
        void record_logprobs(const float* logits, int32_t token) except +raise_in_python


cdef extern from "context/context.hpp" namespace "addon" nogil:
    const int kPositionLimit

    cppclass Entry "addon::Batch::Entry":
        int32_t token
        int32_t position
        int32_t sequence
        cbool output
        int row
        int column

    cppclass Batch:
        vector[Entry] entries
        vector[float] embeddings
        size_t room
        cbool is_whole
        cbool may_skip

    cppclass Cell "addon::Ledger::Cell":
        int32_t position
        int32_t token

    cppclass Ledger:
        vector[Cell] cells
        cbool counted
        cbool is_reproduced_by(vector[int32_t]& tokens)
        int32_t collision(int32_t start, int32_t end, int32_t delta)
        void assume(vector[int32_t]& tokens) except +raise_in_python

    cppclass Checkpoint:
        string state
        int32_t first
        int32_t last

    cppclass Head:
        shared_ptr[Model] model
        kernels.Shortlist shortlist
        vector[const float*] draft(vector[pair[int32_t, int32_t]]& tokens) except +raise_in_python

    cppclass Context:
        @staticmethod
        unique_ptr[Context] create(
            shared_ptr[Model] model, llama.llama_context_params, atomic[cbool]* abort) except +raise_in_python
        void undo(uint64_t version) except +raise_in_python
        cbool has_output(size_t index)
        int32_t first_position(int32_t sequence)
        int32_t last_position(int32_t sequence)
        cbool remove(int32_t sequence, int32_t start, int32_t end) except +raise_in_python
        cbool can_shift()
        void shift(int32_t sequence, int32_t start, int32_t end, int32_t delta) except +raise_in_python
        string save(int32_t sequence) except +raise_in_python
        string restore(int32_t sequence, string_view state, cbool suspect) except +raise_in_python
        Checkpoint checkpoint(int32_t sequence, cbool whole) except +raise_in_python
        cbool rewind(int32_t sequence, Checkpoint& checkpoint, int32_t last) except +raise_in_python
        cbool copy(int32_t source, int32_t target) except +raise_in_python
        size_t state_size(int32_t sequence, cbool partial) except +raise_in_python
        void read_state(int32_t sequence, cbool partial, uint8_t* data, size_t size) except +raise_in_python
        cbool write_state(int32_t sequence, cbool partial, const uint8_t*, size_t) except +raise_in_python
        void share(int32_t source, int32_t target, int32_t start, int32_t end) except +raise_in_python
        cbool trim(int32_t sequence, int32_t start) except +raise_in_python
        void wipe() except +raise_in_python
        cbool add_head(shared_ptr[Model] weights) except +raise_in_python
        void set_embeddings(cbool enabled)
        void set_adapters(vector[shared_ptr[Adapter]] adapters, vector[float] scales) except +raise_in_python
        void drop_disposed_adapters() except +raise_in_python
        cbool has_adapters()
        shared_ptr[Model] model
        llama.llama_context* context
        unique_ptr[Head] head
        kernels.Shortlist shortlist
        vector[Ledger] ledgers
        vector[cbool] outputs
        vector[int] last_rows
        cbool embeddings
        int threads
        int batch_threads
        cbool threads_are_fixed
        int last_threads
        uint64_t version
        cbool exhausted
        cbool spoiled
        cbool rolls_back


cdef extern from "context/step.hpp" namespace "addon" nogil:
    cppclass Draw:
        Sampler* sampler
        Constraint constraint
        int index
        vector[int32_t] draft
        string halts
        vector[int32_t] tokens
        string failure

    int steps(Context&, Batch&, cbool encode, vector[Draw]&, int most, atomic[cbool]&) except +raise_in_python

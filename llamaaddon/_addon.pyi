# Written by tools/write_stubs.py from src/addon; change those instead.
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from typing_extensions import Unpack, disjoint_base

from llamaaddon import types
from llamaaddon.types import Integer, Integers, Numbers, StrPath

__test__: dict[str, str]

def _checked_flag(value: object, name: str) -> bool: ...
def _checked_integer(value: object, name: str, low: Integer, high: Integer) -> int: ...
def _path(value: object, name: str) -> str:
    """The absolute form of a path argument, which a later change of folder leaves alone."""

def _merge_options(mapping: object, keywords: Mapping[str, Any], schema: type) -> dict[str, Any]:
    """The options that are not None. A key that the TypedDict `schema` lacks raises `TypeError`."""

def _capture_log(default: Callable[[int, str], object]) -> None: ...
def setLogger(logger: Callable[[int, str], object] | None) -> None:
    """Send llama.cpp's log to `logger(level, text)`; None restores `logging.getLogger("llamaaddon")`.

    The text comes in fragments, not lines, when the call that logged it has finished. An exception
    from the logger goes to `sys.unraisablehook` and does not fail that call.
    """

def setLoggerLogLevel(level: Integer) -> None:
    """Pass on messages up to `level`: 0 none, 1 fatal, 2 error, 3 warning, 4 info, 5 plain, 6 debug.

    The default is 5.
    """

def setLoggerLogLevelOverride(level: Integer | None = None) -> None:
    """Hold back messages above `level`, whatever `setLoggerLogLevel` allows. None lifts that."""

def _renew_log_lock() -> None: ...
def _flush_log() -> None: ...

@disjoint_base
class _Transcript:
    """Collects what llama.cpp logs on this thread inside a `with` block. Blocks cannot be nested."""
    def __init__(self, secret: bool = False) -> None:
        """If it is `secret`, the user's logger gets none of it."""
    def __enter__(self) -> _Transcript: ...
    def __exit__(self, *exception: object) -> None: ...
    def text(self, level: Integer = 6) -> str: ...
    def problems(self, level: Integer = 2) -> str:
        """The logged errors as one text; with level 3, the warnings too."""
    def reason(self) -> str: ...

@disjoint_base
class _Resource:
    _disposed: bool
    def _require_ready(self) -> None: ...
    def _check_process(self) -> None: ...
    def _is_inherited(self) -> bool: ...
    def _reserve(self, change: Integer) -> None:
        """Count queued work in or out. While there is any, only worker threads may use the object."""
    def _set_abort(self, abort: bool) -> None:
        """Ask running work to stop, or withdraw the request. Disposal cannot be withdrawn."""
    def _live_dependants(self) -> list[_Resource]: ...
    def _dispose(self) -> None:
        """Refuse new work and abort running work, here and in every dependant."""
    def _collect(self) -> None:
        """Free a disposed object's memory: now, or else when the call that is using it returns."""

def _live_models() -> list[_Resource]: ...
def _mark_worker_thread() -> None: ...
def _linked_libraries() -> list[str]: ...
def _tensor_overhead_address() -> int: ...
def _load_backend(file: str) -> bool: ...
def _load_best_backends(folder: str) -> None: ...
def _init_backends() -> None: ...
def _backend_names() -> list[str]: ...
def _abandon_backend(index: Integer) -> bool:
    """Take a back end out of the registry without calling its driver. False if it has no device."""

def markLoaded() -> bool:
    """Set a process-wide flag and return what it was: False the first time, then True."""

def _init_numa(numa: object) -> None: ...
def _system_info() -> str: ...
def _llama_version() -> str: ...
def _state_version() -> int: ...
def _supports_offloading() -> bool: ...
def getSupportsMmap() -> bool:
    """Whether model files can be memory-mapped."""

def getSupportsMlock() -> bool:
    """Whether model memory can be locked in RAM."""

def getGgmlType(ggmlType: Integer | str) -> int | None:
    """The id of a type, from its id or its name in any case, such as "Q8_0". None if there is none."""

def getBlockSizeForGgmlType(ggmlType: Integer) -> int | None:
    """Elements in a block of that type: None for an unknown id, 0 for a retired one."""

def getTypeSizeForGgmlType(ggmlType: Integer) -> int | None:
    """Bytes in a block of that type: None for an unknown id, 0 for a retired one."""

def getGgmlGraphOverheadCustom(size: Integer, grads: bool) -> int:
    """Bytes of bookkeeping for a compute graph of `size` nodes, with or without gradients."""

def getConsts() -> types.Consts:
    """Sizes, in bytes or dimensions, for estimating memory."""

def _device_handles() -> list[int]: ...
def _describe_device(handle: Integer, measure: bool) -> types._Device:
    """Measuring starts the driver on a CUDA device, which then takes memory there."""

@disjoint_base
class _Remote:
    """The connection to a worker. It stays open while this object, a device set or a model holds it."""

    address: str
    def __init__(self, address: str, endpoint: str, relayed: tuple[int, int, int] | None) -> None:
        """`relayed` is a listening socket, one that reaches the worker, and the seconds for its greeting."""
    def device_handles(self) -> list[int]:
        """Empty once the worker is known to be gone."""
    def check(self) -> None: ...

def _can_relay() -> bool: ...
def _live_remotes() -> list[_Remote]: ...

@disjoint_base
class _DeviceSet:
    """The devices that a model's layers go to, in order. It keeps their workers connected until closed."""

    chosen: list[types._Device]
    def __init__(
        self, chosen: list[types._Device], workers: list[_Remote], shares: Sequence[float] | None, pins: bool
    ) -> None: ...
    def log_names(self) -> dict[str, str]:
        """For each name by which llama.cpp's log calls a chosen device or its memory, that device's name."""
    def close(self) -> None: ...

def _most_devices() -> int: ...
def _serve_rpc(endpoint: str, handles: Sequence[int], threads: Integer) -> None:
    """Offer the devices at an IPv4 "address:port". Blocks for good, or raises `BackendError`."""

def _kernel_sets() -> dict[str, tuple[int, str]]:
    """For each instruction set, the fastest first: its handle, or 0 and why it cannot run here."""

def _choose_kernels(asked: object) -> tuple[str, int]:
    """The name and the handle that the `kernels` option comes to. llama.cpp's own have the handle 0."""

def _with_kernels(handle: Integer, call: Callable[[], Any], loading: bool = False) -> Any:
    """Call something that uses ggml directly, as a model with these kernels would while it loads or after."""

def _has_lazy_pages() -> bool:
    """Whether a context on the CPU takes memory only as it fills."""

@disjoint_base
class _Load:
    """One attempt to load a model, and its outcome."""

    log: str
    refusal: str
    metadata: Any
    fingerprint: str
    classifies: bool
    offloaded: int
    log_names: Any
    weights: Any
    def drop(self) -> None: ...
    def memory_kind(self) -> types._MemoryKind: ...
    def rehearse(self, context: types.ContextOptions, head: _Load | None = None) -> list[str]:
        """The logs of planning a context for an outline, and one for its draft head."""

@disjoint_base
class AddonModel(_Resource):
    """A GGUF model. The constructor only records its arguments."""

    _staged: _Load | None
    _overridden: Any
    _log_names: Any
    _device_names: Any
    _worker_addresses: Any
    _shares: Any
    _weights: Any
    _expects_gpu: bool
    _has_weights: bool
    _offloads: bool
    _is_outline: bool
    _with_head: bool
    _file: str
    _fingerprint: str
    _on_progress: Any
    def __init__(
        self,
        modelPath: StrPath,
        params: types.ModelOptions | None = None,
        **options: Unpack[types.ModelOptions],
    ) -> None: ...
    def abortActiveModelLoad(self) -> None:
        """Make the running or the next `init()` return False, for good. A loaded model is unaffected."""
    def _correct(self, corrections: dict[str, bool | str]) -> None:
        """Set our own overrides, which yield to the caller's and show in no metadata or fingerprint."""
    def _needs_reading(self) -> bool: ...
    def _read(
        self, path: str, device_set: _DeviceSet, has_room: bool, report: Callable[[float], object] | None
    ) -> _Load | None:
        """Read the file, and pack its weights if there is room. None if that was aborted."""
    def _outline(self, device_set: _DeviceSet, layers: Integer) -> _Load:
        """Plan this model with `layers` offloaded, for the log of that. Reads no weights."""
    def _adopt(self, loaded: _Load | None) -> bool:
        """Finish loading with what `_read` returned, or drop it if given None. True if the model is ready."""
    def tokenize(self, text: str, specialTokens: bool = False) -> NDArray[np.uint32]:
        """The tokens of `text`, with no BOS or EOS added.

        With `specialTokens`, the spelling of a control token becomes that token; otherwise it stays text.
        """
    def detokenize(self, tokens: Integers, specialTokens: bool = False) -> str:
        """The text of `tokens`; broken UTF-8 becomes U+FFFD. Control tokens show with `specialTokens`."""
    def detokenizeBytes(self, tokens: Integers, specialTokens: bool = False) -> bytes:
        """Like `detokenize`, but exact when the tokens end inside a character."""
    def getTokenBytes(self, token: Integer, specialTokens: bool = False) -> bytes:
        """What one token adds to a text, with its leading space. Use it to decode a stream."""
    def getTokenString(self, token: Integer) -> str:
        """The vocabulary's raw entry, such as "Ġcapital"."""
    def getTokenAttributes(self, token: Integer) -> int:
        """Bits: 1 unknown, 2 unused, 4 normal, 8 control, 16 user-defined, 32 byte, 64 normalized,
        128 strips on the left, 256 strips on the right, 512 single word."""
    def isEogToken(self, token: Integer) -> bool:
        """Whether the token ends generation. Several may; an id outside the vocabulary does not."""
    def _tokens_with(self, attributes: Integer) -> list[int]: ...
    def _end_tokens(self) -> list[int]: ...
    def tokenBos(self) -> int:
        """The control token that begins a text, or -1."""
    def tokenEos(self) -> int:
        """The control token that ends a text, or -1."""
    def tokenNl(self) -> int:
        """The newline token, or -1."""
    def prefixToken(self) -> int:
        """The fill-in-the-middle prefix token, or -1."""
    def middleToken(self) -> int:
        """The fill-in-the-middle middle token, or -1."""
    def suffixToken(self) -> int:
        """The fill-in-the-middle suffix token, or -1."""
    def eotToken(self) -> int:
        """The end-of-turn token, or -1."""
    def sepToken(self) -> int:
        """The separator token, or -1."""
    def decoderStartToken(self) -> int:
        """The token that an encoder-decoder's output starts from, or -1."""
    def shouldPrependBosToken(self) -> bool:
        """Whether a text should start with BOS. Adding it is up to the caller."""
    def shouldAppendEosToken(self) -> bool:
        """Whether a text should end with EOS. Adding it is up to the caller."""
    def _adds_separator(self) -> bool: ...
    def getVocabularyType(self) -> int:
        """0 none, 1 SentencePiece, 2 BPE, 3 WordPiece, 4 Unigram, 5 RWKV, 6 PLaMo-2."""
    def getVocabularySize(self) -> int:
        """The number of tokens; ids run from 0."""
    def getTrainContextSize(self) -> int:
        """The context length that the model was trained with; 0 with `vocabOnly`."""
    def getEmbeddingVectorSize(self) -> int:
        """The length of an embedding; 0 with `vocabOnly`."""
    def getTotalSize(self) -> int:
        """The size of the tensors in bytes."""
    def getModelSize(self) -> int:
        """The same as `getTotalSize`."""
    def getTotalParameters(self) -> int:
        """The number of weights."""
    def getModelDescription(self) -> str:
        """Architecture, size class and file type, such as "llama 256M Q8_0"; empty with `vocabOnly`."""
    def getOffloadedLayers(self) -> int:
        """How many layers are on GPUs or RPC workers. The output layer counts as one."""
    def getKernels(self) -> str:
        """The CPU kernels that this model computes with: an instruction set, or "llama.cpp"."""
    def getFileType(self) -> int:
        """llama.cpp's number for the quantization, such as 7 for Q8_0. 1024 is added if it is a guess."""
    def getFileTypeName(self) -> str:
        """The name of the quantization, such as "Q8_0" or "Q4_K - Medium"."""
    def getMetadata(self) -> dict[str, str]:
        """The file's metadata as text, with overrides applied. Arrays are left out."""
    def getSamplingDefaults(self) -> types.SamplerConfig:
        """The `applyConfig` keys that the file's `general.sampling.*` metadata gives a value for."""
    def getClassifierOutputCount(self) -> int:
        """How many scores a classifier or reranker gives; 0 for any other model."""
    def getClassifierLabels(self) -> list[str]:
        """The names of those scores; empty when the file has none."""
    def _memory_kind(self) -> types._MemoryKind: ...

def _experts_pattern() -> str:
    """For the names of the tensors that hold a layer's routed experts."""

def _tensors(path: str) -> list[tuple[str, str, int]]:
    """The name, type and bytes of each tensor in a file that llama.cpp has accepted."""

def _measure_header(source: str | memoryview) -> tuple[int, int, int, int]:
    """The bytes of a GGUF file's header and of its tensors, its index in a split model, and the count.

    Raises `RuntimeError` with llama.cpp's reason.
    """

def _quantize(
    source: str, target: str, ftype: Integer, threads: Integer, kept: str, check: Callable[[], object]
) -> int | None:
    """None once it is done, or else the last errno. `check` runs before each tensor, and may raise.

    Tensors whose names contain the pattern `kept`, unless that is empty, are written as F16.
    """

def _architectures() -> list[str]: ...
def _memory_kind_of(architecture: str) -> types._MemoryKind | None:
    """None if llama.cpp knows the name but cannot load it as a model. Without a file, the window is 0."""

@disjoint_base
class AddonModelLora(_Resource):
    """A GGUF adapter. `AddonModel.loadLora` reads it, and `AddonContext.setLoras` applies it."""

    _model: AddonModel
    _file: str
    def __init__(self, model: AddonModel, filePath: StrPath) -> None: ...
    @property
    def filePath(self) -> str:
        """The path as it was given."""
    @property
    def usages(self) -> int:
        """A counter for the caller's own bookkeeping. Nothing here reads or changes it."""
    @usages.setter
    def usages(self, value: Integer) -> None: ...
    @property
    def disposed(self) -> bool:
        """True whenever no adapter is held: before it is loaded, and after it or its model is disposed of."""
    def _has_invocation_tokens(self) -> bool:
        """Whether it is an activated LoRA."""
    def _needs_reading(self, model: AddonModel) -> bool: ...
    def _read(self) -> bool:
        """False if llama.cpp refuses the file. Otherwise `_adopt` must follow."""
    def _adopt(self, keep: bool) -> None: ...
    def _dispose(self) -> None: ...

@disjoint_base
class AddonGrammar:
    """GBNF that has been checked, or else a `_language` with matchers of its own."""

    _language: Any
    def _compile(
        self, text: str, root: str, names_tokens: bool, token_names: list[str], negates_non_ascii: bool
    ) -> None: ...
    def _compile_for_tokens(self, text: str, named: list[int], negates_non_ascii: bool) -> None:
        """For checked GBNF that reads every token by its spelling, except the few in `named`."""
    def _gbnf(self) -> tuple[str, str]:
        """The text, and the name of its start rule."""
    def isTextCompatible(self, testText: str) -> bool:
        """Whether the whole text matches; a valid beginning is not enough. GBNF never matches NUL."""

@disjoint_base
class AddonGrammarEvaluationState(_Resource):
    """A position in a grammar: its start, given a model and a grammar, or a copy of an existing state."""

    _matcher: Any
    def __init__(
        self, model: AddonModel | AddonGrammarEvaluationState, grammar: AddonGrammar | None = None
    ) -> None: ...
    def _allow_detour(self, token: Integer) -> None:
        """Also allow this as the next token. Taking it leaves the position as it is."""
    def _replay(self, part: bytes | int) -> bool:
        """Advance a GBNF position by a token or by text. False, and no change, if it is refused."""

@disjoint_base
class AddonSampler(_Resource):
    """Chooses tokens for the contexts of one loaded model. It is greedy until `applyConfig` is called."""

    _grammar_state: AddonGrammarEvaluationState | None
    def __init__(self, model: AddonModel) -> None: ...
    def dispose(self) -> None:
        """Free the sampler; later use raises `DisposedError`. Calling it again does nothing."""
    def applyConfig(
        self, config: types.SamplerConfig | None = None, **options: Unpack[types.SamplerConfig]
    ) -> None:
        """Replace the whole configuration: a key left out turns its stage off, except `seed`.

        The same seed, or none, continues the random stream; another restarts it. DRY keeps its history if
        its values are unchanged and its sequence breakers are given. After an error the previous
        configuration still holds.
        """
    @staticmethod
    def canBeNextTokenForGrammarEvaluationState(
        grammarEvaluationState: AddonGrammarEvaluationState, token: Integer
    ) -> bool:
        """Whether the grammar allows the token next. An end token is allowed once the grammar can end."""
    @staticmethod
    def acceptGrammarEvaluationStateToken(
        grammarEvaluationState: AddonGrammarEvaluationState, token: Integer
    ) -> None:
        """Advance the state by a token that was not sampled. If refused: `GrammarError`, state unchanged."""
    def _sample_row(self, row: NDArray[np.float32], probabilities: bool | None = None) -> Any:
        """Like `AddonContext.sampleToken`, from logits that the caller holds."""
    def _undo_sample(self) -> None: ...

class Sampler(AddonSampler):
    def sample(self, row: NDArray[np.float32]) -> int:
        """From logits that the caller holds. -1 if every token is ruled out."""
    def best(self, row: NDArray[np.float32], count: Integer) -> list[tuple[int, float]]:
        """The tokens that it would choose first, with their logits after biases and penalties."""
    def propose(self, row: NDArray[np.float32], at_random: bool) -> tuple[int, float]:
        """The next token of a draft, or -1, from a drafter's logits; and the drafter's confidence.

        One that is drawn `at_random` is verified by rejection sampling.
        """
    def forget_proposals(self) -> None: ...
    def log_total(self, row: NDArray[np.float32]) -> float:
        """What to subtract from a logit for its log-probability."""
    def penalise_answer(self, presence: float, frequency: float) -> None:
        """OpenAI's penalties, which count every token from now on."""
    def keep_logprobs(self, top: Integer) -> None:
        """From now on, record each token's log-probability, and those of the `top` likeliest in its place."""
    def record_logprobs(self, row: NDArray[np.float32], token: Integer) -> None: ...
    def take_logprobs(self) -> list[tuple[float, dict[int, float]]]: ...
    def fork(self, state: AddonGrammarEvaluationState | None, seed: Integer | None) -> Sampler:
        """One with the same configuration and histories, and a random stream of its own."""
    def constrain(self, state: AddonGrammarEvaluationState | None) -> None:
        """Replace the grammar state alone."""
    def forbid(self, tokens: Integers) -> None:
        """Rule these out until the next call, whatever the configuration."""
    def suppressed_tokens(self) -> list[int]:
        """Those that the model's file says are never to be generated."""
    def remember(self, token: Integer) -> None:
        """Treat a token that was chosen elsewhere as if it had been sampled."""

@disjoint_base
class _ContextBase(_Resource):
    _model: AddonModel
    _log: str
    def __init__(
        self,
        model: AddonModel,
        params: types.ContextOptions | None = None,
        **options: Unpack[types.ContextOptions],
    ) -> None: ...
    def _create(self, physical_cores: Integer, logical_cores: Integer) -> None: ...
    def getContextSize(self) -> int:
        """The number of tokens that all sequences together can hold, after rounding."""
    def getSequenceContextSize(self) -> int:
        """The number of tokens that one sequence can hold."""
    def getBatchSize(self) -> int:
        """The largest size that `initBatch` takes."""
    def getThreads(self) -> int:
        """The number of threads that evaluate a single token, when the machine is not busy."""
    def getBatchThreads(self) -> int:
        """The number of threads that evaluate a batch of several tokens."""
    def _last_threads(self) -> int: ...
    def setThreads(self, threads: Integer, batchThreads: Integer | None = None) -> None:
        """Fix both thread counts, to the same number unless `batchThreads` is given. 0 means every CPU."""
    def setEmbeddings(self, embeddings: bool) -> None:
        """Choose whether batches also compute embeddings. A change discards the last batch's results."""
    def setLoras(self, loras: Sequence[AddonModelLora], scales: Numbers) -> None:
        """Replace the adapters in use; two empty lists clear them. Cached tokens are not evaluated again."""
    def printTimings(self) -> None:
        """Log the timings at level 4 and reset them. They are 0 without `performanceTracking`."""
    def ensureDraftContextIsCompatibleForSpeculative(self, draftContext: AddonContext) -> None:
        """Raise `ValueError`, naming the difference, unless the draft's model has the same tokens."""

def _require_same_tokens(target: AddonModel, draft: AddonModel) -> None: ...

@disjoint_base
class _Sequences(_ContextBase):
    _calls: int
    def _catch_up(self, call: Integer) -> None:
        """Carry out the disposals that were asked for before this call was queued."""
    def _checked_sequence(self, value: object, name: str) -> int: ...
    def getSequenceKvCacheMinPosition(self, sequenceId: Integer) -> int:
        """The lowest position that the sequence holds; -1 when it is empty."""
    def getSequenceKvCacheMaxPosition(self, sequenceId: Integer) -> int:
        """The highest position that the sequence holds; -1 when it is empty."""
    def disposeSequence(self, sequenceId: Integer) -> None:
        """Empty the sequence. Its id can be used again.

        This works while the context is busy: calls that are queued already see the sequence as it was,
        and all later ones see it empty.
        """
    def removeTokenCellsFromSequence(self, sequenceId: Integer, startPos: Integer, endPos: Integer) -> bool:
        """Remove positions `[startPos, endPos)`; a negative bound is open. Later cells keep their positions.

        Returns False, with nothing removed, when the rest could not be continued: the model is recurrent,
        or its sliding window has dropped cells that the next token would need. Empty the sequence then.
        """
    def canShift(self) -> bool:
        """Whether `shiftSequenceTokenCells` works with this model."""
    def shiftSequenceTokenCells(
        self, sequenceId: Integer, startPos: Integer, endPos: Integer, shiftDelta: Integer
    ) -> None:
        """Add `shiftDelta` to positions `[startPos, endPos)`, to close the gap that a removal left.

        Cells pushed below 0 are dropped. Moving a cell onto another raises `ValueError`.
        """
    def getStateSize(self) -> int:
        """The bytes that saving the context's present contents would take. It says nothing about loading."""
    def _get_state(self, sequenceId: Integer) -> bytes: ...
    def _get_source(self, sequenceId: Integer) -> list[int] | None:
        """The tokens that alone reproduce the sequence, if they are known."""
    def _set_state(self, sequenceId: Integer, state: bytes, source: Integers | None, suspect: bool) -> str:
        """Replace the sequence. Returns why the state was refused, or else an empty text."""
    def _describe_tokens(self, sequenceId: Integer, tokens: Integers) -> tuple[list[int], bool]:
        """Check that the tokens can be the sequence's. Returns them, and whether they alone reproduce it."""
    def _has_adapters(self) -> bool: ...

@disjoint_base
class AddonContext(_Sequences):
    """Working memory for one or more sequences of a model. The constructor only records its arguments."""
    def initBatch(self, size: Integer) -> None:
        """Replace the batch with an empty one for up to `size` tokens. Decoding does not empty it."""
    def addToBatch(
        self, sequenceId: Integer, firstTokenSequenceIndex: Integer, tokens: Integers, logitIndexes: Integers
    ) -> NDArray[np.uint32]:
        """Append `tokens` to the batch, at consecutive positions of one sequence.

        `logitIndexes` are ascending offsets into `tokens` whose logits are wanted. Returns the index of
        each in the whole batch, for `sampleToken` and `getLogits`. After an error the batch is unchanged.
        """
    def addEmbeddingsToBatch(
        self, sequenceId: Integer, firstTokenSequenceIndex: Integer, rows: ArrayLike, logitIndexes: Integers
    ) -> NDArray[np.uint32]:
        """Like `addToBatch`, with one input embedding in place of each token. A batch holds only one kind."""
    def _encoder_input(self, sequenceId: Integer) -> list[int] | None:
        """What the sequence's decoded tokens answer, if the model has an encoder and that is known."""
    def _copy_sequence(self, targetSequenceId: Integer, sourceSequenceId: Integer) -> int: ...
    def _decode(self, encode: bool = False) -> int:
        """Evaluate the batch. Returns what `_undo_decode` takes."""
    def _undo_decode(self, version: Integer) -> None: ...
    def _prefill(self, sequenceId: Integer, tokens: list[int]) -> None:
        """Evaluate an empty sequence's tokens, without logits. The batch of `addToBatch` is left alone."""
    def getLogits(self, index: Integer = -1) -> NDArray[np.float32]:
        """A copy of the logits at a batch index from `addToBatch`; -1 is the last that was requested."""
    def _sample(self, index: Integer, sampler: AddonSampler, *asked: object) -> Any: ...
    def getEmbedding(self, inputTokensLength: Integer, maxVectorSize: Integer = 0) -> NDArray[np.float64]:
        """The pooled embedding of sequence 0, or without pooling that of batch index `inputTokensLength - 1`.

        It is not normalised, and is cut to `maxVectorSize` unless that is 0. With `ranking` it holds the
        raw scores, which mean something only if the model is a reranker.
        """
    def getSequenceEmbedding(self, sequenceId: Integer) -> NDArray[np.float32]:
        """Like `getEmbedding`, for any sequence of the last batch. Without pooling it is the last token's."""

@disjoint_base
class _Checkpoint:
    """It never changes, and owns no memory of llama.cpp's, so it needs no lease."""

    first: int
    last: int
    def __init__(self, context: AddonContext, sequenceId: Integer) -> None: ...
    @property
    def size(self) -> int: ...
    def restore(self, context: AddonContext, maxPosIndex: Integer, sequenceId: Integer) -> bool: ...

class _EngineContext(AddonContext):
    @property
    def model(self) -> AddonModel: ...
    @property
    def pass_size(self) -> int:
        """The most tokens that llama.cpp evaluates in one pass over the weights."""
    @property
    def position_limit(self) -> int: ...
    @property
    def pools(self) -> bool: ...
    @property
    def disposed(self) -> bool: ...
    def set_aborted(self, aborted: bool) -> None:
        """While this is set, `evaluate` stops where it is and fails. Any thread may call it."""
    def set_interrupted(self, interrupted: bool) -> None:
        """While this is set, `evaluate` begins no further step. Any thread may call it."""
    def evaluate(
        self, parts: Sequence[types._Part], encode: bool = False, steps: Integer = 1
    ) -> list[list[int] | Exception]:
        """Evaluate the parts as one batch and sample for each, releasing the GIL once.

        Each result is the tokens up to the first that differs from the draft, or that part's own error.
        Parts of one token may go on from what they sample, for up to `steps` in all. The batch of
        `addToBatch` is left alone.
        """
    def last_logits(self, sequenceId: Integer, back: Integer = 0) -> NDArray[np.float32]: ...
    def score(self, sequenceId: Integer, rows: Integer, tokens: Integers) -> list[tuple[float, bool]]:
        """From the sequence's last `rows` rows: each token's log-probability, and if it is the likeliest."""
    def add_head(self, weights: AddonModel) -> None:
        """Have a draft head follow every sequence. Raises `ModelLoadError` with the bare reason."""
    def remove_head(self) -> None: ...
    def draft(self, tokens: Sequence[tuple[int, int]]) -> list[NDArray[np.float32] | None]:
        """The head's logits after a token of each sequence: first its next one, then each of a draft."""
    def shortlist(self, groups: NDArray[np.bool_]) -> None:
        """Which runs of 32 tokens get logits on our kernels: the head's, or without one its own."""
    @property
    def snapshots(self) -> int:
        """The most tokens that `trim` takes from a recurrent state, after a pass with one more of each."""
    @property
    def is_spoiled(self) -> bool:
        """Whether a batch has given NaN since the last `wipe`. Even a freed cell passes that on."""
    def disable_rollback(self) -> None:
        """A failed batch then leaves its sequences as they are, with some of its cells."""
    def state_size(self, sequenceId: Integer, partial: bool) -> int: ...
    def save(
        self, sequenceId: Integer, partial: bool, into: NDArray[np.uint8] | None = None
    ) -> NDArray[np.uint8]:
        """A `partial` state is what cannot be rewound: the recurrent state, and a sliding window's cells."""
    def load(self, sequenceId: Integer, state: bytes | NDArray[np.uint8], partial: bool) -> bool:
        """Of a state that is trusted. After a refusal, the sequence must be emptied."""
    def share(self, sourceId: Integer, targetId: Integer, start: Integer, end: Integer) -> None:
        """Give the target the source's cells from `start` up to `end`, with no copy; and its state."""
    def trim(self, sequenceId: Integer, start: Integer) -> bool:
        """Remove the cells from a position on. False, with none removed, if a recurrent state is past it."""
    def wipe(self) -> None:
        """Empty every sequence, and zero the memory."""

def _reads_images() -> bool: ...
def _settings_of(path: str) -> dict[str, str]: ...

@disjoint_base
class _Tiles:
    """A picture as one projector has cut it."""
    def pieces(self) -> list[types._Piece]: ...

@disjoint_base
class _Projector(_Resource):
    """Its methods raise `RuntimeError` with mtmd's reason."""

    _model: AddonModel
    def __init__(self, model: AddonModel) -> None: ...
    def _read(self, path: str, threads: Integer, most_tokens: Integer) -> None: ...
    def _cut(self, width: Integer, height: Integer, pixels: bytes | None) -> _Tiles:
        """Without `pixels`, the tiles can be counted but not encoded. Several threads may call it at once."""
    def _encode(self, tiles: _Tiles, piece: Integer) -> NDArray[np.float32]:
        """A row for each of the piece's cells."""

@disjoint_base
class _RwkvNetwork(_Resource):
    """The weights of a model whose vocabulary alone llama.cpp has loaded. It is disposed of with that."""

    vocabulary: int
    width: int
    layers: int
    head_size: int
    def __init__(self, model: AddonModel) -> None: ...
    def _read(self, model: AddonModel, mapping: object, version: str, threads: Integer, fixed: bool) -> str:
        """Load from a read-only `mmap` of the model's file. Returns why that failed, or nothing."""
    def advance(self, tokens: Integers, state: NDArray[np.float32], logits: NDArray[np.float32]) -> None:
        """Advance the flat `state` in place, and fill `logits` with a row for each of the last tokens."""

"""The dictionaries that the addon takes and returns. In options, a value of None means "left out"."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias, TypedDict

if TYPE_CHECKING:
    import os

    import numpy as np
    from numpy.typing import NDArray

    from llamaaddon._addon import AddonGrammarEvaluationState, AddonSampler

__all__ = [
    "BackendStatus",
    "Consts",
    "ContextOptions",
    "CpuReport",
    "DeviceEstimate",
    "DeviceReport",
    "EngineEstimate",
    "GpuDeviceInfo",
    "GrammarOptions",
    "Kernels",
    "KernelsReport",
    "LlamaNuma",
    "MemoryAmount",
    "MemoryBreakdown",
    "MemoryEstimate",
    "MemoryInfo",
    "ModelOptions",
    "Probe",
    "SamplerConfig",
    "SwapInfo",
    "SystemMemoryInfo",
    "VramInfo",
]

StrPath: TypeAlias = "str | os.PathLike[str]"
Integer: TypeAlias = "int | np.integer[Any]"
Integers: TypeAlias = "Sequence[Integer] | NDArray[np.integer[Any]]"
Numbers: TypeAlias = "Sequence[float] | NDArray[np.floating[Any]]"
Override: TypeAlias = "tuple[str, float | str] | tuple[str, float | str, Literal[0, 1] | None]"
Kernels: TypeAlias = Literal["auto", "llama.cpp", "avx512-vnni", "avx512", "avx-vnni", "avx2"]
LlamaNuma: TypeAlias = Literal[False, "distribute", "isolate", "numactl", "mirror"]


class ModelOptions(TypedDict, total=False):
    """The options of `AddonModel`."""

    gpuLayers: int | None
    """Layers to offload; all if negative or left out. Asking for some and getting none warns.
    With 0 no GPU is used at all, unless `devices` or `tensorSplit` is given."""
    cpuExperts: int | None
    """Keep the experts of this many layers on the CPU, counted from the first; of all if it is -1."""
    devices: Sequence[str] | None
    """This machine's GPUs to use, by their names in `probe()`. By default all; an empty list means none."""
    rpc: Sequence[str] | None
    """The "host:port" of each RPC worker to use. Their devices come before this machine's."""
    tensorSplit: Numbers | None
    """Each device's share of the offloaded layers, in that order. By default, its free memory."""
    vocabOnly: bool | None
    """Load only the tokenizer."""
    noAlloc: bool | None
    """Read no weights, and take no memory. The model and its contexts then only report their sizes."""
    lazyMode: bool | Literal["auto"] | None
    """Leave huge tables of embeddings, as Gemma 4 has, in the file, and read their rows when they are needed.
    By default ("auto"), only those above 4 GiB."""
    useMmap: bool | None
    """Map the file instead of reading it. By default it is mapped, and quantized weights are then packed into
    private memory for speed. True leaves all in the mapping, so that processes share them."""
    useDirectIo: bool | None
    """Read past the page cache. It overrides `useMmap`, and gives way to `useMlock`."""
    useMlock: bool | None
    """Keep the weights out of swap. They are then not packed."""
    kernels: Kernels | None
    """What computes on the CPU: by default the fastest of ours that runs here. "llama.cpp" switches ours off.
    Naming an instruction set that this CPU lacks raises `BackendError`."""
    checkTensors: bool | None
    """Validate the weights while loading."""
    onLoadProgress: Callable[[float], object] | None
    """Called on the event loop with a rising fraction that ends at 1. If it raises, so does `init()`."""
    overridesList: Sequence[Override] | None
    """Metadata to replace: `(key, value)`, or `(key, number, type)` with 0 for integer and 1 for float."""
    hasLoadAbortSignal: bool | None
    """Has no effect: a load can always be aborted."""
    addonExports: object
    """Has no effect."""
    _withHead: bool | None  # load the file's draft head too


class ContextOptions(TypedDict, total=False):
    """The options of `AddonContext`."""

    contextSize: int | None
    """Tokens over all sequences: 4096 by default, 0 for the training size. Each share rounds up to 256."""
    batchSize: int | None
    """The largest batch, evaluated in one pass. By default 2048, in passes of 512."""
    sequences: int | None
    """How many sequences there are, 1 to 256. Ids start at 0."""
    flashAttention: bool | Literal["auto"] | None
    """By default ("auto"), on where the device supports it."""
    embeddings: bool | None
    """Compute embeddings, with the model's own pooling."""
    ranking: bool | None
    """Pool through the classifier head. Needs `embeddings` too."""
    threads: int | None
    """By default `getMathCores()`, and fewer while the machine is busy. 0 means every logical CPU."""
    batchThreads: int | None
    """Threads for batches of several tokens. By default the same as `threads`."""
    performanceTracking: bool | None
    """Measure what `printTimings` reports."""
    swaFullCache: bool | None
    """Keep the positions that have left a sliding window."""
    unifiedCache: bool | None
    """Let the sequences share one pool of cells instead of owning equal parts. Always on with an encoder."""
    kvCacheType: str | int | None
    """f16 (the default), f32, bf16, q8_0, q5_1, q5_0, q4_1, q4_0 or iq4_nl, or its id from `getGgmlType`."""
    kvCacheKeyType: str | int | None
    """The same for the keys alone."""
    kvCacheValueType: str | int | None
    """The same for the values alone. Quantized values need flash attention."""
    maxOutputs: int | None
    """The most logit rows that one batch will ask for. A low figure shrinks the compute buffer."""
    logitsAll: bool | None
    """Has no effect: `addToBatch` says which logits are wanted."""
    _snapshots: int | None  # earlier recurrent states to keep. Only the Engine knows their traps


class GrammarOptions(TypedDict, total=False):
    """The options of `AddonGrammar`."""

    rootRuleName: str | None
    """The rule to start from; "root" by default."""
    addonExports: object
    """Has no effect."""
    _withHead: bool | None  # load the file's draft head too


class SamplerConfig(TypedDict, total=False):
    """The keys of `applyConfig`, in the order in which their stages run."""

    tokenBiasKeys: Integers | None
    """Tokens whose logits get `tokenBiasValues` added."""
    tokenBiasValues: Numbers | None
    """One for each key; `-inf` bans the token."""
    repeatPenaltyTokens: Integers | None
    """The history to penalise, oldest first; sampled tokens join it. Without it no penalty applies."""
    repeatPenaltyMaxTokens: int | None
    """How much of that history counts: 64 by default, none at 0 or below."""
    repeatPenalty: float | None
    """Divides a positive logit and multiplies a negative one; 1 is off."""
    repeatPenaltyFrequencyPenalty: float | None
    """Subtracted once for each occurrence."""
    repeatPenaltyPresencePenalty: float | None
    """Subtracted once."""
    dryRepeatPenaltyStrength: float | None
    """Penalises continuing a run that this sampler has produced before; 0 is off."""
    dryRepeatPenaltyBase: float | None
    """How fast that penalty grows with the run's length; 1.75 by default."""
    dryRepeatPenaltyAllowedLength: int | None
    """The longest run that is free; 2 by default."""
    dryRepeatPenaltyLastTokens: int | None
    """How far back to look; -1, the default, is the training context size."""
    dryRepeatPenaltySequenceBreakers: Literal[False] | Sequence[str] | None
    """Texts that end a run. False keeps the previous list."""
    grammarEvaluationState: AddonGrammarEvaluationState | None
    """Rules out what the grammar refuses. Sampling advances it."""
    topK: int | None
    """Keep this many tokens; 0 or below keeps all."""
    topP: float | None
    """Keep the fewest tokens that reach this probability."""
    minP: float | None
    """Keep tokens at least this fraction as likely as the best."""
    xtcProbability: float | None
    """The chance of dropping all but the least likely of the tokens that reach `xtcThreshold`."""
    xtcThreshold: float | None
    """A probability of at most 0.5."""
    temperature: float | None
    """At 0 or below, the default, the likeliest token wins and `topK`, `topP` and `minP` are skipped."""
    seed: int | None
    """32 bits. Random if never given, or 0xFFFFFFFF."""


class Consts(TypedDict):
    """The result of `getConsts`."""

    ggmlMaxDims: int
    ggmlTypeF16Size: int
    ggmlTypeF32Size: int
    ggmlTensorOverhead: int
    llamaPosSize: int
    llamaSeqIdSize: int


class VramInfo(TypedDict):
    """The result of `getGpuVramInfo`."""

    total: int
    used: int
    unifiedSize: int


class GpuDeviceInfo(TypedDict):
    """The result of `getGpuDeviceInfo`."""

    deviceNames: list[str]


class SwapInfo(TypedDict):
    """The result of `getSwapInfo`."""

    total: int
    maxSize: int
    free: int


class MemoryInfo(TypedDict):
    """The result of `getProcessMemoryInfo`."""

    total: int


class SystemMemoryInfo(TypedDict):
    """The result of `getSystemMemoryInfo`."""

    total: int
    wired: int | None
    """What can never be paged out; None if the system does not say."""
    free: int
    """With what the system can take back from its file cache."""


class MemoryBreakdown(TypedDict):
    """The result of `getMemoryBreakdown`, in bytes. An RPC worker counts as a GPU."""

    cpuRam: int
    gpuVram: int


class MemoryAmount(TypedDict):
    """Bytes, within the container's limit."""

    free: int
    total: int


class CpuReport(TypedDict):
    """The processor, within the affinity mask and the container's quota."""

    cores: int
    """Physical cores, and the default number of threads."""
    logical_cores: int
    variant: str | None
    """The CPU module chosen at run time, such as "haswell"; None in a build that has only one."""
    features: list[str]
    """What the CPU back end was compiled to use, such as "AVX2"."""


class KernelsReport(TypedDict):
    """The CPU kernels that a model gets by default."""

    name: str
    """An instruction set, or "llama.cpp" where none of ours runs."""
    reason: str
    available: list[str]
    """What the `kernels` option may name here, the fastest first."""


class DeviceReport(MemoryAmount):
    """One device. An RPC worker's is a "gpu", whatever it computes on."""

    name: str
    description: str
    kind: Literal["cpu", "gpu", "igpu", "accelerator"]
    backend: str


class BackendStatus(TypedDict):
    """Whether a back end can be used, and if not why."""

    status: Literal["not built in", "failed to load", "no device", "ready"]
    detail: str
    """In the same order: the install command, the loader's message, the driver's, the devices' names.
    A device that its driver cannot use is followed by the reason, in parentheses."""


class Probe(TypedDict):
    """The result of `probe`."""

    llama_cpp: str
    """llama.cpp's version."""
    cpu: CpuReport
    kernels: KernelsReport
    memory: MemoryAmount
    swap: MemoryAmount
    devices: list[DeviceReport]
    backends: dict[str, BackendStatus]


class DeviceEstimate(TypedDict):
    """The bytes that a model and a context take on one device."""

    weights: int
    cache: int
    compute: int
    total: int
    free: int
    fits: bool
    """On a GPU or a worker, with room to spare for the driver."""


class MemoryEstimate(TypedDict):
    """The result of `estimate_memory`."""

    layers: int
    """The model's layers, counting the output layer."""
    offloaded_layers: int
    cpu_experts: int
    """How many of those keep their experts on the CPU."""
    total: int
    fits: bool
    devices: dict[str, DeviceEstimate]
    """By name: "CPU", then each device that the model may use."""


class EngineEstimate(MemoryEstimate):
    """The result of `Engine.estimate`. On the CPU, the cache takes its memory only as it fills."""

    context_size: int
    cells: int
    """The tokens that all requests and cached conversations can hold together."""
    cache_ram: int
    """The most bytes that parked conversations take, besides `total`."""


class _Device(DeviceReport):
    problem: str  # why its driver could not measure it, which makes it unusable
    id: str
    maps_host_memory: bool
    handle: int


class _MemoryKind(NamedTuple):
    """What a model keeps of a sequence, and so how far back it can go."""

    has_cells: bool = True  # some layers keep a key and a value for each token
    shares_cells: bool = True  # sequences draw on one pool, and can have a beginning in common
    recurrent: bool = False  # some keep one state, which cannot go back
    window: int = 0  # some keep only this many tokens
    has_encoder: bool = False

    def rewinds(self, length: int) -> bool:
        """Whether every beginning of a sequence this long can be continued."""
        return not self.recurrent and length <= (self.window or length)

    @property
    def needs_checkpoints(self) -> bool:
        return self.recurrent or self.window > 0

    @property
    def has_state(self) -> bool:
        """Whether it takes more than shared cells to continue a sequence."""
        return self.needs_checkpoints or not self.shares_cells

    @property
    def rolls_back(self) -> bool:
        """Whether a rejected draft can be taken back, at most by restoring a state of a fixed size."""
        return not self.has_encoder and (self.shares_cells or not (self.recurrent and self.has_cells))


class _Piece(NamedTuple):
    """A run of a picture's part of the prompt: tokens, or else the cells of one tile."""

    tokens: list[int]
    cells: int
    positions: int
    columns: int
    is_whole: bool


class _Layout(NamedTuple):
    """How the embeddings of a tile, or of a run of its cells, are evaluated."""

    columns: int  # of the grid that M-RoPE lays them on, all at one position; 0 for consecutive positions
    first: int  # the index in the tile of the first
    is_whole: bool  # each attends to all the others


class _Part(NamedTuple):
    """One sequence's share of a batch."""

    sequence: Integer
    position: int
    inputs: list[int] | NDArray[np.float32]  # tokens, or an embedding in place of each
    rows: int = 0  # how many of the last inputs get logits
    sampler: AddonSampler | None = None  # of those rows; the inputs after the first of them are then a draft
    halts: bytes = b""  # a sampled token that has one of these bytes is the last
    layout: _Layout | None = None

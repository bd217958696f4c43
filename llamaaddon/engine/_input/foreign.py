"""Refuses unknown options. For one of llama-cpp-python's, the error names ours or says that there is none."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, ParamSpec

from llamaaddon._core.arguments import blamed, merge_options
from llamaaddon.engine.options import ChatOptions

P = ParamSpec("P")

_NONE = "llamaaddon has no such option"
_OF_ENGINES = {
    "model_path": "use model, the first argument",
    "n_ctx": "use context_size",
    "n_gpu_layers": "use gpu_layers",
    "n_threads": "use threads",
    "n_threads_batch": "use threads, which is for prompts too",
    "main_gpu": "use devices",
    "rpc_servers": "use rpc",
    "use_mmap": "use mmap",
    "flash_attn": "use flash_attention",
    "chat_format": "use chat_template, or leave it to the model's own",
    "chat_handler": "use chat_template, or projector for images",
    "draft_model": "use draft; prompt lookup is on by default",
    "last_n_tokens_size": "use penalty_window on each request",
    "verbose": "set the level of the logger named llamaaddon",
    "logits_all": "use logprobs on a request, or score()",
    "embedding": "an embedding model needs no option for embed()",
    **dict.fromkeys(["type_k", "type_v"], "use kv_type"),
    **dict.fromkeys(["lora_path", "lora_scale", "lora_base"], "use lora on each request"),
    **dict.fromkeys(["n_batch", "n_ubatch", "split_mode", "vocab_only", "use_mlock", "kv_overrides"], _NONE),
    **dict.fromkeys(["rope_scaling_type", "rope_freq_base", "rope_freq_scale", "pooling_type"], _NONE),
    **dict.fromkeys(["yarn_ext_factor", "yarn_attn_factor", "yarn_beta_fast", "yarn_beta_slow"], _NONE),
    **dict.fromkeys(["yarn_orig_ctx", "offload_kqv", "op_offload", "swa_full", "no_perf", "numa"], _NONE),
    **dict.fromkeys(["tokenizer", "spm_infill", "attention_type"], _NONE),
}
_OF_REQUESTS = {
    **{name: f"it is no option of a request; for an Engine, {hint}" for name, hint in _OF_ENGINES.items()},
    "echo": f"{_NONE}; score() gives a prompt's probabilities",
    "stream": "iterate over the answer instead of awaiting it",
    "response_format": "use schema",
    "stopping_criteria": "use stop, or close the stream",
    "functions": "use tools, in chat",
    "function_call": "use tool_choice, in chat",
    "temp": "use temperature",
    "model": "an Engine has one model",
    **dict.fromkeys(["typical_p", "tfs_z", "mirostat_mode", "mirostat_tau", "mirostat_eta"], _NONE),
    "penalize_nl": _NONE,
}
_PER_REQUEST = dict.fromkeys(ChatOptions.__annotations__, "give it to each request")


def request_options(given: Mapping[str, Any], known: type) -> dict[str, Any]:
    """Those that are not None. `known` is a TypedDict."""
    _refuse(given, known.__annotations__, _OF_REQUESTS)
    if isinstance(most := given.get("max_tokens"), int) and most < 0:
        raise blamed(ValueError(f"max_tokens must not be {most}: for no limit, leave it out"), "max_tokens")
    return merge_options(None, given, known)


def checking_keywords(initialize: Callable[P, None]) -> Callable[P, None]:
    """For the Engines' `__init__`, where Python's own error would name their private base class."""
    signature = inspect.signature(initialize)
    known = type("Known", (), {"__annotations__": dict.fromkeys(list(signature.parameters)[1:])})

    @functools.wraps(initialize)
    def checked(*arguments: P.args, **options: P.kwargs) -> None:
        _refuse(options, known.__annotations__, _OF_ENGINES | _PER_REQUEST)
        merge_options(None, options, known)
        try:
            signature.bind(*arguments, **options)
        except TypeError as error:
            raise TypeError(f"{type(arguments[0]).__name__}(): {error}") from None
        initialize(*arguments, **options)

    return checked


def _refuse(names: Iterable[str], known: Collection[str], hints: Mapping[str, str]) -> None:
    for name in names:
        if name not in known and name in hints:
            raise TypeError(f"unknown option {name!r}; {hints[name]}")

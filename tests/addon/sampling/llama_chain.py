"""llama.cpp's own samplers, called through ctypes in the bundled library: the oracle for ours."""

import contextlib
import ctypes
import functools
from ctypes import c_bool, c_char_p, c_float, c_int32, c_int64, c_size_t, c_uint32, c_void_p
from pathlib import Path

import numpy as np

import llamaaddon

ENTRY = np.dtype([("id", "i4"), ("logit", "f4"), ("p", "f4")])
BIAS = np.dtype([("token", "i4"), ("bias", "f4")])


class Candidates(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("size", c_size_t), ("selected", c_int64), ("sorted", c_bool))


class ModelParams(ctypes.Structure):
    """Only handed back to the library, so room enough is all that it needs."""

    _fields_ = (("room", c_int64 * 64),)


SIGNATURES = {
    "model_default_params": (ModelParams,),
    "model_load_from_file": (c_void_p, c_char_p, ModelParams),
    "model_get_vocab": (c_void_p, c_void_p),
    "sampler_accept": (None, c_void_p, c_int32),
    "sampler_apply": (None, c_void_p, c_void_p),
    "sampler_free": (None, c_void_p),
    "sampler_init_logit_bias": (c_void_p, c_int32, c_int32, c_void_p),
    "sampler_init_penalties": (c_void_p, c_int32, c_int32, c_float, c_float, c_float),
    "sampler_init_dry": (c_void_p, c_void_p, c_float, c_float, c_int32, c_int32, c_void_p, c_size_t),
    "sampler_init_grammar": (c_void_p, c_void_p, c_char_p, c_char_p),
    "sampler_init_top_k": (c_void_p, c_int32),
    "sampler_init_top_p": (c_void_p, c_float, c_size_t),
    "sampler_init_min_p": (c_void_p, c_float, c_size_t),
    "sampler_init_xtc": (c_void_p, c_float, c_float, c_size_t, c_uint32),
    "sampler_init_temp": (c_void_p, c_float),
}


@functools.cache
def function(name):
    folder = Path(llamaaddon._addon.__file__).parent / "lib"
    [file, *_] = sorted([*folder.glob("libllama.*"), *folder.glob("llama*.dll")])
    found = getattr(ctypes.CDLL(str(file)), f"llama_{name}")
    found.restype, *found.argtypes = SIGNATURES[name]
    return found


@functools.cache
def vocabulary(path):
    llamaaddon.systemInfo()
    model = function("model_load_from_file")(str(path).encode(), function("model_default_params")())
    assert model, f"llama.cpp cannot load {path}"
    return function("model_get_vocab")(model)


class Stage:
    """One of llama.cpp's samplers. It is false if llama.cpp refused to make it."""

    def __init__(self, name, *arguments):
        self.handle = function(f"sampler_init_{name}")(*arguments)

    def __bool__(self):
        return bool(self.handle)

    def __del__(self):
        with contextlib.suppress(TypeError):  # the interpreter is shutting down
            function("sampler_free")(self.handle)

    def accept(self, token):
        function("sampler_accept")(self.handle, token)


def run(stages, row):
    """The candidates that the stages leave of a row of logits."""
    entries = np.zeros(len(row), ENTRY)
    entries["id"], entries["logit"] = np.arange(len(row)), row
    candidates = Candidates(entries.ctypes.data, len(row), -1, False)
    for stage in stages:
        function("sampler_apply")(stage.handle, ctypes.byref(candidates))
    first = (candidates.data - entries.ctypes.data) // ENTRY.itemsize
    return entries[first : first + candidates.size]


def adjusted(stages, row):
    """The row after stages that only change logits."""
    entries = run(stages, row)
    return entries["logit"][np.argsort(entries["id"])]


def grammar(path, text):
    return Stage("grammar", vocabulary(path), text.encode(), b"root")


def adjusters(path, size, config):
    """The stages for a config's biases, penalties and DRY, with the given history already accepted."""
    biases = np.array(
        list(zip(config.get("tokenBiasKeys", ()), config.get("tokenBiasValues", ()), strict=True)), BIAS
    )
    stages = [Stage("logit_bias", size, len(biases), biases.ctypes.data)]
    if "repeatPenaltyTokens" in config:
        window, repeat = config.get("repeatPenaltyMaxTokens", 64), config.get("repeatPenalty", 1)
        others = [config.get(f"repeatPenalty{kind}Penalty", 0) for kind in ("Frequency", "Presence")]
        stages.append(Stage("penalties", size, window, repeat, *others))
        for token in config["repeatPenaltyTokens"]:
            stages[-1].accept(token)
    if "dryRepeatPenaltyStrength" in config:
        keys = ("Strength", "Base", "AllowedLength", "LastTokens", "SequenceBreakers")
        *numbers, breakers = (config[f"dryRepeatPenalty{key}"] for key in keys)
        texts = (c_char_p * len(breakers))(*(breaker.encode() for breaker in breakers))
        stages.append(Stage("dry", vocabulary(path), *numbers, texts, len(breakers)))
    return stages


def truncators(top_k, top_p, min_p):
    return [Stage("top_k", top_k), Stage("top_p", top_p, 1), Stage("min_p", min_p, 1)]

"""Everything that is read from llama.cpp's text, for want of a getter or an error code."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

_MIB = 1 << 20
_LAYER_TENSOR = re.compile(r"(?:enc\.|dec\.)?blk\.(\d+)\.")
_INPUT_TENSOR = re.compile(r"(?:per_layer_)?(?:token_embd|position_embd|token_types)\.")

PATTERNS = {
    "cpu variant": r"loaded CPU backend from .*ggml-cpu-(.+)\.\w+$",
    "cpu features": r"CPU : (.*?)(?:\w+ : |$)",
    "override": r"Bad metadata override type for key '(.*)', expected (\w+) but got (\w+)",
    # The device of each layer, ending with the output layer; each tensor, once for each use.
    "layer": r"^load_tensors: layer +\d+ assigned to device (.+), is_swa",
    "tensor": r"^create_tensor: loading tensor (.+)",
    "on the cpu": r"^tensor (\S+) \(.*\) buffer type overridden to",
    "unused": r"model has unused tensor (\S+)",
    "cache": r"layer +\d+: dev = (.+)|: size = +([\d.]+) MiB \( *\d+ cells",
    "states": r"recurrent: size = +([\d.]+) MiB \( *(\d+) cells,.* (\d+) rs_seq",
    "buffer": r"^\w+: +(.+?) +(compute|output) buffer size = +([\d.]+) MiB",
}
# What a phrase in a refusal means. The first that is found counts.
_TRUNCATED = "{path} is truncated or damaged; download it again ({reason})"
FILE_REFUSALS = {
    "expect general.type to be 'adapter'": "{path} is a model, not a LoRA adapter: load it with AddonModel",
    "unable to allocate": "cannot load {path}: out of memory ({reason}). "
    "Offload fewer layers; `llamaaddon probe -m MODEL` says what fits",
    "not within the file bounds": _TRUNCATED,
    "failed to read": _TRUNCATED,
    "failed to seek": _TRUNCATED,
    "exceeds remaining": _TRUNCATED,
    "end of file": _TRUNCATED,
    "": "cannot load {path}: {reason}",
}
# The warnings that bear on a result, or on what the caller asked for.
WARNINGS = {
    "QUALITY WILL BE DEGRADED": "this model's file does not name its pre-tokenizer, so llama.cpp guesses "
    "one, and the quality will be degraded: convert the model again",
    "please reconvert model": "this model's file lacks its mask token: convert the model again",
    "bad special token": "this model's file has a special token outside its vocabulary, so another is used",
    "failed to mlock": "the model could not be locked in memory: raise the limit with `ulimit -l`",
}
STATE_REFUSALS = {
    "n_stream": "it comes from a context with another number of sequences",
    "V transposition": "it comes from a context with another flashAttention setting",
    "key type": "it comes from a context with another kvCacheType",
    "value type": "it comes from a context with another kvCacheType",
    "rotation": "it comes from a context with another kvCacheType",
    "cells in kv cache": "it is longer than a sequence of this context",
    "mismatched": "it comes from another model",
    "end of buffer": "it is truncated",
    "": "it is damaged or truncated",
}


def find(name: str, log: str) -> list[str]:
    """The matches of a pattern that has one group."""
    return re.findall(PATTERNS[name], log, re.MULTILINE)


def explain_file(path: str, reason: str) -> str:
    if "runs only in llamaaddon.rwkv" in reason:  # our converter's notice, in place of a tokenizer's name
        return f"{path} is an RWKV model that runs only in llamaaddon.rwkv: load it with llamaaddon.rwkv.RWKV"
    return _meaning(FILE_REFUSALS, reason).format(path=path, reason=reason)


def explain_state(reason: str) -> str:
    return f"{_meaning(STATE_REFUSALS, reason)} ({reason})"


def _meaning(refusals: dict[str, str], reason: str) -> str:
    return next(meaning for phrase, meaning in refusals.items() if phrase in reason)


def cpu_features(system_info: str) -> list[str]:
    return re.findall(r"(\w+) = (?!0 )", "".join(find("cpu features", system_info)))


def ignored_override(log: str) -> str:
    """Why an override had no effect; empty if none was passed over."""
    found = re.search(PATTERNS["override"], log)
    return f"the override for {found[1]} must be of type {found[2]}, not {found[3]}" if found else ""


def offloaded_layers(log: str) -> int:
    return sum(device != "CPU" for device in find("layer", log))


def layers_with_cpu_experts(log: str) -> int:
    """Of those that are offloaded."""
    layers, kept = find("layer", log), {name.split(".")[1] for name in find("on the cpu", log)}
    return sum(layers[int(layer)] != "CPU" for layer in kept)


def weights(log: str, sizes: Mapping[str, int]) -> Iterator[tuple[str, int]]:
    """A device and bytes for each tensor. One that two devices use, like a tied embedding, counts on both."""
    layers = find("layer", log)
    placed: dict[str, set[str]] = {}
    on_the_cpu = set(find("on the cpu", log))
    for name in filter((sizes.keys() - find("unused", log)).__contains__, find("tensor", log)):
        if name in on_the_cpu:
            device = "CPU"
        elif layer := _LAYER_TENSOR.match(name):
            device = layers[min(int(layer[1]), len(layers) - 1)]
        else:
            device = "CPU" if _INPUT_TENSOR.match(name) and name not in placed else layers[-1]
        placed.setdefault(name, set()).add(device)
    return ((device, sizes[name]) for name, devices in placed.items() for device in devices)


def caches(log: str) -> Iterator[tuple[str, int]]:
    """A device and bytes for each layer of each attention cache or recurrent state."""
    devices = []
    for device, size in re.findall(PATTERNS["cache"], log):
        if device:
            devices.append(device)
        else:
            yield from ((owner, round(float(size) * _MIB / len(devices))) for owner in devices)
            devices = []


def state_size(log: str) -> int:
    """The bytes of one sequence's recurrent state."""
    found = re.findall(PATTERNS["states"], log)
    return sum(round(float(size) * _MIB / int(cells) / (1 + int(more))) for size, cells, more in found)


def compute_buffers(log: str) -> list[tuple[str, int]]:
    """The name of the memory and the bytes of each buffer for intermediate results and outputs."""
    found = re.findall(PATTERNS["buffer"], log, re.MULTILINE)
    latest = {(memory, kind): round(float(size) * _MIB) for memory, kind, size in found}
    return [(memory, size) for (memory, _), size in latest.items()]

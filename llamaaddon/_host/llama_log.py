"""Reads from llama.cpp's log what its API has no getter for. tests/devices pins each pattern."""

from __future__ import annotations

import re
from collections.abc import Iterator

_MIB = 1 << 20


def cpu_module(log: str) -> str:
    """The file that the CPU back end came from; empty if it is built in."""
    found = re.search(r"loaded CPU backend from (.*)", log)
    return found[1] if found else ""


def ignored_override(log: str) -> str:
    """Why an override had no effect; empty if none was passed over."""
    found = re.search(r"Bad metadata override type for key '(.*)', expected (\w+) but got (\w+)", log)
    return f"the override for {found[1]} must be of type {found[2]}, not {found[3]}" if found else ""


def layer_devices(log: str) -> list[str]:
    """The device of each layer, ending with the output layer."""
    return re.findall(r"^load_tensors: layer +\d+ assigned to device (.+), is_swa", log, re.MULTILINE)


def offloaded_layers(log: str) -> int:
    return sum(device != "CPU" for device in layer_devices(log))


def wanted_tensors(log: str) -> list[str]:
    """The tensors that the architecture looked for, with a repeat for each further use of one."""
    return re.findall(r"^create_tensor: loading tensor (.+)", log, re.MULTILINE)


def caches(log: str) -> Iterator[tuple[str, int]]:
    """A device and bytes for each layer of each attention cache or recurrent state."""
    devices = []
    for device, size in re.findall(r"layer +\d+: dev = (.+)|: size = +([\d.]+) MiB \( *\d+ cells", log):
        if device:
            devices.append(device)
        else:
            yield from ((owner, round(float(size) * _MIB / len(devices))) for owner in devices)
            devices = []


def compute_buffers(log: str) -> list[tuple[str, int]]:
    """The name of the memory and the bytes of each buffer for intermediate results and outputs."""
    found = re.findall(r"^\w+: +(.+?) +(compute|output) buffer size = +([\d.]+) MiB", log, re.MULTILINE)
    latest = {(memory, kind): round(float(size) * _MIB) for memory, kind, size in found}
    return [(memory, size) for (memory, _), size in latest.items()]

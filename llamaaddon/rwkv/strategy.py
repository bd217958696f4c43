"""What a ChatRWKV strategy means to llama.cpp: one file type and a number of GPU layers."""

import re
from dataclasses import dataclass

_STAGE = re.compile(r"(cpu|mps|dml|cuda(?::\d+)?) +(fp16|fp32|bf16)(i\d)?(?: +\*(\d+)(\+)?)?")
_FLOAT_TYPES = {"fp32": "f32", "fp16": "f16", "bf16": "bf16"}


@dataclass(frozen=True)
class _Stage:
    on_gpu: bool
    file_type: str
    layers: int  # 0 takes an even share of what the other stages leave


class Strategy:
    """A parsed strategy. One that is malformed, or has no counterpart in llama.cpp, raises `ValueError`."""

    def __init__(self, text: str) -> None:
        if not isinstance(text, str):
            raise TypeError(f"strategy must be a string such as 'cpu fp32', not {type(text).__name__}")
        self._text = text
        self._stages = [self._parse(stage.strip()) for stage in text.split("->")]
        on_gpu = [stage for stage in self._stages if stage.on_gpu]
        self.uses_gpu = bool(on_gpu)
        self.is_split = 0 < len(on_gpu) < len(self._stages)
        # Beside a GPU, a CPU stage says fp32 only because PyTorch is slow at anything else there.
        file_types = sorted({stage.file_type for stage in on_gpu or self._stages})
        if len(file_types) > 1:
            raise self._refusal(f"a file has one precision, and this asks for {' and '.join(file_types)}")
        self.file_type = file_types[0]

    def gpu_layers(self, total: int) -> int:
        """How many of `total` layers, the head included, the GPU stages get."""
        counts = []
        left = total
        for stage in self._stages:
            counts.append(min(stage.layers, left))
            left -= counts[-1]
        sharing = [index for index, stage in enumerate(self._stages) if stage.layers == 0]
        for served, index in enumerate(sharing):
            counts[index] = left // (len(sharing) - served)
            left -= counts[index]
        counts[-1] += left
        return sum(count for count, stage in zip(counts, self._stages, strict=True) if stage.on_gpu)

    def _parse(self, stage: str) -> _Stage:
        match = _STAGE.fullmatch(stage)
        if match is None:
            raise ValueError(
                f"invalid strategy {self._text!r}: each stage is a device, a precision and an optional "
                "layer count, as in 'cpu fp32' or 'cuda fp16i8 *10 -> cpu fp32'"
            )
        device, precision, integer, layers, streams = match.groups()
        if streams:
            raise self._refusal("it cannot stream layers ('+'); put the rest on the CPU with '-> cpu fp32'")
        if integer not in (None, "i8"):
            raise self._refusal(
                f"{integer} is no file type; load a GGUF file from `llamaaddon convert --type`"
            )
        if int(device.partition(":")[2] or 0):
            raise self._refusal(
                "it spreads layers over all visible GPUs; write 'cuda', and choose with CUDA_VISIBLE_DEVICES"
            )
        return _Stage(device != "cpu", "q8_0" if integer else _FLOAT_TYPES[precision], int(layers or 0))

    def _refusal(self, reason: str) -> ValueError:
        return ValueError(f"the strategy {self._text!r} has no counterpart in llama.cpp: {reason}")

"""Writing a GGUF file one tensor at a time."""

import math
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType
from numpy.typing import NDArray

from llamaaddon._host.cancellation import stop_if_cancelled
from llamaaddon.models.conversion.tensors import Tensor
from llamaaddon.models.file_types import FILE_TYPES
from llamaaddon.models.progress import progress


def write(
    writer: gguf.GGUFWriter, tensors: dict[str, Tensor], target: Path, file_type: str, name: str
) -> None:
    """Write the metadata in `writer`, then `tensors`. `file_type` is one of the float types, or "q8_0"."""
    matrix_type = GGMLQuantizationType[file_type.upper()]
    types = {key: _type_of(tensor, matrix_type) for key, tensor in tensors.items()}
    writer.add_name(name)
    writer.add_file_type(FILE_TYPES[file_type])
    for key, tensor in tensors.items():
        block, block_bytes = gguf.GGML_QUANT_SIZES[types[key]]
        size = math.prod(tensor.shape) // block * block_bytes
        writer.add_tensor_info(key, tensor.shape, np.dtype(np.float32), size, raw_dtype=types[key])

    total = sum(math.prod(tensor.shape) for tensor in tensors.values())
    with progress(f"Converting {name}", total) as advance:
        try:
            writer.write_header_to_file(target)
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
        finally:
            writer.close()
        with target.open(
            "ab"
        ) as file:  # the writer would use NumPy's `tofile`, which does not say why it fails
            for key, tensor in tensors.items():
                stop_if_cancelled()
                writer.write_padding(file, file.tell())
                file.write(_encode(key, tensor, types[key]).reshape(-1).data)
                advance(math.prod(tensor.shape))
            writer.write_padding(file, file.tell())


def _type_of(tensor: Tensor, matrix_type: GGMLQuantizationType) -> GGMLQuantizationType:
    if tensor.exact or len(tensor.shape) == 1:
        return GGMLQuantizationType.F32
    return (
        GGMLQuantizationType.F16 if tensor.shape[-1] % gguf.GGML_QUANT_SIZES[matrix_type][0] else matrix_type
    )


def _encode(key: str, tensor: Tensor, stored_as: GGMLQuantizationType) -> NDArray[Any]:
    values = np.ascontiguousarray(tensor.load())
    try:
        with np.errstate(over="raise"):
            return gguf.quantize(values, stored_as)
    except FloatingPointError:
        raise ValueError(f"{key} has values too large for F16; convert to bf16 or f32") from None

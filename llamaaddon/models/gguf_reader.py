"""Reading a GGUF file without llama.cpp, and without its vocabulary."""

import struct
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

DAMAGE = (ValueError, IndexError, KeyError, struct.error)  # what reading a bad file raises


class QuickReader(gguf.GGUFReader):
    """Steps over the metadata's arrays. Parsing a vocabulary item by item takes the base class seconds."""

    def _get_field_parts(
        self, orig_offs: int, raw_type: int
    ) -> tuple[int, list[NDArray[Any]], list[int], list[gguf.GGUFValueType]]:
        if raw_type != gguf.GGUFValueType.ARRAY or self.endianess != gguf.GGUFEndian.LITTLE:
            return super()._get_field_parts(orig_offs, raw_type)
        data = self.data.data
        item_type, count = struct.unpack_from("<IQ", data, orig_offs)
        end = orig_offs + struct.calcsize("<IQ")
        if item_type == gguf.GGUFValueType.STRING:
            for _ in range(count):
                end += 8 + struct.unpack_from("<Q", data, end)[0]
        else:
            end += count * np.dtype(self.gguf_scalar_to_np[item_type]).itemsize
        return end - orig_offs, [np.frombuffer(data[orig_offs:end], np.uint8)], [], [gguf.GGUFValueType.ARRAY]


def is_whole(path: Path) -> bool:
    """Whether the file has a header, and the bytes of every tensor that it lists."""
    try:
        return bool(QuickReader(path).tensors)
    except (OSError, OverflowError, *DAMAGE):
        return False


def raw_metadata(path: Path) -> dict[str, bytes]:
    fields = QuickReader(path).fields.items()
    return {key: b"".join(map(bytes, field.parts)) for key, field in fields if not key.startswith("GGUF.")}


def kind_and_type(path: Path) -> tuple[str, str]:
    """What `Engine.kind` would be, and the file's type, such as "Q4_K_M". Either may be "unknown"."""
    try:
        reader = QuickReader(path)

        def value(key: str) -> Any:
            return reader.fields[key].contents() if key in reader.fields else None

        architecture, file_type = value("general.architecture"), value("general.file_type")
        is_adapter = value("general.type") == "adapter"
        pooling, is_causal = value(f"{architecture}.pooling_type"), value(f"{architecture}.attention.causal")
    except (OSError, OverflowError, *DAMAGE):
        return "unknown", "unknown"
    name = next((each.name.split("_", 1)[-1] for each in gguf.LlamaFileType if each == file_type), "unknown")
    if is_adapter:
        return "adapter", name
    if pooling == gguf.PoolingType.RANK or any(tensor.name.startswith("cls.") for tensor in reader.tensors):
        return "reranker", name
    return "embedding" if pooling or is_causal is False or architecture == "t5encoder" else "generative", name

"""Input embeddings for the second text of a BERT pair.

BERT adds a segment embedding to each token: one for the query, another for the document. llama.cpp adds
the first to every input, so a document's tokens go in as rows that carry the difference already.
"""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from llamaaddon.errors import ModelLoadError
from llamaaddon.models.files import source_files
from llamaaddon.models.gguf_reader import DAMAGE, QuickReader


class SegmentEmbeddings:
    """A model's token embeddings, copied from its file and dequantized only as they are asked for."""

    def __init__(self, tokens: gguf.ReaderTensor, segments: gguf.ReaderTensor) -> None:
        self._table = np.array(tokens.data)  # a mapping would follow the file, or die with it
        self._type = tokens.tensor_type
        first, second = gguf.dequantize(segments.data[:2], segments.tensor_type)
        self._shift: NDArray[np.float32] = second - first

    def rows(self, tokens: Sequence[int] | NDArray[np.integer[Any]], segment: int) -> NDArray[np.float32]:
        """Return a new float32 array with one input row per token, for `segment` 0 or 1.

        Raises `ValueError` for another segment, or a token outside the vocabulary.
        """
        if segment not in (0, 1):
            raise ValueError(f"the segment must be 0 or 1, not {segment!r}")
        ids = np.asarray(tokens)
        if ids.size == 0:
            return np.empty((0, len(self._shift)), np.float32)
        if ids.ndim != 1 or ids.dtype.kind not in "iu" or ids.min() < 0 or ids.max() >= len(self._table):
            raise ValueError(f"tokens must be a sequence of integers from 0 to {len(self._table) - 1}")
        rows = np.asarray(gguf.dequantize(self._table[ids], self._type), np.float32)
        return rows + self._shift if segment else rows


def _tensors(path: Path) -> list[gguf.ReaderTensor]:
    return QuickReader(path).tensors


def load_segment_embeddings(path: str | os.PathLike[str]) -> SegmentEmbeddings | None:
    """Open the embeddings of a GGUF model, or return None if it has no second segment.

    The result does not depend on the file. Raises `ModelLoadError` if the file is not valid GGUF, or is
    a BERT reranker without its pooler.
    """
    try:
        tensors = {tensor.name: tensor for part in source_files(Path(path)) for tensor in _tensors(part)}
    except DAMAGE as error:
        raise ModelLoadError(f"cannot read the embeddings of {os.fspath(path)}: {error}") from error
    is_bert = "position_embd.weight" in tensors and "token_embd_norm.bias" in tensors
    if is_bert and "cls.output.weight" in tensors and "cls.weight" not in tensors:
        raise ModelLoadError(
            f"{os.fspath(path)} would give wrong scores: llama.cpp's converter has left out its pooler. "
            "Name the original repository or folder instead, which is converted with it"
        )
    segments = tensors.get("token_types.weight")
    if segments is None or segments.data.ndim < 2 or len(segments.data) < 2:
        return None
    return SegmentEmbeddings(tensors["token_embd.weight"], segments)

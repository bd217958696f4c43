"""The headers of a model's files, from which llama.cpp can plan the model without its weights."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

from llamaaddon import _addon
from llamaaddon._core import runtime
from llamaaddon._host import files, llama_log, model_file
from llamaaddon.errors import ModelLoadError

Source: TypeAlias = "str | os.PathLike[str] | bytes | bytearray | memoryview"


class Header(NamedTuple):
    data: bytes
    file_size: int
    part: int  # of a split model, from 0
    parts: int


def checked(sources: object) -> list[str | memoryview]:
    if not isinstance(sources, list | tuple):
        raise TypeError(f"source must be a list of paths or bytes, not {type(sources).__name__}")
    if not sources:
        raise ValueError("source must have at least one path or buffer")
    return [
        memoryview(one).cast("B")
        if isinstance(one, bytes | bytearray | memoryview)
        else _addon._path(one, "each of source that is not bytes")
        for one in sources
    ]


def read(sources: Sequence[str | memoryview]) -> list[Header]:
    """One path stands for all the parts of a split model."""
    if len(sources) == 1 and isinstance(sources[0], str):
        sources = model_file.parts(sources[0])
    try:
        headers = [_header(source, f"source {index}") for index, source in enumerate(sources)]
    finally:
        runtime.flush_log()
    for index, header in enumerate(headers):
        if (header.part, header.parts) != (index, len(headers)):
            raise ModelLoadError(
                f"source must have each part of one model, in order, but number {index + 1} of its "
                f"{len(headers)} is part {header.part + 1} of {header.parts}"
            )
    return headers


def _header(source: str | memoryview, name: str) -> Header:
    if isinstance(source, str):
        model_file.read_head(name := source)
    else:
        model_file.check_head(bytes(source[: model_file.HEAD_SIZE]), name)
    try:
        size, weights, part, parts = _addon._measure_header(source)
    except RuntimeError as error:
        raise ModelLoadError(llama_log.explain_file(name, str(error))) from None
    if isinstance(source, memoryview):
        return Header(bytes(source[:size]), size + weights, part, parts)
    with open(source, "rb") as file:
        return Header(file.read(size), size + weights, part, parts)


@contextlib.contextmanager
def hollow_model(headers: Sequence[Header]) -> Iterator[str]:
    """The path of a model whose weights are a hole in the file, which takes no room.

    llama.cpp can also plan from a header in memory, but then counts every optional tensor as present.
    """
    import tempfile  # here, so that importing llamaaddon stays quick

    with tempfile.TemporaryDirectory(prefix="llamaaddon-") as folder:
        first = os.path.join(folder, f"source-00001-of-{len(headers):05}.gguf")
        try:
            for header, path in zip(headers, model_file.parts(first), strict=True):
                with open(path, "wb") as file:
                    file.write(header.data)
                    files.extend_with_a_hole(file, header.file_size)
        except (OSError, OverflowError) as error:
            size = sum(header.file_size for header in headers)
            raise ModelLoadError(f"cannot plan a model of {size:,} bytes in {folder}: {error}") from None
        try:
            yield first
        except ModelLoadError as error:
            raise ModelLoadError(str(error).replace(first, "the source")) from None

"""The calls of src/chat. This file imports only the standard library, so a helper process can run it."""

from __future__ import annotations

import ctypes
import functools
import json
import weakref
from array import array
from typing import Any


def describe(library: str, request: dict[str, Any]) -> dict[str, Any]:
    """Run the template of a `description.request`. Raises `ValueError` if llama.cpp cannot use it.

    Nothing bounds its time, memory or stack, so a template that is not trusted needs a process of its own.
    """
    return _ask(library, "describe", json.dumps(request, allow_nan=False))


def render(library: str, template: str, variables: str) -> str:
    """As unbounded as `describe`. `variables` is a JSON object, or "null" to only compile the template."""
    request = f'{{"template": {json.dumps(template)}, "variables": {variables}}}'
    return str(_ask(library, "render", request)["text"])


def _ask(library: str, name: str, request: str) -> dict[str, Any]:
    function = getattr(ctypes.CDLL(library), f"llamaaddon_format_{name}")
    function.argtypes, function.restype = [ctypes.c_char_p], ctypes.c_char_p
    return _result(function(request.encode()))


class Parser:
    """The parser of a description. It keeps no state, so threads may share it."""

    def __init__(self, library: str, saved: dict[str, Any]) -> None:
        functions = _holding_the_gil(library)
        self._parse = functions.llamaaddon_format_parse
        self._handle = functions.llamaaddon_format_open(json.dumps(saved).encode())
        if not self._handle:
            raise ValueError("the description holds no valid parser")
        weakref.finalize(self, functions.llamaaddon_format_close, self._handle).atexit = False

    def parse(self, text: bytes, tokens: array[int], is_whole: bool) -> dict[str, Any]:
        """`tokens` has an entry for each byte. Raises `ValueError` past the budget of work or depth."""
        assert len(tokens) >= len(text)
        return _result(self._parse(self._handle, text, tokens.buffer_info()[0], len(text), is_whole))


@functools.cache
def _holding_the_gil(library: str) -> ctypes.PyDLL:
    """A parse takes far less time than retaking the GIL can."""
    functions, pointer, text = ctypes.PyDLL(library), ctypes.c_void_p, ctypes.c_char_p
    for name, takes, gives in (
        ("open", [text], pointer),
        ("close", [pointer], None),
        ("parse", [pointer, text, pointer, ctypes.c_size_t, ctypes.c_bool], text),
    ):
        function = getattr(functions, f"llamaaddon_format_{name}")
        function.argtypes, function.restype = takes, gives
    return functions


def _result(text: bytes) -> dict[str, Any]:
    result: dict[str, Any] = json.loads(text)
    if "error" in result:
        raise ValueError(result["error"])
    return result

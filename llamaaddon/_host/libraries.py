"""Makes sure that this process never runs on a mixture of two llama.cpp builds."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence

_PRIVATE_MARK = ".llamaaddon"  # in the file names of a default build; see vendor/llama.cpp/tailor.cmake
_REMEDY = "install llamaaddon without LLAMAADDON_LLAMA_PREFIX, which gives its libraries names of their own"


def claim(linked: Sequence[str]) -> str:
    """Check that the loader chose the bundled libraries, given the files it chose. Returns their folder."""
    import importlib.util

    extension = importlib.util.find_spec("llamaaddon._addon")
    assert extension is not None
    assert extension.origin is not None
    folder = os.path.realpath(os.path.join(os.path.dirname(extension.origin), "lib"))
    for file in linked:
        # auditwheel may move the libraries to a folder of its own, named after the package.
        if os.path.realpath(os.path.dirname(file)) not in (folder, os.path.dirname(folder) + ".libs"):
            raise ImportError(
                f"another llama.cpp is already loaded into this process ({file}), and llamaaddon would "
                f"run on it instead of its own. Use separate processes, or {_REMEDY}."
            )
    if not all(_PRIVATE_MARK in os.path.basename(file) for file in linked):
        sys.meta_path.insert(0, _RefuseLlamaCpp())
    return folder


def shares_our_ggml(module: str, our_function: int) -> bool:
    """False if a back-end module would run on a ggml of its own, given our `ggml_tensor_overhead`."""
    import ctypes

    try:
        function = ctypes.CDLL(module).ggml_tensor_overhead
    except (OSError, AttributeError):
        return True  # llama.cpp's loader fails too, and gives the message
    return ctypes.cast(function, ctypes.c_void_p).value == our_function


class _RefuseLlamaCpp:
    """With the usual library names, `llama_cpp` would get our ggml in place of its own."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == "llama_cpp":
            raise ImportError(
                "llama_cpp cannot be imported after this build of llamaaddon: their libraries have the same "
                f"names and would be mixed. Use separate processes, or {_REMEDY}."
            )

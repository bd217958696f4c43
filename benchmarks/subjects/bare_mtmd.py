"""The baseline for images: mtmd's own helper on llama.cpp's kernels, through its C API. See protocol.py."""

import ctypes
import os
from time import perf_counter
from typing import Any

import numpy as np

import llamaaddon
from llamaaddon import _addon

_POINTER, _SIZE = ctypes.c_void_p, ctypes.c_size_t
_LIBRARIES = ctypes.CDLL(_addon.__file__)  # their functions are found among its dependencies


class _Options(ctypes.Structure):
    """Room for any of llama.cpp's option structures. At this size each is passed in memory."""

    _fields_ = [("words", ctypes.c_uint32 * 128)]


class _Text(ctypes.Structure):
    _fields_ = [
        ("text", ctypes.c_char_p),
        ("size", _SIZE),
        ("adds", ctypes.c_bool),
        ("parses", ctypes.c_bool),
    ]


def _call(name: str, result: Any, *arguments: Any) -> Any:
    function = getattr(_LIBRARIES, name)
    function.restype = result
    value = function(*arguments)
    if result is _POINTER and not value:
        raise RuntimeError(f"{name} failed")
    return _POINTER(value) if result is _POINTER else value


class Mtmd:
    def __init__(self, model: Any, projector: Any, threads: int, context_size: int = 2048) -> None:
        llamaaddon.probe()  # which loads the back ends
        options = _call("llama_model_default_params", _Options)
        options.words[4] = 0  # n_gpu_layers
        self._model = _call("llama_model_load_from_file", _POINTER, os.fsencode(model), options)
        options = _call("llama_context_default_params", _Options)
        options.words[0] = context_size
        self._context = _call("llama_init_from_model", _POINTER, self._model, options)
        _call("llama_set_n_threads", None, self._context, threads, threads)
        options = _call("mtmd_context_params_default", _Options)
        options.words[0], options.words[5] = 0, threads  # use_gpu and n_threads
        self._mtmd = _call("mtmd_init_from_file", _POINTER, os.fsencode(projector), self._model, options)

    def close(self) -> None:
        _call("mtmd_free", None, self._mtmd)
        _call("llama_free", None, self._context)
        _call("llama_model_free", None, self._model)

    def logits(self, prompt: str, images: list[Any]) -> Any:
        """After a prompt that has "<__media__>" for each of the RGB arrays, with nothing cached."""
        _call("llama_memory_clear", None, _call("llama_get_memory", _POINTER, self._context), True)
        bitmaps = [_call("mtmd_bitmap_init", _POINTER, *it.shape[1::-1], it.tobytes()) for it in images]
        chunks, encoded = _call("mtmd_input_chunks_init", _POINTER), prompt.encode()
        text, listed = _Text(encoded, len(encoded), True, True), (_POINTER * len(images))(*bitmaps)
        where = 0, 0, 512, True, ctypes.byref(ctypes.c_int32())
        if _call(
            "mtmd_tokenize",
            ctypes.c_int32,
            self._mtmd,
            chunks,
            ctypes.byref(text),
            listed,
            _SIZE(len(images)),
        ) or _call("mtmd_helper_eval_chunks", ctypes.c_int32, self._mtmd, self._context, chunks, *where):
            raise RuntimeError("mtmd could not read the prompt")
        self.prompt_tokens = _call("mtmd_helper_get_n_tokens", _SIZE, chunks)
        _call("mtmd_input_chunks_free", None, chunks)
        for bitmap in bitmaps:
            _call("mtmd_bitmap_free", None, bitmap)
        vocabulary = _call("llama_model_get_vocab", _POINTER, self._model)
        size = _call("llama_vocab_n_tokens", ctypes.c_int32, vocabulary)
        row = _call("llama_get_logits_ith", ctypes.POINTER(ctypes.c_float), self._context, -1)
        return np.ctypeslib.as_array(row, (size,)).copy()


class Jobs:
    def __init__(self, setup: dict[str, Any]) -> None:
        self._setup, self._mtmd = setup, None
        self.hello = {"version": _addon._llama_version()}

    def look(self, job: dict[str, Any]) -> dict[str, Any]:
        """The picture is decoded before the clock starts."""
        from PIL import Image

        setup, pixels = self._setup, np.asarray(Image.open(job["picture"]).convert("RGB"))
        self._mtmd = self._mtmd or Mtmd(
            setup["model"], job["projector"], setup["threads"], setup["context_size"]
        )
        start = perf_counter()
        token = int(self._mtmd.logits(job["prompt"], [pixels]).argmax())
        return {"seconds": perf_counter() - start, "token": token, "prompt_tokens": self._mtmd.prompt_tokens}


if __name__ == "__main__":
    from protocol import serve

    serve(Jobs)

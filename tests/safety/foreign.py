"""What another llama.cpp program would write and read: llama.cpp's own state functions, through ctypes."""

import ctypes
import os

from llamaaddon import _addon

POINTER, SIZE, INT = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int32


class Options(ctypes.Structure):
    """Room for any of llama.cpp's option structures. At this size each is passed in memory."""

    _fields_ = [("words", ctypes.c_uint32 * 128)]


class Batch(ctypes.Structure):
    _fields_ = [("count", INT), ("arrays", POINTER * 6)]


def call(name, result, *arguments):
    function = getattr(ctypes.CDLL(_addon.__file__), f"llama_{name}")  # found among its dependencies
    function.restype = result
    value = function(*arguments)
    return POINTER(value) if result is POINTER else value


class Program:
    """A context with two sequences of 256 tokens, as `kit.open_context` makes."""

    def __init__(self, model_path):
        options = call("model_default_params", Options)
        self.model = call("model_load_from_file", POINTER, os.fsencode(model_path), options)
        options = call("context_default_params", Options)
        options.words[0], options.words[3] = 512, 2  # n_ctx and n_seq_max
        self.context = call("init_from_model", POINTER, self.model, options)
        call("set_n_threads", None, self.context, 1, 1)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        call("free", None, self.context)
        call("model_free", None, self.model)

    def save(self, path, tokens):
        """Evaluate the tokens and write the file. Returns the same state as llama.cpp keeps it in memory."""
        ids = (INT * len(tokens))(*tokens)
        assert call("decode", INT, self.context, call("batch_get_one", Batch, ids, len(ids))) == 0
        assert call("state_seq_save_file", SIZE, self.context, os.fsencode(path), 0, ids, SIZE(len(ids)))
        state = ctypes.create_string_buffer(call("state_seq_get_size", SIZE, self.context, 0))
        assert call("state_seq_get_data", SIZE, self.context, state, SIZE(len(state)), 0) == len(state)
        return state.raw

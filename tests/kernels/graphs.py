"""Builds and computes small graphs through ggml's own C interface, with or without our kernels."""

import ctypes
import functools
from ctypes import c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from llamaaddon import _addon, loadBackends

_PLAIN = {
    np.dtype(numpy): Type[name]
    for name, numpy in {"F32": "f4", "F16": "f2", "I32": "i4", "I64": "i8"}.items()
}
_WEIGHTS_USAGE = 1


class _InitParams(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("buffer", c_void_p), ("no_alloc", c_bool))


@functools.cache
def _library():
    loadBackends()
    [file] = Path(_addon.__file__).with_name("lib").glob("libggml.*")
    return ctypes.CDLL(str(file))


def call(name, *arguments, result=c_void_p):
    """Python's floats go as floats, and its integers as 64 bits, which also serves for narrower ones."""
    function = _library()[f"ggml_{name}"]
    function.restype = result
    kinds = {float: c_float, int: c_int64, Type: c_int64}
    returned = function(*(kinds.get(type(value), lambda same: same)(value) for value in arguments))
    return c_void_p(returned) if result is c_void_p else returned


def dequantize(raw, kind):
    """By the gguf package, which shares no code with ggml's C or with ours."""
    return gguf.dequantize(raw, kind).astype(np.float64)


class Graph:
    """`kernels` is an instruction set's handle, or 0 for none. Other attributes are ggml's operations."""

    def __init__(self, kernels, threads=2):
        self._kernels = kernels
        self._cpu = call("backend_dev_by_type", 0)
        self._backend = _addon._with_kernels(kernels, lambda: call("backend_dev_init", self._cpu, None))
        self._context = call("init", _InitParams(1 << 22, None, True))
        self._allocator = call("gallocr_new", call("backend_cpu_buffer_type"))
        self._graph = None
        self._buffers = []
        self._function("set_n_threads", None, c_void_p, c_int)(self._backend, threads)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        call("backend_free", self._backend)
        call("gallocr_free", self._allocator)
        for buffer in self._buffers:
            call("backend_buffer_free", buffer)
        call("free", self._context)

    def __getattr__(self, operation):
        return functools.partial(call, operation, self._context)

    def input(self, array, kind=None):
        """A tensor in plain memory. With `kind`, the array holds its bytes."""
        return self._place(self._describe(array, kind), array, call("backend_cpu_buffer_type"))

    def weights(self, raw, kind, packed=True):
        """A matrix in the first buffer type that agrees to multiply it, as llama.cpp's loader chooses."""

        def load():
            tensor = self._describe(raw, kind)
            return self._place(tensor, raw, self._buffer_type_for(tensor, raw, kind) if packed else None)

        tensor = _addon._with_kernels(self._kernels, load, loading=True)
        call("backend_buffer_set_usage", self._buffers[-1], _WEIGHTS_USAGE)
        return tensor

    @property
    def last_buffer(self):
        return call("backend_buffer_name", self._buffers[-1], result=c_char_p).decode()

    def view(self, tensor, counts, strides, start=0):
        """Innermost axis first. The strides of the later axes, and the start, count floats."""
        return getattr(self, f"view_{len(counts)}d")(
            tensor, *counts, *(4 * each for each in (*strides, start))
        )

    def on_abort(self, callback):
        kind = ctypes.CFUNCTYPE(c_bool, c_void_p)
        self._callback = kind(lambda _: callback())
        self._function("set_abort_callback", None, c_void_p, kind, c_void_p)(
            self._backend, self._callback, None
        )

    def build(self, *outputs, before=()):
        """Intermediate results share memory, as they do in llama.cpp."""
        self._graph = self.new_graph()
        for node in before:
            call("build_forward_expand", self._graph, node)
        for output in outputs:
            call("set_output", output)
            call("build_forward_expand", self._graph, output)
        assert call("gallocr_alloc_graph", self._allocator, self._graph, result=c_bool)

    def run(self):
        """Returns ggml's status, which is 0 for success."""
        return call("backend_graph_compute", self._backend, self._graph, result=c_int)

    def compute(self, output, shape, dtype=np.float32):
        self.build(output)
        assert self.run() == 0
        return self.read(output, shape, dtype)

    def read(self, tensor, shape, dtype=np.float32):
        array = np.empty(shape, dtype)
        assert array.nbytes == call("nbytes", tensor, result=c_size_t)
        call("backend_tensor_get", tensor, array.ctypes, 0, array.nbytes)
        return array

    def _function(self, name, *signature):
        registry = call("backend_dev_backend_reg", self._cpu)
        address = call("backend_reg_get_proc_address", registry, f"ggml_backend_{name}".encode())
        return ctypes.CFUNCTYPE(*signature)(address.value)

    def _describe(self, array, kind):
        shape = array.shape if kind is None else gguf.quant_shape_from_byte_shape(array.shape, kind)
        return self.new_tensor_4d(_PLAIN[array.dtype] if kind is None else kind, *[*shape[::-1], 1, 1, 1][:4])

    def _place(self, tensor, array, buffer_type):
        buffer_type = buffer_type or call("backend_cpu_buffer_type")
        size = call("backend_buft_get_alloc_size", buffer_type, tensor, result=c_size_t)
        self._buffers.append(call("backend_buft_alloc_buffer", buffer_type, size))
        call(
            "backend_tensor_alloc",
            self._buffers[-1],
            tensor,
            call("backend_buffer_get_base", self._buffers[-1]),
        )
        array = np.ascontiguousarray(array)
        call("backend_tensor_set", tensor, array.ctypes, 0, array.nbytes)
        return tensor

    def _buffer_type_for(self, tensor, raw, kind):
        *outer, _, columns = gguf.quant_shape_from_byte_shape(raw.shape, kind)
        if outer:
            tokens, experts = (
                self.new_tensor_3d(Type.F32, columns, 1, 512),
                self.new_tensor_2d(Type.I32, 1, 512),
            )
            product = self.mul_mat_id(tensor, tokens, experts)
        else:
            product = self.mul_mat(tensor, self.new_tensor_2d(Type.F32, columns, 512))
        buffer = c_void_p.from_address(tensor.value + 8)  # the field after its type
        listed = self._function("dev_get_extra_bufts", ctypes.POINTER(c_void_p), c_void_p)(self._cpu)
        for address in iter(iter(listed).__next__, None):
            buffer.value = call("backend_buft_alloc_buffer", c_void_p(address), 0).value
            agrees = call("backend_dev_supports_op", self._cpu, product, result=c_bool)
            call("backend_buffer_free", buffer)
            buffer.value = None
            if agrees:
                return c_void_p(address)
        return None

# src/addon/rwkv, as Cython sees it. The headers hold the contracts.
from libc.stdint cimport int32_t, int64_t
from libcpp cimport bool as cbool
from libcpp.atomic cimport atomic
from libcpp.memory cimport unique_ptr
from libcpp.string cimport string
from libcpp.vector cimport vector

cimport kernels
from native_errors cimport raise_in_python


cdef extern from "rwkv/network.hpp" namespace "addon::rwkv" nogil:
    enum class Version:
        k4
        k5
        k7a

    cppclass Shape:
        int64_t vocabulary, width, layers, head_size
        int64_t state_size()

    cppclass Network:
        @staticmethod
        unique_ptr[Network] load(
            string path, const char* mapping, size_t size, Version, kernels.Choice, atomic[cbool]& aborted
        ) except +raise_in_python
        cbool evaluate(vector[int32_t] tokens, float* state, float* logits, int rows) except +raise_in_python
        const Shape& shape()
        int threads
        cbool threads_are_fixed

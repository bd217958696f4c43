# The C++ of images/, as Cython sees it. The header holds the contracts.
from libc.stdint cimport int32_t, uint32_t
from libcpp cimport bool as cbool
from libcpp.atomic cimport atomic
from libcpp.map cimport map
from libcpp.memory cimport shared_ptr
from libcpp.string cimport string
from libcpp.vector cimport vector

from native cimport Model
from native_errors cimport raise_in_python


cdef extern from "images/projector.hpp" namespace "addon" nogil:
    const cbool kIsBuilt "addon::Projector::kIsBuilt"
    map[string, string] settings_of(string path) except +raise_in_python

    cppclass Piece:
        vector[int32_t] tokens
        int cells
        int positions
        int columns
        cbool is_whole

    cppclass Tiles:
        vector[Piece] pieces

    cppclass Projector:
        @staticmethod
        shared_ptr[Projector] load(shared_ptr[Model], string path, int threads, int) except +raise_in_python
        Tiles cut(uint32_t width, uint32_t height, const unsigned char* pixels) except +raise_in_python
        cbool encode(Tiles& tiles, size_t piece, float* rows, atomic[cbool]& abort) except +raise_in_python
        int width

# The one translator from C++ exceptions to Python's.
cdef extern from "runtime/process.hpp" namespace "addon":
    void raise_in_python()

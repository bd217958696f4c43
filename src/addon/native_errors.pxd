# The one translator from C++ exceptions to Python's.
cdef extern from "process.hpp" namespace "addon":
    void raise_in_python()

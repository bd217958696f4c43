# src/kernels, as Cython sees it. The header holds the contracts.
from libc.stdint cimport uint8_t
from libcpp.vector cimport vector

from native_errors cimport raise_in_python


cdef extern from "kernels/kernels.hpp" namespace "kernels" nogil:
    cppclass InstructionSet:
        pass

    cppclass Offer:
        const char* name
        const InstructionSet* set
        const char* obstacle

    enum Weights "kernels::Choice::Weights":
        kLeaveToGgml "kernels::Choice::kLeaveToGgml"
        kLeave "kernels::Choice::kLeave"
        kPackRead "kernels::Choice::kPackRead"
        kPackMapped "kernels::Choice::kPackMapped"

    cppclass Shortlist:
        vector[uint8_t] groups

    cppclass Choice:
        const InstructionSet* set
        Weights weights

    cppclass Scope:
        Scope(Choice choice)

    vector[Offer] offers() except +raise_in_python
    void install()

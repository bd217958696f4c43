# The C++ behind devices and RPC workers, as Cython sees it. The headers hold the contracts.
from libcpp cimport bool as cbool
from libcpp.memory cimport shared_ptr, unique_ptr
from libcpp.string cimport string
from libcpp.vector cimport vector

from ggml cimport ggml_backend_dev_props, ggml_backend_dev_t, ggml_backend_reg_t
from llama cimport llama_context_params
from native cimport Model
from native_errors cimport raise_in_python


cdef extern from "devices/device.hpp" namespace "addon" nogil:
    const char* kStuck
    string measure(ggml_backend_dev_t device, ggml_backend_dev_props& properties) except +raise_in_python
    void abandon(ggml_backend_reg_t backend)


cdef extern from "devices/relay.hpp" namespace "addon" nogil:
    cppclass Relay:
        Relay(int listener, int worker, int greeting_seconds) except +raise_in_python

        @staticmethod
        cbool available()


cdef extern from "devices/remote.hpp" namespace "addon" nogil:
    cppclass Remote:
        Remote(string address, string endpoint, unique_ptr[Relay] relay) except +raise_in_python
        cbool usable()
        void check() except +raise_in_python
        const string address
        vector[ggml_backend_dev_t] devices

    void serve(string endpoint, vector[ggml_backend_dev_t] devices, int threads) except +raise_in_python


cdef extern from "model/model.hpp" namespace "addon" nogil:
    void keep_workers(Model& model, vector[shared_ptr[Remote]] workers) except +raise_in_python

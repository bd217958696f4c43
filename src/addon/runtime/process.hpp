// What the Cython classes need from the process and cannot say in Cython.
#pragma once

#include <Python.h>

#include <string>

#include "sampling/grammar.hpp"

#ifndef _WIN32
#include <dlfcn.h>
#endif

namespace addon {

// Set on threads that run queued work. They pass the reservations that hold other callers back.
inline thread_local bool on_worker_thread = false;

inline PyObject* grammar_error = nullptr;
inline PyObject* backend_error = nullptr;

// Turns the C++ exception being handled into a Python one.
inline void raise_in_python() {
    const auto raise = [](PyObject* type, const char* text) {
        PyObject* message = PyUnicode_DecodeUTF8(text, Py_ssize_t(std::char_traits<char>::length(text)), "replace");
        if (message) PyErr_SetObject(type, message);
        Py_XDECREF(message);
    };
    try {
        throw;
    } catch (const GrammarTooSlow& error) {
        raise(grammar_error, error.what());
    } catch (const WorkerLost& error) {
        raise(backend_error, error.what());
    } catch (const std::bad_alloc&) {
        PyErr_NoMemory();
    } catch (const std::exception& error) {
        raise(PyExc_RuntimeError, error.what());
    }
}

// The files that the loader really took llama, ggml and ggml-base from.
inline std::vector<std::string> linked_libraries() {
    std::vector<std::string> files;
#ifndef _WIN32
    for (void* function : {reinterpret_cast<void*>(&llama_backend_init), reinterpret_cast<void*>(&ggml_backend_reg_count),
                           reinterpret_cast<void*>(&ggml_init)}) {
        Dl_info found;
        if (dladdr(function, &found)) files.emplace_back(found.dli_fname);
    }
#endif
    return files;
}

}  // namespace addon

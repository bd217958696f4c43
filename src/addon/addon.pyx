# cython: language_level=3, annotation_typing=False, nonecheck=True, auto_pickle=False
# cython: unraisable_tracebacks=False
"""The native layer: blocking, memory-safe, and unaware of asyncio."""

from cpython.exc cimport PyErr_CheckSignals
from cpython.ref cimport PyObject
from cython.operator cimport dereference
from libc.float cimport FLT_MAX, FLT_MIN
from libc.math cimport INFINITY, NAN
from libc.stdint cimport INT32_MAX, INT32_MIN, INT64_MAX, INT64_MIN, UINT32_MAX
from libc.stdint cimport int32_t, int64_t, uint8_t, uint32_t, uint64_t, uintptr_t
from libc.string cimport memset, strcpy
from libcpp cimport bool as cbool
from libcpp.atomic cimport atomic
from libcpp.memory cimport make_shared, shared_ptr, unique_ptr, weak_ptr
from libcpp.pair cimport pair
from libcpp.string cimport string
from libcpp.string_view cimport string_view
from libcpp.utility cimport move
from libcpp.vector cimport vector

cimport devices
cimport ggml
cimport kernels
cimport llama
cimport native
cimport rwkv

import contextlib
import operator
import os
import threading
import weakref
from collections.abc import Mapping

from llamaaddon import types
from llamaaddon.errors import (
    BackendError,
    ContextBusyError,
    ContextFullError,
    DecodeError,
    DisposedError,
    GrammarError,
    ModelLoadError,
)

native.grammar_error = <PyObject*>GrammarError
native.backend_error = <PyObject*>BackendError

include "runtime/arguments.pyx"
include "runtime/log.pyx"
include "runtime/resource.pyx"
include "devices/backend.pyx"
include "devices/devices.pyx"
include "model/kernels.pyx"
include "model/load.pyx"
include "AddonModel.pyx"
include "model/model_loading.pyx"
include "model/architectures.pyx"
include "AddonModelLora.pyx"
include "AddonGrammar.pyx"
include "sampling/report.pyx"
include "AddonSampler.pyx"
include "sampling/engine_sampler.pyx"
include "context/context_base.pyx"
include "context/sequences.pyx"
include "AddonContext.pyx"
include "context/checkpoints.pyx"
include "context/engine_context.pyx"
include "images/projector.pyx"
include "rwkv/network.pyx"

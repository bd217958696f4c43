"""Starting llama.cpp: its libraries, its log and its back ends."""

from __future__ import annotations

import os
import threading

from llamaaddon import _addon
from llamaaddon._host import backends, libraries, llama_log
from llamaaddon._host.logger import forward_to_logging
from llamaaddon.errors import BackendError
from llamaaddon.types import LlamaNuma, StrPath

_FORKED = "its driver started before this process forked; use the 'spawn' start method"
_FOLDER = libraries.claim(_addon._linked_libraries())  # before any call into llama.cpp: it must be our copy
_addon._capture_log(forward_to_logging)

flush_log = _addon._flush_log
llama_version = _addon._llama_version
registry_lock = threading.RLock()
module_messages: dict[str, str] = {}  # by back end: what went wrong when its module was last tried
cpu_variant: str | None = None  # once started, unless the build has only one
_started = False


def start() -> None:
    """Load the bundled back ends and start llama.cpp, once. Every first use comes through here."""
    global _started, cpu_variant
    with registry_lock:
        if _started:
            return
        for name, file in backends.modules_in(_FOLDER):
            _load_module(name, file)
        # This picks the best CPU variant. It would load the rest too, but keeps quiet about failures.
        with _addon._Transcript() as transcript:
            _addon._load_best_backends(_FOLDER)
        cpu_variant = next(iter(llama_log.find("cpu variant", transcript.text())), None)
        if "cpu" not in loaded_backends():
            raise BackendError(f"no CPU back end in {_FOLDER} runs on this machine")
        _addon._init_backends()
        _started = True
    flush_log()


def loaded_backends() -> list[str]:
    return [backends.family(name) for name in _addon._backend_names()]


def _load_module(name: str, file: str) -> None:
    """Load a back end unless it is there already; a second copy would list each device twice."""
    if name not in loaded_backends() and module_messages.get(name) != _FORKED:
        with _addon._Transcript() as transcript:
            loaded = _addon._load_backend(file)
        module_messages[name] = transcript.problems(3) or (
            "" if loaded else f"{file} does not suit this machine"
        )


def _leave_the_parents_drivers() -> None:
    """CUDA and HIP fail in a forked child, and llama.cpp queries them even to use the CPU."""
    global registry_lock
    registry_lock = threading.RLock()  # the thread that held it is gone
    for index, name in reversed(list(enumerate(loaded_backends() if _started else ()))):
        if name in ("cuda", "hip") and _addon._abandon_backend(index):
            module_messages[name] = _FORKED


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_the_parents_drivers)


def loadBackends(forceLoadLibrariesSearchPath: StrPath | None = None) -> None:
    """Load the bundled back ends, as any first use does, and those in the folder that are not loaded yet.

    A module that cannot be loaded is not an error: `probe()` gives the loader's message.
    """
    start()
    if forceLoadLibrariesSearchPath is None or forceLoadLibrariesSearchPath == "":
        return
    with registry_lock:
        for name, file in backends.modules_in(_addon._path(forceLoadLibrariesSearchPath, "the folder")):
            if name in loaded_backends() or libraries.shares_our_ggml(
                file, _addon._tensor_overhead_address()
            ):
                _load_module(name, file)
            else:
                module_messages[name] = f"{file} is linked to another llama.cpp than llamaaddon's"
    flush_log()


def setNuma(numa: LlamaNuma | None = None) -> None:
    """Choose how threads are placed on NUMA nodes. Call it before loading a model; False does nothing."""
    if numa is not None and numa is not False:
        start()
        _addon._init_numa(numa)
        flush_log()


def setEnv(key: str, value: str | None = None, overwrite: bool = True) -> bool:
    """Set an environment variable, for llama.cpp and in `os.environ`; None or "" removes it.

    Returns False if the system refuses the name or the value. Call it before starting the back ends.
    """
    if not isinstance(key, str) or not isinstance(value, str | None):
        raise TypeError(f"key and value must be str, not {type(key).__name__} and {type(value).__name__}")
    may_replace = _addon._checked_flag(overwrite, "overwrite")
    try:
        if not value:
            os.unsetenv(key)
            os.environ.pop(key, None)
        elif may_replace or key not in os.environ:
            os.environ[key] = value
    except (OSError, ValueError):
        return False
    return True


def systemInfo() -> str:
    """The features that each loaded back end was compiled with, such as "CPU : AVX2 = 1 | ..."."""
    start()
    return _addon._system_info()

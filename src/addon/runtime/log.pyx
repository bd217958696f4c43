# Delivers llama.cpp's queued log to Python, and finds the reason for a failure in it.

cdef object _logger = None, _default_logger = None
cdef int _log_level = 5, _log_ceiling = 6


def _capture_log(default: Callable[[int, str], object]) -> None:
    global _default_logger
    _default_logger = default
    native.install_log_hooks()


def setLogger(logger: Callable[[int, str], object] | None) -> None:
    """Send llama.cpp's log to `logger(level, text)`; None restores `logging.getLogger("llamaaddon")`.

    The text comes in fragments, not lines, when the call that logged it has finished. An exception
    from the logger goes to `sys.unraisablehook` and does not fail that call.
    """
    global _logger
    if logger is not None and not callable(logger):
        raise _wrong_type("logger", "callable or None", logger)
    _flush_log()
    _logger = logger


def setLoggerLogLevel(level: int) -> None:
    """Pass on messages up to `level`: 0 none, 1 fatal, 2 error, 3 warning, 4 info, 5 plain, 6 debug.

    The default is 5.
    """
    global _log_level
    _log_level = _integer(level, "level", 0, 6)
    native.set_log_level(min(_log_level, _log_ceiling))


def setLoggerLogLevelOverride(level: int | None = None) -> None:
    """Hold back messages above `level`, whatever `setLoggerLogLevel` allows. None lifts that."""
    global _log_ceiling
    _log_ceiling = 6 if level is None else _integer(level, "level", 0, 6)
    native.set_log_level(min(_log_level, _log_ceiling))


# Keeps the order when several threads flush, and keeps a logger that logs from calling itself.
cdef object _delivering = threading.Lock()


def _renew_log_lock() -> None:
    global _delivering
    _delivering = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_log_lock)  # the thread that held it is gone


def _flush_log() -> None:
    lock = _delivering
    if not native.log_is_pending() or native.on_worker_thread or not lock.acquire(blocking=False):
        return
    try:
        for level, text in list(native.take_log()):
            try:
                (_logger or _default_logger)(level, text.decode("utf-8", "replace"))
            except Exception as error:
                _report_logger_failure(error)
    finally:
        lock.release()


cdef void _report_logger_failure(error) noexcept:
    raise error  # having nowhere to go, it reaches sys.unraisablehook


cdef str _without_origin(str text):
    """A logged line, without the name of the C++ function that logged it."""
    return text.strip().split(": ", 1)[-1]


cdef class _Transcript:
    """Collects what llama.cpp logs on this thread inside a `with` block. Blocks cannot be nested."""

    cdef list entries
    cdef bint secret

    def __init__(self, secret: bool = False) -> None:
        """If it is `secret`, the user's logger gets none of it."""
        self.secret = secret

    def __enter__(self) -> _Transcript:
        native.start_transcript(self.secret)
        return self

    def __exit__(self, *exception: object) -> None:
        self.entries = [(level, text.decode("utf-8", "replace")) for level, text in native.take_transcript()]

    def text(self, level: int = 6) -> str:
        return "".join([text for logged, text in self.entries if logged <= level])

    def problems(self, level: int = 2) -> str:
        """The logged errors as one text; with level 3, the warnings too."""
        found = [_without_origin(text) for logged, text in self.entries if logged <= level]
        return "; ".join(dict.fromkeys(filter(None, found)))

    def reason(self) -> str:
        return self.problems() or "llama.cpp gave no reason"

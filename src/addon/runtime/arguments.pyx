# Turns Python arguments into C values and back. Each error names the argument, its value and what is allowed.


cdef str _shown(value):
    if isinstance(value, int) and value.bit_length() > 128:
        return f"an integer of {value.bit_length()} bits"
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


cdef _wrong_type(str name, str wanted, value):
    return TypeError(f"{name} must be {wanted}, not {type(value).__name__} ({_shown(value)})")


cdef bint _is_boolean(value):
    return isinstance(value, bool) or type(value).__name__ in ("bool", "bool_")  # NumPy's, not imported


cdef bint _flag(value, str name) except -1:
    if not _is_boolean(value):
        raise _wrong_type(name, "True or False", value)
    return value


cdef _flag_or_auto(dict options, str name):
    value = options.get(name, "auto")
    if isinstance(value, str) and value == "auto":
        return "auto"
    if not _is_boolean(value):
        raise _wrong_type(name, 'True or False, or "auto"', value)
    return bool(value)


def _checked_flag(value: object, name: str) -> bool:
    return _flag(value, name)


cdef _whole(value, str name):
    if type(value) is int:
        return value
    if not _is_boolean(value):
        with contextlib.suppress(TypeError):
            return operator.index(value)
    raise _wrong_type(name, "an integer", value)


cdef int64_t _integer(value, str name, int64_t low, int64_t high, error=ValueError) except? -1:
    value = _whole(value, name)
    if not low <= value <= high:
        raise error(f"{name} must be between {low} and {high}, not {_shown(value)}")
    return value


def _checked_integer(value: object, name: str, low: int, high: int) -> int:
    return _integer(value, name, low, high)


cdef double _real(value, str name, double low=-FLT_MAX, double high=FLT_MAX) except? -1:
    cdef double number
    if type(value) not in (float, int):
        kind = getattr(getattr(value, "dtype", None), "kind", "f")  # NumPy would convert any of its values
        is_real = kind in ("f", "i", "u") and not getattr(value, "ndim", 0)
        if isinstance(value, (bool, complex)) or not hasattr(value, "__float__") or not is_real:
            raise _wrong_type(name, "a number", value)
    try:
        number = value
    except OverflowError:
        number = NAN
    if not low <= number <= high:
        raise ValueError(f"{name} must be a number between {low:g} and {high:g}, not {_shown(value)}")
    return number


cdef list _items(values, str name):
    """Any sequence or one-dimensional array, as a list of our own that no other thread can change."""
    if type(values) is list:
        return list(values)
    items = values.tolist() if hasattr(values, "tolist") else values
    if isinstance(items, (str, bytes, bytearray, dict)) or not hasattr(items, "__getitem__"):
        raise _wrong_type(name, "a sequence or an array", values)
    return list(items)


cdef vector[int32_t] _tokens(values, str name, int vocabulary_size) except *:
    cdef vector[int32_t] tokens
    cdef str label = f"each token id in {name}"
    for value in _items(values, name):
        tokens.push_back(_integer(value, label, 0, vocabulary_size - 1))
    return tokens


cdef bytes _text(value, str name):
    if not isinstance(value, str):
        raise _wrong_type(name, "a str", value)
    try:
        return str.encode(value)
    except UnicodeEncodeError as error:
        error.reason = f"{name} has a lone surrogate, which is not text"
        raise


cdef bytes _c_text(value, str name, Py_ssize_t limit):
    """Text for a C string of at most `limit` bytes."""
    cdef bytes text = _text(value, name)
    if b"\0" in text or len(text) > limit:
        raise ValueError(f"{name} must be at most {limit} bytes with no NUL, not {_shown(value)}")
    return text


def _path(value: object, name: str) -> str:
    """The absolute form of a path argument, which a later change of folder leaves alone."""
    if not isinstance(value, (str, os.PathLike)):
        raise _wrong_type(name, "a str or an os.PathLike", value)
    path = os.fsdecode(value)
    if not path or b"\0" in os.fsencode(path):
        raise ValueError(f"{name} must not be empty or contain NUL: {path!r}")
    return path if os.path.isabs(path) else os.path.join(os.getcwd(), path)


cdef bytes _narrow(str path):
    """A path for the two calls of llama.cpp's that take it in Windows' code page. The others take UTF-8."""
    return path.encode("mbcs", "replace") if os.name == "nt" else os.fsencode(path)


def _merge_options(mapping: object, keywords: Mapping[str, Any], schema: type) -> dict[str, Any]:
    """The options that are not None. A key that the TypedDict `schema` lacks raises `TypeError`."""
    if mapping is None:
        mapping = {}
    if not isinstance(mapping, Mapping):
        raise TypeError(f"options must be a mapping or keywords, not {type(mapping).__name__}")
    known = schema.__annotations__
    for key in (*mapping, *keywords):
        if key not in known:
            raise TypeError(f"unknown option {key!r}; {_suggest(str(key), known)}")
        if key in mapping and key in keywords:
            raise TypeError(f"the option {key!r} is given twice")
    return {key: value for key, value in {**mapping, **keywords}.items() if value is not None}


cdef str _suggest(str key, names):
    import difflib

    known = [name for name in names if not name.startswith("_")]
    plain = {name.lower().replace("_", ""): name for name in known}
    nearest = difflib.get_close_matches(key.lower().replace("_", ""), plain, n=1, cutoff=0.5)
    return f"did you mean {plain[nearest[0]]!r}?" if nearest else f"the options are {', '.join(known)}"


cdef _check_instance(value, type kind, str name):
    if not isinstance(value, kind):
        raise _wrong_type(name, f"an {kind.__name__}", value)


cdef str _decoded(const char* text):
    return "" if text == NULL else text.decode("utf-8", "replace")


cdef _array(const void* data, size_t count, str dtype):
    """A NumPy copy of `count` four-byte values."""
    import numpy

    return numpy.frombuffer(bytearray((<const char*>data)[:4 * count]) if count else bytearray(), dtype)

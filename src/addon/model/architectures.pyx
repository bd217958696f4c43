# The architectures that llama.cpp knows.


def _architectures() -> list[str]:
    return [name.decode() for name in native.architectures()]


def _memory_kind_of(architecture: str) -> types._MemoryKind | None:
    """None if llama.cpp knows the name but cannot load it as a model. Without a file, the window is 0."""
    cdef shared_ptr[native.Model] model
    with _Transcript(True):
        model = native.Model.of_bytes(architecture.encode())
    return _memory_kind(model.get().model, {}) if model else None

# Choosing the CPU kernels for a model.

cdef str _THEIRS = "llama.cpp"


def _kernel_sets() -> dict[str, tuple[int, str]]:
    """For each instruction set, the fastest first: its handle, or 0 and why it cannot run here."""
    return {one.name.decode(): (<uintptr_t>one.set, one.obstacle.decode()) for one in kernels.offers()}


def _choose_kernels(asked: object) -> tuple[str, int]:
    """The name and the handle that the `kernels` option comes to. llama.cpp's own have the handle 0."""
    sets = _kernel_sets() | {_THEIRS: (0, "")}
    if asked is not None and not (isinstance(asked, str) and asked in ("auto", *sets)):
        raise ValueError(f"kernels must be one of auto, {', '.join(sets)}, not {_shown(asked)}")
    name = asked if asked in sets else [name for name in sets if not sets[name][1]][0]
    handle, obstacle = sets[name]
    if obstacle:
        raise BackendError(f"the {name} kernels cannot run here: {obstacle}")
    return name, handle


cdef kernels.Weights _packing(llama.llama_load_mode mode, bint asked_to_map, bint has_room) noexcept:
    """Packed weights are a private copy, which llama.cpp neither shares nor locks."""
    if mode in (llama.LLAMA_LOAD_MODE_MLOCK, llama.LLAMA_LOAD_MODE_MMAP_MLOCK):
        return kernels.kLeave if asked_to_map else kernels.kLeaveToGgml
    if mode != llama.LLAMA_LOAD_MODE_MMAP:
        return kernels.kPackRead
    return kernels.kPackMapped if has_room and not asked_to_map else kernels.kLeave


def _with_kernels(handle: int, call: Callable[[], Any], loading: bool = False) -> Any:
    """Call something that uses ggml directly, as a model with these kernels would while it loads or after."""
    cdef kernels.Choice choice
    cdef unique_ptr[kernels.Scope] scope
    choice.set = <const kernels.InstructionSet*><uintptr_t>handle
    if loading:
        choice.weights = kernels.kPackRead
    scope.reset(new kernels.Scope(choice))
    return call()

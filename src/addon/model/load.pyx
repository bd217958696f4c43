# One attempt to load or outline a model, and the contexts that can be planned for it.

# llama.cpp can copy their sequences only whole, and rewind none.
cdef tuple _INDIVISIBLE = ("deepseek4", "deepseek41", "glm5-next", "kimi-k31", "qwen4exp")


cdef _memory_kind(llama.llama_model* model, dict metadata):
    is_indivisible = metadata.get("general.architecture") in _INDIVISIBLE
    is_recurrent = llama.llama_model_is_recurrent(model)
    return types._MemoryKind(
        has_cells=not is_recurrent,
        shares_cells=not (is_recurrent or is_indivisible or llama.llama_model_has_encoder(model)),
        recurrent=is_recurrent or is_indivisible or llama.llama_model_is_hybrid(model),
        window=llama.llama_model_n_swa(model),
        has_encoder=llama.llama_model_has_encoder(model),
    )


def _has_lazy_pages() -> bool:
    """Whether a context on the CPU takes memory only as it fills."""
    return native.kLazyPages


cdef class _Load:
    """One attempt to load a model, and its outcome."""

    cdef shared_ptr[native.Model] handle
    cdef atomic[cbool]* cancelled
    cdef atomic[cbool]* aborted
    cdef _DeviceSet device_set
    cdef bint reports
    cdef float reported
    cdef object report
    cdef readonly str log, refusal
    cdef readonly dict metadata
    cdef public str fingerprint
    cdef public bint classifies
    cdef public int offloaded
    cdef public dict log_names
    cdef public list weights

    def drop(self) -> None:
        with nogil:
            self.handle.reset()

    def memory_kind(self) -> types._MemoryKind:
        return _memory_kind(self.handle.get().model, self.metadata)

    def rehearse(self, context: types.ContextOptions, head: _Load | None = None) -> list[str]:
        """The logs of planning a context for an outline, and one for its draft head."""
        given = _merge_options(context, {}, types.ContextOptions)
        cdef llama.llama_context_params settings = _context_params(given)
        cdef unique_ptr[native.Context] planned
        cdef atomic[cbool] never
        settings.n_threads = settings.n_threads_batch = 1
        _suit_model(&settings, self.handle.get().model)
        with _Transcript(True) as planning:
            with nogil:
                planned = move(native.Context.create(self.handle, settings, &never))
        try:
            self.device_set.check()
            if not planned:
                raise ModelLoadError(f"cannot plan a context of size {settings.n_ctx}: {planning.reason()}")
            logs = [planning.text()]
            if head is not None:
                logs.append(_add_head(planned.get(), (<_Load?>head).handle, True))
            return logs
        finally:
            with _Transcript(True):
                planned.reset()


cdef str _add_head(native.Context* context, shared_ptr[native.Model] head, bint is_silent):
    """Returns the log."""
    cdef cbool is_added
    kind = _read_metadata(head.get().model)["general.architecture"].removesuffix("-assistant")
    if kind != (wanted := _read_metadata(context.model.get().model)["general.architecture"]):
        raise ModelLoadError(f"it is for a {kind} model, and this is a {wanted}")
    width = llama.llama_model_n_embd_out(head.get().model)
    if width != (wanted := llama.llama_model_n_embd_out(context.model.get().model)):
        raise ModelLoadError(f"its hidden rows have {width} values, and the model's have {wanted}")
    try:
        with _Transcript(is_silent) as transcript:
            with nogil:
                is_added = context.add_head(head)
    except RuntimeError as error:
        raise ModelLoadError(str(error)) from None
    if not is_added:
        raise ModelLoadError(transcript.reason())
    return transcript.text()


cdef cbool _on_load_progress(float fraction, void* load) noexcept nogil:
    if (<_Load>load).reports and fraction > (<_Load>load).reported:
        (<_Load>load).reported = fraction
        with gil:
            (<_Load>load).report(fraction)
    if (<_Load>load).cancelled.load() or (<_Load>load).aborted.load():
        return False
    return (<_Load>load).device_set.intact()

# A model's vision encoder.

cimport images


def _reads_images() -> bool:
    return images.kIsBuilt


def _settings_of(path: str) -> dict[str, str]:
    cdef dict found = images.settings_of(os.fsencode(path))
    return {key.decode(errors="replace"): value.decode(errors="replace") for key, value in found.items()}


cdef class _Tiles:
    """A picture as one projector has cut it."""

    cdef images.Tiles _held
    cdef object _projector

    def pieces(self) -> list[types._Piece]:
        return [
            types._Piece(piece.tokens, piece.cells, piece.positions, piece.columns, piece.is_whole)
            for piece in self._held.pieces
        ]


cdef class _Projector(_Resource):
    """Its methods raise `RuntimeError` with mtmd's reason."""

    cdef shared_ptr[images.Projector] _handle
    cdef readonly AddonModel _model

    def __init__(self, model: AddonModel) -> None:
        _check_instance(model, AddonModel, "model")
        self._construct(model)
        self._model = model

    def _read(self, path: str, threads: int, most_tokens: int) -> None:
        cdef shared_ptr[native.Model] model = self._model._hold()
        cdef shared_ptr[images.Projector] loaded
        cdef string file = os.fsencode(_path(path, "path"))
        cdef int count = _integer(threads, "threads", 1, ggml.GGML_MAX_N_THREADS)
        cdef int most = _integer(most_tokens, "most_tokens", 0, 1 << 16)
        with self._lease():
            with _Transcript() as transcript:
                with nogil:
                    loaded = images.Projector.load(model, file, count, most)
            self._check_alive()
            if not loaded:
                raise RuntimeError(transcript.reason())
            self._handle, self._ready = loaded, True

    def _cut(self, width: int, height: int, pixels: bytes | None) -> _Tiles:
        """Without `pixels`, the tiles can be counted but not encoded. Several threads may call it at once."""
        cdef _Tiles tiles = _Tiles.__new__(_Tiles)
        cdef uint32_t columns = _integer(width, "width", 1, 1 << 28)
        cdef uint32_t rows = _integer(height, "height", 1, (1 << 28) // columns)
        cdef const unsigned char* data = NULL
        if pixels is not None:
            if type(pixels) is not bytes or len(pixels) != 3 * columns * rows:
                raise ValueError(f"pixels must be {3 * columns * rows} bytes")
            data = <bytes>pixels
        self._check_process()
        self._check_ready()
        cdef shared_ptr[images.Projector] held = self._handle
        with _Transcript() as transcript:
            with nogil:
                tiles._held = held.get().cut(columns, rows, data)
        if tiles._held.pieces.empty():
            raise RuntimeError(transcript.reason())
        tiles._projector = self
        return tiles

    def _encode(self, tiles: _Tiles, piece: int) -> NDArray[np.float32]:
        """A row for each of the piece's cells."""
        import numpy

        _check_instance(tiles, _Tiles, "tiles")
        cdef _Tiles cut = tiles
        cdef float[:, ::1] view
        cdef cbool done
        cdef size_t index = _integer(piece, "piece", 0, <int64_t>cut._held.pieces.size() - 1, IndexError)
        if cut._projector is not self or not cut._held.pieces[index].cells:
            raise ValueError(f"piece {index} is not a tile of this projector")
        with self._use():
            rows = numpy.empty((cut._held.pieces[index].cells, self._handle.get().width), numpy.float32)
            view = rows
            with _Transcript() as transcript:
                with nogil:
                    done = self._handle.get().encode(cut._held, index, &view[0, 0], self._abort_flag)
            self._check_alive()
            if not done:
                raise RuntimeError(transcript.reason())
            return rows

    cdef int _free(self) except -1:
        cdef shared_ptr[images.Projector] handle = move(self._handle)
        with nogil:
            handle.reset()
        return 0

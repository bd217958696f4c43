# Batches: filling one, evaluating it, and reading what came out.


cdef class AddonContext(_Sequences):
    """Working memory for one or more sequences of a model. The constructor only records its arguments."""

    cdef native.Batch _batch
    cdef bint _has_logits
    cdef atomic[cbool] _interrupted
    cdef set _encoded  # the sequences that the encoder's one stored output covers
    cdef dict _encoder_inputs  # what each sequence was last given to encode

    def initBatch(self, size: int) -> None:
        """Replace the batch with an empty one for up to `size` tokens. Decoding does not empty it."""
        with self._use():
            limit = llama.llama_n_batch(self._handle.get().context)
            self._batch.room = _integer(size, "size (limited by batchSize and contextSize)", 1, limit)
            self._batch.entries.clear()
            self._batch.embeddings.clear()

    def addToBatch(
        self, sequenceId: int, firstTokenSequenceIndex: int, tokens: Integers, logitIndexes: Integers
    ) -> NDArray[np.uint32]:
        """Append `tokens` to the batch, at consecutive positions of one sequence.

        `logitIndexes` are ascending offsets into `tokens` whose logits are wanted. Returns the index of
        each in the whole batch, for `sampleToken` and `getLogits`. After an error the batch is unchanged.
        """
        return self._add(sequenceId, firstTokenSequenceIndex, tokens, False, logitIndexes)

    def addEmbeddingsToBatch(
        self, sequenceId: int, firstTokenSequenceIndex: int, rows: ArrayLike, logitIndexes: Integers
    ) -> NDArray[np.uint32]:
        """Like `addToBatch`, with one input embedding in place of each token. A batch holds only one kind."""
        return self._add(sequenceId, firstTokenSequenceIndex, rows, True, logitIndexes)

    cdef _add(self, sequence, position, inputs, bint embedded, outputs):
        with self._use():
            if self._batch.room == 0:
                raise RuntimeError("there is no batch: call initBatch first")
            indexes = self._append(self._batch, sequence, position, inputs, embedded, outputs)
            return _array(indexes.data(), indexes.size(), "uint32")

    cdef vector[uint32_t] _append(
        self, native.Batch& batch, sequence, position, inputs, bint embedded, outputs
    ) except *:
        """Returns the index in the batch of each output. After an error the batch is unchanged."""
        cdef native.Entry entry
        cdef vector[uint32_t] indexes
        cdef vector[int32_t] tokens
        cdef const float[:, ::1] matrix
        if embedded:
            matrix = self._input_rows(inputs)
            tokens.assign(<size_t>matrix.shape[0], -1)
        else:
            tokens = _tokens(inputs, "tokens", self._vocabulary_size)
        cdef int64_t offset = -1, count = tokens.size(), queued = batch.entries.size()
        entry.sequence, entry.output = self._sequence(sequence), False
        if queued + count > <int64_t>batch.room:
            raise ValueError(
                f"the batch holds {queued} tokens and has room for {batch.room}, so {count} more do not fit"
            )
        if queued and embedded == batch.embeddings.empty():
            raise ValueError("a batch holds either tokens or embeddings, not both")
        entry.position = _integer(position, "firstTokenSequenceIndex", 0, self._position_limit)
        if entry.position + count > self._position_limit:
            raise ValueError(
                f"{count} tokens from position {entry.position} pass the model's last position, "
                f"{self._position_limit - 1}"
            )
        for value in _items(outputs, "logitIndexes"):
            previous, offset = offset, _integer(value, "each of logitIndexes", 0, count - 1, IndexError)
            if offset <= previous:
                raise ValueError(f"logitIndexes must be strictly ascending, but {offset} follows {previous}")
            indexes.push_back(queued + offset)

        for token in tokens:
            entry.token = token
            batch.entries.push_back(entry)
            entry.position += 1
        for index in indexes:
            batch.entries[index].output = True
        if embedded and count:
            first = &matrix[0, 0]
            batch.embeddings.insert(batch.embeddings.end(), first, first + count * matrix.shape[1])
        return indexes

    cdef _input_rows(self, rows):
        import numpy

        width = llama.llama_model_n_embd_inp(self._handle.get().model.get().model)
        array = numpy.array(rows, numpy.float32, order="C")
        if array.ndim != 2 or array.shape[1] != width or not numpy.isfinite(array).all():
            raise ValueError(f"rows must be finite, with shape (n, {width}); got shape {array.shape}")
        return array

    cdef int _check_batch(self, native.Batch& batch, bint encode) except -1:
        """Refuse what llama.cpp would abort on, or would reject without saying why."""
        cdef native.Context* context = self._handle.get()
        cdef bint has_encoder = llama.llama_model_has_encoder(context.model.get().model)
        cdef bint remembers = llama.llama_get_memory(context.context) != NULL and not encode
        cdef int pooling = llama.llama_pooling_type(context.context)
        cdef vector[int32_t] expected = vector[int32_t](self._params.n_seq_max, -1)
        cdef size_t outputs = 0, size = batch.entries.size()
        if size == 0:
            raise ValueError("the batch is empty: add at least one token with addToBatch")
        if encode and not has_encoder and llama.llama_get_memory(context.context) != NULL:
            raise RuntimeError("this model has no encoder: use decodeBatch")

        pools = pooling not in (llama.LLAMA_POOLING_TYPE_NONE, llama.LLAMA_POOLING_TYPE_LAST)
        causal = llama.llama_get_causal_attn(context.context) and not batch.is_whole
        if (pools and context.embeddings) or not remembers or not causal:
            limit = llama.llama_n_ubatch(context.context)
            if size > limit:
                raise ValueError(
                    f"this model reads a batch in one pass, of at most {limit} tokens, not {size}: "
                    "raise batchSize"
                )
        for entry in batch.entries:
            if expected[entry.sequence] < 0:
                expected[entry.sequence] = context.last_position(entry.sequence) + 1 if remembers else 0
                if encode and context.last_position(entry.sequence) >= 0:
                    raise RuntimeError(
                        f"sequence {entry.sequence} still holds decoded tokens: call disposeSequence first"
                    )
                if remembers and has_encoder and entry.sequence not in (self._encoded or ()):
                    raise RuntimeError(f"the last encodeBatch must cover sequence {entry.sequence} first")
            if batch.may_skip and entry.position >= expected[entry.sequence] - (entry.row >= 0):
                expected[entry.sequence] = entry.position
            if entry.position != expected[entry.sequence]:
                raise DecodeError(
                    f"invalid batch: sequence {entry.sequence} must continue at position "
                    f"{expected[entry.sequence]}, not {entry.position}",
                    -1,
                )
            expected[entry.sequence] += 1
            outputs += entry.output or context.embeddings or not remembers
        if self._params.n_outputs_max and not has_encoder:
            _integer(outputs, "the number of outputs (limited by maxOutputs)", 0, self._params.n_outputs_max)
        return 0

    cdef int _check_code(self, int code, native.Batch& batch) except -1:
        if code == 0:
            return 0
        self._check_alive()
        if code == 1:
            added = {}
            for entry in batch.entries:
                added[entry.sequence] = added.get(entry.sequence, 0) + 1
            raise self._full(added)
        if self._handle.get().exhausted:
            if self._handle.get().model.get().is_on_stuck_device():
                raise DecodeError(_decoded(devices.kStuck), code)
            raise DecodeError(
                "a GPU ran out of memory during a batch, so this context can evaluate no more. "
                "Create a smaller one, or offload fewer layers",
                code,
            )
        messages = {
            2: "the batch was aborted",
            -1: "invalid batch: llama.cpp rejected it",
            -2: "out of memory while evaluating the batch",
        }
        raise DecodeError(messages.get(code, "a device failed while evaluating the batch"), code)

    cdef _evaluate(self, native.Batch& batch, bint encode, vector[native.Draw]& draws, int steps):
        cdef int code
        self._check_batch(batch, encode)
        for entry in batch.entries:
            steps = min(steps, self._position_limit - entry.position)
        if encode:
            self._encoded = None
        try:
            with nogil:
                code = native.steps(dereference(self._handle), batch, encode, draws, steps, self._interrupted)
        except BackendError:
            raise
        except RuntimeError as error:
            raise DecodeError(f"llama.cpp could not evaluate the batch: {error}", -3) from None
        self._check_code(code, batch)
        self._has_logits = not encode and llama.llama_get_memory(self._handle.get().context) != NULL
        if encode:
            inputs = {}
            for entry in batch.entries:
                inputs.setdefault(entry.sequence, []).append(entry.token)
            self._encoded, self._encoder_inputs = set(inputs), (self._encoder_inputs or {}) | inputs

    def _encoder_input(self, sequenceId: int) -> list[int] | None:
        """What the sequence's decoded tokens answer, if the model has an encoder and that is known."""
        with self._use():
            return (self._encoder_inputs or {}).get(self._sequence(sequenceId))

    def _copy_sequence(self, targetSequenceId: int, sourceSequenceId: int) -> int:
        cdef int32_t target, source
        cdef bint is_copied
        with self._use():
            target = self._sequence(targetSequenceId, "targetSequenceId")
            source = self._sequence(sourceSequenceId, "sourceSequenceId")
            last, inputs = self._handle.get().last_position(source), self._encoder_inputs or {}
            if last >= 0 and inputs.get(source) != inputs.get(target):
                raise ValueError(f"sequence {source} answers another input than sequence {target} has")
            with nogil:
                is_copied = self._handle.get().copy(source, target)
            if not is_copied:
                raise self._full({target: self._length(source) - self._length(target)})
            return max(last, 0)

    def _decode(self, encode: bool = False) -> int:
        """Evaluate the batch. Returns what `_undo_decode` takes."""
        cdef vector[native.Draw] no_draws
        with self._use():
            if self._batch.room == 0:
                raise RuntimeError("there is no batch: call initBatch and addToBatch first")
            self._evaluate(self._batch, encode, no_draws, 1)
            return self._handle.get().version

    def _undo_decode(self, version: int) -> None:
        with self._use():
            self._handle.get().undo(version)

    def _prefill(self, sequenceId: int, tokens: list[int]) -> None:
        """Evaluate an empty sequence's tokens, without logits. The batch of `addToBatch` is left alone."""
        cdef vector[native.Draw] no_draws
        cdef native.Batch batch
        with self._use():
            batch.room = size = llama.llama_n_ubatch(self._handle.get().context)
            for start in range(0, len(tokens), size):
                batch.entries.clear()
                self._append(batch, sequenceId, start, tokens[start:start + size], False, ())
                self._evaluate(batch, False, no_draws, 1)

    cdef _check_sampler(self, sampler):
        _check_instance(sampler, AddonSampler, "sampler")
        (<AddonSampler>sampler)._check_ready()
        if (<AddonSampler>sampler)._model is not self._model:
            raise ValueError("the sampler was created for another model")

    cdef const float* _logits(self, value) except NULL:
        cdef native.Context* context = self._handle.get()
        cdef const float* logits = NULL
        cdef int64_t index = _integer(value, "the batch index", INT32_MIN, INT32_MAX, IndexError)
        if context.outputs.empty():
            raise RuntimeError("there are no logits: await decodeBatch first")
        if index == -1:
            index = context.outputs.size() - 1
            while index > 0 and not context.has_output(index):
                index -= 1
        if index < 0 or not context.has_output(index):
            wanted = [row for row in range(context.outputs.size()) if context.has_output(row)]
            raise IndexError(f"batch index {value} has no logits; those that do are {_shown(wanted)}")
        if self._has_logits:
            logits = llama.llama_get_logits_ith(context.context, index)
        if logits == NULL:
            raise RuntimeError("there are no logits: an encoder gives only embeddings")
        return logits

    def getLogits(self, index: int = -1) -> NDArray[np.float32]:
        """A copy of the logits at a batch index from `addToBatch`; -1 is the last that was requested."""
        with self._use():
            return _array(self._logits(index), self._vocabulary_size, "float32")

    def _sample(self, index: int, sampler: AddonSampler, *asked: object) -> Any:
        with self._use():
            self._check_sampler(sampler)
            report = _Report(self._vocabulary_size, *asked)
            return (<AddonSampler>sampler)._sample(self._logits(index), report)

    cdef _embedding(self, int32_t sequence, int64_t index):
        """The pooled embedding of `sequence`, or without pooling that of the token at `index`."""
        cdef native.Context* context = self._handle.get()
        cdef llama.llama_model* model = context.model.get().model
        cdef int pooling = llama.llama_pooling_type(context.context)
        cdef const float* values = NULL
        if not context.embeddings:
            raise RuntimeError("embeddings are off: pass embeddings=True or call setEmbeddings(True)")
        if context.outputs.empty():
            raise RuntimeError("there are no embeddings: await decodeBatch first")
        if pooling != llama.LLAMA_POOLING_TYPE_NONE:
            values = llama.llama_get_embeddings_seq(context.context, sequence)
        elif index >= 0:
            _integer(index + 1, "inputTokensLength", 1, context.outputs.size(), IndexError)
            values = llama.llama_get_embeddings_ith(context.context, index)
        if values == NULL:
            raise IndexError(f"sequence {sequence} was not in the last batch")
        ranks = pooling == llama.LLAMA_POOLING_TYPE_RANK
        size = llama.llama_model_n_cls_out(model) if ranks else llama.llama_model_n_embd_out(model)
        return _array(values, size, "float32")

    def getEmbedding(self, inputTokensLength: int, maxVectorSize: int = 0) -> NDArray[np.float64]:
        """The pooled embedding of sequence 0, or without pooling that of batch index `inputTokensLength - 1`.

        It is not normalised, and is cut to `maxVectorSize` unless that is 0. With `ranking` it holds the
        raw scores, which mean something only if the model is a reranker.
        """
        with self._use():
            length = _integer(inputTokensLength, "inputTokensLength", 1, INT32_MAX)
            limit = _integer(maxVectorSize, "maxVectorSize", 0, INT32_MAX)
            return self._embedding(0, length - 1)[:limit or None].astype("float64")

    def getSequenceEmbedding(self, sequenceId: int) -> NDArray[np.float32]:
        """Like `getEmbedding`, for any sequence of the last batch. Without pooling it is the last token's."""
        cdef int32_t sequence
        with self._use():
            sequence = self._sequence(sequenceId)
            return self._embedding(sequence, self._handle.get().last_rows[sequence])

# What `sampleToken` tells of the candidates that its token was drawn from.


cdef class _Report:
    """Checks what is asked for before anything is sampled."""

    cdef bint is_wanted, is_long, probabilities, confidence, logits, weight
    cdef bint is_filtered, highest, lowest, chosen
    cdef vector[int32_t] tokens
    cdef int top

    def __init__(self, vocabulary_size, probabilities=None, confidence=None, logits=None, weight=None):
        self.is_long = logits is not None or weight is not None
        self.is_wanted = self.is_long or probabilities is not None or confidence is not None
        self.probabilities = probabilities is not None and _flag(probabilities, "probabilities")
        self.confidence = confidence is not None and _flag(confidence, "confidence")
        self.weight = weight is not None and _flag(weight, "totalLogitWeight")
        self.is_filtered = logits is not None and not _is_boolean(logits)
        self.logits = self.is_filtered or bool(logits)
        if self.is_filtered:
            if not isinstance(logits, (tuple, list)) or len(logits) != 5:
                wanted = "True, False or (tokens, includeMax, includeMin, includeSelected, includeTop)"
                raise _wrong_type("logits", wanted, logits)
            tokens, highest, lowest, chosen, top = logits
            self.tokens = _tokens(tokens, "the tokens of logits", vocabulary_size)
            self.highest, self.lowest = _flag(highest, "includeMax"), _flag(lowest, "includeMin")
            self.chosen = _flag(chosen, "includeSelected")
            self.top = _integer(top, "includeTop", 0, INT32_MAX)

    cdef bint needs_candidates(self) noexcept:
        return self.probabilities or self.confidence or self.logits or self.weight

    cdef result(self, int32_t token, native.Distribution& candidates):
        cdef size_t index
        if not self.is_wanted:
            return token
        pairs = _flat(candidates.tokens, candidates.probabilities) if self.probabilities else None
        confidence = None
        for index in range(candidates.tokens.size() if self.confidence else 0):
            if candidates.tokens[index] == token:
                confidence = candidates.probabilities[index]
        if not self.is_long:
            return token, pairs, confidence
        logits = self._logits(token, candidates) if self.logits else None
        return token, pairs, confidence, logits, candidates.total_weight if self.weight else None

    cdef list _logits(self, int32_t token, native.Distribution& candidates):
        import numpy

        tokens = _array(candidates.tokens.data(), candidates.tokens.size(), "int32")
        logits = _array(candidates.logits.data(), candidates.logits.size(), "float32")
        order = numpy.argsort(-logits)
        if self.is_filtered:
            kept = numpy.isin(tokens[order], <list>self.tokens + [token] * self.chosen)
            kept[:max(self.top, self.highest)] = True
            kept[-1:] |= self.lowest
            order = order[kept]
        scaled = logits[order].astype("float64") / candidates.temperature
        return _flat(tokens[order].tolist(), scaled.tolist())


cdef _Report _TOKEN_ONLY = _Report(0)


cdef list _flat(list tokens, list values):
    pairs = [None] * (2 * len(tokens))
    pairs[0::2], pairs[1::2] = tokens, values
    return pairs

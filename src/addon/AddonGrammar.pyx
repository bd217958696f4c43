# Grammars, and positions in them. GBNF is matched by llama.cpp; any other kind brings its own matcher.

cdef shared_ptr[native.Model] _byte_vocabulary
cdef int _END_OF_BYTES = 256
cdef size_t _BYTES_BETWEEN_SIGNAL_CHECKS = 256


cdef shared_ptr[native.Grammar] _start_grammar(
    shared_ptr[native.Model] model, native.GrammarSource& source
) except *:
    cdef shared_ptr[native.Grammar] grammar
    with _Transcript() as transcript:
        with nogil:
            grammar = native.Grammar.start(model, source)
    if not grammar:
        raise GrammarError(transcript.reason())
    return grammar


cdef _check_known(AddonModel model, token):
    if not 0 <= token < model._hold().get().vocabulary_size:
        raise GrammarError(f"this model has no token {token}")


cdef class AddonGrammar:
    """GBNF that has been checked, or else a `_language` with matchers of its own."""

    cdef native.GrammarSource _source
    cdef shared_ptr[native.Grammar] _over_bytes
    cdef list _token_names
    cdef public object _language

    def _compile(
        self, text: str, root: str, names_tokens: bool, token_names: list[str], negates_non_ascii: bool
    ) -> None:
        global _byte_vocabulary
        if self._token_names is not None or self._language is not None:
            raise RuntimeError("this AddonGrammar has already been constructed")
        self._source.text, self._source.root = _text(text, "the grammar"), _text(root, "rootRuleName")
        self._source.names_tokens, self._source.negates_non_ascii = names_tokens, negates_non_ascii
        if not token_names:
            if not _byte_vocabulary:
                _byte_vocabulary = native.Model.of_bytes(b"llama")
            self._over_bytes = _start_grammar(_byte_vocabulary, self._source)
        self._token_names = token_names

    def _compile_for_tokens(self, text: str, named: list[int], negates_non_ascii: bool) -> None:
        """For checked GBNF that reads every token by its spelling, except the few in `named`."""
        if self._token_names is not None or self._language is not None:
            raise RuntimeError("this AddonGrammar has already been constructed")
        self._source.text, self._source.root = _text(text, "the grammar"), b"root"
        self._source.named, self._source.negates_non_ascii = sorted(named), negates_non_ascii
        self._token_names = []

    def _gbnf(self) -> tuple[str, str]:
        """The text, and the name of its start rule."""
        return self._source.text.decode(), self._source.root.decode()

    def isTextCompatible(self, testText: str) -> bool:
        """Whether the whole text matches; a valid beginning is not enough. GBNF never matches NUL."""
        cdef string text = _text(testText, "testText")
        cdef unique_ptr[native.Grammar] grammar
        cdef size_t done = 0
        cdef cbool matches = b"\0" not in <bytes>text
        if self._language is not None:
            return self._language.matches(testText)
        if self._source.names_tokens or not self._over_bytes:
            raise GrammarError("a grammar that names tokens, such as <think>, needs a model to match")
        grammar.reset(new native.Grammar(dereference(self._over_bytes)))
        while matches and done < text.size():
            with nogil:
                matches = grammar.get().accept_bytes(text.substr(done, _BYTES_BETWEEN_SIGNAL_CHECKS))
            done += _BYTES_BETWEEN_SIGNAL_CHECKS
            PyErr_CheckSignals()
        return matches and grammar.get().allows(_END_OF_BYTES)


cdef class AddonGrammarEvaluationState(_Resource):
    """A position in a grammar: its start, given a model and a grammar, or a copy of an existing state."""

    cdef AddonModel _model
    cdef native.Constraint _constraint
    cdef vector[uint32_t] _bitmask
    cdef readonly object _matcher
    cdef object _detour  # of a matcher; a native grammar keeps its own

    def __init__(
        self, model: AddonModel | AddonGrammarEvaluationState, grammar: AddonGrammar | None = None
    ) -> None:
        if isinstance(model, AddonGrammarEvaluationState) and grammar is None:
            self._copy(model)
        else:
            _check_instance(model, AddonModel, "model")
            _check_instance(grammar, AddonGrammar, "grammar")
            self._start(model, grammar)
        if self._matcher is not None:
            self._bitmask.resize((self._model._hold().get().vocabulary_size + 31) // 32)
            self._constraint.bitmask = self._bitmask.data()
        self._ready = True

    cdef _start(self, AddonModel model, AddonGrammar grammar):
        cdef shared_ptr[native.Model] held = model._hold_tokenizer()
        self._construct(model)
        self._model = model
        if grammar._language is not None:
            self._matcher = grammar._new_matcher(model)
            return
        for name in grammar._token_names:
            if _tokenize(held.get().vocab, name.encode(), True).size() != 1:
                raise GrammarError(f"the grammar names {name}, which is not one token of this model")
        for token in grammar._source.named:
            _check_known(model, token)
        self._constraint.grammar = _start_grammar(held, grammar._source)

    cdef _copy(self, AddonGrammarEvaluationState other):
        with other._use():
            self._construct(other._model)
            self._model = other._model
            if other._matcher is not None:
                self._matcher, self._detour = other._matcher.copy(), other._detour
            else:
                self._constraint.grammar = make_shared[native.Grammar](dereference(other._constraint.grammar))

    cdef int _free(self) except -1:
        self._constraint.grammar.reset()
        self._matcher = None
        return 0

    def _allow_detour(self, token: int) -> None:
        """Also allow this as the next token. Taking it leaves the position as it is."""
        with self._use():
            _check_known(self._model, token)
            if self._matcher is not None:
                self._detour = token
            else:
                self._constraint.grammar.get().detour = token

    def _replay(self, part: bytes | int) -> bool:
        """Advance a GBNF position by a token or by text. False, and no change, if it is refused."""
        cdef string text
        cdef cbool accepted
        with self._use():
            if self._matcher is not None:
                raise TypeError("only a position in GBNF can replay")
            if not isinstance(part, bytes):
                _check_known(self._model, part)
                if not self._allows(part):
                    return False
                self._accept(part)
                return True
            text = part
            with nogil:
                accepted = self._constraint.grammar.get().can_spell(text)
                accepted = accepted and self._constraint.grammar.get().accept_bytes(text)
            return accepted

    cdef bint _allows(self, int32_t token) except -1:
        cdef cbool allowed
        if self._matcher is not None:
            return token == self._detour or self._matcher.allows(token)
        with nogil:
            allowed = self._constraint.grammar.get().allows(token)
        return allowed

    cdef _accept(self, int32_t token):
        if not self._allows(token):
            ends = self._model.isEogToken(token)
            piece = "the end of the text" if ends else repr(self._model.detokenize([token], True))
            raise GrammarError(f"the grammar does not allow token {token} ({piece}) here")
        if self._matcher is not None:
            self._after_sampling(token)
        else:
            with nogil:
                self._constraint.grammar.get().accept(token)

    # A native sampler advances a GBNF position itself. For a matcher, these two go around it.

    cdef _before_sampling(self):
        if self._matcher is not None:
            self._matcher.fill(<uintptr_t>self._bitmask.data(), 4 * self._bitmask.size())
            if self._detour is not None:
                self._bitmask[self._detour // 32] |= <uint32_t>(1 << self._detour % 32)

    cdef _after_sampling(self, int32_t token):
        if self._matcher is not None and token >= 0:
            detour, self._detour = self._detour, None
            if token != detour:
                self._matcher.accept(token)

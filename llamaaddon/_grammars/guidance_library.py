"""llguidance's C interface, which its Python extension exports.

Its Python classes would hold the GIL while they index a vocabulary: 0.6 s for 150,000 tokens. Every function
here catches Rust's panics, and reports them as errors.
"""

from __future__ import annotations

import ctypes
import threading
import weakref
from array import array
from collections import deque
from collections.abc import Callable, Sequence
from ctypes import c_bool, c_char_p, c_int32, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any

from llguidance import _lib

from llamaaddon.errors import GrammarError

_FORCED_AT_A_TIME = 4096
_Tokenize = ctypes.CFUNCTYPE(c_size_t, c_void_p, c_void_p, c_size_t, c_void_p, c_size_t)


class _TokenizerInit(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("vocab_size", c_uint32),
        ("tok_eos", c_uint32),
        ("token_lens", c_char_p),
        ("token_bytes", c_char_p),
        ("tokenizer_json", c_char_p),
        ("tokenize_assumes_string", c_bool),
        ("tokenize_fn", _Tokenize),
        ("use_approximate_greedy_tokenize_fn", c_bool),
        ("tokenize_user_data", c_void_p),
        ("slices", ctypes.POINTER(c_char_p)),
        ("tok_eos_extra", c_char_p),
        ("tok_eos_extra_count", c_uint32),
    )


class _ParserInit(ctypes.Structure):
    _fields_ = (
        ("tokenizer", c_void_p),
        ("log_buffer_level", c_uint32),
        ("log_stderr_level", c_uint32),
        ("ff_tokens_ok", c_bool),
        ("backtrack_ok", c_bool),
        ("max_items_in_row", c_size_t),
        ("initial_lexer_fuel", c_uint64),
        ("step_lexer_fuel", c_uint64),
        ("step_max_items", c_size_t),
        ("max_lexer_states", c_size_t),
        ("max_grammar_size", c_size_t),
        ("precompute_large_lexemes", c_bool),
        ("verbose_errors", c_bool),
        ("room_for_later_fields", c_uint64 * 32),
    )


_SETTINGS = {
    "log_stderr_level": 0,
    "verbose_errors": False,
    # Above llguidance's defaults, which refuse a union of 1,000 objects.
    "max_items_in_row": 50_000,
    "initial_lexer_fuel": 10_000_000,
    "step_lexer_fuel": 2_000_000,
    "step_max_items": 2_000_000,
}

# Quick calls keep the GIL, since retaking it beside a busy thread can cost 5 ms.
_QUICK, _SLOW = ctypes.PyDLL(_lib.__file__), ctypes.CDLL(_lib.__file__)


def _function(library: ctypes.CDLL, name: str, result: Any, *more_arguments: Any) -> Any:
    function = library[f"llg_{name}"]
    function.restype, function.argtypes = result, (c_void_p, *more_arguments)
    return function


_new_tokenizer = _function(_SLOW, "new_tokenizer_v2", c_void_p, c_char_p, c_size_t)
_free_tokenizer = _function(_QUICK, "free_tokenizer", None)
_set_defaults = _function(_QUICK, "constraint_init_set_defaults", None, c_void_p)
_new = _function(_SLOW, "new_matcher", c_void_p, c_char_p, c_char_p)
_clone = _function(_SLOW, "clone_matcher", c_void_p)
_free = _function(_QUICK, "free_matcher", None)
_error = _function(_QUICK, "matcher_get_error", c_char_p)
_reset = _function(_QUICK, "matcher_reset", c_int32)
_mask = _function(_SLOW, "matcher_compute_mask_into", c_int32, c_void_p, c_size_t)
_forced = _function(_QUICK, "matcher_compute_ff_tokens", c_int32, c_void_p, c_size_t)
_validate = _function(_QUICK, "matcher_validate_tokens", c_int32, c_char_p, c_size_t)
_consume = _function(_QUICK, "matcher_consume_tokens", c_int32, c_char_p, c_size_t)
_rollback = _function(_QUICK, "matcher_rollback", c_int32, c_size_t)
_accepting = _function(_QUICK, "matcher_is_accepting", c_bool)
_stopped = _function(_QUICK, "matcher_is_stopped", c_bool)

_raised: dict[int, BaseException] = {}  # by thread: what `spell` raised, which cannot pass through Rust


class RefusalError(Exception):
    """llguidance's own words for why it cannot go on."""


def _packed(numbers: Sequence[int]) -> bytes:
    return array("I", numbers).tobytes()


class Tokenizer:
    """`pieces` is empty for a token that is not text. `spell` gives the tokens of forced text, if any is."""

    def __init__(
        self, pieces: list[bytes], ends: list[int], spell: Callable[[bytes], Sequence[int]] | None
    ) -> None:
        def tokenize(_: int, text: int, length: int, output: int, room: int) -> int:
            try:
                tokens = spell(ctypes.string_at(text, length)) if spell else ()
                ctypes.memmove(output, _packed(tokens), 4 * min(len(tokens), room))
                return len(tokens)
            except BaseException as error:
                _raised[threading.get_ident()] = error
                return 0

        self._callback = _Tokenize(tokenize) if spell else _Tokenize()
        marked = [piece or b"\xff<[%d]>" % token for token, piece in enumerate(pieces)]
        init = _TokenizerInit(
            struct_size=ctypes.sizeof(_TokenizerInit),
            vocab_size=len(pieces),
            tok_eos=ends[0],
            token_lens=_packed(list(map(len, marked))),
            token_bytes=b"".join(marked),
            tokenize_assumes_string=True,
            tokenize_fn=self._callback,
            use_approximate_greedy_tokenize_fn=spell is None,
            slices=None if spell else (c_char_p * 1)(),  # they speed up masks, and slow down compiling
            tok_eos_extra=_packed(ends[1:]),
            tok_eos_extra_count=len(ends) - 1,
        )
        reason = ctypes.create_string_buffer(300)
        self._handle = _new_tokenizer(ctypes.byref(init), reason, len(reason))
        if not self._handle:
            raise GrammarError(f"cannot index the model's tokens: {reason.value.decode(errors='replace')}")
        weakref.finalize(self, _free_tokenizer, self._handle).atexit = False

    def compile(self, grammar: bytes) -> Parser:
        init = _ParserInit()
        _set_defaults(ctypes.byref(init), self._handle)
        for name, value in _SETTINGS.items():
            setattr(init, name, value)
        parser = Parser(self, _new(ctypes.byref(init), b"llguidance", grammar))
        parser.is_stopped()  # raises if it did not compile
        return parser


class Parser:
    """A position in a grammar. Once it has raised `RefusalError`, it always does.

    A parser gets faster as it learns its lexer's states, so one that is dropped joins `spares`, if set.
    """

    def __init__(self, tokenizer: Tokenizer, handle: int) -> None:
        self._tokenizer, self._handle = tokenizer, handle
        self.spares: deque[Parser] | None = None
        self._lock = threading.Lock()

    def __del__(self, free: Callable[[int], None] = _free) -> None:  # bound early, for the exit
        handle, self._handle = self._handle, 0
        if self.spares is None:
            free(handle)
        else:
            self.spares.append(type(self)(self._tokenizer, handle))

    def copy(self) -> Parser:
        return Parser(self._tokenizer, self._call(_clone))

    def reset(self) -> None:
        self._call(_reset)

    def fill(self, address: int, size: int) -> None:
        self._call(_mask, address, size)

    def forced(self) -> list[int]:
        tokens = (c_uint32 * _FORCED_AT_A_TIME)()
        return tokens[: self._call(_forced, tokens, _FORCED_AT_A_TIME)]

    def allows(self, tokens: Sequence[int]) -> bool:
        return self._call(_validate, _packed(tokens), len(tokens)) == len(tokens)

    def consume(self, tokens: Sequence[int]) -> None:
        self._call(_consume, _packed(tokens), len(tokens))

    def take_back(self) -> None:
        self._call(_rollback, 1)

    def is_accepting(self) -> bool:
        return bool(self._call(_accepting))

    def is_stopped(self) -> bool:
        return bool(self._call(_stopped))

    def _call(self, function: Callable[..., int], *arguments: object) -> int:
        with self._lock:
            if not self._handle:  # another finalizer of the same garbage is using it
                raise RefusalError("the position was freed")
            result, reason = function(self._handle, *arguments), _error(self._handle)
        if _raised and (error := _raised.pop(threading.get_ident(), None)):
            self.spares = None
            raise error
        if reason:
            raise RefusalError(reason.decode(errors="replace"))
        if result < 0:
            raise RefusalError("the mask has the wrong size")
        return result

"""Where chat formats meet the extension: the wrapper's file, and positions in the grammars that it writes."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from llamaaddon import _addon
from llamaaddon._core.grammar import AddonGrammar, Position
from llamaaddon._formats.description import ChatFormat
from llamaaddon._grammars import gbnf
from llamaaddon.errors import GrammarError

MISSING = (
    "this build of llamaaddon lacks llama.cpp's chat parser, which an installed llama.cpp does not provide: "
    "install llamaaddon without LLAMAADDON_LLAMA_PREFIX"
)


@functools.cache
def library_path() -> str | None:
    """The file of src/chat; None in a build on the user's own llama.cpp. This does not load it."""
    return next(map(str, Path(_addon.__file__).with_name("lib").glob("llamaaddon-chat.*")), None)


def tool_grammar(format: ChatFormat) -> AddonGrammar:
    """Raises `GrammarError` if the tools' schemas make a grammar that is past the limits of any other."""
    return _compiled(format.grammar, tuple(format.spellings))


def replayed(
    model: _addon.AddonModel, grammar: AddonGrammar, ends: Collection[int], parts: Iterable[bytes | int]
) -> Position | None:
    """The position in GBNF after these texts and tokens; None if the grammar refuses them."""
    position = Position(model, grammar, ends)
    return position if all(map(position._replay, parts)) else None


def advance(position: Position, tokens: Sequence[int]) -> bool:
    """Move it past all of the tokens, or if it refuses one, not at all."""
    try:
        for each in _addon.AddonGrammarEvaluationState(position), position:
            for token in tokens:
                _addon.AddonSampler.acceptGrammarEvaluationStateToken(each, token)
    except GrammarError:
        return False
    return True


def allow_detour(position: Position, token: int) -> None:
    """Also allow this as the next token, under any kind of grammar. Taking it does not move the position."""
    position._allow_detour(token)


@functools.lru_cache(maxsize=16)
def _compiled(text: str, named: tuple[int, ...]) -> AddonGrammar:
    try:
        checked = gbnf.check(text, "root")
    except GrammarError as error:
        raise GrammarError(f"the tools' parameters are too complex to enforce: {error}") from None
    grammar = AddonGrammar.__new__(AddonGrammar)
    grammar._compile_for_tokens(checked.text, list(named), checked.negates_non_ascii)
    return grammar

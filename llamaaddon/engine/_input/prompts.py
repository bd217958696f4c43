"""From text or token ids to the tokens that a model expects."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

from llamaaddon._chat import Tokenizer
from llamaaddon._core.arguments import blamed, integer
from llamaaddon._core.model import Model, end_tokens, memory_kind
from llamaaddon._host.cancellation import stop_if_cancelled
from llamaaddon.engine._requests import Prompt, Span
from llamaaddon.errors import ContextFullError
from llamaaddon.types import Integers

_CHARACTERS_PER_TOKEN = 256  # more than the longest token of any usual vocabulary
_PART = 2**16  # characters that are tokenized in some tens of milliseconds
_UNSETTLED = 16  # tokens that cutting a text may add
_CONTROL = 8  # a token attribute


class Vocabulary:
    def __init__(self, model: Model, limit: int = 2**24) -> None:
        """`limit` is the most tokens that a request may have."""
        self.model = model
        self.limit = limit
        self.end_tokens = frozenset(end_tokens(model))
        self.has_encoder = memory_kind(model).has_encoder

    def check_fit(self, what: str, size: int, spare: int = 0, is_exact: bool = True) -> None:
        if size + spare > self.limit:
            raise ContextFullError(
                f"{what} has {'' if is_exact else 'at least '}{size} tokens, but context_size is {self.limit}"
                + " and must leave room for an answer" * spare,
                needed=size + spare,
                available=self.limit,
            )

    def check_characters(self, what: str, text: str) -> None:
        if len(text) > (most := max(_CHARACTERS_PER_TOKEN * self.limit, _PART)):
            raise ContextFullError(
                f"{what} has {len(text):,} characters, and this context_size allows {most:,}",
                needed=len(text) // _CHARACTERS_PER_TOKEN + 1,
                available=self.limit,
            )

    def check_length(self, what: str, text: str) -> None:
        """Refuse a text that is far too long, having read little of it. Tokenizing cannot be interrupted."""
        self.check_characters(what, text)
        count = 0
        for start in range(0, len(text) - _PART, _PART):
            count += len(self.model.tokenize(text[start : start + _PART], True)) - _UNSETTLED
            self.check_fit(what, count, is_exact=False)
            stop_if_cancelled()

    def kept(self, value: str | Integers, name: str) -> str | Sequence[Any]:
        """The argument as it is now. Ids are checked by `tokens`, unless they are few."""
        if isinstance(value, str):
            return value
        if isinstance(value, (bytes, Mapping)) or not hasattr(value, "__getitem__"):
            raise TypeError(f"{name} must be text or a sequence of token ids, not {type(value).__name__}")
        if len(value) > self.limit:
            return range(len(value))  # stands in until it is refused for its length
        return self.tokens(value, name) if len(value) < 256 else list(value)

    def tokens(self, value: str | Integers, name: str, special: bool = True) -> list[int]:
        """Text, in which control tokens may be spelled out if `special`, or checked ids."""
        if isinstance(value, str):
            try:
                self.check_length(name, value)
                tokens: list[int] = (
                    self.model.tokenize(value, True).tolist() if special else self._tokenizer.as_text(value)
                )
            except UnicodeEncodeError as error:
                error.reason = f"{name} has a lone surrogate, which is not text"
                raise
            return tokens
        self.check_fit(name, len(value))
        label, highest = f"each token id in {name}", self.model.getVocabularySize() - 1
        return [integer(token, label, 0, highest) for token in value]

    def framed(self, tokens: list[int]) -> list[int]:
        """With exactly one BOS if the model wants one, and for an encoder one EOS likewise."""
        bos, eos = self.model.tokenBos(), self.model.tokenEos()
        if self.model.shouldPrependBosToken() and bos >= 0:
            start = next((index for index, token in enumerate(tokens) if token != bos), len(tokens))
            tokens = [bos, *tokens[start:]]
        if self.has_encoder and self.model.shouldAppendEosToken() and eos >= 0 and tokens[-1:] != [eos]:
            tokens = [*tokens, eos]
        return tokens

    def prompt(self, value: str | Integers, special: bool = True, name: str = "the prompt") -> Prompt:
        """Text is framed; ids are taken as they are."""
        tokens = self.tokens(value, name, special)
        return self.as_prompt(self.framed(tokens) if isinstance(value, str) else tokens, False, name)

    def as_prompt(self, tokens: list[int], is_answered: bool, name: str = "the prompt") -> Prompt:
        if not tokens:
            raise ValueError(f"{name} is empty, and this model has no token to begin a text with")
        if not self.has_encoder:
            return Prompt(tokens, [], is_answered)
        start = self.model.decoderStartToken()
        return Prompt([start if start >= 0 else self.model.tokenBos()], tokens, True)

    def around_a_gap(self, prefix: str | Integers, suffix: str) -> Callable[[], Prompt]:
        """What makes the prompt for filling in the middle. Both sides stay text."""
        before, after, gap = self.model.prefixToken(), self.model.suffixToken(), self.model.middleToken()
        if not isinstance(suffix, str):
            raise TypeError(f"suffix must be a str, not {type(suffix).__name__}")
        if min(before, after, gap) < 0:
            message = "suffix needs a model with fill-in-the-middle tokens, and this one has none"
            raise blamed(ValueError(message), "suffix")
        given = self.kept(prefix, "the prompt")

        def prompt() -> Prompt:
            head, tail = self.tokens(given, "the prompt", False), self.unspaced(suffix, "suffix")
            return self.as_prompt(self.framed([before, *head, after, *tail, gap]), False)

        return prompt

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer(self.model)

    @cached_property
    def _adds_a_space(self) -> bool:
        return self.model.getTokenBytes(self.tokens("a", "a")[0])[:1] == b" "

    def opens_with_space(self, prompt: Prompt) -> bool:
        """Whether the answer's tokens begin with a space that is not part of it, as SentencePiece's do."""
        if not prompt.is_answered or not self._adds_a_space:
            return False
        last = prompt.tokens[-1]
        return self.has_encoder or isinstance(last, Span) or not self.model.getTokenBytes(last)[-1:].isspace()

    def answer(self, prompt: Prompt, text: str, name: str) -> list[int]:
        """The tokens with which the model would answer `prompt` with this text."""
        return self.tokens(text, name, False) if self.opens_with_space(prompt) else self.unspaced(text, name)

    def unspaced(self, text: str, name: str, special: bool = False) -> list[int]:
        """The tokens of a text, without the space that some tokenizers put before it."""
        if self._adds_a_space:
            lead, whole = self.tokens("\n", name), self.tokens("\n" + text, name, special)
            if lead and whole[: len(lead)] == lead:
                return whole[len(lead) :]
        return self.tokens(text, name, special)

    def continuation(self, context: str | Integers, value: str | Integers, special: bool) -> list[int]:
        """The tokens of `value` as they are after `context`, where the two do not merge into one."""
        if self.has_encoder or not isinstance(value, str):
            return self.tokens(value, "the continuation", special)
        alone = self.unspaced(value, "the continuation", special)
        if isinstance(context, str):
            head, whole = (self.tokens(text, "the text", special) for text in (context, context + value))
            if whole[: len(head)] == head:
                return whole[len(head) :]
        return alone

    def controls_in(self, texts: Sequence[str]) -> dict[int, str]:
        """The control tokens that the texts spell, with their spellings."""
        tokens = {int(token) for text in texts for token in self.model.tokenize(text, True)}
        return {
            token: self.model.getTokenString(token)
            for token in tokens
            if self.model.getTokenAttributes(token) & _CONTROL
        }

"""From text or token ids to the tokens that a model expects."""

from __future__ import annotations

from collections.abc import Mapping

from llamaaddon._core.arguments import integer
from llamaaddon._core.model import Model, end_tokens, traits
from llamaaddon.engine._input.requests import Prompt, Span
from llamaaddon.types import Integers


class Vocabulary:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.end_tokens = frozenset(end_tokens(model))
        self.has_encoder = traits(model)["has_encoder"]

    def tokens(self, value: str | Integers, name: str) -> list[int]:
        """Text, in which control tokens may be spelled out, or checked ids."""
        if isinstance(value, str):
            tokens: list[int] = self.model.tokenize(value, True).tolist()
            return tokens
        if isinstance(value, (bytes, Mapping)) or not hasattr(value, "__getitem__"):
            raise TypeError(f"{name} must be text or a sequence of token ids, not {type(value).__name__}")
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

    def prompt(self, value: str | Integers, name: str = "the prompt") -> Prompt:
        """Text is framed; ids are taken as they are."""
        tokens = self.tokens(value, name)
        return self.as_prompt(self.framed(tokens) if isinstance(value, str) else tokens, False, name)

    def as_prompt(self, tokens: list[int], is_answered: bool, name: str = "the prompt") -> Prompt:
        if not tokens:
            raise ValueError(f"{name} is empty, and this model has no token to begin a text with")
        if not self.has_encoder:
            return Prompt(tokens, [], is_answered)
        start = self.model.decoderStartToken()
        return Prompt([start if start >= 0 else self.model.tokenBos()], tokens, True)

    def opens_with_space(self, prompt: Prompt) -> bool:
        """Whether the answer's tokens begin with a space that is not part of it, as SentencePiece's do."""
        if not prompt.is_answered or self.model.getTokenBytes(self.tokens("a", "a")[0])[:1] != b" ":
            return False
        last = prompt.tokens[-1]
        return self.has_encoder or isinstance(last, Span) or not self.model.getTokenBytes(last)[-1:].isspace()

    def continuation(self, context: str | Integers, value: str | Integers) -> list[int]:
        """The tokens of `value` as they are after `context`, where the two do not merge into one."""
        if isinstance(context, str) and isinstance(value, str) and not self.has_encoder:
            head, whole = self.tokens(context, "the context"), self.tokens(context + value, "the text")
            if whole[: len(head)] == head:
                return whole[len(head) :]
        return self.tokens(value, "the continuation")

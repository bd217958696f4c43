"""ChatRWKV's `PIPELINE`: a tokenizer, its sampler, and generation with decaying penalties."""

from __future__ import annotations

import math
import operator
import os
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import ArrayLike

from llamaaddon.rwkv._tokenizers import WORLD, FileTokenizer, WorldTokenizer
from llamaaddon.rwkv.model import RWKV
from llamaaddon.types import StrPath

__all__ = ["PIPELINE", "PIPELINE_ARGS"]

# A token whose text is a substring of this has no frequency penalty, which spares numbers and indentation.
_FREE_TO_REPEAT = " \t0123456789"


@dataclass
class PIPELINE_ARGS:
    """The settings of `PIPELINE.generate`.

    A generated token's logit is lowered by `alpha_presence`, and by `alpha_frequency` times a count that is
    multiplied by `alpha_decay` at each step. `chunk_len` is how many prompt tokens are read at a time.
    """

    temperature: float = 1.0
    top_p: float = 0.85
    top_k: int = 0
    alpha_frequency: float = 0.2
    alpha_presence: float = 0.2
    alpha_decay: float = 0.996
    token_ban: Collection[int] = field(default_factory=list)
    token_stop: Collection[int] = field(default_factory=list)
    chunk_len: int = 256


class PIPELINE:
    """Text in and out of an `RWKV` model.

    `WORD_NAME` names the World vocabulary, which the model holds, or is the path of a file for the
    `tokenizers` package, such as the Pile models' `20B_tokenizer.json`.
    """

    def __init__(self, model: RWKV, WORD_NAME: StrPath = WORLD) -> None:
        if not isinstance(model, RWKV):
            raise TypeError(f"model must be a llamaaddon.rwkv.RWKV, not {type(model).__name__}")
        self.model = model
        self._tokenizer = (
            WorldTokenizer(model._model, model.args.MODEL_NAME)
            if os.path.basename(WORD_NAME).removesuffix(".txt") == WORLD
            else FileTokenizer(os.path.expanduser(WORD_NAME), model.args.vocab_size)
        )

    @property
    def tokenizer(self) -> Any:
        """An object with `encode` and `decode`. As in ChatRWKV, that of a file comes from `tokenizers`."""
        return self._tokenizer.loaded if isinstance(self._tokenizer, FileTokenizer) else self

    def refine_context(self, context: str) -> str:
        """Strip each line and drop the blank ones. The result starts with a newline."""
        return "\n" + "\n".join(filter(None, map(str.strip, context.split("\n"))))

    def encode(self, x: str) -> list[int]:
        """The tokens of a text, with nothing added."""
        return self._tokenizer.encode(x)

    def decode(self, x: Iterable[SupportsIndex]) -> str:
        """The text of tokens. U+FFFD stands for what is not UTF-8, or for a token that has no text."""
        return self._tokenizer.decode([operator.index(token) for token in x])

    def sample_logits(
        self, logits: ArrayLike, temperature: float = 1.0, top_p: float = 0.85, top_k: int = 0
    ) -> int:
        """Draw a token with `numpy.random`: top-p first, then top-k unless it is 0, and temperature last.

        Top-p keeps the token that crosses it, and that token's ties. Temperature 0 is greedy.
        """
        row = np.asarray(logits, np.float32)
        if row.ndim != 1 or row.size == 0:
            raise ValueError(f"logits must be one row, not an array of shape {row.shape}")
        _check_sampling(temperature, top_p)
        best = row.max()
        if not np.isfinite(best):
            raise ValueError(f"there is no token to draw: the highest logit is {best}")
        if temperature == 0:
            temperature, top_p = 1.0, 0.0

        lowest = np.finfo(np.float32).min if top_p > 0 else best
        if 0 < top_p < 1:
            descending = np.sort(row)[::-1]
            mass = np.cumsum(np.exp(descending - best), dtype=np.float64)
            lowest = descending[np.searchsorted(mass, top_p * mass[-1])]
        kept = np.flatnonzero(row >= lowest)
        if 0 < (count := int(top_k)) < kept.size:
            kept = np.sort(kept[np.argpartition(row[kept], -count)[-count:]])
        weights = np.exp((row[kept].astype(np.float64) - best) / temperature)
        return int(np.random.choice(kept, p=weights / weights.sum()))

    def generate(
        self,
        ctx: str,
        token_count: int = 100,
        args: PIPELINE_ARGS | None = None,
        callback: Callable[[str], object] | None = None,
        state: list[Any] | None = None,
    ) -> str:
        """Continue `ctx` by up to `token_count` tokens. `callback` gets the text in whole characters.

        Only `args.token_stop` ends it early. A given `state` advances over the prompt and over every token
        but the last one drawn.
        """
        args = args or PIPELINE_ARGS()
        unread = self.encode(ctx)
        self._check(unread, args)
        counts: dict[int, float] = {}
        pieces, text_of = [], self._tokenizer.stream()
        for _ in range(token_count):
            for start in range(0, len(unread), args.chunk_len):
                logits, advanced = self.model.forward(unread[start : start + args.chunk_len], state)
                state = advanced if state is None else state
            logits[list(args.token_ban)] = -np.inf
            logits[list(counts)] -= args.alpha_presence + args.alpha_frequency * np.array([*counts.values()])
            token = self.sample_logits(
                logits, temperature=args.temperature, top_p=args.top_p, top_k=args.top_k
            )
            if token in args.token_stop:
                break
            counts = {seen: count * args.alpha_decay for seen, count in counts.items()}
            counts[token] = counts.get(token, 0) + (self.decode([token]) not in _FREE_TO_REPEAT)
            unread = [token]
            if piece := text_of(token):
                pieces.append(piece)
                if callback is not None:
                    callback(piece)
        return "".join(pieces)

    def _check(self, prompt: list[int], args: PIPELINE_ARGS) -> None:
        """Refuse bad settings before the caller's state has moved."""
        if not prompt:
            raise ValueError("the prompt is empty: generation needs at least one token, such as a newline")
        if operator.index(args.chunk_len) < 1:
            raise ValueError(f"chunk_len must be at least 1, not {args.chunk_len}")
        size = self.model.args.vocab_size
        for name, tokens in (("token_ban", args.token_ban), ("token_stop", args.token_stop)):
            for token in tokens:
                if not isinstance(token, (int, np.integer)) or not 0 <= token < size:
                    raise ValueError(f"{name} takes token ids from 0 to {size - 1}, not {token!r}")
        _check_sampling(args.temperature, args.top_p)


def _check_sampling(temperature: float, top_p: float) -> None:
    if not temperature >= 0 or math.isnan(top_p):
        raise ValueError(f"temperature must be 0 or more and top_p a number, not {temperature} and {top_p}")

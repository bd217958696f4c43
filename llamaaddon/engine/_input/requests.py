"""What `_input` hands to `_loop`: checked, tokenized, and ready to run."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Generic, NamedTuple, TypeAlias, TypeVar

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from llamaaddon._core.grammar import Sampler
    from llamaaddon._core.model import Lora
    from llamaaddon.engine._input.constraints import Constraint
    from llamaaddon.engine._input.prompts import Vocabulary


@dataclass(frozen=True)
class Span:
    """Embeddings in place of tokens, which are evaluated in one batch. The prefix cache compares `key`."""

    key: Hashable
    cells: int
    positions: int
    rows: Callable[[], NDArray[np.float32]] = field(compare=False)  # one for each cell; made when needed


Item: TypeAlias = int | Span  # a token is its own key, and takes one cell and one position


@dataclass(frozen=True)
class Prompt:
    tokens: Sequence[Item]
    source: list[int]  # an encoder-decoder's input; `tokens` is then only the decoder's start
    is_answered: bool  # the output is a text of its own, not the rest of this one

    @cached_property
    def spans(self) -> dict[int, Span]:
        """By index. Most prompts have none, and are not walked in Python."""
        items = enumerate(self.tokens) if Span in map(type, self.tokens) else ()
        return {index: item for index, item in items if isinstance(item, Span)}

    @property
    def size(self) -> int:
        return len(self.source) or len(self.tokens) + sum(span.cells - 1 for span in self.spans.values())


Text: TypeAlias = list[int] | Span  # what is read in one pass


def cells_of(text: Text) -> int:
    return text.cells if isinstance(text, Span) else len(text)


class Adapter(NamedTuple):
    lora: Lora
    scale: float


class Generate(NamedTuple):
    prompt: Prompt
    adapter: Adapter | None
    vocabulary: Vocabulary
    sampler: Sampler
    constraint: Constraint | None
    banned: set[int]
    stops: list[str]
    limit: int  # the most tokens to generate
    logprobs: bool


class Rate(NamedTuple):
    prompt: Prompt
    adapter: Adapter | None
    continuation: list[int]


class Pool(NamedTuple):
    """One pooled output for each text. Drawing on `texts` tokenizes them, and may raise."""

    texts: Iterator[Text]
    size: int
    width: int | None  # of a unit vector; None for a reranker's score


R = TypeVar("R")


@dataclass(frozen=True)
class Preparation(Generic[R]):
    """A call whose arguments have had their quick checks, and whose result will be an `R`."""

    build: Callable[[], Generate | Rate | Pool]
    is_slow: bool  # too slow for an event loop

"""The contract between the stages: what `_input` makes, `_loop` runs and `_output` answers."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, NoReturn, Protocol, TypeAlias, TypeVar

from llamaaddon.errors import GrammarError

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from llamaaddon._core.context import Sampler
    from llamaaddon._core.grammar import AddonGrammar, Position
    from llamaaddon._core.model import Lora, Model
    from llamaaddon._core.projector import Projector, Tiles
    from llamaaddon._formats.description import ChatFormat, Part
    from llamaaddon.engine.options import LogitsProcessor
    from llamaaddon.engine.results import Result
    from llamaaddon.types import _Layout


@dataclass(eq=False)
class Picture:
    projector: Projector
    cut: Callable[[], Tiles]  # blocks; until then, a request that waits holds no pixels of its own


class Tile(NamedTuple):
    """Where in a picture a span's embeddings come from."""

    picture: Picture
    piece: int
    layout: _Layout


def _no_rows() -> NoReturn:
    raise LookupError("this span has no rows of its own")


@dataclass(frozen=True)
class Span:
    """Embeddings in place of tokens, which are evaluated in one batch. The prefix cache compares `key`."""

    key: Hashable
    cells: int
    positions: int
    # A row for each cell is made when needed: by this, which is quick, or else from the tile.
    rows: Callable[[], NDArray[np.float32]] = field(default=_no_rows, compare=False)
    tile: Tile | None = field(default=None, compare=False)

    def bare(self) -> Span:
        """For a cache, which must not keep pictures alive."""
        return Span(self.key, self.cells, self.positions)


Item: TypeAlias = int | Span  # a token is its own key, and takes one cell and one position


class Scope(NamedTuple):
    """With whom a request shares what it evaluates."""

    salt: str | None = None  # nothing is shared with another
    caller: str | None = None
    public: int = sys.maxsize  # the items that it shares with other callers

    def owner(self, index: int) -> str | None:
        return self.caller if index >= self.public else None


@dataclass(frozen=True)
class Prompt:
    tokens: Sequence[Item]
    source: list[int]  # an encoder-decoder's input; `tokens` is then only the decoder's start
    is_answered: bool  # the output is a text of its own, not the rest of this one
    marks: Sequence[int] = ()  # lengths at which later prompts are likely to leave this one
    boundaries: Sequence[int] = ()  # lengths at which a message may begin
    scope: Scope = field(default_factory=Scope)
    dropped: Sequence[int] = ()  # the messages that were left out for it to fit

    @cached_property
    def spans(self) -> dict[int, Span]:
        """By index. Most prompts have none, and are not walked in Python."""
        items = enumerate(self.tokens) if Span in map(type, self.tokens) else ()
        return {index: item for index, item in items if isinstance(item, Span)}

    @property
    def size(self) -> int:
        return len(self.source) or self.start

    @property
    def start(self) -> int:
        """The cells that the sequence holds before the answer."""
        return len(self.tokens) + sum(span.cells - 1 for span in self.spans.values())

    @cached_property
    def ids(self) -> list[int]:
        return [item for item in self.tokens if isinstance(item, int)]

    def spelled_out(self) -> list[int]:
        """With -1 for each cell of a span."""
        return [
            each for item in self.tokens for each in ([-1] * item.cells if isinstance(item, Span) else [item])
        ]


def cells_in(items: Sequence[Item]) -> int:
    if Span not in map(type, items):
        return len(items)
    return sum(item.cells if isinstance(item, Span) else 1 for item in items)


def positions_in(items: Sequence[Item]) -> int:
    if Span not in map(type, items):
        return len(items)
    return sum(item.positions if isinstance(item, Span) else 1 for item in items)


def common_length(a: Sequence[object], b: Sequence[object]) -> int:
    """How many items the two begin with. Compares by halves, since slices compare at the speed of C."""
    low, high = 0, min(len(a), len(b))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if a[low:middle] == b[low:middle] else (low, middle - 1)
    return low


Text: TypeAlias = list[int] | Span  # what is read in one pass


def cells_of(text: Text) -> int:
    return text.cells if isinstance(text, Span) else len(text)


class Adapter(NamedTuple):
    lora: Lora
    scale: float


class Speller(Protocol):
    model: Model
    end_tokens: frozenset[int]

    def unspaced(self, text: str, name: str, special: bool = False) -> list[int]:
        """The tokens of a text, without the space that some tokenizers put before it."""


class Constraint(NamedTuple):
    position: Position
    parse: Callable[[str], Any]
    spaced: bool  # the output begins with one more space, which is to be dropped
    is_nested: bool  # one choice begins another

    def copy(self) -> Constraint:
        """An independent one at the same position."""
        return self._replace(position=self.position.copy())

    def reader(self, cut_by: str | None) -> Callable[[str], Any]:
        """What turns the output into `Result.value`."""
        return self.parse if cut_by is None else functools.partial(refuse_value, cut_by)


def refuse_calls(text: str) -> NoReturn:
    raise GrammarError("there is no value: the model was still calling tools (see tool_calls, or max_steps)")


def refuse_value(cut_by: str, text: str) -> NoReturn:
    raise GrammarError(f"there is no value: {cut_by} cut the output short after {len(text)} characters")


class ReplyStyle(NamedTuple):
    """How an answer's reasoning and calls are written."""

    format: ChatFormat | None
    budget: int | None  # tokens of reasoning
    continues: Part | None
    grammar: AddonGrammar | None = None  # of calls in the model's own format
    plain_tools: Sequence[str] = ()  # their names, if it has none; the constraint is then the calls'
    requires_call: bool = False  # one of `plain_tools`
    lacks_value: bool = False  # the caller's constraint is for another answer, which calls no tool


class Known(NamedTuple):
    """A result that needs no evaluation."""

    result: object


class Choosing(NamedTuple):
    """How to weigh a request's choices whole, once its answer has come to them."""

    labels: dict[str, list[int]]
    ends: list[int]  # none, if where a choice ends says nothing
    room: int  # the most tokens that may come before, for the longest still to fit
    sampler: Sampler  # draws one, from a row that begins with their log-probabilities
    only: Callable[[str], Constraint]


class Generate(NamedTuple):
    prompt: Prompt
    adapter: Adapter | None
    vocabulary: Speller
    sampler: Sampler
    constraint: Constraint | None
    banned: set[int]
    openers: frozenset[int]  # they begin another turn, so they end an answer that no constraint binds
    stops: list[str]
    unseen: dict[int, str]  # the control tokens that the stops spell
    limit: int  # the most tokens to generate
    logprobs: bool
    top_logprobs: bool
    processor: LogitsProcessor | None
    style: ReplyStyle | None
    is_seeded: bool
    is_greedy: bool
    sequel: Callable[[Result], Prompt | None] | None = None  # how the next turn will begin; it blocks
    choosing: Choosing | None = None

    def fork(self, seed: int | None) -> Generate:
        """With a sampler and a position of its own. Without a seed, its random stream is unforeseeable."""
        constraint = self.constraint and self.constraint.copy()
        sampler = self.sampler.fork(constraint.position if constraint else None, seed)
        choosing = self.choosing and self.choosing._replace(sampler=self.choosing.sampler.fork(None, seed))
        return self._replace(sampler=sampler, constraint=constraint, choosing=choosing)


class Sample(NamedTuple):
    each: Generate
    size: int
    seed: int | None
    otherwise: Generate | None = None  # replaces a sample that calls no tool


class Search(NamedTuple):
    each: Generate
    width: int
    wanted: int


class Reviewed(NamedTuple):
    request: Generate | Sample | Search
    review: Callable[[Result], Result]  # its result passes through this, which blocks and may raise


class Classify(NamedTuple):
    prompt: Prompt
    adapter: Adapter | None
    labels: dict[str, list[int]]
    ends: list[int]


class ScoreTokens(NamedTuple):
    prompt: Prompt
    adapter: Adapter | None
    continuation: list[int]
    top_logprobs: int | None = None


class Prefill(NamedTuple):
    """A prompt that is read only for the cache, while the Engine is idle."""

    prompt: Prompt
    adapter: Adapter | None


class Pool(NamedTuple):
    """One pooled output for each text. Drawing on `texts` tokenizes them, and may raise."""

    texts: Iterator[Text]
    size: int
    width: int | None  # of a unit vector; None for a reranker's score
    is_one: bool = False  # the caller gave a text, not a list
    weights: Sequence[float] = ()  # of a reranker's outputs in its score


R = TypeVar("R")


@dataclass(frozen=True)
class Preparation(Generic[R]):
    """A call whose arguments have had their quick checks, and whose result will be an `R`."""

    build: Callable[[], Generate | Sample | Search | Reviewed | Classify | ScoreTokens | Pool | Known]
    is_slow: bool = True  # it would hold up those that are prepared after it
    width: int = 1  # the sequences that it can use at once
    streams: bool = True

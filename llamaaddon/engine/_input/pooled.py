"""Turns a call of `embed` or `rank` into a request."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from llamaaddon._core.model import Model, adds_separator
from llamaaddon._host.cancellation import stop_if_cancelled
from llamaaddon.engine._requests import Pool, Preparation, Span, Text
from llamaaddon.errors import ContextFullError
from llamaaddon.models import text_prompts

if TYPE_CHECKING:
    from llamaaddon.models.segments import SegmentEmbeddings

MAX_TEXTS = 1_000_000
MAX_TEXT_BYTES = 4 * 2**20

_WORDPIECE = 3
_IS_SPECIAL, _STRIPS_LEFT, _STRIPS_RIGHT = 1 | 8, 128, 256  # token attributes
_RELEVANT = {"yes", "true", "relevant", "positive", "entailment", "1", "label_1"}
_SOFTMAXED = ("qwen3", "qwen3vl")  # whose outputs llama.cpp turns into probabilities
_FIRST_READ = 2**14  # characters
_UNSETTLED = 256  # tokens before a cut, which the text after it may yet change


class _Frame(NamedTuple):
    """What surrounds each text: tokens, and within them the words that are tokenized together with it."""

    head: list[int]
    before: str
    after: str
    tail: list[int]


class Pooled:
    def __init__(
        self, model: Model, limit: int, segments: SegmentEmbeddings | None, cut: int | None = None
    ) -> None:
        """`limit` is the most tokens in a text. With `truncate` they are cut at `cut`, if that is fewer."""
        self._model = model
        self._limit = limit
        self._cut = min(cut or limit, limit)
        self._segments = segments
        self._prompts = text_prompts.in_metadata(model.getMetadata())
        self._pair_template = model.getMetadata().get("tokenizer.chat_template.rerank")
        if model.getVocabularyType() == _WORDPIECE:
            self._open, self._close = _present(model.tokenBos()), _present(model.sepToken())
            self._between = self._close
        else:
            self._open = _present(model.tokenBos()) if model.shouldPrependBosToken() else []
            self._close = _present(model.tokenEos()) if model.shouldAppendEosToken() else []
            self._between = self._close + (_present(model.sepToken()) if adds_separator(model) else [])

    def embed(
        self,
        given: str | Iterable[str],
        truncate: bool,
        prompt_name: str | None = None,
        prompt: str | None = None,
    ) -> Preparation[NDArray[np.float32]]:
        texts, width = _texts(given, "text"), self._model.getEmbeddingVectorSize()
        frame = _Frame(self._open, self._prompt(prompt_name, prompt), "", self._close)
        return Preparation(
            lambda: self._pool(frame, texts, truncate, width)._replace(is_one=isinstance(given, str))
        )

    def rank(self, query: str, given: Iterable[str], truncate: bool) -> Preparation[NDArray[np.float32]]:
        if not isinstance(query, str):
            raise TypeError(f"query must be a str, not {type(query).__name__}")
        texts = _texts(given, "document")
        weights = _relevance(self._model)
        return Preparation(
            lambda: self._pool(self._around_document(query), texts, truncate, None)._replace(weights=weights)
        )

    def _prompt(self, name: str | None, given: str | None) -> str:
        """What goes before each text: the prompt that is given, or the model's own."""
        for argument, value in (("prompt_name", name), ("prompt", given)):
            if not isinstance(value, str | None):
                raise TypeError(f"{argument} must be a str, not {type(value).__name__}")
        if given is not None:
            if name is not None:
                raise ValueError("give prompt or prompt_name, not both")
            return _readable(given, "prompt", False, self._limit)
        if self._prompts is None and name is not None:
            raise ValueError(f"the model's file has no prompts: pass the text of {name!r:.60} as prompt=")
        return self._prompts.choose(name) if self._prompts else ""

    def _around_document(self, query: str) -> _Frame:
        tokens, is_whole = self._beginning("", _readable(query, "query", False, self._limit), "")
        if not is_whole:
            message = f"the query has more than {self._limit} tokens, which is the limit"
            raise ContextFullError(message, needed=len(tokens) - _UNSETTLED, available=self._limit)
        if self._pair_template is None:
            return _Frame([*self._open, *tokens, *self._between], "", "", self._close)
        first, _, second = self._pair_template.partition("{document}")
        (*head, before), (after, *tail) = self._filled(first, query), self._filled(second, query)
        return _Frame(self._joined(head), str(before), str(after), self._joined(tail))

    def _filled(self, template: str, query: str) -> list[str | int]:
        """Texts and, between them, the template's control tokens. Those that the query spells stay text."""
        parts: list[str | int] = []
        for token in self._tokenize(template, True):
            attributes = self._model.getTokenAttributes(token)
            if attributes & _IS_SPECIAL and (spelling := self._model.getTokenString(token)) in template:
                text, _, template = template.partition(spelling)
                parts += [text.rstrip() if attributes & _STRIPS_LEFT else text, token]
                template = template.lstrip() if attributes & _STRIPS_RIGHT else template
        parts.append(template)
        return [part.replace("{query}", query) if isinstance(part, str) else part for part in parts]

    def _joined(self, parts: list[str | int]) -> list[int]:
        runs = (self._tokenize(part) if isinstance(part, str) else [part] for part in parts)
        return [token for run in runs for token in run]

    def _tokenize(self, text: str, special: bool = False) -> list[int]:
        tokens: list[int] = self._model.tokenize(text, special).tolist() if text else []
        return tokens

    def _beginning(self, before: str, text: str, after: str) -> tuple[list[int], bool]:
        """The tokens of the three together, and True; or enough of them to pass the limit, and False."""
        size = _FIRST_READ
        while size < len(text):
            space = text.rfind(" ", size // 2, size)  # half a word can have other tokens than the whole
            tokens = self._tokenize(before + text[: space if space > 0 else size])
            if len(tokens) > self._limit + _UNSETTLED:
                return tokens, False
            stop_if_cancelled()
            size *= 4
        return self._tokenize(before + text + after), True

    def _pool(self, frame: _Frame, texts: list[str], truncate: bool, width: int | None) -> Pool:
        head, before, after, tail = frame
        argument, name = ("documents", "the query with document") if width is None else ("texts", "text")
        opening, closing = self._tokenize(before), self._tokenize(after)
        framing = len(head) + len(opening) + len(closing) + len(tail)
        limit = self._cut if truncate and framing < self._cut else self._limit
        room = limit - len(head) - len(tail)

        def framed(number: int, text: str) -> Text:
            text = _readable(text, f"{argument}[{number}]", truncate, limit)
            body, is_whole = self._beginning(before, text, after)
            if len(body) > room:
                if not truncate or limit <= framing:
                    needed = len(head) + len(body) + len(tail) - (0 if is_whole else _UNSETTLED)
                    count = needed if is_whole else f"more than {limit}"
                    advice = "" if truncate else "; pass truncate=True to cut it"
                    raise ContextFullError(
                        f"{name} {number} has {count} tokens, and the limit is {limit}{advice}",
                        needed=needed,
                        available=limit,
                    )
                body = body[: room - len(closing)] + closing
            if not (head or body or tail):
                raise ValueError(f"{name} {number} is empty")
            return self._pair(head, body + tail)

        return Pool(map(framed, itertools.count(), texts), len(texts), width)

    def _pair(self, first: list[int], second: list[int]) -> Text:
        if (segments := self._segments) is None:
            return first + second
        key, size = (tuple(first), tuple(second)), len(first) + len(second)
        return Span(key, size, size, lambda: np.concatenate([*map(segments.rows, key, (0, 1))]))


def _relevance(model: Model) -> list[float]:
    """The weight of each of a classifier's outputs in the score. Two logits give the odds' logarithm."""
    count, labels = model.getClassifierOutputCount(), model.getClassifierLabels()
    if count == 1:
        return [1]
    if count > 2:
        raise ValueError(f"rank needs a model with one or two labels, and this one has {', '.join(labels)}")
    other = 0 if model.getMetadata()["general.architecture"] in _SOFTMAXED else -1
    return [1, other] if labels and labels[0].lower() in _RELEVANT else [other, 1]


def _texts(given: str | Iterable[str], noun: str) -> list[str]:
    """A list of our own, which the caller cannot change any more."""
    is_one = isinstance(given, (str, bytes)) or not hasattr(given, "__iter__")
    items = [given] if is_one else list(itertools.islice(given, MAX_TEXTS + 1))
    if len(items) > MAX_TEXTS:
        raise ValueError(f"a call takes at most {MAX_TEXTS:,} {noun}s")
    texts = [item for item in items if isinstance(item, str)]
    if len(texts) < len(items):
        number, item = next(each for each in enumerate(items) if not isinstance(each[1], str))
        raise TypeError(f"each {noun} must be text, not {type(item).__name__} ({noun}s[{number}])")
    return texts


def _readable(text: str, name: str, truncate: bool, limit: int) -> str:
    """`text` if it is valid and within the limit in bytes; with `truncate`, as much of it as is."""
    try:
        data = text[: MAX_TEXT_BYTES + 1].encode()
    except UnicodeEncodeError as error:
        raise ValueError(
            f"{name} is not valid Unicode: it has a lone surrogate at index {error.start}"
        ) from None
    if len(data) <= MAX_TEXT_BYTES:
        return text
    if not truncate:
        advice = "" if name in ("query", "prompt") else "; pass truncate=True to cut it"
        message = f"{name} has more than {MAX_TEXT_BYTES:,} bytes, which is the limit{advice}"
        raise ContextFullError(message, needed=limit + 1, available=limit)
    return data[:MAX_TEXT_BYTES].decode(errors="ignore")


def _present(token: int) -> list[int]:
    return [token] if token >= 0 else []

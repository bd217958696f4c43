"""Turns a call of `chat`, `complete`, `classify` or `score` into a request."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from llamaaddon._chat import ChatTemplate, Messages
from llamaaddon._core.arguments import blaming, flag
from llamaaddon._core.context import Sampler
from llamaaddon._core.model import Model
from llamaaddon._host.cancellation import stop_if_cancelled
from llamaaddon.engine._input import constraints
from llamaaddon.engine._input.adapters import Adapters
from llamaaddon.engine._input.chat import ChatArguments, ChatPrompts, Turn
from llamaaddon.engine._input.constraints import ConstraintSpec
from llamaaddon.engine._input.options import DEFAULTS, Options, strings
from llamaaddon.engine._input.pictures import Pictures
from llamaaddon.engine._input.prompts import Vocabulary
from llamaaddon.engine._input.validation import Validator
from llamaaddon.engine._requests import (
    Choosing,
    Classify,
    Constraint,
    Generate,
    Known,
    Preparation,
    Prompt,
    Reviewed,
    Sample,
    Scope,
    ScoreTokens,
    Search,
)
from llamaaddon.engine.options import ChatOptions, RequestOptions
from llamaaddon.engine.results import RenderedPrompt, Result, Score
from llamaaddon.errors import ContextFullError
from llamaaddon.types import Integers, SamplerConfig

_MOST_LABELS = 10_000
_MOST_WEIGHED = 64  # choices
_QUICK_TO_TOKENIZE = 2000  # characters; a millisecond or so


class Generative:
    def __init__(
        self,
        model: Model,
        limit: int,
        template: ChatTemplate | str,
        pictures: Pictures | None = None,
    ) -> None:
        """`template` is the reason why there is none, if there is none."""
        self._model = model
        self._limit = limit
        self._vocabulary = Vocabulary(model, limit)
        self._chat_prompts = (
            template if isinstance(template, str) else ChatPrompts(template, self._vocabulary, pictures)
        )
        self._adapters, self._validator = Adapters(model), Validator()
        self._defaults: SamplerConfig = {**DEFAULTS, **model.getSamplingDefaults()}

    def close(self) -> None:
        self._validator.close()
        if not isinstance(self._chat_prompts, str):
            self._chat_prompts.template.close()

    def _begin_chat(
        self, messages: Messages, variables: Mapping[str, Any] | None, given: Mapping[str, Any]
    ) -> tuple[ChatPrompts, ChatArguments, Options]:
        options = Options(given, self._model.getVocabularySize(), ChatOptions)
        try:
            chat = ChatArguments(messages, variables, options.given, options.scope)
        except ContextFullError as error:  # from its bytes alone
            error.needed, error.available = self._limit + 1, self._limit
            raise
        if isinstance(self._chat_prompts, str):
            raise ValueError(self._chat_prompts)
        return self._chat_prompts, chat, options

    def chat(
        self, messages: Messages, variables: Mapping[str, Any] | None, given: Mapping[str, Any]
    ) -> Preparation[Result]:
        prompts, chat, options = self._begin_chat(messages, variables, given)

        def turns() -> Sequence[Turn]:
            turn = prompts.prepare(chat, options.max_tokens)
            if options.beams:
                return [Turn(prompts.straight(turn), openers=turn.openers)]
            if chat.offers_tools and options.given.keys() & constraints.KINDS:
                assert turn.style
                calling = turn._replace(style=turn.style._replace(lacks_value=True))
                return [calling, prompts.without_calls(chat, turn)]
            return [turn]

        return self._generate(turns, options)

    def render(
        self, messages: Messages, variables: Mapping[str, Any] | None, given: Mapping[str, Any]
    ) -> Preparation[RenderedPrompt]:
        prompts, chat, options = self._begin_chat(messages, variables, given)

        def build() -> Known:
            prompt, text, *_ = prompts.prepare(chat, options.max_tokens, must_fit=False)
            return Known(RenderedPrompt(text, prompt.source or prompt.spelled_out(), list(prompt.dropped)))

        return Preparation(build)

    def complete(
        self, prompt: str | Integers, suffix: str | None, parse_special: bool, given: Mapping[str, Any]
    ) -> Preparation[Result]:
        vocabulary, options = (
            self._vocabulary,
            Options(given, self._model.getVocabularySize(), RequestOptions),
        )
        scoped = functools.partial(dataclasses.replace, scope=options.scope)
        if suffix is not None:
            make_prompt = vocabulary.around_a_gap(prompt, suffix)
            return self._generate(lambda: [Turn(scoped(make_prompt()))], options)
        kept, special = vocabulary.kept(prompt, "the prompt"), flag(parse_special, "parse_special")
        return self._generate(
            lambda: [Turn(scoped(vocabulary.prompt(kept, special)))], options, len(kept) > _QUICK_TO_TOKENIZE
        )

    def classify(
        self,
        given: Messages,
        labels: Iterable[str],
        variables: Mapping[str, Any] | None,
        lora: object,
        salt: str | None,
        user: str | None,
    ) -> Preparation[dict[str, float]]:
        (prompts, chat, _), vocabulary = (
            self._begin_chat(given, variables, {"reasoning": False, "cache_salt": salt, "user": user}),
            self._vocabulary,
        )
        texts = [] if isinstance(labels, str) else strings(labels, "labels", _MOST_LABELS)
        if not texts or not all(texts):
            raise ValueError(f"labels must be a list of at least one text, none empty, not {labels!r:.60}")
        if not vocabulary.end_tokens:
            raise ValueError("classify scores where an answer ends, and this model has no token for that")
        _refuse_twins(texts, texts)

        def build() -> Classify:
            adapter, prompt, spelled = (
                self._adapters.get(lora),
                prompts.straight(prompts.prepare(chat, None)),
                {},
            )
            vocabulary.check_fit("the prompt", prompt.size)
            for text in texts:
                stop_if_cancelled()
                spelled[text] = vocabulary.answer(prompt, text, "a label")
                vocabulary.check_fit("the prompt with a label", prompt.start + len(spelled[text]))
            _refuse_twins(texts, map(tuple, spelled.values()))
            return Classify(prompt, adapter, spelled, sorted(vocabulary.end_tokens))

        return Preparation(build, width=len(texts))

    def score(
        self,
        context: str | Integers,
        continuation: str | Integers,
        parse_special: bool,
        lora: object,
        scope: Scope,
        top_logprobs: int | None,
    ) -> Preparation[Score]:
        vocabulary, special = self._vocabulary, flag(parse_special, "parse_special")
        top = Options({"top_logprobs": top_logprobs}, 0, RequestOptions).top_logprobs
        before, after = (
            vocabulary.kept(context, "the context"),
            vocabulary.kept(continuation, "the continuation"),
        )

        def build() -> ScoreTokens:
            adapter, prompt = self._adapters.get(lora), vocabulary.prompt(before, special, "the context")
            tokens = vocabulary.continuation(before, after, special)
            if not tokens:
                raise ValueError("the continuation is empty")
            vocabulary.check_fit("the text", max(prompt.start + len(tokens), prompt.size))
            return ScoreTokens(dataclasses.replace(prompt, scope=scope), adapter, tokens, top)

        return Preparation(build)

    def _generate(
        self, make_turns: Callable[[], Sequence[Turn]], options: Options, is_slow: bool = True
    ) -> Preparation[Result]:
        """The constraint binds the last of the turns. If there are two, the first is for calls."""
        spec = constraints.chosen(options.given)

        def build() -> Generate | Sample | Search | Reviewed:
            *calling, turn = make_turns()
            request, schema = whole(calling, turn), spec.unenforced if spec else None
            if not (schema or turn.strict_tools):
                return request
            return Reviewed(
                request, lambda result: self._validator.reviewed(result, schema, turn.strict_tools)
            )

        def whole(calling: list[Turn], turn: Turn) -> Generate | Sample | Search:
            each = self._request(turn, spec, options)
            if calling:
                return Sample(self._request(calling[0], None, options), options.n or 1, options.seed, each)
            if options.beams:
                return Search(each, options.beams, options.n or options.beams)
            size = options.n or 1
            return Sample(each, size, options.seed) if size > 1 or each.choosing else each

        is_slow = is_slow or spec is not None or bool({"dry_strength", "lora"} & options.given.keys())
        return Preparation(build, is_slow, width=options.beams or options.n or 1, streams=not options.beams)

    def _request(self, turn: Turn, spec: ConstraintSpec | None, options: Options) -> Generate:
        vocabulary, (prompt, _, style, calls, sequel, openers, _) = self._vocabulary, turn
        adapter = self._adapters.get(options.given.get("lora"))
        vocabulary.check_fit("the prompt", prompt.size, spare=0 if prompt.source else 1)
        with blaming(spec.kind if spec and not calls else "tools"):
            constraint = constraints.compiled(vocabulary, prompt, spec) if spec else None
            if calls:  # they follow their tag with no space
                unanswered = dataclasses.replace(prompt, is_answered=False)
                constraint = constraints.compiled(vocabulary, unanswered, calls)
        sampler = Sampler(self._model)
        base = self._defaults | {"grammarEvaluationState": constraint.position if constraint else None}
        room = self._limit - prompt.start
        stops = options.stops + (style.format.stops if style and style.format else [])
        return Generate(
            prompt,
            adapter,
            vocabulary,
            sampler,
            constraint,
            banned=options.configure(sampler, base, prompt.tokens, vocabulary.end_tokens | openers),
            openers=openers,
            stops=stops,
            unseen=vocabulary.controls_in(stops),
            limit=room if options.max_tokens is None else min(options.max_tokens, room),
            logprobs=options.logprobs,
            top_logprobs=options.top_logprobs is not None,
            processor=options.processor,
            style=style,
            is_seeded=options.seed is not None,
            is_greedy=options.given.get("temperature", base["temperature"]) == 0,
            # The timing of reading ahead would show in the next turn's last digits.
            sequel=sequel if options.seed is None else None,
            choosing=self._choosing(prompt, spec, options) if spec and spec.kind == "choices" else None,
        )

    def _choosing(self, prompt: Prompt, spec: ConstraintSpec, options: Options) -> Choosing | None:
        """None where they have to be sampled token by token, which favours a common first token."""
        vocabulary, texts = self._vocabulary, [*dict.fromkeys(spec.value)]
        if not 1 < len(texts) <= _MOST_WEIGHED or options.acts_on_tokens:
            return None
        try:
            labels = {text: vocabulary.answer(prompt, text, "a choice") if text else [] for text in texts}
        except ContextFullError:
            return None
        # The rest of a text need not end after a choice, so there the end only tells "a" from "ab".
        must_end = prompt.is_answered or spec.is_nested or not all(labels.values())
        ends = sorted(vocabulary.end_tokens) if must_end else []
        room = self._limit - prompt.start - max(map(len, labels.values()))

        def only(text: str) -> Constraint:
            return constraints.compiled(vocabulary, prompt, spec._replace(value=(text,)))

        return Choosing(labels, ends, room, options.chooser(Sampler(self._model)), only)


def _refuse_twins(labels: list[str], spellings: Iterable[object]) -> None:
    seen: dict[object, str] = {}
    for label, spelling in zip(labels, spellings, strict=True):
        if (twin := seen.get(spelling)) is not None:
            same = "is there twice" if twin == label else f"and {twin!r:.60} are the same to this model"
            raise ValueError(f"labels must not have duplicates, but {label!r:.60} {same}")
        seen[spelling] = label

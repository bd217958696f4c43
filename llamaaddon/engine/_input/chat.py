"""From a conversation, its tools and its settings to a prompt, and the style of its answer."""

from __future__ import annotations

import bisect
import contextlib
import copy
import dataclasses
import functools
import itertools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from llamaaddon._chat import Changes, ChatTemplate, Conversation, Messages, Rendered
from llamaaddon._core import arguments
from llamaaddon._core.formats import MISSING, library_path, tool_grammar
from llamaaddon._core.model import memory_kind
from llamaaddon._formats.description import ChatFormat
from llamaaddon._formats.steering import Steering
from llamaaddon._host.cancellation import stop_if_cancelled
from llamaaddon.engine._input import overflow
from llamaaddon.engine._input.constraints import ConstraintSpec
from llamaaddon.engine._input.formats import FormatCache
from llamaaddon.engine._input.pictures import Pictures
from llamaaddon.engine._input.prompts import Vocabulary
from llamaaddon.engine._input.tools import Toolbox, kept_tools
from llamaaddon.engine._requests import Item, Prompt, ReplyStyle, Scope, cells_in, common_length
from llamaaddon.engine.results import Result
from llamaaddon.errors import ContextFullError

_MOST_PLAIN_CALLS = 16  # a weak model would repeat one for ever
_USUAL_ANSWER = 512
_NEXT_TURN = {"role": "user"}
_PUBLIC = ("tools", "reasoning_effort")  # template variables that callers share
_FRAME, _CALL = 6, 24  # rough counts of the tokens around a message, and of a call


class Turn(NamedTuple):
    prompt: Prompt
    text: str = ""
    style: ReplyStyle | None = None
    calls: ConstraintSpec | None = None  # binds the calls of a model that has no format for them
    sequel: Callable[[Result], Prompt | None] | None = None
    openers: frozenset[int] = frozenset()  # control tokens that begin another turn, and so end this one
    strict_tools: Mapping[str, Any] = {}  # by name, the schemas that their calls are checked against


class ChatArguments:
    """Making one is quick, and reads the caller's arguments. `prepare` blocks."""

    def __init__(
        self,
        messages: Messages,
        variables: Mapping[str, Any] | None,
        options: Mapping[str, Any],
        scope: Scope,
    ) -> None:
        self.scope = scope
        self.continues = arguments.flag(
            options.get("continue_final_message", False), "continue_final_message"
        )
        self.conversation = Conversation(messages, variables, continue_final_message=self.continues)
        self.parallel = arguments.flag(options.get("parallel_tool_calls", True), "parallel_tool_calls")
        self.tools = kept_tools(options.get("tools", ()))
        self.choice = copy.deepcopy(options.get("tool_choice"))
        self.images: dict[tuple[int, int], list[Item]] = {}  # those that have been read, by index and place
        if self.tools and self.conversation.has_tools:
            raise ValueError("tools were given twice: as tools= and in template_variables")
        if (policy := options.get("overflow", "error")) not in ("error", "drop_oldest"):
            raise ValueError(f'overflow must be "error" or "drop_oldest", not {policy!r:.60}')
        self.drops = policy == "drop_oldest"

        reasoning = options.get("reasoning", False if "beams" in options else None)
        given = variables or {}
        is_off = reasoning is False or (reasoning is None and given.get("enable_thinking") is False)
        self.budget = 0 if is_off else None
        if reasoning is not None and not isinstance(reasoning, bool):
            self.budget = arguments.integer(reasoning, "reasoning, unless True or False,", 0, 2**31 - 1)
        switches = () if reasoning is None else ("enable_thinking", "thinking")
        self.switches = {name: bool(reasoning) for name in switches if name not in given}
        # A template may put these before the first turn, as it does documents.
        self.private = [
            name for name, item in given.items() if name not in _PUBLIC and type(item) is not bool
        ]
        # Only these can change how the answer begins.
        self.settings = self.switches | {name: item for name, item in given.items() if _is_setting(item)}
        if is_reasoning := self.conversation.continues == "reasoning":
            self.settings |= dict.fromkeys(("enable_thinking", "thinking"), True)
        if "beams" in options and (reasoning or is_reasoning or self.offers_tools):
            raise ValueError("beams searches for an answer alone, so it takes no tools and no reasoning")

    @property
    def offers_tools(self) -> bool:
        return bool(self.tools) and self.choice != "none"


class ChatPrompts:
    def __init__(
        self, template: ChatTemplate, vocabulary: Vocabulary, pictures: Pictures | None = None
    ) -> None:
        self.template, self._vocabulary = template, vocabulary
        self._needs_checkpoints = memory_kind(vocabulary.model).needs_checkpoints
        self._formats = FormatCache(template)
        self._pictures = pictures

    def prepare(self, chat: ChatArguments, max_tokens: int | None, must_fit: bool = True) -> Turn:
        toolbox = self._toolbox(chat)
        format = self._native(chat, toolbox) if toolbox else None
        is_plain = toolbox is not None and format is None
        changes = self._changes(chat, toolbox, is_plain)
        prompt, rendered = self._fitted(chat, changes, max_tokens, must_fit)
        format = self._format(chat, None if is_plain else toolbox, rendered.text)
        sequel = functools.partial(self._sequel, chat, changes._replace(dropped=prompt.dropped))
        turn = Turn(prompt, rendered.text, openers=rendered.openers)
        turn = turn if chat.continues or prompt.source else turn._replace(sequel=sequel)
        turn = turn._replace(strict_tools=toolbox.strict) if toolbox else turn
        if format is None and not is_plain:
            return turn
        style = ReplyStyle(format, chat.budget, chat.conversation.continues)
        if toolbox and is_plain:
            names = [*toolbox.tools] if toolbox.choice in ("auto", "required") else [toolbox.choice]
            most = _MOST_PLAIN_CALLS if chat.parallel and toolbox.choice not in names else 1
            style = style._replace(plain_tools=names, requires_call=toolbox.choice != "auto")
            calls = ConstraintSpec("schema", _calls_schema(toolbox, names, most), False)
            return turn._replace(style=style, calls=calls)
        with arguments.blaming("tools"):
            grammar = tool_grammar(format) if toolbox and format else None
        return turn._replace(style=style._replace(grammar=grammar))

    def without_calls(self, chat: ChatArguments, turn: Turn) -> Turn:
        """The same prompt, so that it is cached, for an answer that calls no tool."""
        format = self._format(chat, None, turn.text)
        assert turn.style
        style = ReplyStyle(format, chat.budget, turn.style.continues) if format else None
        return turn._replace(style=style, calls=None)

    def straight(self, turn: Turn) -> Prompt:
        """The prompt with all that comes before an answer's content, and no reasoning."""
        if turn.style is None or turn.style.format is None:
            return turn.prompt
        header = Steering(turn.style.format, 0, True, turn.style.continues).first.force
        tokens = self._vocabulary.unspaced(header, "the answer's header", special=True)
        return dataclasses.replace(turn.prompt, tokens=[*turn.prompt.tokens, *tokens])

    @arguments.blaming("tools")
    def _toolbox(self, chat: ChatArguments) -> Toolbox | None:
        if not chat.tools and chat.choice is None:
            return None
        toolbox = Toolbox(chat.tools, chat.choice)
        toolbox.refuse_spellings(self._formats.control)
        return toolbox if chat.offers_tools else None

    @arguments.blaming("tools")
    def _native(self, chat: ChatArguments, toolbox: Toolbox) -> ChatFormat | None:
        """The model's own format for calls, if it has one and its template can show them afterwards."""
        capabilities = self.template.capabilities
        if not (capabilities.calls and capabilities.results):
            return None
        if library_path() is None:
            raise ValueError(f"this model's tool calls cannot be read: {MISSING}")
        format = self._formats.get(toolbox, chat.parallel, chat.settings, chat.conversation.roles[-1])
        return format if format and format.has_calls else None

    def _changes(self, chat: ChatArguments, toolbox: Toolbox | None, is_plain: bool) -> Changes:
        changes = Changes(chat.switches)
        if toolbox and (is_plain or not self.template.capabilities.tools):
            return changes._replace(described=toolbox.definitions, is_plain=is_plain)
        if toolbox:
            return changes._replace(variables=chat.switches | {"tools": toolbox.definitions})
        if chat.conversation.has_calls:
            capabilities = self.template.capabilities
            return changes._replace(is_plain=not (capabilities.calls and capabilities.results))
        return changes

    def _format(self, chat: ChatArguments, toolbox: Toolbox | None, text: str) -> ChatFormat | None:
        """None if there is nothing to keep apart from the content."""
        settings, last_role = chat.settings, chat.conversation.roles[-1]
        if settings.get("add_generation_prompt") is False and not (toolbox or chat.continues):
            return None
        settings = {name: item for name, item in settings.items() if name != "add_generation_prompt"}
        format = self._formats.get(toolbox, chat.parallel, settings, last_role)
        if format and not chat.continues and not text.endswith(format.generation_prompt):
            # The template's own default, or a word in a message, has switched the reasoning.
            settings["enable_thinking"] = not settings.get("enable_thinking", True)
            other = self._formats.get(toolbox, chat.parallel, settings, last_role)
            format = other if other and text.endswith(other.generation_prompt) else format
        if chat.budget and library_path() is None:
            raise ValueError(f"reasoning cannot be given a budget: {MISSING}")
        return format if format and (toolbox or format.thinking) else None

    def _fitted(
        self, chat: ChatArguments, changes: Changes, max_tokens: int | None, must_fit: bool
    ) -> tuple[Prompt, Rendered]:
        if not chat.drops:
            return self._rendered(chat, changes, must_fit)
        limit, conversation = self._vocabulary.limit, chat.conversation
        answer = min(_USUAL_ANSWER, limit // 4) if max_tokens is None else min(max_tokens, limit // 2)
        room = limit - max(answer, 1)
        sizes = [self._size(text) + _FRAME + _CALL * calls for text, calls in conversation.outline]
        for number, indexes in conversation.shown.items():
            sizes[number] += sum(self._reader().size(conversation.images[index]) for index in indexes)
        *earlier, last = overflow.omissions(conversation.roles, sizes, room)
        for dropped in earlier:
            with contextlib.suppress(ContextFullError):
                prompt, rendered = self._rendered(chat, changes._replace(dropped=dropped), True)
                if prompt.size <= room:
                    return prompt, rendered
        return self._rendered(chat, changes._replace(dropped=last), must_fit)

    def _size(self, text: str) -> int:
        stop_if_cancelled()
        sample = text[:8192].encode(errors="replace").decode()
        return len(self._vocabulary.model.tokenize(sample)) * len(text) // max(len(sample), 1)

    def _rendered(self, chat: ChatArguments, changes: Changes, must_fit: bool) -> tuple[Prompt, Rendered]:
        vocabulary = self._vocabulary
        check = vocabulary.check_length if must_fit else vocabulary.check_characters
        rendered = self.template.render(chat.conversation, changes, lambda text: check("the prompt", text))
        tokens, scope = vocabulary.framed(rendered.tokens), chat.scope
        if scope.caller is not None:
            scope = scope._replace(public=self._public(chat, changes, tokens))
        prompt = vocabulary.as_prompt(tokens, not chat.continues)
        prompt = dataclasses.replace(prompt, scope=scope, dropped=changes.dropped)
        if self._needs_checkpoints and not changes.appended:
            boundaries = [at + len(tokens) - len(rendered.tokens) for at in rendered.boundaries]
            # The next turn may leave this prompt before its end, and a tool's result before its last message.
            answered = [{"role": "assistant", "content": "Yes."}, _NEXT_TURN]
            stable = self._shared(chat, changes, answered, tokens)
            marks = [stable, *(at for at in boundaries[-1:] if at > stable)]
            prompt = dataclasses.replace(prompt, marks=marks, boundaries=boundaries)
        if chat.conversation.images:
            prompt = self._with_images(prompt, chat, must_fit)
        return prompt, rendered

    def _public(self, chat: ChatArguments, changes: Changes, tokens: list[int]) -> int:
        """How many of the tokens are the leading system prompt and the tools."""
        roles = chat.conversation.roles
        leading = len([*itertools.takewhile(("system", "developer").__contains__, roles)])
        variables = {**changes.variables, **dict.fromkeys(chat.private, "")}
        changes = changes._replace(variables=variables, dropped=range(leading, len(roles)))
        return self._shared(chat, changes, [_NEXT_TURN], tokens)

    def _shared(
        self, chat: ChatArguments, changes: Changes, appended: Sequence[dict[str, Any]], tokens: list[int]
    ) -> int:
        """How many of the tokens a prompt with these further messages would begin with."""
        with contextlib.suppress(ValueError):
            other = self.template.render(chat.conversation, changes._replace(appended=appended))
            return common_length(self._vocabulary.framed(other.tokens), tokens)
        return 0

    def _sequel(self, chat: ChatArguments, changes: Changes, result: Result) -> Prompt:
        """The next turn's prompt, up to what the user or the first tool will say."""
        calls = result.tool_calls
        following = {"role": "tool", "tool_call_id": calls[0].id} if calls else _NEXT_TURN
        prompt, _ = self._rendered(chat, changes._replace(appended=[result.message, following]), True)
        self._vocabulary.check_fit("the next turn", prompt.size, spare=1)
        return prompt

    def _with_images(self, prompt: Prompt, chat: ChatArguments, must_fit: bool) -> Prompt:
        conversation, tokens = chat.conversation, prompt.source or prompt.ids
        places = {at: ~token for at, token in enumerate(tokens) if token < 0}
        kept = conversation.shown.keys() - prompt.dropped
        if lost := {index for number in kept for index in conversation.shown[number]} - {*places.values()}:
            raise ValueError(f"the chat template would drop {conversation.images[min(lost)].name}")
        images, size = dict[int, list[Item]](), len(tokens)
        for at, index in places.items():
            if (key := (index, len(images))) not in chat.images:
                chat.images[key] = self._reader().items(conversation.images[index], len(images))
            images[at] = chat.images[key]
            size += cells_in(images[at]) - 1
            if must_fit and size > self._vocabulary.limit:
                name, cells = conversation.images[index].name, cells_in(images[at])
                what = f"{name} takes {cells} tokens, which image_tokens can lower, so the prompt"
                self._vocabulary.check_fit(what, size, is_exact=len(images) == len(places))
        items = [item for at, token in enumerate(tokens) for item in images.get(at, [token])]
        starts, added = [*images], [0, *itertools.accumulate(len(each) - 1 for each in images.values())]

        def moved(length: int) -> int:
            return length + added[bisect.bisect_left(starts, length)]

        marks = [*prompt.marks, *(at + 1 for at in starts[-1:])]  # another question begins after the last
        marks, boundaries, scope = [*map(moved, marks)], [*map(moved, prompt.boundaries)], prompt.scope
        scope = scope if scope.caller is None else scope._replace(public=moved(scope.public))
        return dataclasses.replace(prompt, tokens=items, marks=marks, boundaries=boundaries, scope=scope)

    def _reader(self) -> Pictures:
        if self._pictures is None or self._vocabulary.has_encoder:
            raise ValueError("this model reads only text")
        return self._pictures


def _is_setting(value: object) -> bool:
    return type(value) is bool or (type(value) in (int, str) and len(ascii(value)) <= 32)


def _calls_schema(toolbox: Toolbox, names: list[str], most: int) -> str:
    """A list of calls. Each tool's references are moved along with its parameters."""

    def moved(value: Any, home: str) -> Any:
        if isinstance(value, list):
            return [moved(item, home) for item in value]
        if not isinstance(value, dict):
            return value
        return {
            key: home + item[1:] if key == "$ref" and isinstance(item, str) else moved(item, home)
            for key, item in value.items()
            if not (key in ("$id", "$schema") and isinstance(item, str))
        }

    calls, definitions = [], {}
    for name in names:
        parameters = toolbox.tools[name].parameters
        if parameters.get("properties") == {} and not parameters.get("required"):
            parameters = {"additionalProperties": False} | parameters
        definitions[name] = moved(parameters, f"#/$defs/{name}")
        members = {"name": {"const": name}, "arguments": {"$ref": f"#/$defs/{name}"}}
        calls.append(
            {"type": "object", "properties": members, "required": [*members], "additionalProperties": False}
        )
    schema = {"type": "array", "items": {"anyOf": calls}, "minItems": 1, "maxItems": most}
    return json.dumps(schema | {"$defs": definitions})

"""What to ask llama.cpp about a template and its tools, and what follows from its answer."""

from __future__ import annotations

import re
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias
from urllib.parse import unquote

from llamaaddon._formats import library

Part: TypeAlias = Literal["reasoning", "content"]
Piece: TypeAlias = tuple[bytes, int]  # a token's text and its id

PLAIN = 2**31 - 1  # the id, for the parser, of any token that it does not name
MASK = "\ufdd0"  # a noncharacter; a marker that has it inside is mere text
MAX_MARKER = 256  # bytes of a tag, a trigger or a delimiter
MAX_HEADER = 4096  # bytes between the last message and the content of the answer
MAX_ENFORCED_COUNT = 1000  # a grammar spells out each repetition and each member of an enum

_THOUGHT, _WORD = "Qthought", "Qword"  # stand-ins for a model's own text
_BARE_CALL = '{"name": "'  # how a call begins in a format that has no marker for that
_MARKER = re.compile(r"[<\[].+[>\]]")
_DEEPEST_MARKER = 16  # parsers around the first marker of a rule
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems")
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_COMBINERS = ("$ref", "allOf", "anyOf", "oneOf")
_SCHEMAS = ("items", "prefixItems", "anyOf", "oneOf", "allOf")
_SCHEMAS_BY_NAME = ("properties", "$defs", "definitions")


def request(
    template: str,
    *,
    specials: Mapping[str, int],
    tools: Sequence[Mapping[str, Any]] = (),
    tool_choice: str = "auto",
    parallel: bool = True,
    variables: Mapping[str, Any] | None = None,
    messages: Sequence[Mapping[str, Any]] = (),
    bos: str = "",
    eos: str = "",
) -> dict[str, Any]:
    """The argument of `library.describe`. It holds none of the messages' text, so it can be a cache's key.

    `specials` are the control and user-defined tokens. `tool_choice` is "auto", "required", "none" or a name.
    Leave out `bos` and `eos` unless the prompt is wanted: llama.cpp can mistake them for a part of a call.
    """
    functions = [tool["function"] for tool in tools]
    if tool_choice not in ("auto", "required", "none"):
        functions, tool_choice, parallel = (
            [f for f in functions if f["name"] == tool_choice],
            "required",
            False,
        )
    variables = dict(variables or {})
    return {
        "template": template,
        "bos": bos,
        "eos": eos,
        "specials": [[spelling, token] for spelling, token in specials.items() if spelling],
        "tools": [
            {"type": "function", "function": {**f, "parameters": _loosened(_flat(f.get("parameters", {})))}}
            for f in functions
        ],
        "tool_choice": tool_choice,
        "parallel": parallel,
        "enable_thinking": bool(variables.get("enable_thinking", True)),
        "variables": variables,
        "messages": _outline(messages, functions[0]["name"] if functions else "f"),
        "sample": {"role": "assistant", "reasoning_content": _THOUGHT, "content": _WORD},
    }


def _outline(messages: Sequence[Mapping[str, Any]], name: str) -> list[dict[str, Any]]:
    """A conversation that ends as this one does: some templates go on differently after a tool's result."""
    outline: list[dict[str, Any]] = [{"role": "user", "content": "Hi"}]
    if messages and messages[-1]["role"] == "tool":
        call = {"id": "call00001", "type": "function", "function": {"name": name, "arguments": "{}"}}
        outline.append({"role": "assistant", "content": "", "tool_calls": [call]})
        outline.append({"role": "tool", "name": name, "tool_call_id": call["id"], "content": "0"})
    return outline


def _flat(root: Mapping[str, Any]) -> Mapping[str, Any]:
    """With all parameters under `properties`, the only place where some formats look for them."""
    if not root.keys() & _COMBINERS:
        return root
    properties: dict[str, Any] = {}
    required: list[str] = []
    todo, seen = [(root, True)], set()
    for schema, always in todo:
        if not isinstance(schema, Mapping) or id(schema) in seen:
            continue
        seen.add(id(schema))
        for name, member in schema.get("properties", {}).items():
            is_other = not always and properties.get(name, member) != member
            properties[name] = (
                {"anyOf": [properties[name], member]} if is_other else properties.get(name, member)
            )
        required += schema.get("required", ()) if always else ()
        todo += [(target_of(root, schema["$ref"]), always)] if "$ref" in schema else []
        todo += [(each, always and key == "allOf") for key in _COMBINERS[1:] for each in schema.get(key, ())]
    rest = {key: value for key, value in root.items() if key not in _COMBINERS}
    return rest | {"properties": properties, "required": [*dict.fromkeys(required)]}


def target_of(root: Any, reference: str) -> Any:
    """What a reference within the schema points to, or None."""
    target = root if reference == "#" or reference.startswith("#/") else None
    for step in unquote(reference).split("/")[1:]:
        if isinstance(target, list):
            target = {str(index): item for index, item in enumerate(target)}
        target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
    return target


def _loosened(schema: Any) -> Any:
    """Without what llama.cpp cannot enforce soundly and quickly. Validation checks that afterwards."""
    if isinstance(schema, list):
        return [_loosened(item) for item in schema]
    if not isinstance(schema, Mapping):
        return {} if isinstance(schema, bool) else schema
    kept = {}
    for key, value in schema.items():
        if key in _SCHEMAS_BY_NAME and isinstance(value, Mapping):
            kept[key] = {name: _loosened(item) for name, item in value.items()}
        elif key in _SCHEMAS or (key == "additionalProperties" and isinstance(value, Mapping)):
            kept[key] = _loosened(value)
        elif _is_enforced(key, value):
            kept[key] = value
    return kept


def _is_enforced(key: str, value: Any) -> bool:
    if key == "enum" and isinstance(value, list):
        return len(value) <= MAX_ENFORCED_COUNT
    if key in _COUNTS + _BOUNDS and isinstance(value, (int, float)):
        return abs(value) <= (MAX_ENFORCED_COUNT if key in _COUNTS else 2**53)
    return key != "pattern"  # one can be ambiguous, or let a bare quote into a string


class Thinking(NamedTuple):
    start: str  # the tag
    ends: list[str]
    opening: str  # what begins reasoning after the generation prompt; "" if that prompt has begun it
    closing: str  # what leads from reasoning to content
    token: int | None  # the special token that `opening` begins with


class ChatFormat:
    """A `request` and its description. It never changes, so answers and threads may share it."""

    def __init__(self, path: str, request: Mapping[str, Any], described: Mapping[str, Any]) -> None:
        tags = [described["thinking_start"], *described["thinking_ends"], *described["trigger_words"]]
        _check_lengths(tags, MAX_MARKER)
        _check_lengths([described["generation_prompt"], described["sample"]], MAX_HEADER)
        self.capabilities: dict[str, bool] = described["capabilities"]
        self.prompt: str = described["prompt"]
        self.generation_prompt: str = described["generation_prompt"]
        self.grammar: str = described["grammar"]
        self.is_lazy: bool = described["lazy"]
        self.trigger_words: list[str] = [
            word.rstrip()
            for word in described["trigger_words"]  # the grammar supplies a missing line break
        ]
        self.trigger_patterns: list[str] = described["trigger_patterns"]
        self.preserved: list[str] = described["preserved"]
        self.stops: list[str] = described["stops"]
        self.names = frozenset(tool["function"]["name"] for tool in request["tools"])
        self.requires_call: bool = bool(self.names) and request["tool_choice"] == "required"
        self.is_parallel: bool = request["parallel"]
        self.parser = library.Parser(path, described["parser"])

        nodes = described["parser"]["nodes"]
        self.has_calls = bool(self.grammar) and any(node.get("tag") == "tool-name" for node in nodes)
        self.shows_tools = self.capabilities["supports_tools"]
        self.tokens: dict[str, int] = {n["piece"]: n["token"] for n in nodes if n["kind"] == "token"}
        self.spellings = {token: spelling for spelling, token in self.tokens.items()}
        self._token = re.compile(f"({any_of(self.tokens)})")
        self.marker = re.compile(any_of([*self.tokens, *self.preserved, *self.stops]))
        self.delimiters = {
            part: Delimiters(self._delimiters(nodes, part)) for part in ("reasoning", "content")
        }

        literals = [node["literal"] for node in nodes if node["kind"] == "literal"]
        self._words = "\0".join([*literals, *self.tokens, *self.preserved, *self.stops])
        wrappers = ["", *(text for text in dict.fromkeys(literals) if self.marker.search(text))]
        lead = described["sample"].partition(_WORD)[0]
        self.thinking = self._thinking(described, lead, wrappers, request)
        self.direct = self._direct(lead, wrappers)  # what leads from the generation prompt to content
        self.call_marker = self._call_marker(nodes)
        self.has_channels = self._has_channels()

        start, ends, _, closing, _ = self.thinking or Thinking("", [], "", "", None)
        self.closers = [end for end in ends if end in closing] or ends  # these lead on to content
        # These open a call straight from the reasoning. Where one is due, they need no second look.
        self.early_calls = [end for end in ends if end not in self.closers and not self.requires_call]
        openers = "\0".join([start, *ends, *self.trigger_words])
        self.own_tokens: dict[bytes, int] = {  # of markers that the parser knows only by their spelling
            spelling.encode(): token
            for spelling, token in request["specials"]
            if spelling in openers and spelling not in self.tokens and _MARKER.fullmatch(spelling)
        }

    def spells(self, control: str) -> bool:
        """Whether the control token with this spelling belongs to the format. Any other has no text."""
        return control in self._words

    def prefill(self, reasoning: str, content: str) -> str:
        """What follows the generation prompt in an answer that has got this far."""
        if not reasoning or not self.thinking:
            return self.direct + content
        return self.thinking.opening + reasoning + (self.thinking.closing + content if content else "")

    def beginning(self, continues: Part | None) -> str:
        """What an answer is read after. A prefilled text has a stand-in, so that it cannot hold a marker."""
        if continues == "reasoning" and self.thinking:
            return self.generation_prompt + self.prefill(_THOUGHT, "")
        return self.generation_prompt + (self.prefill("", _WORD) if continues else "")

    def split(self, text: str) -> Iterator[Piece]:
        """The template's own text as pieces, with the ids that the parser knows."""
        return ((part.encode(), self.tokens.get(part, PLAIN)) for part in self._token.split(text) if part)

    def calls_early(self, lead: bytes, pieces: Iterable[Piece]) -> bool:
        """Whether `lead` and then the pieces, in the midst of reasoning, can be calls and nothing else."""
        try:
            parsed = self._parsed(self.prefill(_THOUGHT, ""), [(lead, PLAIN), *pieces], is_whole=False)
        except ValueError:
            return False
        return self.has_calls and not (
            parsed["failed"] or parsed["rest"].strip() or parsed["content"].strip()
        )

    def _parsed(self, text: str, more: Iterable[Piece] = (), is_whole: bool = True) -> dict[str, Any]:
        """What the parser makes of this text after the generation prompt, and the `rest` that it leaves."""
        data, tokens = bytearray(), array("i")
        for piece, token in [*self.split(self.generation_prompt + text), *more]:
            data += piece
            tokens.extend([token, *[-1] * len(piece)][: len(piece)])
        parsed = self.parser.parse(bytes(data), tokens, is_whole)
        return parsed | {"rest": data[parsed["end"] :]}

    def _reads(self, text: str, part: Part) -> bool:
        """Whether text that follows this one is that part, and nothing else is."""
        found: str = self._parsed(text + _WORD)[part].strip()
        return found.endswith(_WORD) if part == "reasoning" else found == _WORD

    def _call_marker(self, nodes: list[dict[str, Any]]) -> str:
        """The marker that opens calls, if it can come first in an answer or straight after the reasoning."""
        lead = self.thinking.ends[0] if self.thinking and not self.thinking.opening else ""
        for node in (node for node in nodes if node.get("trigger")):
            for _ in range(_DEEPEST_MARKER):
                first = [node["child"]] if "child" in node else node.get("children")
                node = nodes[first[0]] if first else node
            marker: str = node.get("literal") or node.get("piece") or ""
            spans = self._parsed(lead + marker)["spans"] if self.marker.search(marker) else []
            if marker not in self.generation_prompt and any(tag == "calls" for tag, *_ in spans):
                return marker
        is_bare = not self.thinking and any(tag == "calls" for tag, *_ in self._parsed(_BARE_CALL)["spans"])
        return _BARE_CALL if is_bare else ""

    def _has_channels(self) -> bool:
        """Whether each part is a message of its own, so that reasoning can begin after any other."""
        if not (thinking := self.thinking) or not self.generation_prompt:
            return False
        again = thinking.opening + _THOUGHT + thinking.ends[0] + self.generation_prompt + thinking.opening
        return self.generation_prompt in thinking.closing or (
            self.requires_call and self._reads(again, "reasoning")
        )

    def _thinking(
        self, described: Mapping[str, Any], lead: str, wrappers: list[str], request: Mapping[str, Any]
    ) -> Thinking | None:
        before, _, after = lead.partition(_THOUGHT)
        start: str = described["thinking_start"] or before.removeprefix(self.generation_prompt)
        ends: list[str] = described["thinking_ends"] or re.findall(r"^\s*<[^>]+>", after)
        openings = ["", before.removeprefix(self.generation_prompt), start]
        opening = next((text for text in openings if self._reads(text, "reasoning")), None)
        if opening is None or not ends:
            return None
        closings = (end + wrapper for end in (after, ends[0]) if end for wrapper in wrappers)
        closing = next(
            (text for text in closings if self._reads(opening + _THOUGHT + text, "content")), ends[0]
        )
        if closing == ends[0]:
            closing = _laid_out(start, closing, request["template"])
        specials = request["specials"]
        token = max(((len(s), token) for s, token in specials if opening.startswith(s)), default=(0, None))[1]
        return Thinking(start, ends, opening, closing, token)

    def _direct(self, lead: str, wrappers: list[str]) -> str:
        if self.thinking and not self.thinking.opening:
            return self.thinking.closing
        header = lead.rpartition(self.generation_prompt or _THOUGHT)[2]
        endings = [lead[found.start() :] for found in self.marker.finditer(lead)][::-1]
        return next((text for text in ["", header, *endings, *wrappers] if self._reads(text, "content")), "")

    def _delimiters(self, nodes: list[dict[str, Any]], part: str) -> set[str]:
        """All that the parser looks for while it reads that part."""
        found, seen = set(), set()
        todo = [node["child"] for node in nodes if node.get("tag") == part]
        while todo:
            if (index := todo.pop()) < 0 or index in seen:
                continue
            seen.add(index)
            node = nodes[index]
            todo += [node.get("child", -1), node.get("content", -1), *node.get("children", ())]
            todo += [index for branch in node.get("branches", ()) if node["include"] for index in branch]
            found.add(node.get("literal") or node.get("piece"))
            for path in node.get("matcher", ()):
                found.add("".join(chr(code) if code >= 0 else self.spellings[-1 - code] for code in path))
        return set(filter(None, found))


class Delimiters:
    def __init__(self, texts: set[str]) -> None:
        _check_lengths(texts, MAX_MARKER)
        self._longest = max(map(len, texts), default=0)
        self._whole = re.compile(any_of(texts))
        self._begun = re.compile(rf"(?:{any_of(t[:n] for t in texts for n in range(1, len(t)))})\Z")

    def ends_in_last(self, text: str, count: int) -> bool:
        """Whether one may end within the last `count` characters."""
        return bool(self._whole.search(text, max(len(text) - count - self._longest, 0)))

    def begun_at(self, text: str) -> int:
        """Where the end of the text may be the beginning of one; otherwise its length."""
        found = self._begun.search(text, max(len(text) - self._longest, 0))
        return found.start() if found else len(text)


def _laid_out(start: str, end: str, template: str) -> str:
    """The end tag, on a line of its own if the start is, unless the template lays out past reasoning."""
    text = template.replace("\\n", "\n")
    if "reasoning_content" in text or f"{start}\n" not in text:
        return end
    gap = re.search(rf"{re.escape(start)}\s*{re.escape(end)}(\n+)", text)  # where thinking is switched off
    return f"\n{end}" + (gap[1] if gap else "\n\n")


def _check_lengths(texts: Iterable[str], most: int) -> None:
    for text in texts:
        if len(text.encode()) > most:
            raise ValueError(f"the template's marker {text[:40]!r} is longer than the limit of {most} bytes")


def any_of(texts: Iterable[str]) -> str:
    """A pattern for the longest of these that matches."""
    return "|".join(map(re.escape, sorted(set(filter(None, texts)), key=lambda t: (-len(t), t)))) or "(?!)"

"""Chat Completions."""

from __future__ import annotations

from llamaaddon.engine import ReasoningDelta, Result, TextDelta, ToolCallDelta, Usage
from llamaaddon.server._errors import Json
from llamaaddon.server._fields import Fields
from llamaaddon.server._job import Delta, Job
from llamaaddon.server._routes import messages, options
from llamaaddon.server._routes.chunks import Chunks
from llamaaddon.server._routes.logprobs import logprobs_of
from llamaaddon.server._service import Model, Service

_UNSUPPORTED = {
    "functions": "use tools",
    "function_call": "use tool_choice",
    "audio": "the model writes only text",
    "web_search_options": "this server fetches nothing",
}


async def answer(service: Service, body: Fields) -> Job:
    model = service.chosen(body, "generative")
    body.refuse(_UNSUPPORTED)
    if body.items("modalities") not in ([], ["text"]):
        raise body.refusal("modalities", 'must be ["text"]')
    n = body.integer("n", 1, options.MOST_CHOICES) or 1
    top_logprobs = options.top_logprobs(body, "top_logprobs", n) or None
    has_logprobs = bool(body.get("logprobs", bool) or top_logprobs)
    chosen = {
        **options.sampling(service, body),
        **options.output_format(body.child("response_format")),
        **options.conversing(body, body.children("tools"), body.get("reasoning_effort", str)),
        "n": n,
        "logprobs": has_logprobs,
        "top_logprobs": top_logprobs,
    }
    writer = _Writer(model, body, n, has_logprobs)
    generation = model.engine.chat(messages.from_messages(body), **chosen)
    return Job(model, [generation], writer, writer.streams)


class _Writer(Chunks):
    def __init__(self, model: Model, body: Fields, n: int, has_logprobs: bool) -> None:
        super().__init__(model, body, "chatcmpl", "chat.completion", "chat.completion.chunk")
        self._model, self._n, self._has_logprobs = model, n, has_logprobs
        self._begun_calls: set[tuple[int, int]] = set()

    def whole(self, deltas: list[Delta], results: list[Result], usage: Usage) -> Json:
        entries: list[list[Json]] = [[] for _ in results]
        for delta in deltas:
            if isinstance(delta, TextDelta):
                entries[delta.candidate] += logprobs_of(self._model, delta)
            elif isinstance(delta, ReasoningDelta):
                self._reasoning_tokens += len(delta.tokens)
        choices = []
        for index, result in enumerate(results):
            content = result.text or (None if result.tool_calls else "")
            message = result.message | {"content": content, "refusal": None}
            logprobs = {"content": entries[index], "refusal": None} if self._has_logprobs else None
            choices.append({"index": index, "message": message, "logprobs": logprobs, **_ending(result)})
        return self._document(choices, usage)

    def opening(self) -> bytes:
        return b"".join(self._change(index, {"role": "assistant", "content": ""}) for index in range(self._n))

    def piece(self, delta: Delta) -> bytes:
        if isinstance(delta, ToolCallDelta):
            return self._change(delta.candidate, {"tool_calls": [self._call(delta)]})
        if isinstance(delta, ReasoningDelta):
            self._reasoning_tokens += len(delta.tokens)
            return self._change(delta.candidate, {"reasoning_content": delta.text}) if delta.text else b""
        if self._has_logprobs:
            logprobs = {"content": logprobs_of(self._model, delta), "refusal": None}
            return self._change(delta.candidate, {"content": delta.text}, logprobs=logprobs)
        return self._change(delta.candidate, {"content": delta.text}) if delta.text else b""

    def closing(self, results: list[Result], usage: Usage) -> bytes:
        endings = (self._change(index, {}, **_ending(result)) for index, result in enumerate(results))
        return b"".join(endings) + self._done(usage)

    def _change(self, index: int, delta: Json, **more: object) -> bytes:
        return self._chunk({"index": index, "delta": delta, "logprobs": None, "finish_reason": None, **more})

    def _call(self, delta: ToolCallDelta) -> Json:
        """Clients join the texts of a call's pieces, so only the first has its id and name."""
        if (delta.candidate, delta.index) in self._begun_calls:
            return {"index": delta.index, "function": {"arguments": delta.arguments}}
        self._begun_calls.add((delta.candidate, delta.index))
        function = {"name": delta.name, "arguments": delta.arguments}
        return {"index": delta.index, "id": delta.id, "type": "function", "function": function}


def _ending(result: Result) -> Json:
    ending: Json = {"finish_reason": result.finish_reason}
    return ending if result.unfinished_call is None else ending | {"unfinished_call": result.unfinished_call}

"""The pinned templates over one small vocabulary: a token for each byte, and for each of their markers."""

import functools
import itertools
import re

import gguf
from pinned_source import pinned_source
from tiny_swa import END, add_byte_tokenizer

import llamaaddon
from llamaaddon._core import formats
from llamaaddon._formats import description, library
from llamaaddon._formats.answer import AnswerParser, CallText

MARKER = re.compile(
    r"<[|｜][\w:▁|]+[|｜]?>|<\w+\|>|</?(?:think|tool_call)>|<\|\"\|>|\[/?(?:THINK|TOOL_CALLS|ARGS|CALL_ID)\]"
)
WORDS = [">\n", '>{"', '":', "\n\n", ">The"]  # tokens that straddle the edge of a tag


def tool(name, required, **properties):
    noted = {key: {"description": "A value.", **schema} for key, schema in properties.items()}
    parameters = {"type": "object", "properties": noted, "required": required}
    return {
        "type": "function",
        "function": {"name": name, "description": "A tool.", "parameters": parameters},
    }


TOOLS = [
    tool("get_weather", ["city"], city={"type": "string"}),
    tool("add", ["a", "b"], a={"type": "integer"}, b={"type": "array", "items": {"type": "integer"}}),
]


@functools.cache
def templates():
    files = sorted((pinned_source() / "models/templates").glob("*.jinja"))
    return {file.stem: file.read_text("utf-8") for file in files}


@functools.cache
def specials():
    found = {marker for source in templates().values() for marker in MARKER.findall(source)}
    return {
        marker: token for token, marker in enumerate(sorted(found | {"<|constrain|>"}), END + 1 + len(WORDS))
    }


@functools.cache
def _tokenizer():
    ids = specials() | {word: token for token, word in enumerate(WORDS, END + 1)}
    return ids, re.compile(f"({description.any_of(ids)})")


def pieces(text):
    ids, splitter = _tokenizer()
    return [
        piece
        for part in splitter.split(text)
        for piece in (
            [(part.encode(), ids[part])] if part in ids else [(bytes([b]), b) for b in part.encode()]
        )
    ]


def vocabulary_writer(path, is_control=lambda marker: False):
    class Writer(gguf.GGUFWriter):
        def add_token_list(self, tokens):
            super().add_token_list([*tokens, *WORDS, *specials()])

        def add_token_types(self, types):
            kinds = gguf.TokenType.USER_DEFINED, gguf.TokenType.CONTROL
            super().add_token_types(types + [kinds[is_control(word)] for word in (*WORDS, *specials())])

    writer = Writer(path, "llama")
    add_byte_tokenizer(writer)
    return writer


def write_vocabulary(path):
    writer = vocabulary_writer(path)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def format_of(name, **options):
    return described(
        description.request(templates()[name], **{"specials": specials(), "tools": TOOLS, **options})
    )


def described(request):
    path = formats.library_path()
    return description.ChatFormat(path, request, library.describe(path, request))


def read(format, pieces, runs=None, is_cut=False, continues=None):
    """The message without its ids, once the deltas have been seen to join to it."""
    parser, deltas, rest = AnswerParser(format, continues), [], iter(pieces)
    while run := list(itertools.islice(rest, runs() if runs else None)):
        deltas += parser.feed(run)
    last, message = parser.finish(is_cut)
    joined = {"reasoning": "", "content": ""}
    for delta in deltas + last:
        key = delta[:3] if isinstance(delta, CallText) else delta.part
        joined[key] = joined.get(key, "") + delta.text
    announced = {call[:3]: call.text for call in message.calls + message.broken if call.id}
    assert joined == {"reasoning": message.reasoning, "content": message.content, **announced}
    assert len({call.id for call in message.calls}) == len(message.calls)
    assert all(call.name in format.names and isinstance(call.arguments, dict) for call in message.calls)
    calls, broken = ([call._replace(id="") for call in calls] for calls in (message.calls, message.broken))
    return message._replace(calls=calls, broken=broken)


def calls_of(message):
    return [(call.name, call.arguments) for call in message.calls]


def allows(position, token):
    return llamaaddon.AddonSampler.canBeNextTokenForGrammarEvaluationState(position, token)


def steer(model, format, steering, text):
    """Follow the orders as the loop would. Returns how many tokens the format's grammar judged."""
    order, position, judged, todo = steering.first, None, 0, pieces(text)
    while True:
        if order and order.force:
            rest = b"".join(piece for piece, _ in todo).decode()
            todo = pieces(rest.split(order.force.lstrip(), 1)[1])
        if order:
            position = None
            if order.bind == "tools":
                position = formats.replayed(model, formats.tool_grammar(format), [END], order.replay)
                assert position, f"the grammar refuses {order.replay}"
        piece, token = todo.pop(0) if todo else (b"", END)
        if position:
            llamaaddon.AddonSampler.acceptGrammarEvaluationStateToken(position, token)
            judged += 1
        if token == END:
            return judged
        may_order = any(byte in steering.halts for byte in piece) or steering.room == 1
        order = steering.take(piece, token)
        assert may_order or not order

"""`llamaaddon chat` and `llamaaddon complete`: stream a model's output."""

from __future__ import annotations

import argparse
import json
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from llamaaddon import AddonGrammar, decode_text
from llamaaddon.cli import common, terminal
from llamaaddon.models import DEFAULT_MODEL

if TYPE_CHECKING:
    from llamaaddon.engine import PromptProgress, Stream, SyncEngine

_LONG_PROMPT = 256  # tokens to read


def add_commands(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    """Add the `chat` and `complete` commands."""
    chat = commands.add_parser("chat", help="answer a prompt, or with none hold a conversation")
    chat.add_argument("--system", metavar="TEXT", help="the system prompt")
    chat.add_argument(
        "--reasoning",
        type=_reasoning,
        metavar="on|off|N",
        help="switch thinking, or give it a budget of tokens",
    )
    common.add_image_flags(chat).add_argument(
        "--image", type=Path, action="append", default=[], metavar="FILE", help="a picture; may be repeated"
    )
    chat.set_defaults(run=_chat)
    complete = commands.add_parser("complete", help="continue a text, with no chat template")
    complete.add_argument(
        "--parse-special",
        action=argparse.BooleanOptionalAction,
        help="turn the spelling of a control token into that token (on unless there is piped input)",
    )
    complete.set_defaults(run=_complete)
    for parser in (chat, complete):
        add = parser.add_argument
        add("prompt", nargs="?", metavar="PROMPT", help="piped input is added after it")
        common.add_sampling_flags(parser.add_argument_group("sampling"))
        add("--lora", metavar="ADAPTER", help="a GGUF adapter, a PEFT folder or hf:org/repo")
        add(
            "--speculate",
            action=argparse.BooleanOptionalAction,
            help="draft tokens (on where it can be)",
        )
        add("--stats", action="store_true", help="print token counts, speed and kernels to stderr")
        constraint = parser.add_mutually_exclusive_group().add_argument
        constraint("--grammar", type=Path, metavar="FILE", help="a GBNF grammar that the output follows")
        constraint("--schema", type=Path, metavar="FILE", help="a JSON Schema that the output follows")
        constraint("--regex", metavar="PATTERN", help="a pattern that the output matches")
        common.add_engine_flags(parser, DEFAULT_MODEL)


def _reasoning(text: str) -> bool | int:
    if text not in ("on", "off") and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"give on, off or a number of tokens, not {text!r}")
    return int(text) if text.isdecimal() else text == "on"


def _chat(args: argparse.Namespace) -> None:
    system = [] if args.system is None else [{"role": "system", "content": args.system}]
    options = _options(args) | {"reasoning": args.reasoning}
    args.image = [*map(_image, args.image)]  # before a model is downloaded
    if args.prompt is None and sys.stdin is not None and sys.stdin.isatty():
        return _converse(args, options)
    prompt = _prompt(args, "\n\n", common.piped_input()).rstrip("\n")
    messages = [*system, {"role": "user", "content": [*args.image, prompt]}]
    with _engine(args) as engine:
        return _show(engine, engine.chat(messages, stream=True, **options), args, [])


def _image(path: Path) -> Path | bytes:
    """A pipe can be read only once. A file stays a path, so that an error names it."""
    return path if path.is_file() else common.image_bytes(path)


def _complete(args: argparse.Namespace) -> None:
    options, piped = _options(args), common.piped_input(keep_line_ends=True)
    special = not piped if args.parse_special is None else args.parse_special
    prompt = _prompt(args, "", piped)
    with _engine(args) as engine:
        _show(engine, engine.complete(prompt, parse_special=special, stream=True, **options), args, [])


def _engine(args: argparse.Namespace) -> SyncEngine:
    return common.engine_from(args, sequences=1, speculate=args.speculate)


def _prompt(args: argparse.Namespace, separator: str, piped: str | None) -> str:
    prompt = separator.join(filter(None, (args.prompt, piped)))
    if not prompt:
        raise ValueError("there is no prompt: give one as an argument, or pipe it in")
    return prompt


def _options(args: argparse.Namespace) -> dict[str, Any]:
    options = common.sampling_options(args) | {"regex": args.regex, "lora": args.lora}
    if args.grammar is not None:
        options["grammar"] = AddonGrammar(args.grammar)
    if args.schema is not None:
        try:
            options["schema"] = json.loads(decode_text(args.schema.read_bytes(), str(args.schema)))
        except json.JSONDecodeError as error:
            raise ValueError(f"{args.schema} is not valid JSON: {error}") from None
        if not isinstance(options["schema"], (dict, bool)):
            raise ValueError(
                f"{args.schema} must hold a JSON object, not {json.dumps(options['schema']):.40}"
            )
    return options


def _show(engine: SyncEngine, stream: Stream, args: argparse.Namespace, shown: list[str]) -> None:
    from llamaaddon.engine import PromptProgress, ReasoningDelta, TextDelta

    started = first = time.perf_counter()
    status, is_thinking = "", False
    try:
        for event in stream.events():
            status = _replace_status(status, _progress(event) if isinstance(event, PromptProgress) else "")
            if first == started and not isinstance(event, PromptProgress):
                first = time.perf_counter()
            if isinstance(event, ReasoningDelta):
                is_thinking = terminal.write_aside(event.text)
            elif isinstance(event, TextDelta) and event.text:
                shown.append(event.text)
                terminal.write("\n\n" * is_thinking + event.text)
                is_thinking = False
    finally:
        stream.close()
        _replace_status(status, "")
        if is_thinking or (shown and not shown[-1].endswith("\n")):
            print(flush=True)
    result, usage = stream.result, stream.result.usage
    if args.stats:
        rate = max(usage.completion_tokens - 1, 0) / max(time.perf_counter() - first, 1e-9)
        terminal.notice(
            f"prompt: {usage.prompt_tokens} tokens ({usage.cached_tokens} cached) "
            f"in {first - started:.2f} s; answer: {usage.completion_tokens} tokens at {rate:.1f} tokens/s"
        )
        terminal.notice(f"kernels: {engine.model.getKernels()}")
    if args.grammar or args.schema or args.regex:
        _ = result.value  # raises if the output was cut short, and so is not what was asked for
    elif result.finish_reason == "length" and usage.completion_tokens != args.max_tokens:
        terminal.notice("the context is full, so the answer stops here; --context-size makes it larger")


def _progress(read: PromptProgress) -> str:
    is_worth_showing = read.done < read.total and read.total - read.cached >= _LONG_PROMPT
    return f"[reading the prompt: {read.done} of {read.total} tokens]" * is_worth_showing


def _replace_status(old: str, new: str) -> str:
    """Keeps one line up to date, on a terminal only."""
    if old != new and sys.stderr is not None and sys.stderr.isatty():
        print(f"\r{' ' * len(old)}\r{new}", end="", file=sys.stderr, flush=True)
    return new


def _converse(args: argparse.Namespace, options: dict[str, Any]) -> None:
    from llamaaddon.cli.conversation import Conversation

    with _engine(args) as engine:
        Conversation(
            lambda messages: engine.chat(messages, stream=True, overflow="drop_oldest", **options),
            lambda stream, shown: _show(engine, stream, args, shown),
            args.system,
            args.image,
        ).hold()

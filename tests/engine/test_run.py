"""`run`: the model's calls are validated and made, and it sees what came of them."""

import asyncio
import datetime
import threading

import pytest
from chains import dictating
from format_support import TOOLS, templates
from pydantic import BaseModel

import llamaaddon
from llamaaddon import ContextFullError, Engine, GrammarError


def call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


@pytest.fixture(params=["blocking", "awaited"])
async def run(request, qwen, chain_path):
    if request.param == "blocking":

        async def blocking(*arguments, **options):  # inside a running loop, as in a notebook
            return qwen.run(*arguments, **options)

        yield blocking
    else:
        async with Engine(chain_path, chat_template=templates()["Qwen-Qwen3-0.6B"], threads=1) as engine:
            yield engine.run


async def test_results_and_failures_go_back_to_the_model(run):
    seen = []

    def weekday(day: datetime.date) -> dict:
        seen.append(day)
        return {"day": day, "number": day.isoweekday()}

    async def divide(a: int, b: int) -> float:
        await asyncio.sleep(0)
        return a / b

    def stop() -> None:
        raise StopIteration

    answers = [
        call("weekday", '{"day": "2024-02-29"}') + "\n" + call("divide", '{"a": 1, "b": 0}'),
        call("weekday", '{"day": "2023-02-31"}') + "\n" + call("stop", "{}"),
        call("divide", '{"a": 1, "b": 4}'),
        "Done.",
    ]
    given = [{"role": "user", "content": "Hi"}]
    done = await run(given, tools=[weekday, divide, stop], **dictating(*answers))
    results = [message["content"] for message in done.messages if message["role"] == "tool"]
    assert results[:2] == ['{"day":"2024-02-29","number":4}', "Error: ZeroDivisionError"]
    assert (
        "invalid arguments: day" in results[2] and results[3].startswith("Error: ") and results[4] == "0.25"
    )
    assert seen == [datetime.date(2024, 2, 29)] and len(given) == 1
    assert (done.text, done.finish_reason, done.messages[-1]) == ("Done.", "stop", done.message)
    calls = [one["id"] for message in done.messages for one in message.get("tool_calls", ())]
    assert calls == [message["tool_call_id"] for message in done.messages if message["role"] == "tool"]
    assert done.usage.completion_tokens > 100 and done.usage.cached_tokens > done.usage.prompt_tokens / 2


async def test_the_model_reads_only_the_errors_that_are_meant_for_it(run, caplog):
    def connect() -> None:
        raise RuntimeError("postgres://u:pw@h")

    def find() -> None:
        raise llamaaddon.ToolError("No such city.")

    done = await run(
        "Hi", tools=[connect, find], **dictating(call("connect", "{}"), call("find", "{}"), "Ah.")
    )
    results = [message["content"] for message in done.messages if message["role"] == "tool"]
    assert results == ["Error: RuntimeError", "Error: No such city."]
    [logged] = [record for record in caplog.records if record.exc_info]
    assert "connect" in logged.message and "pw@h" in str(logged.exc_info[1])


async def test_the_model_is_told_of_a_call_that_cannot_be_read_and_tries_again(run):
    def half(x: float) -> float:
        return x / 2

    garbled = call("half", '{"x": 1e999}')
    done = await run("Hi", tools=[half], **dictating(garbled, call("half", '{"x": 3}'), "Done."))
    told, result = (done.messages[at] for at in (2, 4))
    assert "not valid" in told["content"] and "1e999" in told["content"]
    assert (result["content"], done.text, done.finish_reason) == ("1.5", "Done.", "stop")
    assert (await run("Hi", tools=[half], max_steps=1, **dictating(garbled))).finish_reason == "tool_calls"


async def test_it_stops_at_max_steps_and_a_schema_binds_the_last_answer(run):
    count = []

    def again() -> str:
        count.append(1)
        return "\ud800"

    done = await run("Hi", tools=[again], max_steps=2, **dictating(*[call("again", "{}")] * 9))
    assert (done.finish_reason, len(count), len(done.messages)) == ("tool_calls", 2, 5)

    class Total(BaseModel):
        n: int

    done = await run(
        "Hi", tools=[again], schema=Total, **dictating(call("again", "{}"), "It is 3.", '{"n": 3}')
    )
    assert done.value == Total(n=3) and [message["role"] for message in done.messages][2:] == [
        "tool",
        "assistant",
    ]


async def test_a_failure_loses_no_transcript_and_gives_no_false_value(run):
    def fetch() -> str:
        made.append(1)
        return "x" * 20_000

    made = []
    with pytest.raises(GrammarError):
        await run("Hi", tools=[fetch], regex="(", **dictating(call("fetch", "{}")))
    assert not made
    with pytest.raises(ContextFullError) as caught:
        await run("Hi", tools=[fetch], **dictating(call("fetch", "{}")))
    assert [message["role"] for message in caught.value.messages] == ["user", "assistant", "tool"]
    done = await run("Hi", tools=[fetch], regex="1", max_steps=1, **dictating(call("fetch", "{}")))
    with pytest.raises(GrammarError, match="max_steps"):
        _ = done.value


async def test_it_takes_only_functions(run):
    with pytest.raises(ValueError, match="get_weather is only a definition"):
        await run("Hi", tools=TOOLS)
    with pytest.raises(ValueError, match="takes no n"):
        await run("Hi", n=2)


async def test_a_plain_function_runs_off_the_loop_and_does_not_hold_up_a_cancel(chain_path):
    entered, released = threading.Event(), threading.Event()

    def wait() -> None:
        entered.set()
        released.wait(60)

    async with Engine(chain_path, chat_template=templates()["Qwen-Qwen3-0.6B"]) as engine:
        task = asyncio.create_task(engine.run("Hi", tools=[wait], **dictating(call("wait", "{}"))))
        assert await asyncio.to_thread(entered.wait, 60)
        task.cancel()
        await asyncio.wait([task], timeout=30)
        released.set()
    assert task.cancelled()

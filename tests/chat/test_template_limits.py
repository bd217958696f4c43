"""A template's time and memory, and the processes that hold it to them."""

import contextlib
import dataclasses
import enum
import gc
import os
import signal
import subprocess
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta, timezone, tzinfo
from pathlib import Path

import numpy as np
import psutil
import pydantic
import pytest
from models.tiny_llama import write_folder
from vocabularies import byte_vocabulary, reference, renderer, source_of, user

from llamaaddon import Engine
from llamaaddon._chat import ChatTemplate, Conversation, helpers, load_template
from llamaaddon._host.cancellation import cancellable
from llamaaddon.errors import DisposedError
from llamaaddon.models import convert_model

ENDLESS = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
DOUBLING = (
    "{%% set n = namespace(v=%s) %%}{%% for _ in range(64) %%}{%% set n.v = n.v + n.v %%}{%% endfor %%}"
)
PADDING = "{#" + " " * 490_000 + "#}"  # filling memory can take seconds, and a longer template has more time
ECHO = "{{ messages[0].content }}"
ON_REQUEST = "{% if slow %}" + ENDLESS + "{{ padding }}{% endif %}" + ECHO
SLOW = {"slow": True, "padding": "for a longer limit" * 800_000}


@pytest.fixture(scope="module")
def vocabulary(tmp_path_factory):
    return byte_vocabulary(tmp_path_factory.mktemp("limits") / "v.gguf", ["<s>", "</s>"])


@pytest.fixture
def started():
    """Gives the child processes, zombies too, that are new since the test began."""
    before = set(psutil.Process().children())
    return lambda: set(psutil.Process().children()) - before


def gets_to_work(render, started):
    """Gives a function that says whether the idle helper has since been computing for a while."""
    render("Hi")
    (process,) = started()
    idle = process.cpu_times().user
    return lambda: process.cpu_times().user > idle + 0.2


@contextlib.contextmanager
def busy(render, started):
    """Gives the future of a render that has begun, and will not end by itself."""
    has_begun = gets_to_work(render, started)
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(render, "Hi", SLOW)
        while not (has_begun() or future.done()):
            time.sleep(0.01)
        yield future


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        (ENDLESS, "time limit"),
        ("{{ 9**(9**9) }}", "time limit"),
        ("{{ 'a' * 500000000 }}", "memory limit"),
        (DOUBLING % "'ab'", "memory limit"),
        (DOUBLING % "[1]", "memory limit"),
        ("{{ 'a'.ljust(2000000000) }}", "memory limit"),
        ("{{ '%2000000000s' % 'a' }}", "memory limit"),
        ("{% for a in range(9000) %}{{ 'a' * 1000 }}{% endfor %}", r"limit of 4,000,\d+ characters"),
        ("{% for a in [1] %}" * 25 + "{% endfor %}" * 25, "nested too deeply"),
        ("{{ " + "(" * 500 + "1" + ")" * 500 + " }}", "nested too deeply"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("a" * 500_001, "limit of 500,000 characters"),
    ],
    ids=lambda text: text[:30],
)
def test_a_template_is_held_to_its_limits(vocabulary, started, source, reason):
    if reason == "memory limit":
        source += PADDING
    with renderer(vocabulary, source + ECHO) as render, pytest.raises(ValueError, match=reason):
        render("Hi")
    assert not started()


async def test_a_models_bad_template_leaves_complete_working_and_a_bad_override_raises(
    tiny_path, tmp_path, started
):
    source = "{% for messages in x %}" * 25 + "{% endfor %}" * 25
    with pytest.raises(ValueError, match="nested too deeply"):
        await Engine(tiny_path, chat_template=source).open()
    assert not started()
    config = {
        "tokenizer_config.json": {"bos_token": "<start>", "eos_token": "<end>", "chat_template": source}
    }
    path = convert_model(write_folder(tmp_path / "bad", files=config), tmp_path / "bad.gguf", "f32")
    async with Engine(path) as engine:
        assert len((await engine.complete("Hi", max_tokens=1, temperature=0)).tokens) == 1
        with pytest.raises(ValueError, match=r"nested too deeply.*use complete"):
            await engine.chat("Hi")


class Document:
    def __init__(self, text):
        self.text = text


class Eastern(tzinfo):
    def utcoffset(self, moment):
        return timedelta(hours=-5)

    def tzname(self, moment):
        return "EST"

    def dst(self, moment):
        return None


@dataclasses.dataclass
class Page:
    text: str
    title = property(lambda self: self.text.title())


@pytest.mark.parametrize(
    ("message", "variables"),
    [
        ({"id": uuid.uuid4(), "d": Document("a")}, {}),
        ({}, {"unread": print, "d": [Page("a"), datetime.now(timezone.utc), Path("a"), np.arange(3)]}),
        (
            {},
            {"d": [uuid.uuid4(), datetime(1999, 1, 1, tzinfo=Eastern()), enum.Enum("Part", "content id").id]},
        ),
        ({}, {"d": pydantic.create_model("Note", text=(str, "a"))()}),
    ],
)
def test_the_limits_hold_beside_objects_whose_code_the_template_does_not_use(vocabulary, message, variables):
    source = (
        "{{ d }}{{ d and d.json }}{# validate #}{{ messages[0].d }}{{ messages[0].id }}{{ 'a' * 2000000000 }}"
    )
    with renderer(vocabulary, source + PADDING) as render, pytest.raises(ValueError, match="memory limit"):
        render([user("Hi", **message)], variables)


def test_a_template_that_uses_the_callers_code_runs_in_the_callers_process(vocabulary):
    with renderer(vocabulary, "{{ pid() }} {{ page.title }} {{ document.text }}") as render:
        variables = {"pid": os.getpid, "page": Page("a b"), "document": Document("<s>")}
        assert render("Hi", variables).tokens == [*f"{os.getpid()} A B <s>".encode()]
        assert render("Hi", {"pid": lambda: 1, "page": {}, "document": {}}).text == "1  "
    with renderer(vocabulary, "{{ page.title }}") as render:
        assert render("Hi", {"page": Page("a b")}).text == "A B"


@dataclasses.dataclass
class Shelf:
    pages: list

    def __len__(self):
        return len(self.pages)

    def __getitem__(self, index):
        return self.pages[index]


@dataclasses.dataclass
class Heading:
    text: str

    def __post_init__(self):
        self.loud = self.text.upper()


class Tone(enum.Enum):
    WARM, DRY = 1, 2
    label = property(lambda self: self.name.lower())


@pytest.mark.parametrize(
    ("expression", "value"),
    [
        ("d.loud", Heading("a")),
        ("d.label", Tone.WARM),
        ("d[0] == d[1], d[0] == d[2]", [Tone.WARM, Tone.WARM, Tone.DRY]),
        ("d[0][d[1]]", [{Tone.WARM: "kind"}, Tone.WARM]),
        ("d[0] in d[1:]", [Page("a"), Page("a")]),
        ("d|length, d[0], d|join", Shelf(["a", "b"])),
        ("not d[0], not d[1]", [Shelf([]), Page("a")]),
        ("d|string, d.hex", uuid.UUID(int=5)),
        ("d.strftime('%H %Z %z')", datetime(1999, 1, 1, tzinfo=Eastern())),
    ],
    ids=lambda value: value if type(value) is str else "",
)
def test_the_copy_of_a_variable_renders_as_the_variable_does(vocabulary, expression, value):
    source = "{{ " + expression + " }}"
    with renderer(vocabulary, source) as render:
        assert render("Hi", {"d": value}).text == reference(source)(d=value)


def test_a_cancel_ends_the_process_and_the_next_chat_gets_another(vocabulary, started):
    def check():
        if has_begun():
            raise InterruptedError

    with renderer(vocabulary, ON_REQUEST) as render:
        has_begun = gets_to_work(render, started)
        with cancellable(check), pytest.raises(InterruptedError):
            render("Hi", SLOW)
        assert not started()
        assert render("Ho").text == "Ho"


def test_a_slow_render_holds_no_other_up_and_close_ends_it(vocabulary, started):
    with renderer(vocabulary, ON_REQUEST) as render, busy(render, started) as slow:
        assert render("Ho").text == "Ho" and not slow.done()
        render.template.close()
        assert not started() and isinstance(slow.exception(), DisposedError)
    with pytest.raises(DisposedError):
        render("Hi")


def test_a_crash_is_an_error_and_ctrl_c_is_ignored(vocabulary, started):
    with renderer(vocabulary, ON_REQUEST) as render:
        render("Hi")
        (process,) = started()
        process.send_signal(signal.SIGINT)
        assert render("Ho").text == "Ho" and started() == {process}
        with busy(render, started) as slow:
            process.kill()
            assert "crashed (Killed" in str(slow.exception())
        assert render("Ho").text == "Ho"


@pytest.mark.filterwarnings("error")
def test_a_forgotten_template_leaves_nothing(vocabulary, started):
    template = load_template(vocabulary, ECHO)
    assert len(started()) == 1
    del template
    gc.collect()
    assert not started()


def test_a_busy_process_ends_with_its_parent(tmp_path):
    byte_vocabulary(tmp_path / "v.gguf", ["<s>", "</s>"])
    program = f"""
import asyncio, os, threading, time, psutil, llamaaddon
from llamaaddon._chat import ChatTemplate, Conversation
model = llamaaddon.AddonModel({str(tmp_path / "v.gguf")!r}, vocabOnly=True)
asyncio.run(model.init())
template = ChatTemplate(model, {ON_REQUEST!r})
[helper] = psutil.Process().children()
def leave():
    while helper.cpu_times().user < 1:
        time.sleep(0.01)
    print(helper.pid, flush=True)
    os._exit(0)
threading.Thread(target=leave).start()
template.render(Conversation([dict(role="user", content="a")] * 100_000, dict(slow=True)))
"""
    pid = int(subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stdout)
    with contextlib.suppress(psutil.NoSuchProcess):
        while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
            assert psutil.Process(pid).cpu_times().user < 20  # its own limit is 200, for so many messages
            time.sleep(0.05)


@pytest.mark.parametrize("change", [("frozen", True), ("executable", "/nowhere/python")])
def test_without_an_interpreter_templates_run_here_with_one_warning(vocabulary, monkeypatch, caplog, change):
    monkeypatch.setattr(sys, *change, raising=False)
    helpers._warn.cache_clear()
    for _ in range(2):
        template = ChatTemplate(vocabulary, ECHO + "{{ more() }}</s>")
        assert template.render(Conversation("<s>", {"more": lambda: "</s>"})).tokens == [*b"<s></s>", 257]
    assert len([record for record in caplog.records if "no limit" in record.message]) == 1


def test_a_template_that_takes_quadratic_time_has_enough_for_a_long_session(vocabulary):
    call = {"id": "1", "function": {"name": "add", "arguments": "{}"}}
    step = [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "<s>"},
    ]
    with renderer(vocabulary, source_of("google-gemma-4-31B-it")) as render:
        assert render([user("Go"), *step * 1000]).text.count("call:add") == 1000


def test_a_namespace_keeps_its_insides_from_the_template(vocabulary):
    with renderer(vocabulary, "{{ messages[0].content }}{{ namespace(a=1).b is defined }}") as render:
        assert render("Hi").text == "HiFalse"
    source = "{{ namespace().__class__.__name__ }}{{ messages }}"
    with renderer(vocabulary, source) as render, pytest.raises(ValueError, match="unsafe"):
        render("Hi")

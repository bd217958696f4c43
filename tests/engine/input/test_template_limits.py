"""A template's time and memory, and the processes that hold it to them."""

import contextlib
import gc
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from models.tiny_llama import write_folder
from vocabularies import byte_vocabulary, renderer

from llamaaddon import Engine
from llamaaddon._host.cancellation import cancellable
from llamaaddon.engine._input.chat import ChatTemplate, Conversation, helpers, load_template
from llamaaddon.errors import DisposedError
from llamaaddon.models import convert_model

ENDLESS = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
DOUBLING = (
    "{%% set n = namespace(v=%s) %%}{%% for _ in range(64) %%}{%% set n.v = n.v + n.v %%}{%% endfor %%}"
)
ECHO = "{{ messages[0].content }}"
ON_REQUEST = "{% if slow %}{{ slow() }}" + ENDLESS + "{% endif %}" + ECHO


@pytest.fixture(scope="module")
def vocabulary(tmp_path_factory):
    return byte_vocabulary(tmp_path_factory.mktemp("limits") / "v.gguf", ["<s>", "</s>"])


@pytest.fixture
def started():
    """Gives the child processes, zombies too, that are new since the test began."""
    before = set(psutil.Process().children())
    return lambda: set(psutil.Process().children()) - before


@contextlib.contextmanager
def busy(render):
    """Gives the future of a render that has begun, and will not end by itself."""
    begun = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(render, "Hi", {"slow": begun.set, "padding": "for a longer limit" * 500_000})
        assert begun.wait(30)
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
    if reason == "memory limit":  # filling memory can take seconds, and a longer template has more time
        source += "{#" + " " * 490_000 + "#}"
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


def test_a_cancel_ends_the_process_and_the_next_chat_gets_another(vocabulary, started):
    begun = threading.Event()

    def check():
        if begun.is_set():
            raise InterruptedError

    with renderer(vocabulary, ON_REQUEST) as render:
        with cancellable(check), pytest.raises(InterruptedError):
            render("Hi", {"slow": begun.set})
        assert not started()
        assert render("Ho").text == "Ho"


def test_a_slow_render_holds_no_other_up_and_close_ends_it(vocabulary, started):
    with renderer(vocabulary, ON_REQUEST) as render, busy(render) as slow:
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
        with busy(render) as slow:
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
import asyncio, os, threading, psutil, llamaaddon
from llamaaddon.engine._input.chat import ChatTemplate, Conversation
model = llamaaddon.AddonModel({str(tmp_path / "v.gguf")!r}, vocabOnly=True)
asyncio.run(model.init())
def tell():
    print(psutil.Process().children()[0].pid, flush=True)
    threading.Timer(0.1, os._exit, [0]).start()
messages = [dict(role="user", content="a")] * 25_000
ChatTemplate(model, {ON_REQUEST!r}).render(Conversation(messages, dict(slow=tell)))
"""
    pid = int(subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stdout)
    deadline = time.monotonic() + 20  # its own limit, for so many messages, is 50 seconds
    with contextlib.suppress(psutil.NoSuchProcess):
        while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.05)


@pytest.mark.parametrize("change", [("frozen", True), ("executable", "/nowhere/python")])
def test_without_an_interpreter_templates_run_here_with_one_warning(vocabulary, monkeypatch, caplog, change):
    monkeypatch.setattr(sys, *change, raising=False)
    helpers._warn.cache_clear()
    for _ in range(2):
        template = ChatTemplate(vocabulary, ECHO + "{{ more() }}</s>")
        assert template.render(Conversation("<s>", {"more": lambda: "</s>"})).tokens == [*b"<s></s>", 257]
    assert len([record for record in caplog.records if "no limit" in record.message]) == 1

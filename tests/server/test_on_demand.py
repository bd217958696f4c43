"""Models that load for their first request, and unload when they are idle or in the way."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from lora_files import write_lora
from models import tiny_llama

import llamaaddon
from llamaaddon._host import system
from llamaaddon.cli import main
from llamaaddon.server import Served, create_app
from server.serving import EMBEDDER, HI, as_a_command, in_a_thread, metrics_of, ollama_of, read_all, until

COMPLETE = "/v1/completions"
GREEDY = {"prompt": "Hi", "max_tokens": 8, "temperature": 0, "ignore_eos": True}
ENDLESS = GREEDY | {"max_tokens": -1}


class Factory:
    def __init__(self, path, **options):
        self.path, self.options, self.made = path, {"threads": 1, "context_size": 1 << 16} | options, []

    def __call__(self):
        self.made.append(llamaaddon.Engine(self.path, cap_context_size=True, **self.options))
        return self.made[-1]


def loaded(address):
    return [model["id"] for model in address.http.get("/v1/models").json()["data"] if model["loaded"]]


def ask(address, model):
    reply = address.post(COMPLETE, model=model, **GREEDY)
    assert reply.status_code == 200, reply.text
    return reply.json()["choices"][0]["text"]


def running(address, model):
    return metrics_of(address)["llamacpp:requests_processing", model]


def test_a_model_loads_once_for_its_first_requests_under_any_name(tiny_path):
    factory = Factory(tiny_path)
    with in_a_thread(create_app({"a": factory, "b": factory}, idle_timeout=None)) as address:
        for page in ("/health", "/metrics", "/api/tags", "/api/ps"):
            assert address.http.get(page).status_code == 200
        assert address.post(COMPLETE, prompt="Hi", n=0).status_code == 400
        assert (loaded(address), factory.made) == ([], [])
        with ThreadPoolExecutor(8) as threads:
            assert len({*threads.map(lambda name: ask(address, name), ["a", "b", None] * 3)}) == 1
        assert (loaded(address), len(factory.made)) == (["a", "b"], 1)
        assert address.post("/v1/embeddings", model="a", input="Hi").json()["error"]["param"] == "model"
    with pytest.raises(llamaaddon.DisposedError):
        _ = factory.made[0].kind


def test_an_idle_model_unloads_and_a_busy_one_does_not(long_path):
    models = {"busy": Factory(long_path), "idle": Factory(long_path)}
    with in_a_thread(create_app(models, idle_timeout=0)) as address:
        with address.send(COMPLETE, ENDLESS | {"model": "busy"}):
            until(lambda: running(address, "busy"))
            for _ in range(2):
                ask(address, "busy")
                ask(address, "idle")
                until(lambda: loaded(address) == ["busy"])
        until(lambda: not loaded(address))
        assert [len(each.made) for each in models.values()] == [1, 2]
        assert metrics_of(address)["llamacpp:tokens_predicted_total", "idle"] == 16


def test_the_least_recently_used_makes_room_and_an_engine_of_the_users_never(tiny_path):
    models = {"own": llamaaddon.Engine(tiny_path), **{name: Factory(tiny_path) for name in "abc"}}
    with in_a_thread(create_app(models, max_loaded=2)) as address:
        for name in "abac":
            ask(address, name)
        assert loaded(address) == ["own", "a", "c"]


def test_a_model_waits_for_an_answer_to_end_and_is_not_passed_for_ever(long_path):
    models = {name: Factory(long_path) for name in "ab"}
    with in_a_thread(create_app(models, max_loaded=1)) as address, ThreadPoolExecutor(2) as threads:
        with address.send(COMPLETE, ENDLESS | {"model": "a"}):
            until(lambda: running(address, "a"))
            waiting = threads.submit(ask, address, "b")
            until(lambda: models["b"].made)

            def steadily():
                while not waiting.done():
                    ask(address, "a")

            traffic = threads.submit(steadily)
            before = models["a"].made[0].stats().completion_tokens
            until(lambda: models["a"].made[0].stats().completion_tokens > before + 200)
            assert loaded(address) == ["a"] and not waiting.done()
        assert waiting.result(60) and traffic.result(60) is None
        assert metrics_of(address)["llamaaddon:requests_failed_total", "a"] == 0


def test_a_client_that_leaves_while_it_waits_for_room_unloads_nothing(long_path):
    models = {name: Factory(long_path) for name in "ab"}
    with in_a_thread(create_app(models, max_loaded=1)) as address:
        with address.send(COMPLETE, ENDLESS | {"model": "a"}):
            until(lambda: running(address, "a"))
            with address.send(COMPLETE, GREEDY | {"model": "b"}):
                until(lambda: models["b"].made)
            ask(address, "a")
        ask(address, "a")
        assert (loaded(address), len(models["a"].made)) == (["a"], 1)


def test_without_a_limit_the_free_memory_decides(q8_path, monkeypatch):
    models = {name: Factory(q8_path, context_size=256) for name in "abc"}
    size = models["a"]().estimate()["total"]

    def memory():
        engines = [engine for factory in models.values() for engine in factory.made]
        return {
            "total": 1 << 30,
            "free": int(size * (2.6 - sum(each.stats().cells_total > 0 for each in engines))),
        }

    monkeypatch.setattr(system, "memory", memory)
    with in_a_thread(create_app(models)) as address:
        assert [(ask(address, name), loaded(address))[1] for name in "abc"] == [["a"], ["a", "b"], ["b", "c"]]


def test_a_failed_load_fails_its_own_requests_and_can_be_tried_again(tiny_path, tmp_path, caplog):
    models = {"good": Factory(tiny_path), "bad": Factory(path := tmp_path / "a.gguf"), "odd": lambda: None}
    with in_a_thread(create_app(models, max_loaded=1)) as address:
        expected = ask(address, "good")
        for content in (None, tiny_path.read_bytes()[:2000]):
            if content:
                path.write_bytes(content)
            reply = address.post(COMPLETE, model="bad", **GREEDY)
            assert reply.status_code == 503 and "a.gguf" in reply.json()["error"]["message"]
        assert "must return an Engine" in address.post(COMPLETE, model="odd", **GREEDY).text
        assert loaded(address) == ["good"] and address.http.get("/health").status_code == 200
        shutil.copy(tiny_path, path)
        assert ask(address, "bad") == expected and "bad could not be loaded" in caplog.text


def test_a_slow_load_holds_up_no_other_model(tiny_path):
    begun, may_end = threading.Event(), threading.Event()

    def slowly():
        begun.set()
        may_end.wait(60)
        return llamaaddon.Engine(tiny_path)

    with in_a_thread(
        create_app({"quick": Served(Factory(tiny_path), preload=True), "slow": slowly})
    ) as address:
        waiting = address.send(COMPLETE, GREEDY | {"model": "slow"})
        assert begun.wait(60) and ask(address, "quick")
        may_end.set()
        assert read_all(waiting).startswith(b"HTTP/1.1 200")


def test_keep_alive_loads_keeps_and_unloads(tiny_path):
    app = create_app({"a": Factory(tiny_path), "b": Factory(tiny_path)}, idle_timeout=0)
    with in_a_thread(app) as address, ollama_of(address) as client:
        assert client.generate("a", keep_alive=0).done_reason == "unload"
        assert client.generate("a", keep_alive="1h30m").done_reason == "load"
        [model] = client.ps().models
        assert (model.expires_at - client.list().models[0].modified_at).total_seconds() >= 5400
        client.generate("b", "Hi", raw=True, options={"num_predict": 1})
        until(lambda: loaded(address) == ["a"])
        assert client.chat("a", keep_alive=-1).done and client.ps().models[0].expires_at.year > 2100
        assert client.chat("a", keep_alive=0).done_reason == "unload" and client.ps().models == []


def test_the_command_reads_a_config_and_serves_adapters(tiny_path, tmp_path):
    shutil.copy(tiny_path, tmp_path / "tiny.gguf")
    (tmp_path / "link.gguf").symlink_to("tiny.gguf")
    adapter = write_lora(tmp_path / "adapter.gguf", tiny_path)
    (config := tmp_path / "models.toml").write_text(f"""
        [models.off]
        base = "short"
        lora = "adapter.gguf"
        lora_scale = 0
        [models.short]
        model = "tiny.gguf"
        context_size = 256
        [models.link]
        model = "link.gguf"
        context_size = 256
        [models.on]
        base = "link"
        lora = "adapter.gguf"
        [models.later]
        model = "missing.gguf"
        [models.embedder]
        model = "{EMBEDDER}"
        preload = true
    """)
    with as_a_command("--config", config, "--threads=1", "--context-size=300") as (_, address):
        sizes = {each["id"]: each["context_length"] for each in address.http.get("/v1/models").json()["data"]}
        assert sizes == {"short": 256, "link": 256, "on": 256, "off": 256, "later": None, "embedder": 300}
        assert loaded(address) == ["embedder"]
        assert address.post(COMPLETE, model="later", prompt="Hi").status_code == 503
        plain, adapted = ask(address, "short"), ask(address, "on")
        assert plain == ask(address, "off") != adapted
        assert {*loaded(address)} == sizes.keys() - {"later"}
    with as_a_command("-m", f"base={tiny_path}", "--lora", f"on={adapter}", "--threads=1") as (_, address):
        assert loaded(address) == ["base", "on"] and (ask(address, "base"), ask(address, "on")) == (
            plain,
            adapted,
        )


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[models", "not valid TOML"),
        ("[a]", "[models.NAME]"),
        ("version = 2", "version 2"),
        ("[models.a]", "model a: it needs a model"),
        ("[models.a]\nmodel = 1", "model cannot be 1"),
        ("[models.a]\nmodel = 'm'\ncontext-size = 1", "no option context-size"),
        ("[models.a]\nmodel = 'm'\nsequences = 0", "model a: sequences"),
        ("[models.a]\nmodel = 'm'\nidle_timeout = -1", "idle_timeout of a"),
        ("[models.a]\nmodel = 'm'\nlora = 'none.gguf'", "no adapter"),
        ("[models.a]\nmodel = 'missing.gguf'\npreload = true", "missing.gguf"),
        ("[models.a]\nbase = 'b'", "its base, b,"),
        ("[models.a]\nbase = 'b'\nthreads = 1", "takes no threads"),
    ],
)
def test_a_bad_config_is_one_line(text, words, tmp_path, capsys):
    (tmp_path / "models.toml").write_text(text)
    assert main(["serve", "--port=0", "--config", str(tmp_path / "models.toml")]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert words in line


def test_every_pulled_model_is_offered_and_none_is_loaded(tiny_path, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("LLAMAADDON_CACHE", str(tmp_path / "cache"))
    assert (
        main(["serve", "--port=0", "--pulled"]) == 1 and "no model has been pulled" in capsys.readouterr().err
    )
    names = [str(tiny_llama.write_folder(tmp_path / name, {})) for name in ("one", "two")]
    assert main(["pull", *names]) == 0
    with as_a_command("--pulled", "-m", f"named={tiny_path}", "--idle-timeout=0.05", "--threads=1") as (
        _,
        address,
    ):
        listed = address.http.get("/v1/models").json()["data"]
        assert [(each["id"], each["kind"]) for each in listed] == [
            (name, "generative") for name in ("named", *names)
        ]
        assert not any(each["loaded"] for each in listed[1:])
        assert address.post("/api/show", model=names[0]).json()["details"]["family"] == "llama"
        assert ask(address, names[1])
        until(lambda: not loaded(address))


def test_no_request_brings_back_a_model_that_was_removed(tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMAADDON_CACHE", str(tmp_path / "cache"))
    folder = tiny_llama.write_folder(tmp_path / "one", {})
    (config := tmp_path / "models.toml").write_text('[models.a]\nmodel = "one"')
    with as_a_command("--config", config, "--threads=1") as (_, address):
        (file := llamaaddon.resolve_model(folder)).unlink()
        assert address.post(COMPLETE, **GREEDY).status_code == 503 and not file.exists()
        assert main(["pull", str(folder)]) == 0 and ask(address, "a")


@pytest.mark.slow
def test_three_models_with_room_for_two_answer_200_requests_in_flat_memory(q8_path, tmp_path):
    tables = (f'[models.m{size}]\nmodel = "{q8_path}"\ncontext_size = {size}\n' for size in (256, 257, 258))
    (config := tmp_path / "models.toml").write_text("".join(tables))
    with as_a_command("--config", config, "--max-loaded=2", "--threads=1") as (child, address):
        process, samples = psutil.Process(child.pid), []
        for number in range(200):
            body = {"model": f"m{256 + number % 3}", "max_tokens": 1, "prompt": "Hi", "messages": HI}
            reply = address.post(COMPLETE if number % 10 else "/v1/chat/completions", **body)
            assert reply.status_code == 200 and len(loaded(address)) == min(number + 1, 2)
            held = (
                process.memory_info().rss,
                process.num_fds(),
                process.num_threads(),
                len(process.children()),
            )
            samples.append(held)
    memory, files, threads, children = np.median(samples[-30:], axis=0) - np.median(samples[20:50], axis=0)
    assert memory < 20 << 20 and files <= 0 and children <= 0
    assert threads <= 3  # asyncio's pool may add one at any time; a leak would add one for each load

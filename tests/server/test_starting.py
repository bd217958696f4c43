"""The command, and `create_app` in an application of the user's."""

import contextlib
import inspect
import re
import resource
import select
import signal
import socket

import fastapi
import psutil
import pytest
from support import run_python

import llamaaddon
from llamaaddon.cli import listening, main
from llamaaddon.server import create_app
from server.serving import as_a_command, data_in, in_a_thread, read_all, until


@pytest.mark.parametrize("limit", [600, 0.5], ids=["ample", "reached"])
def test_sigterm_lets_answers_finish_within_a_limit(long_path, limit):
    options = ["--context-size=65536", "--threads=1", "--sequences=2", f"--shutdown-timeout={limit}"]
    with as_a_command("-m", f"other={long_path}", "-m", long_path, *options) as (process, address):
        assert [model["id"] for model in address.http.get("/v1/models").json()["data"]] == [
            "other",
            str(long_path),
        ]
        assert address.http.get("/v1/models", headers={"Authorization": ""}).status_code == 401

        route, body = (
            "/v1/completions",
            {"model": "other", "prompt": "Hi", "ignore_eos": True, "max_tokens": -1},
        )
        unfinished = address.send(route, body, length=1000)
        whole, leaving = address.send(route, body), address.send(route, body)
        until(lambda: 'processing{model="other"} 2' in address.http.get("/metrics").text)
        with (
            address.http.stream("POST", route, json=body | {"stream": True, "max_tokens": 4}) as short,
            address.http.stream("POST", route, json=body | {"stream": True}) as endless,
            socket.create_connection(("127.0.0.1", address.port), 60) as idle,
        ):
            idle.sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n")
            assert idle.recv(1)
            process.send_signal(signal.SIGTERM)
            read_all(idle)  # which is closed as the shutdown begins
            leaving.close()
            if limit == 600:
                assert data_in(short.read().decode())[-1] == "[DONE]"
            else:
                assert "shutting down" in data_in(endless.read().decode())[-1]["error"]["message"]
                assert read_all(whole).startswith(b"HTTP/1.1 503")
                assert read_all(unfinished) == b""
        whole.close()
        unfinished.close()
        assert (process.wait(60), process.stderr.read()) == (0, "")


def test_the_command_drops_a_client_that_never_ends_its_headers(tiny_path):
    with as_a_command("-m", tiny_path, "--threads=1", "--client-timeout=1") as (_, address):
        silent, slow = (socket.create_connection(("127.0.0.1", address.port), 60) for _ in range(2))
        slow.sendall(b"POST /tokenize HTTP/1.1\r\n")
        with address.send("/tokenize", {"content": "a"}) as usual:
            assert read_all(usual).endswith(b'{"tokens":[97]}')
        assert read_all(silent) == read_all(slow) == b""


def test_each_of_the_engines_options_is_a_flag(capsys):
    with pytest.raises(SystemExit):
        main(["serve", "--help"])
    flags = set(re.findall(r"--([\w-]+)", capsys.readouterr().out))
    options = {name.replace("_", "-") for name in inspect.signature(llamaaddon.Engine).parameters}
    assert options - flags == {"cap-context-size"}  # which a server always does


@pytest.mark.parametrize(
    ("flags", "is_refused"),
    [
        ("--host=0.0.0.0", True),
        ("--host=0.0.0.0 --api-key=a", False),
        ("--host=0.0.0.0 --no-api-key", False),
        ("--host=127.0.0.1", False),
    ],
)
def test_leaving_loopback_without_a_key_is_refused(flags, is_refused, capsys, monkeypatch):
    """Otherwise the wrong number of sequences ends it, before there is any socket."""
    monkeypatch.delenv("LLAMAADDON_API_KEY", raising=False)
    monkeypatch.setattr(listening, "bound", lambda *_: pytest.fail("it made a socket"))
    assert main(["serve", "--sequences=0", *flags.split()]) == 1
    assert ("--no-api-key" if is_refused else "sequences") in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("", "cannot listen on port"),
        ("--port=0 -m missing.gguf", "missing.gguf"),
        ("--port=70000", "--port"),
        ("--api-key=", "API key"),
        ("--allow-origin=localhost:3000", "a scheme and a host"),
        ("--allow-host=http://llm.example", "one name or address"),
        ("--allow-host=*.example", "one name or address"),
        ("--allow-host=", "one name or address"),
        ("--max-requests=0", "max_requests"),
        ("--idle-timeout=-1", "idle_timeout"),
        ("--max-loaded=0", "max_loaded"),
        ("--port=0 -m a=b -m a=c", "two models are named a"),
    ],
)
def test_what_stops_it_from_starting_is_one_line(flags, words, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", f"--port={taken.getsockname()[1]}", *flags.split()]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert words in line


def test_the_extra_is_loaded_on_first_use_and_named_if_it_is_missing():
    done = run_python("""
        import sys, llamaaddon
        from llamaaddon import *
        from llamaaddon.cli import main, serve
        assert not {"starlette", "uvicorn"} & sys.modules.keys()
        sys.modules["starlette"] = None
        assert main(["serve"]) == main(["batch", "in.jsonl", "-o", "out.jsonl"]) == 1
        llamaaddon.server
    """)
    first, second, *_, last = done.stderr.splitlines()
    assert all('run `pip install ".[server]"`' in line for line in (first, second, last)), done.stderr


def test_the_app_mounts_in_another_and_leaves_its_engines_alone(tiny_path):
    engine = llamaaddon.Engine(tiny_path, threads=1)

    @contextlib.asynccontextmanager
    async def lifespan(_):
        async with engine:
            yield

    app = fastapi.FastAPI(lifespan=lifespan)
    app.mount("/llm", create_app({"tiny": engine}))
    app.mount("/unopened", create_app({"tiny": llamaaddon.Engine(tiny_path)}))
    with in_a_thread(app) as address:
        assert address.events("/llm/v1/completions", prompt="Hi", seed=1)[-1] == "[DONE]"
        assert address.post("/llm/v1/embeddings", input="Hi").json()["error"]["code"] == "model_not_found"
        for route in ("/llm/completions", "/llm/v1/v1/completions"):
            assert "ends in /v1" in address.post(route).json()["error"]["message"]
        for reply in (address.http.get("/unopened/health"), address.post("/unopened/tokenize", content="")):
            assert reply.status_code == 503 and "not open" in reply.json()["error"]["message"]


async def test_alone_it_closes_only_the_engines_that_it_opened(tiny_path):
    async with llamaaddon.Engine(tiny_path) as theirs:
        with in_a_thread(create_app({"theirs": theirs, "ours": (ours := llamaaddon.Engine(tiny_path))})):
            assert ours.kind == "generative"
        assert theirs.kind == "generative"
        with pytest.raises(llamaaddon.DisposedError):
            await ours.open()


def test_create_app_takes_named_engines():
    for engines in ({}, llamaaddon.Engine(), {"a": llamaaddon.SyncEngine()}):
        with pytest.raises(TypeError, match="Engine"):
            create_app(engines)


def test_the_shared_context_size_is_capped_for_each_model(tiny_path, long_path):
    models = ["-m", f"short={tiny_path}", "-m", f"long={long_path}"]
    with as_a_command(*models, "--threads=1", "--context-size=5000") as (_, address):
        assert "to choose between" in address.post("/v1/completions", prompt="Hi").json()["error"]["message"]
        for model, size in {"short": 4096, "long": 5000}.items():
            refusal = address.post("/v1/completions", model=model, prompt="a" * 6000).json()["error"]
            assert f"context_size is {size}" in refusal["message"]


def test_idle_connections_past_the_limit_on_files_keep_nobody_out(tiny_path):
    ours, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.ExitStack() as stack:
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(ours, 4096), most))
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, (ours, most))
        options = ["-m", tiny_path, "--threads=1", "--client-timeout=600"]
        process, address = stack.enter_context(as_a_command(*options, open_files=1024))
        begun = stack.enter_context(address.send("/tokenize", {"content": "a"}, length=17))
        # A connection that is kept alive is idle too, and might be dropped just as it is used again.
        assert address.http.get("/health", headers={"Connection": "close"}).status_code == 200
        for _ in range(1100):
            stack.enter_context(socket.create_connection(("127.0.0.1", address.port), 60))
        assert address.http.get("/health", headers={"Connection": "close"}).status_code == 200
        assert address.post("/v1/completions", prompt="Hi", max_tokens=1).status_code == 200
        begun.sendall(b" ")
        assert read_all(begun).endswith(b'{"tokens":[97]}')
        process.terminate()
        assert (process.wait(60), process.stderr.read()) == (0, "")


def test_with_a_request_on_every_connection_a_new_one_is_closed_quietly(tiny_path):
    with contextlib.ExitStack() as stack:
        options = ["-m", tiny_path, "--threads=1", "--client-timeout=600"]
        process, address = stack.enter_context(as_a_command(*options, open_files=128))
        with contextlib.ExitStack() as crowd:
            connections = []
            for _ in range(150):
                with contextlib.suppress(ConnectionError):
                    connections.append(crowd.enter_context(address.send("/tokenize", "", length=100)))
            assert select.select(connections, [], [], 60)[0]
        until(lambda: len(psutil.Process(process.pid).net_connections()) == 1)
        assert address.http.get("/health").status_code == 200
        process.terminate()
        assert (process.wait(60), process.stderr.read()) == (0, "")

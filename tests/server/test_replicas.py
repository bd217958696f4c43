"""`llamaaddon serve --replicas`, on a real Ray."""

import contextlib
import ipaddress
import subprocess
import sys
from collections import Counter

import anthropic
import ollama
import openai
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families
from support import run_python

import llamaaddon
from llamaaddon.server._trail import trail_of
from server.serving import HI, anthropic_of, as_a_command, client_of, ollama_of, read_all, until

ENDLESS = {"max_tokens": 60_000, "ignore_eos": True}
TEMPLATE = "{% for message in messages %}{{ message.content }}\n{% endfor %}"
RUNNING, WAITING = "llamacpp:requests_processing", "llamacpp:requests_deferred"
FINISHED = "llamaaddon:requests_finished_total"


def by_replica(address, *names):
    counts = Counter()
    for family in text_string_to_metric_families(address.http.get("/metrics").text):
        for sample in family.samples:
            if sample.name in names:
                counts[sample.labels["replica"]] += sample.value
    return counts


def held(address):
    return sorted(by_replica(address, RUNNING, WAITING).values())


def replicas_of(process):
    found = []
    for child in psutil.Process(process.pid).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if "ServeReplica" in (title := " ".join(child.cmdline())) and ":replica" in title:
                found.append(child)
    return found


def user(text):
    return {"role": "user", "content": text}


def ask(address, messages):
    """The replica that answered, and the usage."""
    before = by_replica(address, FINISHED)
    reply = address.post("/v1/chat/completions", model="chat", messages=messages, max_tokens=2)
    assert reply.status_code == 200, reply.text
    [replica] = until(lambda: by_replica(address, FINISHED) - before)
    return replica, reply.json()["usage"]


@contextlib.contextmanager
def on_ray(long_path, folder):
    (template := folder / "chat.jinja").write_text(TEMPLATE)
    flags = ["--replicas=2", "--context-size=65536", "--max-body-size=100000", "--shutdown-timeout=0"]
    flags += ["--allow-origin=https://page.example", "--chat-template", template]
    with as_a_command("-m", f"chat={long_path}", *flags) as (process, address):
        yield process, address
        process.terminate()
        process.communicate(timeout=120)


@pytest.fixture(scope="module")
def running(long_path, tmp_path_factory):
    with on_ray(long_path, tmp_path_factory.mktemp("replicas")) as both:
        yield both


@pytest.fixture
def replicated(running):
    until(lambda: held(running[1]) == [0, 0])
    return running[1]


def test_a_later_turn_has_an_earlier_one_in_its_trail():
    def turn(stamp, *messages):
        return trail_of(
            {"system": f"x-anthropic-billing-header: cch={stamp}; Be brief", "messages": [*messages]}
        )

    marked = user([{"type": "text", "text": "Hi", "cache_control": {"type": "ephemeral"}}])
    assert turn(1, marked)[-1] in turn(2, user("Hi"), {"role": "assistant", "content": "Yes"}, user("And?"))
    assert turn(1, marked)[-1] not in turn(1, user("Ho"))
    assert trail_of({"input": "Hi"})[-1] in trail_of({"input": [user("Hi"), user("And?")]})
    for prompt, more in ("word " * 9000 + "Answer:", " yes"), ([*range(9000)], [1, 2]):
        assert trail_of({"prompt": prompt})[-1] in trail_of({"prompt": prompt + more})
    assert trail_of({"messages": 7}) == trail_of({}) == []


@pytest.mark.parametrize(
    ("flag", "words"), [("--replicas=0", "must be 1 or more"), ("--ray-address=auto", "needs --replicas")]
)
def test_a_bad_flag_is_refused(flag, words):
    done = subprocess.run([sys.executable, "-m", "llamaaddon", "serve", flag], capture_output=True, text=True)
    assert done.returncode and words in done.stderr


@pytest.mark.slow
class TestOnRay:
    def test_everything_stays_on_loopback(self, running):
        family = [process := psutil.Process(running[0].pid), *process.children(recursive=True)]
        addresses = set()
        for member in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                assert not any(
                    word.endswith("dashboard.py") for word in member.cmdline()
                )  # it asks the clouds
                addresses |= {end.ip for c in member.net_connections() for end in (c.laddr, c.raddr) if end}
        assert addresses and all(
            ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in addresses
        )
        assert len(replicas_of(process)) == 2
        for replica in replicas_of(process):
            assert replica.environ()["RAY_USAGE_STATS_ENABLED"] == "0"

    def test_the_three_protocols_stream_what_the_engine_writes(self, replicated, long_path):
        with llamaaddon.SyncEngine(long_path, chat_template=TEMPLATE, context_size=512, threads=1) as llm:
            expected = llm.chat(HI, max_tokens=6, temperature=0).text
        asked = {"model": "chat", "messages": HI, "max_tokens": 6}
        with client_of(replicated) as client:
            chunks = client.chat.completions.create(**asked, temperature=0, stream=True)
            assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected
            whole = client.responses.create(model="chat", input="Hi", max_output_tokens=6, temperature=0)
            assert whole.output_text == expected
            assert [model.id for model in client.models.list()] == ["chat"]
        with anthropic_of(replicated).messages.stream(**asked, extra_body={"temperature": 0}) as stream:
            assert "".join(stream.text_stream) == expected
        lines = ollama_of(replicated).chat(
            "chat", HI, stream=True, options={"num_predict": 6, "temperature": 0}
        )
        assert "".join(line.message.content for line in lines) == expected

    def test_the_guards_hold(self, replicated):
        def post(headers, **more):
            body = {"messages": HI, "max_tokens": 1} | more
            return replicated.http.post("/v1/chat/completions", json=body, headers=headers)

        wrong = {"Authorization": "Bearer wrong"}
        assert post(wrong).status_code == 401
        assert {
            replicated.http.get(page, headers=wrong).status_code for page in ("/metrics", "/api/tags")
        } == {401}
        assert replicated.http.get("/health", headers=wrong).status_code == 200
        assert post({"Host": "other.example"}).status_code == 403
        assert post({"Origin": "https://other.example"}).status_code == 403
        allowed = post({"Origin": "https://page.example"})
        assert (allowed.status_code, allowed.headers["access-control-allow-origin"]) == (
            200,
            "https://page.example",
        )
        assert post({"Content-Type": "text/plain"}).status_code == 415
        assert post({}, model="absent").status_code == 404
        assert post({}, temperature="hot").json()["error"]["param"] == "temperature"
        assert b" 413 " in read_all(replicated.send("/v1/chat/completions", {}, length=100_001))

    @pytest.mark.parametrize("stream", [True, False])
    def test_a_client_that_leaves_cancels_its_request(self, replicated, stream):
        cancelled = lambda: by_replica(replicated, "llamaaddon:requests_cancelled_total").total()  # noqa: E731
        before = cancelled()
        with replicated.send("/v1/chat/completions", {"messages": HI, "stream": stream, **ENDLESS}):
            until(lambda: held(replicated) == [0, 1])
        until(lambda: cancelled() == before + 1)

    def test_conversations_spread_out_and_stay(self, replicated):
        system = {"role": "system", "content": "Be brief. " * 20}
        chats = [[system, user(f"{number} is my number. " * 10)] for number in range(4)]
        firsts = [ask(replicated, chat) for chat in chats]
        assert sorted(Counter(home for home, _ in firsts).values()) == [2, 2]
        for number in 0, 2, 3, 1:
            home, earlier = firsts[number]
            now, usage = ask(
                replicated, [*chats[number], {"role": "assistant", "content": "So"}, user("And?")]
            )
            assert now == home
            assert usage["prompt_tokens_details"]["cached_tokens"] >= earlier["prompt_tokens"] - 1

    def test_a_conversation_leaves_only_a_crowded_replica(self, replicated):
        home, _ = ask(replicated, chat := [user("A crowd")])
        endless = {"model": "chat", "messages": chat, **ENDLESS}
        with contextlib.ExitStack() as stack:
            for count in range(1, 9):
                stack.enter_context(replicated.send("/v1/chat/completions", endless))
                until(lambda count=count: held(replicated) == [0, count])
            assert by_replica(replicated, RUNNING, WAITING)[home] == 8
            moved, _ = ask(replicated, chat := [*chat, user("And?")])
        until(lambda: held(replicated) == [0, 0])
        assert home != moved == ask(replicated, [*chat, user("More?")])[0]

    def test_a_killed_replica_fails_its_requests_and_comes_back(self, running, replicated):
        before = {*by_replica(replicated, FINISHED)}
        asked = {"model": "chat", "messages": [user("The last words")]}
        client, endless = client_of(replicated), {"extra_body": ENDLESS, "stream": True}
        streams = {
            openai.APIError: client.chat.completions.create(**asked, **endless),
            anthropic.APIError: anthropic_of(replicated).messages.create(**asked, max_tokens=1, **endless),
            ollama.ResponseError: ollama_of(replicated).chat(
                **asked, stream=True, options={"ignore_eos": True}
            ),
        }
        next(streams[ollama.ResponseError])
        whole = replicated.send("/v1/chat/completions", asked | ENDLESS)
        until(lambda: held(replicated) == [0, 4])
        replicas = replicas_of(running[0])
        spent = lambda: [sum(replica.cpu_times()[:2]) for replica in replicas]  # noqa: E731
        start = spent()
        until(lambda: [r for r, a, b in zip(replicas, start, spent(), strict=True) if b - a > 1])[0].kill()

        for error, stream in streams.items():
            with pytest.raises(error, match="the replica that had this request was lost"):
                list(stream)
        assert b" 503 " in (reply := read_all(whole)) and b"replica_lost" in reply
        assert replicated.post("/v1/chat/completions", **asked, max_tokens=2).status_code == 200
        until(lambda: len({*by_replica(replicated, FINISHED)} | before) == 3)
        assert len({ask(replicated, [user(f"New {number}")])[0] for number in range(2)}) == 2


@pytest.mark.slow
def test_a_signal_ends_the_answers_and_ray(long_path, tmp_path):
    def is_alive(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    with on_ray(long_path, tmp_path) as (process, address):
        until(lambda: held(address) == [0, 0])
        family = psutil.Process(process.pid).children(recursive=True)
        stream = client_of(address).chat.completions.create(
            model="chat", messages=HI, stream=True, extra_body=ENDLESS
        )
        process.terminate()
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        assert process.wait(120) == 0
        until(lambda: not any(map(is_alive, family)))


@pytest.mark.slow
def test_the_application_runs_behind_rays_own_proxy(long_path):
    program = """
        import socket, sys, httpx, llamaaddon, pytest, ray
        from ray import serve
        from llamaaddon.server.ray import _without_outside_contact, build_app

        with pytest.raises(TypeError, match="makes its own Engine"):
            build_app({"chat": llamaaddon.Engine(sys.argv[1])})
        with pytest.raises(ValueError, match="replicas must be"):
            build_app({"chat": sys.argv[1]}, replicas=0)
        reserved = socket.socket()  # or one of Ray's other listeners might take the port first
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        reserved.bind(("127.0.0.1", 0))
        port = reserved.getsockname()[1]
        with _without_outside_contact():
            ray.init(address="local", include_dashboard=False, resources={"TPU": 0})
            serve.start(http_options={"host": "127.0.0.1", "port": port})
            models = {"chat": {"model": sys.argv[1], "context_size": 256}}
            serve.run(build_app(models, replicas=2, api_key="key"), route_prefix="/llm")

        url, body = f"http://127.0.0.1:{port}/llm/v1", {"prompt": "Hi", "max_tokens": 3, "stream": True}
        http = httpx.Client(base_url=url, timeout=60, trust_env=False)
        assert http.post("/completions", json=body).status_code == 401
        http.headers["X-Api-Key"] = "key"
        assert http.post("/completions", json=body).text.endswith("data: [DONE]\\n\\n")
        assert http.get("/models").json()["data"][0]["context_length"] == 256

        def share(replica):
            wrapper = replica._replica_impl._user_callable_wrapper
            endpoint = wrapper.user_callable._app.routes[0].app
            settings = endpoint.service.models.slots[0].engine._settings
            return settings.context_options["threads"], settings.cache_ram

        names = [n for n in ray.util.list_named_actors(all_namespaces=True) if "#replica#" in n["name"]]
        shares = ray.get([ray.get_actor(**name).__ray_call__.remote(share) for name in names])
        cores, memory = llamaaddon.getMathCores(), ray.cluster_resources()["memory"]
        assert shares == [(max(cores // 2, 1), memory // 8)] * 2
        ray.shutdown()
    """
    done = run_python(program, long_path, timeout=600)
    assert done.returncode == 0, done.stderr

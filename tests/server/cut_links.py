"""Replicas and RPC workers across links that are cut. `.ci/network` runs this, in namespaces of its own."""

import asyncio
import contextlib
import secrets
import socket
import subprocess
import sys
import time
from pathlib import Path

import openai
import psutil
import pytest

import llamaaddon
from server.serving import as_a_command, client_of, until
from server.test_replicas import ENDLESS, FINISHED, RUNNING, TEMPLATE, ask, by_replica, user

RPC_SECONDS, RAY_SECONDS = 30, 60  # within which the docs promise an error
HERE = "10.77.0.1"

# `ray start`, without the API server that asks the clouds, and without looking for a route to the outside.
RAY_START = """
import os, sys
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
import ray._private.node, ray._private.services, ray.scripts.scripts
own = sys.argv.pop(1)
ray._private.node.Node.start_api_server = lambda *_, **__: None
ray._private.services.node_ip_address_from_perspective = lambda *_: own
sys.argv[1:1] = ["start", "--block", "--num-cpus=1", "--node-ip-address", own, '--resources={"TPU": 0}']
ray.scripts.scripts.main()
"""


def ip(words, inside=()):
    subprocess.run([*inside, "ip", *words.split()], check=True)


@contextlib.contextmanager
def started(*command, **options):
    with subprocess.Popen([*map(str, command)], text=True, **options) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                for child in psutil.Process(process.pid).children(recursive=True):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        child.kill()
            process.kill()


class Machine:
    """A network namespace on the bridge."""

    def __init__(self, number, pid):
        self.address, self._link = f"10.77.0.{number}", f"to{pid}"
        self.inside = ["nsenter", f"--net=/proc/{pid}/ns/net"]
        ip(f"link add {self._link} master switch up type veth peer name wire netns {pid}")
        for words in "link set lo up", f"address add {self.address}/24 dev wire", "link set wire up":
            ip(words, self.inside)

    def cut(self):
        """Packets vanish, and neither end sees its link go down."""
        ip(f"link set {self._link} nomaster")

    def mend(self):
        ip(f"link set {self._link} master switch")


@pytest.fixture(scope="module", autouse=True)
def _bridge():
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run this with .ci/network"
    for words in "link add switch address 02:00:00:00:00:01 type bridge", f"address add {HERE}/24 dev switch":
        ip(words)
    ip("link set switch up")


@pytest.fixture(scope="module")
def machines(_bridge):
    with contextlib.ExitStack() as stack:
        holder = ["unshare", "--net", "sh", "-c", "echo && exec sleep infinity"]
        holders = [stack.enter_context(started(*holder, stdout=subprocess.PIPE)) for _ in range(2)]
        assert all(each.stdout.readline() for each in holders)
        yield [Machine(number, each.pid) for number, each in enumerate(holders, 2)]


async def test_a_model_over_two_workers(machines, q8_path):
    options = {
        "context_size": 4096,
        "sequences": 1,
        "speculate": False,
        "devices": [],
        "tensor_split": [1, 1],
    }
    options["rpc"] = [f"{machine.address}:50052" for machine in machines]
    sampling = {"temperature": 0, "ignore_eos": True}
    with contextlib.ExitStack() as stack:
        for machine in machines:
            command = [sys.executable, "-m", "llamaaddon", "rpc-server", "--threads=1", "--device=CPU"]
            command += ["--host", machine.address, "--port=50052"]
            assert stack.enter_context(
                started(*machine.inside, *command, stdout=subprocess.PIPE)
            ).stdout.readline()

        async with llamaaddon.Engine(q8_path, **options) as llm:
            expected = (await llm.complete("The capital of France is", max_tokens=8, **sampling)).text
            assert "Paris" in expected and llm.model.getOffloadedLayers() == 31
            before = psutil.net_io_counters(pernic=True)["switch"]
            await llm.complete("One", max_tokens=32, **sampling)
            after = psutil.net_io_counters(pernic=True)["switch"]
            print(f"\nBytes for a token: {(sum(after[:2]) - sum(before[:2])) / 32:,.0f}")

            cut = None
            with pytest.raises(llamaaddon.BackendError, match=machines[1].address):
                async for _ in llm.complete("Once upon a time", max_tokens=4000, **sampling):
                    if cut is None:
                        machines[1].cut()
                        cut = time.monotonic()
            print(f"The error came after {(seconds := time.monotonic() - cut):.1f} s")
            assert seconds < RPC_SECONDS

        machines[1].mend()
        mended = time.monotonic()
        while True:  # the worker is busy until it learns that its connection has gone
            try:
                async with llamaaddon.Engine(q8_path, **options) as llm:
                    assert (
                        await llm.complete("The capital of France is", max_tokens=8, **sampling)
                    ).text == expected
                    return print(f"It answered again after {time.monotonic() - mended:.1f} s")
            except llamaaddon.BackendError:
                assert time.monotonic() - mended < 90
                await asyncio.sleep(1)


@pytest.fixture
def cluster(machines, monkeypatch):
    """The head is here. The value starts the other node."""
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())

    def node(inside, address, *flags):
        command = [
            *inside,
            sys.executable,
            "-c",
            RAY_START,
            address,
            "--object-store-memory=100000000",
            *flags,
        ]
        process = stack.enter_context(started(*command, stdout=subprocess.PIPE))
        assert any("Ray runtime started" in line for line in process.stdout)
        return process

    with contextlib.ExitStack() as stack:
        node([], HERE, "--head", "--include-dashboard=false", "--disable-usage-stats")
        yield lambda: node(machines[0].inside, machines[0].address, f"--address={HERE}:6379")


def test_replicas_on_two_nodes(machines, cluster, long_path, tmp_path):
    far = cluster()
    (template := tmp_path / "chat.jinja").write_text(TEMPLATE)
    flags = [
        "--replicas=2",
        f"--ray-address={HERE}:6379",
        "--context-size=65536",
        "--chat-template",
        template,
    ]
    with as_a_command("-m", f"chat={long_path}", *flags, "--threads=1") as (process, address):
        address.http.timeout = 120
        chats = [[user("One")], [user("Two")]]
        homes = [ask(address, chat)[0] for chat in chats]
        [remote] = [
            p for p in psutil.Process(far.pid).children(True) if "ServeReplica" in " ".join(p.cmdline())
        ]
        names = " ".join(Path(file.path).name for file in remote.open_files())  # its log has its name
        [(chat, lost)] = [pair for pair in zip(chats, homes, strict=True) if pair[1] in names]

        create = client_of(address).chat.completions.create
        next(stream := create(model="chat", messages=chat, stream=True, extra_body=ENDLESS))
        until(lambda: by_replica(address, RUNNING)[lost] == 1)
        machines[0].cut()
        cut = time.monotonic()
        assert by_replica(address, FINISHED).keys() == {*homes} - {lost} and time.monotonic() - cut < 20
        with pytest.raises(openai.APIError, match="the replica that had this request was lost"):
            list(stream)
        print(f"\nThe error came after {(seconds := time.monotonic() - cut):.1f} s")
        assert seconds < RAY_SECONDS
        assert create(model="chat", messages=chat, max_tokens=2).choices
        print(f"The conversation went on after {time.monotonic() - cut:.1f} s")

        machines[0].mend()
        until(lambda: len(by_replica(address, FINISHED).keys() - {lost}) == 2)
        print(f"There were two replicas after {time.monotonic() - cut:.1f} s")
        assert len({ask(address, [user(f"New {number}")])[0] for number in range(2)}) == 2
        process.terminate()
        assert process.wait(120) == 0

"""Replicas of the server on Ray Serve. It needs the `ray` extra, and no other file imports Ray."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import ipaddress
import itertools
import logging
import math
import os
from collections import Counter, OrderedDict
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias
from unittest import mock

import ray
from ray import serve
from ray.exceptions import RayError
from ray.serve.config import RequestRouterConfig
from ray.serve.exceptions import RayServeException
from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica
from starlette.applications import Starlette
from starlette.types import Message

import llamaaddon
from llamaaddon.engine import Engine
from llamaaddon.server._errors import Refusal, log, shutting_down
from llamaaddon.server._front import Letter, Part, create_front
from llamaaddon.server._models import Served
from llamaaddon.server.app import create_app

__all__ = ["build_app", "replicated"]

_Models: TypeAlias = Callable[[Mapping[str, int]], Mapping[str, Served]]  # from a replica's `_share`

_PACE = 0.1  # seconds between the parts of a stream, since each costs Ray about as much as a small token
_SILENCE = 8  # seconds after which /metrics leaves a replica out; Prometheus waits for 10
_CROWD = 8  # requests on one replica, below which no conversation leaves it
_REMEMBERED = 100_000  # requests whose replica is known
_UNLIMITED = 1 << 16  # requests, for Ray; the server has its own limits, and its own words for them
_QUIET = {"enable_access_log": False, "log_level": "WARNING"}


def build_app(
    models: Mapping[str, str | Path | Mapping[str, Any]],
    *,
    replicas: int = 1,
    ray_actor_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> serve.Application:
    """A Ray Serve application with `replicas` copies of the server, for `serve run` or KubeRay.

    Each name stands for a model, or for the Engine's arguments, such as `{"model": ..., "sequences": 8}`.
    Every replica loads them all at its start. Those on one machine divide `threads` and `cache_ram`.
    `ray_actor_options` are those of a replica, such as `{"num_gpus": 1}`, and `options` are `create_app`'s.
    """
    if not isinstance(models, Mapping):
        raise TypeError('models must map names to models, as in {"chat": "model.gguf"}')
    arguments = {name: {**m} if isinstance(m, Mapping) else {"model": m} for name, m in models.items()}
    for name, each in arguments.items():
        if not isinstance(each.get("model", ""), (str, Path)):
            raise TypeError(f"each replica makes its own Engine, so give {name} as a model's name or path")
    create_app({name: Engine(**each) for name, each in arguments.items()}, **options)  # refuses bad ones here
    workers = _deployed(functools.partial(_served, arguments), replicas, options, ray_actor_options or {})
    front = serve.deployment(name="front", max_ongoing_requests=_UNLIMITED, ray_actor_options={"num_cpus": 0})
    return front(serve.ingress()(_Front)).bind(workers, options)


def _served(arguments: Mapping[str, Mapping[str, Any]], share: Mapping[str, int]) -> dict[str, Served]:
    return {name: Served(Engine(**{**share, **each})) for name, each in arguments.items()}


def _deployed(
    models: _Models, replicas: int, options: Mapping[str, Any], actor_options: Mapping[str, Any]
) -> serve.Application:
    if type(replicas) is not int or replicas < 1:
        raise ValueError(f"replicas must be 1 or more, not {replicas!r}")
    deployment = serve.deployment(
        name="replica",
        num_replicas=replicas,
        max_ongoing_requests=_UNLIMITED,
        max_constructor_retry_count=3,
        request_router_config=RequestRouterConfig(request_router_class=_ConversationRouter),  # type: ignore[arg-type]
        health_check_period_s=2,
        health_check_timeout_s=10,
        graceful_shutdown_wait_loop_s=0.1,
        logging_config=_QUIET,
        ray_actor_options={"num_cpus": 0.01, **actor_options},  # above 0, to stay off a head that has none
    )
    return deployment(_Replica).bind(models, replicas, options)


def _share(replicas: int) -> dict[str, int]:
    """The Engine's options for one of the replicas on this machine. Ray spreads them evenly."""
    nodes = {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}
    machines = {node["NodeManagerAddress"] for node in nodes.values() if node["Resources"].get("CPU")}
    count = math.ceil(replicas / max(len(machines), 1))
    if count == 1:
        return {}
    memory = int(nodes[ray.get_runtime_context().get_node_id()]["Resources"]["memory"])
    return {"threads": max(llamaaddon.getMathCores() // count, 1), "cache_ram": memory // 4 // count}


class _Replica:
    async def __init__(self, models: _Models, replicas: int, options: Mapping[str, Any]) -> None:  # type: ignore[misc]
        self._stack = contextlib.AsyncExitStack()
        _keep_grpc_on_loopback()
        served = await asyncio.to_thread(models, _share(replicas))
        self._app = create_app(served, **options)
        await self._stack.enter_async_context(self._app.router.lifespan_context(self._app))

    async def __del__(self) -> None:
        await self._stack.aclose()

    async def answer(self, letter: Letter) -> AsyncIterator[Part]:
        inbox: asyncio.Queue[Message] = asyncio.Queue()
        inbox.put_nowait({"type": "http.request", "body": letter.body})
        head: dict[str, Any] = {}
        written, news = bytearray(), asyncio.Event()

        async def send(message: Message) -> None:
            if message["type"] == "http.response.start":
                head.update(message)
            else:
                written.extend(message["body"])
                news.set()

        work = asyncio.create_task(self._app(letter.scope, inbox.get, send))
        work.add_done_callback(lambda _: news.set())
        try:
            for count in itertools.count():
                await news.wait()
                if is_last := work.done():
                    work.result()
                part = Part(head["status"], head["headers"], bytes(written), is_last)
                written.clear()
                news.clear()
                yield part
                if is_last:
                    return
                if (
                    count
                ):  # the first part may be only the stream's opening, and the first token must not wait
                    await asyncio.wait([work], timeout=_PACE)
        finally:
            inbox.put_nowait({"type": "http.disconnect"})

    async def page(self, letter: Letter) -> tuple[str, Part]:
        parts = [part async for part in self.answer(letter)]
        whole = parts[0]._replace(data=b"".join(part.data for part in parts))
        return serve.get_replica_context().replica_id.unique_id, whole


class _ConversationRouter(RequestRouter):
    """A request follows the longest earlier one that it continues. New conversations take turns.

    A hash of the opening would need no memory, but shares out a few conversations unevenly.
    """

    def initialize_state(self, **_: Any) -> None:
        self._homes: OrderedDict[int, ReplicaID] = OrderedDict()
        self._turns = itertools.count()
        self._holders: dict[str, ReplicaID] = {}  # by running request; Ray's own counts lag, and expire

    def on_request_completed(self, replica_id: ReplicaID, internal_request_id: str) -> None:
        if self._holders.get(internal_request_id) == replica_id:  # unless Ray has sent it to another since
            del self._holders[internal_request_id]

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        if pending_request:
            pending_request.routing_context.should_backoff = True
        if not (pending_request and (trail := pending_request.args[0].trail)):
            return [candidate_replicas]
        alive = {replica.replica_id: replica for replica in candidate_replicas}
        self._holders.pop(request := pending_request.metadata.internal_request_id, None)
        loads = Counter(self._holders.values())
        home = next((self._homes[mark] for mark in reversed(trail) if mark in self._homes), None)
        if home is None or home not in alive:
            home = [*alive][next(self._turns) % len(alive)]
        idlest = min(alive, key=loads.__getitem__)
        if loads[home] >= max(_CROWD, 2 * loads[idlest]):
            home = idlest
        self._holders[request] = self._homes[trail[-1]] = home
        pending_request.future.add_done_callback(lambda f: f.cancelled() and self._holders.pop(request, None))
        self._homes.move_to_end(trail[-1])
        if len(self._homes) > _REMEMBERED:
            self._homes.popitem(last=False)
        return [[alive[home]]]


class _Replicas:
    def __init__(self, handle: Any) -> None:
        self._handle, self._answer = handle, handle.options(method_name="answer", stream=True)

    @contextlib.asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        self._closed: asyncio.Future[None] = asyncio.Future()
        try:
            yield
        finally:
            self._closed.set_result(None)

    async def ask(self, letter: Letter) -> AsyncGenerator[Part, None]:
        parts, is_last = self._answer.remote(letter), False
        try:
            while not is_last:
                coming = asyncio.ensure_future(anext(parts))
                await asyncio.wait([coming, self._closed], return_when=asyncio.FIRST_COMPLETED)
                if not coming.done():
                    raise shutting_down()
                is_last = (part := coming.result()).is_last
                yield part
        except (RayError, RayServeException) as error:
            log.error("a replica failed: %s", error)
            message = "the replica that had this request was lost; send it again"
            raise Refusal(message, status=503, code="replica_lost", headers={"Retry-After": "1"}) from None
        finally:
            if not is_last:
                parts.cancel()
                coming.cancel()

    async def ask_all(self, letter: Letter) -> dict[str, Part]:
        try:  # `results_async` gives all or nothing when its time is up
            asked = await self._handle.broadcast("page", letter)._fetch_replica_results_async()
        except RayServeException:  # none is running
            return {}
        coming = (asyncio.wait_for(each.get_async(), _SILENCE) for each in asked)
        answers = await asyncio.gather(*coming, return_exceptions=True)
        return dict(each for each in answers if not isinstance(each, BaseException))


class _Front:
    def __init__(self, handle: Any, options: Mapping[str, Any]) -> None:
        self._front = create_front(_Replicas(handle), options)

    def __serve_build_asgi_app__(self) -> Starlette:
        return self._front


@contextlib.contextmanager
def replicated(
    models: _Models, replicas: int, address: str | None, name: str, options: Mapping[str, Any]
) -> Iterator[Starlette]:
    """The command's application. It runs in this process, under the command's own limits on connections."""
    if address is not None and "://" in address:
        raise ValueError(
            f"Ray Client cannot stream, so give HOST:PORT on a machine of the cluster, not {address}"
        )
    local = {"address": "local", "include_dashboard": False, "resources": {"TPU": 0}}
    with contextlib.ExitStack() as stack:
        stack.enter_context(_without_outside_contact())
        stack.callback(ray.shutdown)
        logging.getLogger("ray.serve").setLevel(logging.WARNING)
        ray.init(**local if address is None else {"address": address}, logging_level=logging.ERROR)
        serve.start(proxy_location="Disabled", logging_config=_QUIET)
        stack.callback(serve.delete, name)
        handle = serve.run(_deployed(models, replicas, options, {}), name=name, route_prefix=None)
        yield create_front(_Replicas(handle), options)


@contextlib.contextmanager
def _without_outside_contact() -> Iterator[None]:
    """Ray finds its address by a route to a public one, unless clusters are off, and then it uses loopback.

    Its API server asks three clouds' metadata services where it runs, even with usage statistics and the
    dashboard off. There is no switch for that, and Serve does not need it.
    """
    variables = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    with (
        mock.patch.dict(os.environ, variables),
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        mock.patch("ray._private.node.Node.start_api_server", lambda *_, **__: None),
    ):
        yield


def _keep_grpc_on_loopback() -> None:
    """Once a replica is built, Ray opens a port for it on every interface, even if all else is local."""
    if ipaddress.ip_address(ray.util.get_node_ip_address()).is_loopback:
        from ray._common.tls_utils import add_port_to_grpc_server

        def add_port(server: object, _: str) -> Any:
            return add_port_to_grpc_server(server, "127.0.0.1:0")

        mock.patch("ray.serve._private.replica.add_port_to_grpc_server", add_port).start()

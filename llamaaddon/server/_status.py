"""The pages for whoever runs the server. None of them waits for an Engine, or counts towards a limit."""

from __future__ import annotations

from prometheus_client import generate_latest
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from llamaaddon.server._exchange import Page
from llamaaddon.server._service import Service


async def health(service: Service, request: Request) -> Response:
    for slot in service.models.slots:
        _ = slot.kind  # refuses if an Engine is not open
    return JSONResponse({"status": "ok"})


async def _metrics(service: Service, request: Request) -> Response:
    return Response(generate_latest(service.metrics.registry), media_type="text/plain; version=0.0.4")


PAGES: dict[str, Page] = {"/": health, "/health": health, "/v1/health": health, "/metrics": _metrics}

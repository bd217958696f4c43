"""What can be asked with GET. None of it waits for an Engine, or counts towards a limit."""

from __future__ import annotations

from dataclasses import dataclass

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from llamaaddon.server._errors import Json
from llamaaddon.server._guard import Key
from llamaaddon.server._metrics import exposition
from llamaaddon.server._service import Model, Service


@dataclass(frozen=True)
class Pages:
    service: Service
    key: Key

    async def health(self, request: Request) -> Response:
        for model in self.service.models.values():
            _ = model.kind  # refuses unless it is open
        return JSONResponse({"status": "ok"})

    async def models(self, request: Request) -> Response:
        self.key.check(request.headers)
        return JSONResponse({"object": "list", "data": [*map(self._described, self.service.models.values())]})

    async def model(self, request: Request) -> Response:
        self.key.check(request.headers)
        return JSONResponse(self._described(self.service.named(request.path_params["name"])))

    async def metrics(self, request: Request) -> Response:
        self.key.check(request.headers)
        models = {
            name: (each.engine.stats(), each.first_tokens) for name, each in self.service.models.items()
        }
        return Response(exposition(models, self.service.statuses), media_type="text/plain; version=0.0.4")

    def _described(self, model: Model) -> Json:
        return {
            "id": model.name,
            "object": "model",
            "created": self.service.created,
            "owned_by": "llamaaddon",
            "kind": model.kind,
            "context_length": model.engine.context_size,
        }

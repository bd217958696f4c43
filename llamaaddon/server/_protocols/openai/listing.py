"""The list of models. Anthropic's clients ask at the same path, so it has their fields too."""

from __future__ import annotations

from datetime import datetime, timezone

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from llamaaddon.server._errors import Json
from llamaaddon.server._models import Model
from llamaaddon.server._service import Service


async def models(service: Service, request: Request) -> Response:
    data = [_described(service, each) for each in service.models.by_name.values()]
    paging = {"has_more": False, "first_id": data[0]["id"], "last_id": data[-1]["id"]}
    return JSONResponse({"object": "list", "data": data, **paging})


async def model(service: Service, request: Request) -> Response:
    return JSONResponse(_described(service, service.models.named(request.path_params["name"])))


def _described(service: Service, model: Model) -> Json:
    slot = model.slot
    kind, sized = slot.kind, slot.engine or slot.card
    return {
        "id": model.name,
        "object": "model",
        "created": service.created,
        "owned_by": "llamaaddon",
        "type": "model",
        "display_name": model.name,
        "created_at": datetime.fromtimestamp(service.created, timezone.utc).isoformat(),
        "kind": kind,
        "context_length": sized.context_size if sized else None,
        "loaded": slot.engine is not None,
    }

"""What there is: the models, those that are loaded, and the version. Asking loads nothing."""

from __future__ import annotations

import time

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

import llamaaddon
from llamaaddon.engine import ModelCard
from llamaaddon.server._errors import Json
from llamaaddon.server._models import Model
from llamaaddon.server._protocols.ollama.writing import timestamp
from llamaaddon.server._service import Call, Service

REFUSED = dict.fromkeys(
    ("/api/pull", "/api/push", "/api/create", "/api/copy", "/api/delete"),
    "no request can change this server's models: run `llamaaddon pull` or `rm`, and start it again",
)

_PROTOCOL = "0.13.4"  # clients decide by it which fields they may send, so it cannot be our own version
_FOR_EVER = 100 * 365 * 86400
_TEMPLATE = "tokenizer.chat_template"


async def version(service: Service, request: Request) -> Response:
    return JSONResponse({"version": _PROTOCOL, "llamaaddon": llamaaddon.__version__})


async def tags(service: Service, request: Request) -> Response:
    return JSONResponse(
        {"models": [await _listed(service, each) for each in service.models.by_name.values()]}
    )


async def running(service: Service, request: Request) -> Response:
    entries = []
    for model in service.models.by_name.values():
        entry, slot = await _listed(service, model), model.slot
        if slot.kind and slot.engine:
            layers = _fact(slot.card, "block_count") + 1
            entry["size_vram"] = entry["size"] * min(slot.engine.model.getOffloadedLayers(), layers) // layers
            entry["expires_at"] = timestamp(time.time() + min(slot.seconds_left, _FOR_EVER))
            entries.append(entry | {"context_length": slot.engine.context_size})
    return JSONResponse({"models": entries})


async def show(call: Call) -> Json:
    name = call.body.get("model", str) or call.body.get("name", str)
    model = call.service.models.chosen(name, None)
    entry, card = await _listed(call.service, model), model.slot.card
    facts = {**card.metadata, "general.parameter_count": card.parameters} if card else {}
    if card and model.slot.kind:  # clients fill the context that they find here
        size = (model.slot.engine or card).context_size
        facts[f"{facts.get('general.architecture')}.context_length"] = size
    return {
        "modified_at": entry["modified_at"],
        "details": entry["details"],
        "template": facts.get(_TEMPLATE, ""),
        "modelfile": "",
        "parameters": "",
        "license": facts.get("general.license", ""),
        "model_info": {key: value for key, value in facts.items() if not key.startswith(_TEMPLATE)},
        "capabilities": _capabilities(card) if card else [],
    }


async def _listed(service: Service, model: Model) -> Json:
    card = await model.slot.described()
    family = card.metadata.get("general.architecture", "") if card else ""
    return {
        "name": model.name,
        "model": model.name,
        "modified_at": timestamp(card.modified if card else service.created),
        "size": card.size if card else 0,
        "digest": model.digest,
        "details": {
            "parent_model": "",
            "format": "gguf",
            "family": family,
            "families": [family] if family else [],
            "parameter_size": _rounded(card.parameters) if card else "",
            "quantization_level": card.type if card else "",
        },
    }


def _fact(card: ModelCard | None, name: str) -> int:
    return int(card.metadata.get(f"{card.metadata.get('general.architecture')}.{name}", 0)) if card else 0


def _rounded(count: int) -> str:
    return f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.2f}M"


def _capabilities(card: ModelCard) -> list[str]:
    if card.kind != "generative":
        return ["embedding"] if card.kind == "embedding" else []
    template = card.metadata.get(_TEMPLATE, "")
    found = {
        "completion": True,
        "tools": bool(template),  # a model with no format for calls is given one
        "thinking": any(word in template for word in ("think", "reasoning")),
        "vision": card.reads_images,
        "insert": any(key.endswith(("fim_mid_token_id", "middle_token_id")) for key in card.metadata),
    }
    return [name for name, is_there in found.items() if is_there]

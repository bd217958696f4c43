"""The models that are served, and which of them a request goes to."""

from __future__ import annotations

import contextlib
import time
from collections import Counter
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field

from llamaaddon.engine import Engine
from llamaaddon.errors import DisposedError
from llamaaddon.server._errors import Refusal, refusal_for
from llamaaddon.server._fields import Fields
from llamaaddon.server._metrics import Histogram

_KINDS = {"generative": "generative model", "embedding": "embedding model", "reranker": "reranker"}


@dataclass(frozen=True)
class Model:
    name: str
    engine: Engine
    first_tokens: Histogram = field(default_factory=Histogram)

    @property
    def kind(self) -> str:
        try:
            return self.engine.kind
        except DisposedError as error:
            raise refusal_for(error, ()) from None
        except RuntimeError as error:
            raise Refusal(f"{self.name}: {error}", status=503) from None


class Service:
    def __init__(self, engines: Mapping[str, Engine], allows_grammars: bool) -> None:
        if not isinstance(engines, Mapping) or not engines:
            raise TypeError('engines must map at least one name to an Engine, as in {"chat": engine}')
        for name, engine in engines.items():
            if not (name and isinstance(name, str) and name.isprintable()):
                raise ValueError(f"a model's name must be printable text, not {name!r}")
            if not isinstance(engine, Engine):
                raise TypeError(f"{name} must be an Engine, not {type(engine).__name__}")
        self.models = {name: Model(name, engine) for name, engine in engines.items()}
        self.allows_grammars = allows_grammars
        self.created = int(time.time())
        self.statuses = Counter[int]()

    @contextlib.asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        """An Engine that was open already stays its owner's to close."""
        async with contextlib.AsyncExitStack() as stack:
            for model in self.models.values():
                try:
                    _ = model.kind
                except Refusal:
                    await stack.enter_async_context(model.engine)
            yield

    def named(self, name: str) -> Model:
        if name not in self.models:
            message = f"there is no model {name!r:.100} here; there is {', '.join(self.models)}"
            raise Refusal(message, "model", status=404, code="model_not_found")
        return self.models[name]

    def chosen(self, body: Fields, kind: str) -> Model:
        """The one that the request names, or else the only one of its kind."""
        if name := body.get("model", str):
            if (model := self.named(name)).kind != kind:
                raise Refusal(f"{name} is no {_KINDS[kind]}, which this route needs", "model")
            return model
        names = [name for name, model in self.models.items() if model.kind == kind]
        if not names:
            raise Refusal(f"this server has no {_KINDS[kind]}", "model", status=404, code="model_not_found")
        if len(names) > 1:
            raise body.refusal("model", f"is required, to choose between {', '.join(names)}")
        return self.models[names[0]]

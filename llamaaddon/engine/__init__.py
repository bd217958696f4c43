"""Many streaming requests on one model, awaited or blocking."""

from llamaaddon.engine.blocking import Stream, SyncEngine
from llamaaddon.engine.engine import Engine
from llamaaddon.engine.generation import Generation
from llamaaddon.engine.options import RequestOptions
from llamaaddon.engine.results import Event, PromptProgress, Result, Score, TextDelta, Usage

__all__ = [
    "Engine",
    "Event",
    "Generation",
    "PromptProgress",
    "RequestOptions",
    "Result",
    "Score",
    "Stream",
    "SyncEngine",
    "TextDelta",
    "Usage",
]

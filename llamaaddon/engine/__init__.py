"""Many streaming requests on one model, awaited or blocking."""

from llamaaddon.engine._card import ModelCard
from llamaaddon.engine._input.pixels import image_size
from llamaaddon.engine.blocking import Stream, SyncEngine
from llamaaddon.engine.engine import Engine
from llamaaddon.engine.generation import Generation, Request
from llamaaddon.engine.options import ChatOptions, RequestOptions
from llamaaddon.engine.results import (
    Event,
    PromptProgress,
    ReasoningDelta,
    RenderedPrompt,
    Result,
    Score,
    Stats,
    TextDelta,
    ToolCall,
    ToolCallDelta,
    Transcript,
    Usage,
)

__all__ = [
    "ChatOptions",
    "Engine",
    "Event",
    "Generation",
    "ModelCard",
    "PromptProgress",
    "ReasoningDelta",
    "RenderedPrompt",
    "Request",
    "RequestOptions",
    "Result",
    "Score",
    "Stats",
    "Stream",
    "SyncEngine",
    "TextDelta",
    "ToolCall",
    "ToolCallDelta",
    "Transcript",
    "Usage",
    "image_size",
]

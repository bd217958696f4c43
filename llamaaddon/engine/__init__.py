"""Many streaming requests on one model, from plain asyncio."""

from llamaaddon.engine.engine import Engine
from llamaaddon.engine.generation import Generation
from llamaaddon.engine.options import RequestOptions
from llamaaddon.engine.results import Result, Score, Usage

__all__ = ["Engine", "Generation", "RequestOptions", "Result", "Score", "Usage"]

"""Engines behind OpenAI's, Anthropic's and Ollama's HTTP interfaces. It needs the `server` extra."""

import importlib.util

for _name in ("starlette", "prometheus_client"):
    if importlib.util.find_spec(_name) is None:
        raise ModuleNotFoundError(
            'the server needs an extra: run `pip install ".[server]"` in llamaaddon\'s checkout', name=_name
        )

from llamaaddon.server._client import connect  # noqa: E402
from llamaaddon.server._models import Served  # noqa: E402
from llamaaddon.server.app import create_app  # noqa: E402

__all__ = ["Served", "connect", "create_app"]

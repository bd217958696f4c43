"""Engines behind OpenAI's HTTP interface. It needs the `server` extra."""

import importlib.util

if importlib.util.find_spec("starlette") is None:
    raise ModuleNotFoundError(
        'the server needs an extra: run `pip install ".[server]"` in llamaaddon\'s checkout', name="starlette"
    )

from llamaaddon.server.app import create_app

__all__ = ["create_app"]

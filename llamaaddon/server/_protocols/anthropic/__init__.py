"""Anthropic's Messages."""

from llamaaddon.server._exchange import Protocol
from llamaaddon.server._protocols.anthropic import reading, writing

ANTHROPIC = Protocol(
    {"/v1/messages": reading.answer, "/v1/messages/count_tokens": reading.count}, {}, writing.error
)

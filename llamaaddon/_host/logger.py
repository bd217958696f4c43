"""The default destination of llama.cpp's log: the `llamaaddon` logger, one record a line."""

from __future__ import annotations

import logging

_LEVELS = {1: logging.CRITICAL, 2: logging.ERROR, 3: logging.WARNING, 6: logging.DEBUG}

logger = logging.getLogger("llamaaddon")
# Failures are raised with their reason, so a program that has not set up logging need see nothing.
logger.addHandler(logging.NullHandler())

_unfinished = ""


def forward_to_logging(level: int, fragment: str) -> None:
    global _unfinished
    *lines, _unfinished = (_unfinished + fragment).split("\n")
    for line in filter(str.strip, lines):
        logger.log(_LEVELS.get(level, logging.INFO), "%s", line)

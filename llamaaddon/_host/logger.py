"""The library's logger, and below it the default destination of llama.cpp's log, one record a line."""

from __future__ import annotations

import logging

from llamaaddon._host import llama_log

_LEVELS = {1: logging.CRITICAL, 2: logging.ERROR, 3: logging.WARNING, 6: logging.DEBUG}

logger = logging.getLogger("llamaaddon")  # with no handler, Python prints its warnings to stderr
# llama.cpp warns about most models, and logs errors for a cancel. A real failure is raised with its reason.
_llamas = logger.getChild("llama_cpp")
_llamas.addHandler(logging.NullHandler())

_unfinished = ""


def forward_to_logging(level: int, fragment: str) -> None:
    global _unfinished
    *lines, _unfinished = (_unfinished + fragment).split("\n")
    for line in filter(str.strip, lines):
        _llamas.log(_LEVELS.get(level, logging.INFO), "%s", line)
        for phrase, warning in llama_log.WARNINGS.items() if level == 3 else ():
            if phrase in line:
                logger.warning(warning)

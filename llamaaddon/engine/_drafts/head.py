"""Drafts from the model's own head, which the context keeps in step with every sequence."""

from __future__ import annotations

from collections.abc import Mapping
from typing import cast

import numpy as np

from llamaaddon._core.context import Context, Part
from llamaaddon._core.model import Model
from llamaaddon.engine._drafts.drafter import Stream
from llamaaddon.engine._drafts.predictor import Logits, Predictor
from llamaaddon.errors import ModelLoadError

_SHARE_OF_A_STEP = 0.1


class Head(Predictor):
    def __init__(self, context: Context, weights: Model) -> None:
        """On the context's worker, while that is empty. Raises `ModelLoadError` if the head is of no use."""
        super().__init__(context, context.model.getVocabularySize(), _SHARE_OF_A_STEP)
        context.add_head(weights)
        context.evaluate([Part(0, 0, [0], 1)])
        [row] = context.draft([(0, 0)])
        context.trim(0, 0)
        if (row is None or not np.isfinite(row).all()) and not context.is_spoiled:
            context.remove_head()
            raise ModelLoadError("its logits are not numbers")

    def chances(self, stream: Stream, most: int) -> list[float]:
        """It needs the model's hidden row for the last token but one."""
        return super().chances(stream, most if stream.unread == 1 else 0)

    def _next_logits(self, drafts: Mapping[Stream, list[int]]) -> list[Logits | None]:
        last = [(stream.sequence, (draft or stream.query.tokens)[-1]) for stream, draft in drafts.items()]
        return self._context.draft(cast("list[tuple[int, int]]", last))  # a stream ends in a token

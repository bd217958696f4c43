"""Decides what of each prompt is kept: its checkpoints in RAM, and its states on disk."""

from __future__ import annotations

from llamaaddon._core.context import Context
from llamaaddon.engine._cache import policy
from llamaaddon.engine._cache.cache import Cache
from llamaaddon.engine._cache.disk import Lookup
from llamaaddon.engine._cache.files import WORTH_STORING, Store
from llamaaddon.engine._cache.index import Match, whole_pictures
from llamaaddon.engine._loop.branches import Branch
from llamaaddon.engine._output.outputs import Prefilled, Scores

_READ_AHEAD = 64  # tokens in a step, which an interruption loses


class Keeper:
    def __init__(self, context: Context, cache: Cache, store: Store | None) -> None:
        self._context, self._cache, self._store = context, cache, store

    def look_on_disk(self, branch: Branch, match: Match) -> Match | None:
        """None while the disk is being read, and no match if it has a longer one."""
        is_new = branch.is_first and not branch.output.has_begun and not isinstance(branch.output, Prefilled)
        if not (self._store and branch.scope and is_new and branch.cells(branch.first_row) >= WORTH_STORING):
            return match
        cached = min(match.length, branch.first_row)
        lookup = branch.lookup = branch.lookup or Lookup(self._store, branch, branch.spans, cached)
        if not lookup.future.done():
            return None
        return Match(seen=match.seen) if lookup.usable > match.length else match

    def begin(self, branch: Branch, match: Match) -> None:
        """It has been given a slot. Fill that from the disk, and choose where its prompt is to pause."""
        cache, slot, output, prompt = self._cache, branch.slot, branch.output, branch.output.prompt
        if lookup := branch.lookup:
            lookup.load(cache, slot, is_wanted=lookup.usable > slot.length == 0)
        if cache.kind.needs_checkpoints and policy.lacks_a_checkpoint(slot.node):
            cache.checkpoint(slot)
        places: set[int] = set()
        if isinstance(output, Prefilled):
            places = set(range(slot.length + _READ_AHEAD, branch.prefill_length, _READ_AHEAD))
        elif cache.kind.needs_checkpoints and branch.is_first:
            wanted = [*prompt.marks, *[branch.first_row] * isinstance(output, Scores)]
            places = policy.checkpoint_places(
                slot.length,
                match.seen,
                branch.prefill_length,
                wanted,
                prompt.boundaries,
                self._context.pass_size,
            )
            if lookup and not cache.kind.rewinds(branch.position(branch.prefill_length)):
                branch.stored_at = lookup.places(prompt.marks)
        branch.checkpoint_at = {whole_pictures(branch.tokens, at) for at in places} | branch.stored_at
        if lookup and slot.length in branch.stored_at:
            lookup.save(cache, slot)

    def remember(self, branch: Branch, length: int) -> None:
        """Leave in the cache what later requests may need of a prompt that has been read this far."""
        if self._context.is_spoiled:
            return
        cache, slot, lookup = self._cache, branch.slot, branch.lookup
        is_done = length == branch.prefill_length
        if isinstance(branch.output, Prefilled):  # each step's takes the place of the one before
            cache.checkpoint(slot, replaces=length - _READ_AHEAD >= min(branch.checkpoint_at, default=length))
        elif length == len(branch.tokens) and branch.takes_logits and branch.is_first:
            # A short prompt is quicker to read again than a state is to save.
            is_short = cache.kind.needs_checkpoints and branch.cells(length) < policy.WORTH_KEEPING
            if not is_short or branch.family is not None:
                cache.checkpoint(slot, self._context.last_logits(slot.id))
        elif length in branch.checkpoint_at:
            cache.checkpoint(slot)
        if lookup and length in branch.stored_at:
            lookup.save(cache, slot)
        if lookup and is_done:
            lookup.store(cache, slot)
            branch.lookup = None

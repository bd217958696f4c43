"""A sampler, for code that evaluates whole batches and may block."""

from __future__ import annotations

from llamaaddon._addon import AddonGrammarEvaluationState, AddonModel, AddonSampler


class Sampler(AddonSampler):
    sample = AddonSampler._sample_row
    best = AddonSampler._best
    remember = AddonSampler._remember
    constrain = AddonSampler._constrain
    forbid = AddonSampler._forbid
    log_total = AddonSampler._log_total
    keep_ratings = AddonSampler._keep_ratings
    rate = AddonSampler._rate
    take_ratings = AddonSampler._take_ratings
    suppressed_tokens = AddonSampler._suppressed_tokens

    def __init__(self, model: AddonModel) -> None:
        super().__init__(model)
        self._tokenizer = model

    def fork(self, position: AddonGrammarEvaluationState | None, seed: int | None) -> Sampler:
        """One with the same configuration and histories, and a random stream of its own."""
        other = Sampler(self._tokenizer)
        other._imitate(self, seed)
        other.constrain(position)
        return other

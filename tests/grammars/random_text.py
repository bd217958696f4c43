"""Text sampled from random logits, which strays where no trained model would."""

import numpy as np
from addon.sampling.small_models import sampler_for

import llamaaddon


def random_texts(model, grammar, seeds, longest=400, favoured=b'"]},'):
    """Yield the text of each seed that reaches an end token. The favoured bytes help it to get there."""
    size = model.getVocabularySize()
    closers = [token for byte in favoured for token in model.tokenize(chr(byte))]
    ends = model._end_tokens()
    for seed in seeds:
        state = llamaaddon.AddonGrammarEvaluationState(model, grammar)
        sampler = sampler_for(model, temperature=1, seed=seed, grammarEvaluationState=state)
        row = np.random.default_rng(seed).normal(0, 1.5, size).astype(np.float32)
        row[closers] += np.log(size) - 3
        row[ends] = 0
        pieces = []
        for _ in range(longest):
            token = sampler._sample_row(row)
            if token in ends:
                yield b"".join(pieces).decode()
                break
            pieces.append(model.getTokenBytes(token))

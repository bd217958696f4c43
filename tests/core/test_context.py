"""The blocking interface to a context."""

import numpy as np
import pytest
from models import tiny_llama

from llamaaddon import DecodeError
from llamaaddon._core.context import Context, Part
from llamaaddon._core.lifetime import dispose
from llamaaddon._core.model import Model, load


@pytest.fixture
def open_context(tiny_path):
    load(model := Model(tiny_path, gpuLayers=0))

    def opened(**options):
        (context := Context(model, sequences=4, **options)).create()
        return context

    yield opened
    dispose([model])


def expected(tokens):
    return pytest.approx(tiny_llama.forward(tiny_llama.weights(), tokens)[-1], abs=0.02)


@pytest.mark.parametrize(("unified", "size"), [(True, 256), (False, 1024)])
def test_copies_go_their_own_ways_and_share_cells_in_a_unified_cache(open_context, unified, size):
    context, prompt = open_context(contextSize=size, unifiedCache=unified), list(range(200))
    context.evaluate([Part(0, 0, prompt)])
    for sequence in 1, 2, 3:  # four times 200 cells, where a unified cache has 256
        if unified:
            context.share(0, sequence, 0, 200)
        else:
            assert context.load(sequence, context.save(0, False), False)
    context.disposeSequence(0)
    assert context.removeTokenCellsFromSequence(1, 50, -1)
    for sequence, kept in (1, 50), (2, 200), (3, 200):
        context.evaluate([Part(sequence, kept, [sequence], rows=1)])
        assert context.getLogits() == expected([*prompt[:kept], sequence])


def test_embeddings_and_tokens_go_through_one_builder(open_context):
    context, table = open_context(contextSize=1024), tiny_llama.weights()["model.embed_tokens.weight"]
    context.evaluate([Part(0, 0, table[[1, 2, 3]], rows=1)])
    assert context.getLogits() == expected([1, 2, 3])
    with pytest.raises(ValueError, match="either tokens or embeddings"):
        context.evaluate([Part(0, 3, [4]), Part(1, 0, np.zeros((1, 64), "f"))])
    with pytest.raises(DecodeError, match="must continue at position 3"):
        context.evaluate([Part(0, 5, [4])])

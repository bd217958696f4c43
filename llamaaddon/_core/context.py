"""A context, for code that evaluates whole batches and may block."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from llamaaddon import _addon
from llamaaddon._addon import Sampler
from llamaaddon._host import llama_log, model_file, system
from llamaaddon.errors import StateFileError
from llamaaddon.types import Integer, Integers
from llamaaddon.types import _Part as Part

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

__all__ = ["Context", "Part", "Sampler"]

_HEADER = 8  # bytes of a state in memory: a magic number, and a sequence


def create(context: _addon.AddonContext) -> None:
    """Allocate its memory. Raises `ModelLoadError` with the reason."""
    model_file.check_constants(context._model.getMetadata())
    context._create(system.math_cores(), system.logical_cores())


def set_state(
    context: _addon.AddonContext,
    sequence: Integer,
    state: bytes,
    source: Integers | None = None,
    suspect: bool = False,
) -> None:
    """Replace the sequence. `source` is the tokens that alone produced the state, if they are known.

    A state that may be damaged is `suspect`. Trying it out discards the last batch's results.
    """
    if refusal := context._set_state(sequence, state, source, suspect):
        raise StateFileError(llama_log.explain_state(refusal))


class Context(_addon._EngineContext):
    create = create
    get_state = _addon.AddonContext._get_state
    set_state = set_state

    @staticmethod
    def state_format() -> str:
        """llama.cpp may change a state's layout without changing its number."""
        return f"{_addon._llama_version()}/{_addon._state_version()}"

    def save_cells(self, sequence: int, no_state: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """Its whole state, but with `no_state`, an empty sequence's partial one, in place of its own."""
        import numpy as np

        whole, size = self.save(sequence, False), self.state_size(sequence, True)
        if size == len(no_state):
            return whole
        # Each begins with the same header, and the partial state is the end of the whole.
        return np.concatenate([whole[: len(whole) - size + _HEADER], no_state[_HEADER:]])

    def pool(self, texts: Sequence[list[int] | NDArray[np.float32]]) -> list[NDArray[np.float32]]:
        """The pooled output for each text, from one batch that leaves nothing behind."""
        self.evaluate([Part(sequence, 0, text) for sequence, text in enumerate(texts)])
        outputs = [self.getSequenceEmbedding(sequence) for sequence in range(len(texts))]
        for sequence in range(len(texts)):
            self.disposeSequence(sequence)
        return outputs

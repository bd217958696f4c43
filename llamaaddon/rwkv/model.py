"""ChatRWKV's `RWKV` class: a blocking model that takes tokens and a state."""

from __future__ import annotations

import logging
import operator
import os
import threading
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llamaaddon._core import arguments
from llamaaddon._core.context import Context, Part
from llamaaddon._core.model import Model, load, warn_of_an_unused_gpu
from llamaaddon.errors import ModelLoadError
from llamaaddon.models import convert_model, resolve_model
from llamaaddon.rwkv.state import CellFormat, State
from llamaaddon.rwkv.strategy import Strategy
from llamaaddon.types import Integer, Integers, Kernels, StrPath

__all__ = ["RWKV", "Logits"]

_BATCH_SIZE = 512
# Positions mean nothing to RWKV, but llama.cpp counts them. Restoring a state starts the count again.
_LAST_POSITION = 1 << 20

_log = logging.getLogger("llamaaddon")


class Logits(np.ndarray[Any, np.dtype[np.float32]]):
    """A NumPy array that also answers the tensor methods which ChatRWKV scripts call on logits."""

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False, /) -> Any:
        return array.view(Logits) if array.ndim else array[()]

    def numpy(self) -> NDArray[np.float32]:
        return self.view(np.ndarray)

    def clone(self) -> Logits:
        return self.copy()

    def detach(self) -> Logits:
        return self

    cpu = float = detach


class RWKV:
    """An RWKV 5.2, 6 or 7 model. Calls block, and those from several threads take turns.

    `model` is a `.pth` checkpoint or a GGUF file, with or without its suffix, or an `hf:` name. A checkpoint
    is converted once to the precision that `strategy` names; a GGUF file keeps its own. With
    `convert_and_save_and_exit`, the conversion is written there as `.gguf`, and `SystemExit` is raised.
    `threads` and `kernels` are as for `Engine`.
    """

    def __init__(
        self,
        model: StrPath,
        strategy: str,
        verbose: bool = True,
        convert_and_save_and_exit: StrPath | None = None,
        *,
        threads: int | None = None,
        kernels: Kernels = "auto",
    ) -> None:
        plan = Strategy(strategy)
        arguments.kernels(kernels)  # before a conversion that may take minutes
        source = _find(os.fspath(model))
        if convert_and_save_and_exit:
            saved = convert_model(source, f"{_stem(convert_and_save_and_exit)}.gguf", plan.file_type)
            if verbose:
                print(f"Saved {saved}")
            raise SystemExit(0)

        path = (
            convert_model(source, type=plan.file_type) if source.endswith(".pth") else resolve_model(source)
        )
        self._model = _load(path, gpuLayers=_gpu_layers(plan, path), kernels=kernels)
        warn_of_an_unused_gpu(self._model)
        architecture, layers, head_size = _dimensions(self._model, path)
        width = self._model.getEmbeddingVectorSize()
        self.version = int(architecture[-1])
        self.args = SimpleNamespace(
            MODEL_NAME=source,
            strategy_string=strategy,
            n_layer=layers,
            n_embd=width,
            n_head=width // head_size,
            head_size=head_size,
            vocab_size=self._model.getVocabularySize(),
        )
        self._context = Context(self._model, contextSize=_BATCH_SIZE, batchSize=_BATCH_SIZE, threads=threads)
        self._context.create()
        self._evaluate([0], every_row=False)
        self._format = CellFormat(self._context.get_state(0), layers, width, head_size)
        self._held: list[NDArray[np.float32]] = []  # read-only arrays that equal what the context holds
        self._lock = threading.Lock()
        if verbose:
            _log.info("loaded %s as %s", source, self._model.getModelDescription())

    def forward(
        self, tokens: Integer | Integers, state: list[Any] | None, full_output: bool = False
    ) -> tuple[Logits, State]:
        """Read `tokens` after `state`, where None is the start, and return the logits and the new state.

        The logits are the last token's, or with `full_output` and several tokens a row for each. As in
        ChatRWKV, `state` itself advances, so deep-copy one that you will come back to. After an error or
        Ctrl-C it is unchanged.
        """
        ids = self._checked([tokens] if isinstance(tokens, (int, np.integer)) else tokens)
        if state is not None and not isinstance(state, list):
            raise TypeError(f"state must be None or what forward returned, not {type(state).__name__}")
        self._context.check_process()  # before the lock, which a forked child may have inherited locked
        with self._lock:
            held, self._held = self._held, []
            if state is None:
                self._context.disposeSequence(0)
            elif not _same_objects(state, held) or self._position() > _LAST_POSITION:
                self._context.set_state(0, self._format.pack(state))
            logits = self._evaluate(ids, full_output and len(ids) > 1)
            self._held = self._format.unpack(self._context.get_state(0))
            if state is not None:
                state[:] = self._held
            return logits.view(Logits), state if isinstance(state, State) else State(self._held)

    __call__ = forward

    def _checked(self, tokens: Integers) -> list[int]:
        if isinstance(tokens, (str, bytes)):
            raise TypeError("tokens must be token ids, not text: use PIPELINE.encode")
        ids = [operator.index(token) for token in tokens]
        if not ids:
            raise ValueError("tokens is empty: forward needs at least one")
        for token in ids:
            if not 0 <= token < self.args.vocab_size:
                raise ValueError(f"each token must be from 0 to {self.args.vocab_size - 1}, not {token}")
        return ids

    def _position(self) -> int:
        return self._context.getSequenceKvCacheMaxPosition(0) + 1

    def _evaluate(self, tokens: list[int], every_row: bool) -> NDArray[np.float32]:
        rows = np.empty((len(tokens) if every_row else 0, self.args.vocab_size), np.float32)
        for start in range(0, len(tokens), _BATCH_SIZE):
            chunk = tokens[start : start + _BATCH_SIZE]
            self._context.evaluate([Part(0, self._position(), chunk, len(chunk) if every_row else 1)])
            for index in range(len(chunk)) if every_row else ():
                rows[start + index] = self._context.getLogits(index)
        return rows if every_row else self._context.getLogits()


def _same_objects(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) > 0 and all(map(operator.is_, first, second))


def _stem(name: StrPath) -> str:
    return os.path.expanduser(name).strip().removesuffix(".pth").removesuffix(".gguf")


def _find(name: str) -> str:
    """ChatRWKV leaves out the suffix, and calls its converted files `.pth` too."""
    if name.startswith("hf:"):
        return name
    candidates = [os.path.expanduser(name), f"{_stem(name)}.pth", f"{_stem(name)}.gguf"]
    for candidate in candidates:
        if os.path.isfile(candidate):
            return candidate
    raise FileNotFoundError(f"there is no model at {candidates[1]} or {candidates[2]}")


def _load(path: Path, **options: Any) -> Model:
    model = Model(path, **options)
    load(model)
    return model


def _dimensions(model: Model, path: Path) -> tuple[str, int, int]:
    """The architecture, the number of layers and the head size."""
    metadata = model.getMetadata()
    name = metadata["general.architecture"]
    if name not in ("rwkv6", "rwkv7"):
        raise ModelLoadError(f"{path} is a {name} model, not RWKV 5.2, 6 or 7: use llamaaddon.Engine")
    return name, int(metadata[f"{name}.block_count"]), int(metadata[f"{name}.wkv.head_size"])


def _gpu_layers(plan: Strategy, path: Path) -> int:
    if not plan.uses_gpu:
        return 0
    if not plan.is_split:
        return -1
    _, layers, _ = _dimensions(_load(path, vocabOnly=True), path)
    return plan.gpu_layers(layers + 1)

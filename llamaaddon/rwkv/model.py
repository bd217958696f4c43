"""ChatRWKV's `RWKV` class: a blocking model that takes tokens and a state."""

from __future__ import annotations

import logging
import operator
import os
import threading
import warnings
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llamaaddon._core import arguments
from llamaaddon._core.lifetime import refuse_if_inherited
from llamaaddon._core.model import Model, load, warn_of_an_unused_gpu
from llamaaddon._host import rwkv_file
from llamaaddon.errors import ModelLoadError
from llamaaddon.models import convert_model, resolve_model
from llamaaddon.rwkv import _tuned
from llamaaddon.rwkv._runners import ContextRunner, GraphRunner
from llamaaddon.rwkv.state import State
from llamaaddon.rwkv.strategy import Strategy
from llamaaddon.types import Integer, Integers, Kernels, StrPath

__all__ = ["RWKV", "Logits"]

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
    """An RWKV model, of a version from 4 to 7a. Calls block, and those from several threads take turns.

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
        identity = rwkv_file.identify(str(path))
        options: dict[str, Any] = {"kernels": kernels}
        if identity:
            options["overridesList"] = [("tokenizer.ggml.model", identity.tokenizer)]
        self._runner: ContextRunner | GraphRunner
        if identity and identity.version in rwkv_file.OWN_GRAPHS:
            self._model = _load(path, vocabOnly=True, **options)
            self._runner = GraphRunner(self._model, identity.version, threads)
            if plan.uses_gpu:
                reason = f"RWKV-{identity.version} has no GPU graph"
                warnings.warn(f"GPU layers were asked for, but all run on the CPU: {reason}", stacklevel=2)
        else:
            self._model = _load(path, gpuLayers=_gpu_layers(plan, path, options), **options)
            warn_of_an_unused_gpu(self._model)
            self._runner = ContextRunner(self._model, *_dimensions(self._model, path), threads)

        runner, metadata = self._runner, self._model.getMetadata()
        self._version = identity.version if identity else metadata["general.architecture"][-1]
        number = float(self._version.removesuffix("a"))
        self.version = int(number) if number.is_integer() else number
        self._sizes = runner.layers, runner.width // runner.head_size, runner.head_size
        tuned = metadata.get(rwkv_file.TUNED_STATE)
        self._start = None if tuned is None else _tuned.from_metadata(tuned, self._sizes, path)
        self.args = SimpleNamespace(
            MODEL_NAME=source,
            strategy_string=strategy,
            n_layer=runner.layers,
            n_embd=runner.width,
            n_head=self._sizes[1],
            head_size=runner.head_size,
            vocab_size=runner.vocabulary,
            time_state=tuned is not None,
        )
        self._lock = threading.Lock()
        if verbose:
            _log.info("loaded %s as RWKV-%s, %s", source, self._version, self._model.getFileTypeName())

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
        # Before the lock, which a forked child may have inherited locked.
        refuse_if_inherited(self._runner.resource)
        with self._lock:
            start = self._start if state is None else state
            logits, arrays = self._runner.run(ids, start, full_output and len(ids) > 1)
            if state is not None:
                state[:] = arrays
            return logits.view(Logits), state if isinstance(state, State) else State(arrays)

    __call__ = forward

    def load_tuned_state(self, path: StrPath) -> State:
        """The state in a `.pth` file from state tuning, with or without its suffix, to pass to `forward`.

        A file that is damaged, or was tuned for another size of model, raises `StateFileError`.
        """
        if self._version == "4":
            raise ValueError("RWKV-4 has no tuned states: they are matrices, which came with version 5")
        file = Path(path).expanduser()
        return _tuned.from_file(
            file if file.is_file() else Path(f"{_stem(path)}.pth"), self._sizes, self._version
        )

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


def _dimensions(model: Model, path: Path) -> tuple[int, int]:
    """The number of layers and the head size."""
    metadata = model.getMetadata()
    name = metadata["general.architecture"]
    if name not in ("rwkv6", "rwkv7"):
        raise ModelLoadError(f"{path} is a {name} model, not RWKV: use llamaaddon.Engine")
    return int(metadata[f"{name}.block_count"]), int(metadata[f"{name}.wkv.head_size"])


def _gpu_layers(plan: Strategy, path: Path, options: dict[str, Any]) -> int:
    if not plan.uses_gpu:
        return 0
    if not plan.is_split:
        return -1
    layers, _ = _dimensions(_load(path, vocabOnly=True, **options), path)
    return plan.gpu_layers(layers + 1)

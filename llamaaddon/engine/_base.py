"""What the two Engines share: their options, their state, and the way into the loop."""

from __future__ import annotations

import dataclasses
import os
import threading
from collections.abc import Callable, Sequence
from typing import Literal, TypeVar

from llamaaddon._core import arguments, lifetime
from llamaaddon._core.lifetime import Owner
from llamaaddon._host import system
from llamaaddon._host.cancellation import cancellable
from llamaaddon.binding.model import AddonModel
from llamaaddon.engine._card import ModelCard, card_of
from llamaaddon.engine._input.foreign import checking_keywords
from llamaaddon.engine._input.generative import Generative
from llamaaddon.engine._input.pooled import Pooled
from llamaaddon.engine._loading import Kind, Loaded, load
from llamaaddon.engine._planning import Settings, plan
from llamaaddon.engine._requests import Preparation
from llamaaddon.engine._tally import Tally
from llamaaddon.engine._ticket import Ticket
from llamaaddon.engine.results import Stats
from llamaaddon.errors import DisposedError
from llamaaddon.models import DEFAULT_MODEL, resolve_model
from llamaaddon.types import EngineEstimate, Kernels, StrPath

R = TypeVar("R")
S = TypeVar("S", Generative, Pooled)

_KINDS = {"generative": "a generative model", "embedding": "an embedding model", "reranker": "a reranker"}


class _Base:
    @checking_keywords
    def __init__(
        self,
        model: StrPath = DEFAULT_MODEL,
        *,
        sequences: int = 4,
        context_size: int | None = None,
        threads: int | None = None,
        gpu_layers: int | Literal["auto"] = "auto",
        devices: Sequence[str] | None = None,
        tensor_split: Sequence[float] | None = None,
        rpc: Sequence[str] | None = None,
        speculate: bool | None = None,
        draft: StrPath | None = None,
        kv_type: str | None = None,
        flash_attention: bool | None = None,
        mmap: bool | None = None,
        chat_template: StrPath | None = None,
        kernels: Kernels = "auto",
        max_waiting: int | None = None,
        cache_dir: StrPath | None = None,
        cache_size: int = 8 << 30,
        projector: StrPath | None = None,
        image_tokens: int | None = None,
        cache_ram: int | None = None,
        cap_context_size: bool = False,
        cpu_experts: int | Literal["auto"] = "auto",
    ) -> None:
        if max_waiting is not None:
            max_waiting = arguments.integer(max_waiting, "max_waiting", 0, 2**63 - 1)
        optional = {"draft": draft, "chat_template": chat_template, "projector": projector}
        for name, value in ({"model": model} | {key: item or "" for key, item in optional.items()}).items():
            if not isinstance(value, (str, os.PathLike)):
                raise TypeError(f"{name} must be a str or an os.PathLike, not {type(value).__name__}")
        if context_size is not None:
            context_size = arguments.integer(context_size, "context_size", 2, 1 << 24)
        if gpu_layers != "auto":
            gpu_layers = arguments.integer(gpu_layers, 'gpu_layers, unless "auto",', -1, 2**31 - 1)
        experts = None
        if cpu_experts != "auto":
            experts = arguments.integer(cpu_experts, 'cpu_experts, unless "auto",', -1, 2**31 - 1)
        mmap = None if mmap is None else arguments.flag(mmap, "mmap")
        arguments.kernels(kernels)
        self._settings = Settings(
            model,
            arguments.integer(sequences, "sequences", 1, 256),
            context_size,
            arguments.flag(cap_context_size, "cap_context_size"),
            gpu_layers,
            draft,
            None if speculate is None else arguments.flag(speculate, "speculate"),
            chat_template,
            {
                "cpuExperts": experts,
                "devices": devices,
                "tensorSplit": tensor_split,
                "rpc": rpc,
                "useMmap": mmap,
                "kernels": kernels,
            },
            {"threads": threads, "kvCacheType": kv_type, "flashAttention": flash_attention},
            None if cache_ram is None else arguments.integer(cache_ram, "cache_ram", 0, 2**63 - 1),
            None if cache_dir is None else os.path.expanduser(arguments.path(cache_dir, "cache_dir")),
            arguments.integer(cache_size, "cache_size", 0, 2**63 - 1),
            projector,
            None if image_tokens is None else arguments.integer(image_tokens, "image_tokens", 1, 1 << 16),
        )
        self._tally = Tally(self._settings.sequences, max_waiting)
        self._loading = threading.RLock()  # re-entrant, for a signal handler that closes the Engine
        self._owner = Owner()  # of the latest attempt to open
        self._loaded: Loaded | None = None
        self._closed = False
        self._set_up()

    def _set_up(self) -> None:
        """Where a face adds its own state."""

    @property
    def model(self) -> AddonModel:
        """The loaded model, for tokenizing, metadata and adapters."""
        return self._open().model

    @property
    def context_size(self) -> int:
        """The most tokens that a prompt and its answer may have together."""
        return self._open().context_size

    @property
    def kind(self) -> Literal["generative", "embedding", "reranker"]:
        """Whether the model is for `chat` and `complete`, for `embed`, or for `rank`."""
        return self._open().kind

    def stats(self) -> Stats:
        """How many requests are running and waiting now, and the totals so far. It does not block."""
        loaded = self._loaded
        return dataclasses.replace(self._tally.stats(), **loaded.runner.counts() if loaded else {})

    def estimate(self) -> EngineEstimate:
        """What opening it now would take, once its cache is full. It blocks, and reads no weights."""
        return plan(resolve_model(self._settings.model), self._settings).estimate

    def describe(self) -> ModelCard:
        """What the model's file says about it. It blocks, and reads no weights."""
        return card_of(self._settings)

    def _begin_opening(self) -> bool:
        """False if it is open already."""
        if self._loaded is None and not self._closed:
            self._owner = Owner()
        self._refuse_if_closed()
        return self._loaded is None

    def _load(self, owner: Owner) -> Loaded:
        """Blocks, until it is done or `owner` is given up."""
        with self._loading, cancellable(owner.refuse_if_given_up):
            owner.refuse_if_given_up()
            return load(self._settings, owner)

    def _begin_closing(self) -> Callable[[], None]:
        """Refuses and aborts all work. Returns what blocks until that has stopped, and frees the rest."""
        self._closed, self._loaded, owner = True, None, self._owner
        lifetime.abort(owner.give_up())

        def finish() -> None:
            if not owner.is_inherited():
                with self._loading:
                    pass
            owner.dispose()
            system.return_freed_memory()

        return finish

    def _refuse_if_closed(self) -> None:
        if self._closed:
            raise DisposedError(f"the {type(self).__name__} has been closed")

    def _open(self) -> Loaded:
        loaded = self._loaded
        self._refuse_if_closed()
        if loaded is None:
            raise RuntimeError(
                f"the {type(self).__name__} is not open: enter it as a context manager, or call open()"
            )
        return loaded

    def _inputs(self, inputs: type[S], action: str, needed: Kind = "generative") -> S:
        loaded = self._open()
        if loaded.kind != needed or not isinstance(loaded.inputs, inputs):
            model, kind = self._settings.model, _KINDS[loaded.kind]
            raise ValueError(f"{action} needs {_KINDS[needed]}, but {model} is {kind}")
        return loaded.inputs

    def _ticket(self, preparation: Preparation[R]) -> Ticket[R]:
        return Ticket(self._open().runner, self._tally, preparation)

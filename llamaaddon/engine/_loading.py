"""Loads an Engine's model, and sets up a context that suits its kind."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from llamaaddon._chat import load_template
from llamaaddon._core import lifetime
from llamaaddon._core import model as models
from llamaaddon._core.context import Context
from llamaaddon._core.lifetime import Owner
from llamaaddon._core.projector import Projector
from llamaaddon._core.worker import worker_of
from llamaaddon._host import digests
from llamaaddon._host.logger import logger
from llamaaddon.binding.model import AddonModel
from llamaaddon.devices.offload import plan_offload
from llamaaddon.engine._cache.files import Store
from llamaaddon.engine._input.generative import Generative
from llamaaddon.engine._input.pictures import Pictures
from llamaaddon.engine._input.pooled import Pooled
from llamaaddon.engine._loop.decoding import Decoding
from llamaaddon.engine._loop.drafters import DraftModel
from llamaaddon.engine._loop.pooling import Pooling
from llamaaddon.engine._loop.runner import Runner
from llamaaddon.engine._loop.speculation import Speculator
from llamaaddon.engine._planning import Settings, plan, short_rope
from llamaaddon.errors import DisposedError
from llamaaddon.models import resolve_model, text_length
from llamaaddon.models.side_files import find_projector, named_projector
from llamaaddon.types import ContextOptions, ModelOptions

Kind = Literal["generative", "embedding", "reranker"]


@dataclass(frozen=True)
class Loaded:
    model: AddonModel
    kind: Kind
    context_size: int
    inputs: Generative | Pooled
    runner: Runner[Any]


def load(settings: Settings, owner: Owner) -> Loaded:
    """Blocks. `owner` receives what has to be disposed of, also when this fails half way."""
    try:
        return _load(settings, owner)
    except DisposedError:
        owner.refuse_if_given_up()
        raise


def _load(settings: Settings, owner: Owner) -> Loaded:
    path = resolve_model(settings.model)
    planned = plan(path, settings)
    model, options = _model(path, planned.model, owner), planned.context
    ranks = model.getClassifierOutputCount() > 0
    context = _context(model, options | {"ranking": ranks})
    size = min(planned.estimate["context_size"], context.position_limit)

    if options.get("embeddings"):
        if settings.projector is not None:
            raise ValueError(f"projector needs a generative model, and {settings.model} is not one")
        if not context.pools:
            raise ValueError(f"{path} cannot generate text, and does not say how to pool its embeddings")
        from llamaaddon.models.segments import load_segment_embeddings

        cut = None if settings.context_size else text_length.in_metadata(model.getMetadata())
        inputs = Pooled(model, size, load_segment_embeddings(path) if ranks else None, cut)
        return Loaded(model, "reranker" if ranks else "embedding", size, inputs, Pooling(context))

    load = functools.partial(_projector, model, path, context.getBatchThreads(), settings)
    pictures = Pictures(load, settings.image_tokens, context.pass_size)
    if settings.projector is not None:
        pictures.projector()
    generative = Generative(model, size, load_template(model, settings.chat_template), pictures)
    owner.close_with(generative.close)
    if store := _store(context, options, settings):
        owner.close_with(store.close)
    speculator = _speculator(context, size, settings, owner)
    runner = Decoding(context, planned.layout, settings.sequences, speculator, store)
    owner.close_with(runner.read_ahead.close)
    return Loaded(model, "generative", size, generative, runner)


def _projector(model: AddonModel, path: Path, threads: int, settings: Settings) -> Projector | str:
    """Or why there is none."""
    given = settings.projector
    if (file := find_projector(settings.model, path) if given is None else named_projector(given)) is None:
        return "this model reads only text: it comes with no projector, and none was named"
    projector = Projector(model)
    try:
        projector.load(str(file), threads, settings.image_tokens)
    except BaseException:
        lifetime.dispose([projector])
        raise
    return projector


def _store(context: Context, options: ContextOptions, settings: Settings) -> Store | None:
    if settings.cache_dir is None:
        return None
    (folder := Path(settings.cache_dir)).mkdir(0o700, parents=True, exist_ok=True)
    if (weights := digests.of(digests.stamp_of(context.model), folder)) is None:
        logger.warning("the model's file changed while it was loaded, so cache_dir is not used")
        return None
    short = short_rope(context.model.getMetadata())
    layout = {
        "cache": str(options.get("kvCacheType") or "f16").lower(),
        "flash": options.get("flashAttention") is not False,
        "streams": 1 if options["unifiedCache"] else settings.sequences,
        "long rope": bool(short) and context.getSequenceContextSize() > short,
    }
    return Store(folder, settings.cache_size, f"{weights} {context.state_format()} {layout}")


def _model(path: Path, options: ModelOptions, owner: Owner) -> AddonModel:
    model = owner.keep(AddonModel(path, options))
    worker_of(model).call(lambda: models.load(model), [model])
    models.warn_of_an_unused_gpu(model)
    return model


def _context(model: AddonModel, options: ContextOptions) -> Context:
    context = Context(model, options)
    worker_of(context, persistent=True).call(context.create, [context])
    return context


def _speculator(context: Context, size: int, settings: Settings, owner: Owner) -> Speculator | None:
    model, given = context.model, settings.model_options
    if settings.draft is None and not (
        models.memory_kind(model).rolls_back if settings.speculate is None else settings.speculate
    ):
        return None
    _require_rollback(model, "model")
    has_our_products = model.getKernels() != "llama.cpp" and not given.get("useMmap")
    batches_well = has_our_products or model.getOffloadedLayers() > 0
    is_exact = (
        model.getKernels() != "llama.cpp"
        and model.getFileTypeName().startswith(("Q", "IQ2", "IQ3", "IQ4", "MXFP4"))  # which those cover
        and settings.context_options.get("flashAttention") is not False
        and not (model.getOffloadedLayers() or models.memory_kind(model).window)
    )
    if settings.draft is None:
        return Speculator(None, batches_well, is_exact)
    path = resolve_model(settings.draft)
    context_options = settings.context_options | {
        "contextSize": max(size, 128),
        "batchSize": 128,
        "maxOutputs": 1,
        "swaFullCache": True,
    }
    options: ModelOptions = {"gpuLayers": 0}
    if model.getOffloadedLayers() and not given.get("rpc"):  # it gets what is left
        options = plan_offload(path, {"devices": given.get("devices")}, context_options)
    draft = _model(path, options | {"kernels": given.get("kernels"), "useMmap": given.get("useMmap")}, owner)
    _require_rollback(draft, "draft model")
    draft_context = _context(draft, context_options)
    context.ensureDraftContextIsCompatibleForSpeculative(draft_context)
    return Speculator(DraftModel(draft_context, model), batches_well, is_exact)


def _require_rollback(model: models.Model, role: str) -> None:
    if not models.memory_kind(model).rolls_back:
        raise ValueError(
            f"speculation needs a plain transformer, but the {role} is recurrent or has an encoder"
        )

"""Loads an Engine's model, and sets up a context that suits its kind."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from llamaaddon._chat import Helpers, load_template
from llamaaddon._core import lifetime
from llamaaddon._core import model as models
from llamaaddon._core.context import Context
from llamaaddon._core.lifetime import Owner
from llamaaddon._core.projector import Projector
from llamaaddon._core.worker import worker_of
from llamaaddon._host import digests
from llamaaddon._host.logger import logger
from llamaaddon.binding.model import AddonModel
from llamaaddon.devices.placement import place
from llamaaddon.engine._cache.files import Store
from llamaaddon.engine._drafts.head import Head
from llamaaddon.engine._drafts.model import BATCH_SIZE, DraftModel
from llamaaddon.engine._drafts.predictor import Predictor
from llamaaddon.engine._drafts.speculator import FULL_STEP, Speculation
from llamaaddon.engine._input.generative import Generative
from llamaaddon.engine._input.pictures import Pictures
from llamaaddon.engine._input.pooled import Pooled
from llamaaddon.engine._loop.decoding import Decoding
from llamaaddon.engine._loop.pooling import Pooling
from llamaaddon.engine._loop.runner import Runner
from llamaaddon.engine._planning import Plan, Settings, head_options, plan, short_rope
from llamaaddon.errors import DisposedError, ModelLoadError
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
    options = planned.placement.context
    helpers = Helpers(None, starts_at_once=not options.get("embeddings"))  # while the weights are read
    owner.close_with(helpers.close)
    model = _model(path, planned.model, owner)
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
    generative = Generative(model, size, load_template(model, settings.chat_template, helpers), pictures)
    owner.close_with(generative.close)
    if store := _store(context, options, settings):
        owner.close_with(store.close)
    speculation = _speculation(context, planned, settings, owner)
    runner = Decoding(context, planned.layout, planned.limits, speculation, store)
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


def _speculation(context: Context, planned: Plan, settings: Settings, owner: Owner) -> Speculation | None:
    model = context.model
    if settings.draft is None and not (
        models.memory_kind(model).rolls_back if settings.speculate is None else settings.speculate
    ):
        return None
    _require_rollback(model, "model")
    predictor: Predictor | None = None
    if planned.drafts.head:
        predictor = _head(context, planned.drafts.head, planned, settings, owner)
    elif planned.drafts.model:
        predictor = _draft_model(context, planned.drafts.model, planned, settings, owner)
    has_our_kernels, is_offloaded = model.getKernels() != "llama.cpp", model.getOffloadedLayers() > 0
    is_exact = (
        has_our_kernels
        and model.getFileTypeName().startswith(("Q", "IQ2", "IQ3", "IQ4", "MXFP4"))  # which those cover
        and settings.context_options.get("flashAttention") is not False
        and not (is_offloaded or models.memory_kind(model).window)
    )
    return Speculation(predictor, has_our_kernels or is_offloaded, is_exact)


def _head(context: Context, path: Path, planned: Plan, settings: Settings, owner: Owner) -> Head | None:
    model = context.model
    try:
        weights = (
            model if planned.model.get("_withHead") else _model(path, head_options(planned.model), owner)
        )
        models.require_same_tokens(model, weights)
        return worker_of(context).call(lambda: Head(context, weights), [context])
    except (ModelLoadError, ValueError) as error:
        planned.drafts.refuse_head(settings.model, error)
        return None


def _draft_model(context: Context, path: Path, planned: Plan, settings: Settings, owner: Owner) -> DraftModel:
    model, given, sequences = context.model, settings.model_options, min(settings.sequences, FULL_STEP)
    cells = min(planned.layout.cells, max(planned.estimate["context_size"], 4096 * sequences))
    context_options = settings.context_options | {
        "contextSize": max(cells, BATCH_SIZE),
        "batchSize": BATCH_SIZE,
        "sequences": sequences,
        "maxOutputs": sequences,
        "unifiedCache": True,
        "swaFullCache": True,
    }
    options: ModelOptions = {"gpuLayers": 0}
    if model.getOffloadedLayers() and not given.get("rpc"):  # it gets what is left
        options = {"devices": given.get("devices")}
        options = place(path, options, context_options).of(options)
    draft = _model(path, options | {"kernels": given.get("kernels"), "useMmap": given.get("useMmap")}, owner)
    _require_rollback(draft, "draft model")
    models.require_same_tokens(model, draft)
    return DraftModel(_context(draft, context_options), sequences, model)


def _require_rollback(model: models.Model, role: str) -> None:
    if not models.memory_kind(model).rolls_back:
        raise ValueError(
            f"speculation cannot take a draft back: the {role} has an encoder, or a cache that cannot be cut"
        )

"""Choosing the converter for a source, and running it.

A converter for Hugging Face folders is a module that fits `_Converter`, listed in `_CONVERTERS`. Most are
a few lines over `decoder` or `encoder`. What they do not cover goes to llama.cpp's own, in `bundled`.
"""

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Protocol

from gguf import GGUFWriter

from llamaaddon.models import files
from llamaaddon.models.cache import model_name
from llamaaddon.models.conversion.architectures import (
    bert,
    distilbert,
    gemma3,
    gpt2,
    idefics3,
    llama,
    mistral,
    qwen2,
    qwen3,
    roberta,
    rwkv,
    smollm3,
    t5,
)
from llamaaddon.models.conversion.bundled import adapters, jobs
from llamaaddon.models.conversion.bundled import models as bundled
from llamaaddon.models.conversion.companions import WITH_OUR_PROJECTOR
from llamaaddon.models.conversion.folder import Folder
from llamaaddon.models.conversion.numbers import check_numbers
from llamaaddon.models.conversion.pth import open_checkpoint
from llamaaddon.models.conversion.refusal import Uncovered, Unsupported, explaining, require
from llamaaddon.models.conversion.tensors import Tensor, Weights
from llamaaddon.models.conversion.writer import write
from llamaaddon.models.file_types import FLOAT_TYPES
from llamaaddon.models.gguf_reader import raw_metadata


class _Converter(Protocol):
    def default_type(self, folder: Folder) -> str:
        """The file type that suits this model."""

    def metadata(self, folder: Folder) -> GGUFWriter:
        """Check the settings and return a writer that holds them. Must not need the weights."""

    def tensors(self, folder: Folder, weights: Weights) -> Iterator[tuple[str, Tensor]]:
        """Take tensors from `weights`, and yield them under llama.cpp's names."""


_CONVERTERS: dict[str, _Converter] = {
    architecture: converter
    for converter, architectures in (
        (bert, "BertModel BertForMaskedLM BertForSequenceClassification"),
        (distilbert, "DistilBertModel DistilBertForMaskedLM"),
        (gemma3, "Gemma3ForCausalLM Gemma3ForConditionalGeneration"),
        (gpt2, "GPT2LMHeadModel"),
        (idefics3, WITH_OUR_PROJECTOR),
        (llama, "LlamaForCausalLM"),
        (mistral, "MistralForCausalLM MistralModel"),
        (qwen2, "Qwen2ForCausalLM Qwen2Model"),
        (qwen3, "Qwen3ForCausalLM Qwen3Model"),
        (roberta, "RobertaModel RobertaForMaskedLM RobertaForSequenceClassification"),
        (roberta, "XLMRobertaModel XLMRobertaForMaskedLM XLMRobertaForSequenceClassification"),
        (smollm3, "SmolLM3ForCausalLM"),
        (t5, "T5ForConditionalGeneration"),
    )
    for architecture in architectures.split()
}


def default_type(source: Path) -> str:
    """The file type that suits the model in a folder."""
    with explaining(source):
        if files.is_adapter(source):
            return "f16"
        folder = Folder(source)
        _check(folder)
        own = _CONVERTERS.get(folder.architecture)
        return own.default_type(folder) if own else bundled.default_type(folder)


def check_settings(source: Path, fetch_more: Callable[[], None] = lambda: None) -> None:
    """Raise `ModelLoadError` if a folder's settings, without its weights, already rule out conversion.

    `fetch_more` is called if the files that only llama.cpp's converters read are needed.
    """
    with explaining(source):
        folder = Folder(source)
        if files.is_adapter(source):
            adapters.settings(folder)
        elif _own_metadata(folder) is None:
            fetch_more()
            bundled.check_tokenizer(folder)


def has_todays_settings(source: Path, conversion: Path) -> bool:
    """Whether a folder's conversion has all the metadata that we would write. Needs no weights."""
    with explaining(source), tempfile.TemporaryDirectory() as scratch:
        if files.is_adapter(source) or not (source / "tokenizer.json").exists():
            return True
        folder = Folder(source)
        try:
            writer = _converter(folder).metadata(folder)
        except Uncovered:
            return True
        write(writer, {}, fresh := Path(scratch, "m.gguf"), "f16", "fresh")
        expected = raw_metadata(fresh)
    del expected["general.name"], expected["general.file_type"]
    return expected.items() <= raw_metadata(conversion).items()


def write_gguf(source: Path, target: Path, file_type: str) -> str:
    """Convert a folder or a `.pth` file, or raise `ModelLoadError`.

    Returns the type that was written: `file_type`, or "f16" if that is left to the quantizer.
    """
    written = file_type if file_type in FLOAT_TYPES else "f16"
    with explaining(source), contextlib.ExitStack() as stack:
        folder = Folder(source)
        if not source.is_dir():
            weights = stack.enter_context(open_checkpoint(source))
            writer, tensors = rwkv.convert(weights)
        elif own := _own_metadata(folder):
            writer, weights = own, stack.enter_context(folder.weights())
            tensors = dict(_CONVERTERS[folder.architecture].tensors(folder, weights))
        else:
            # Unlike the quantizer, it keeps weights that have four bits already, such as gpt-oss's.
            written = "q8_0" if file_type == "q8_0" else written
            if written != file_type and "fp4" in str(folder.config.get("quantization_config")).lower():
                raise ValueError(f"it has four-bit weights already, so take q8_0 instead of {file_type}")
            bundled.write(folder, target, written)
            return written
        weights.refuse_remaining()
        write(writer, tensors, target, written, model_name(source))
    return written


def write_adapter(source: Path, base: Path, target: Path, file_type: str) -> None:
    """`base` is a folder with the config.json of the model that it adapts."""
    with explaining(source):
        require("an adapter of the type", file_type, *FLOAT_TYPES, "q8_0")
        adapters.write(Folder(source), Folder(base), target, file_type)


def base_of(source: Path) -> str:
    """The model that an adapter names, once its settings have been checked."""
    with explaining(source):
        return str(adapters.settings(Folder(source)).get("base_model_name_or_path") or "")


def write_side_file(source: Path, target: Path, file_type: str, kind: files.SideFile) -> None:
    """As one of the float types or "q8_0"."""
    with explaining(source):
        folder = Folder(source)
        if _CONVERTERS.get(folder.architecture) is not idefics3:
            jobs.require_extra("its projector" if kind == "mmproj" else "its draft head")
            return bundled.write(folder, target, file_type, kind)
        with folder.weights() as weights:
            writer = idefics3.projector_metadata(folder)
            tensors = dict(idefics3.projector_tensors(folder, weights))
            return write(writer, tensors, target, file_type, f"{model_name(source)} projector")


def _own_metadata(folder: Folder) -> GGUFWriter | None:
    """None if llama.cpp's converters have to take the folder, and can be run."""
    try:
        return _converter(folder).metadata(folder)
    except Uncovered as reason:
        bundled.require_converter(folder, reason)
        return None


def _converter(folder: Folder) -> _Converter:
    _check(folder)
    if folder.architecture not in _CONVERTERS:
        raise Uncovered(f"the architecture {folder.architecture!r}")
    if (folder.path / "embedding_config.json").exists():
        raise Unsupported("embedding_config.json")
    for name, settings in ("config.json", folder.config), ("tokenizer_config.json", folder.tokenizer_config):
        if set(settings.get("auto_map") or ()) - {"AutoConfig"}:
            # llama.cpp knows Jina's changes to XLM-RoBERTa, and would ignore any others.
            refusal = Uncovered if folder.architecture.startswith("XLMRoberta") else Unsupported
            raise refusal(f"code of its own (auto_map in {name})")
    if "quantization_config" in folder.config:
        raise Uncovered(f"the quantization {folder.config['quantization_config'].get('quant_method')!r}")
    return _CONVERTERS[folder.architecture]


def _check(folder: Folder) -> None:
    """For what neither converter would notice."""
    require("transformers_weights", folder.config.get("transformers_weights"), None)
    if (folder.path / "adapter_config.json").exists():
        raise ValueError(
            "transformers would apply its adapter_config.json: move that adapter out of the folder"
        )
    if folder.architecture in _CONVERTERS:
        check_numbers(folder)

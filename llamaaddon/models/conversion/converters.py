"""Choosing the converter for a source, and running it.

A converter for Hugging Face folders is a module that fits `_Converter`, listed in `_CONVERTERS`. Most are
a few lines over `decoder` or `encoder`.
"""

import contextlib
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

from gguf import GGUFWriter

from llamaaddon.errors import ModelLoadError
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
from llamaaddon.models.conversion.folder import Folder
from llamaaddon.models.conversion.numbers import check_numbers
from llamaaddon.models.conversion.pth import open_checkpoint
from llamaaddon.models.conversion.refusal import Unsupported, require
from llamaaddon.models.conversion.tensors import Tensor, Weights
from llamaaddon.models.conversion.writer import write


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
        (idefics3, "Idefics3ForConditionalGeneration SmolVLMForConditionalGeneration"),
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
    with _explaining(source):
        folder = Folder(source)
        return _converter(folder).default_type(folder)


def check_settings(source: Path) -> None:
    """Raise `ModelLoadError` if a folder's settings, without its weights, already rule out conversion."""
    with _explaining(source):
        folder = Folder(source)
        _converter(folder).metadata(folder)


def write_gguf(source: Path, target: Path, file_type: str) -> None:
    """Convert a folder or a `.pth` file to one of the float types, or raise `ModelLoadError`."""
    with _explaining(source), contextlib.ExitStack() as stack:
        if source.is_dir():
            folder = Folder(source)
            converter = _converter(folder)
            writer, weights = converter.metadata(folder), folder.weights()
            tensors = dict(converter.tensors(folder, weights))
        else:
            weights = stack.enter_context(open_checkpoint(source))
            writer, tensors = rwkv.convert(weights)
        weights.refuse_remaining()
        write(writer, tensors, target, file_type, model_name(source))


def has_projector(source: Path) -> bool:
    """Whether the model has an encoder for images that `write_projector` converts."""
    with _explaining(source):
        return source.is_dir() and _converter(Folder(source)) is idefics3


def write_projector(source: Path, target: Path, file_type: str) -> None:
    """As one of the float types or "q8_0"."""
    with _explaining(source):
        folder = Folder(source)
        writer, weights = idefics3.projector_metadata(folder), folder.weights()
        tensors = dict(idefics3.projector_tensors(folder, weights))
        weights.refuse_remaining()
        write(writer, tensors, target, file_type, f"{model_name(source)} projector")


def _converter(folder: Folder) -> _Converter:
    [architecture, *_] = folder.config.get("architectures") or [folder.config.get("model_type")]
    require("the architecture", architecture, *_CONVERTERS)
    if "quantization_config" in folder.config:
        raise Unsupported(f"the quantization {folder.config['quantization_config'].get('quant_method')!r}")
    check_numbers(folder)
    return _CONVERTERS[architecture]


@contextlib.contextmanager
def _explaining(source: Path) -> Iterator[None]:
    """Name the model in a refusal, and in whatever a malformed file makes a converter raise."""
    failure = f"cannot convert {model_name(source)}"
    try:
        yield
    except Unsupported as error:
        advice = "; use a published GGUF, or llama.cpp's convert_hf_to_gguf.py" if source.is_dir() else ""
        raise ModelLoadError(f"{failure}: {error} is not supported{advice}") from None
    except KeyError as error:
        raise ModelLoadError(f"{failure}: its settings lack {error}") from error
    except ValueError as error:
        raise ModelLoadError(f"{failure}: {error}") from error
    except (TypeError, AttributeError, IndexError, ArithmeticError, RecursionError, struct.error) as error:
        raise ModelLoadError(f"{failure}: it is malformed ({error})") from error

"""A model, its projector and its draft head, through `convert_hf_to_gguf.py`."""

import re
from pathlib import Path

from gguf import GGUFWriter

from llamaaddon.models import files
from llamaaddon.models.cache import model_name
from llamaaddon.models.conversion import embedder, encoder
from llamaaddon.models.conversion.bundled import jobs, scripts
from llamaaddon.models.conversion.companions import has_draft_head
from llamaaddon.models.conversion.folder import Folder
from llamaaddon.models.conversion.generation import add_sampling_defaults
from llamaaddon.models.conversion.refusal import Uncovered, Unsupported
from llamaaddon.models.conversion.vocabulary.unigram import add_trailing_space

_WITH_DENSE_MODULES = {"Gemma3TextModel"}
# Their heads come out wrong.
_INEXACT = {"BertForSequenceClassification", "DistilBertForSequenceClassification"}


def default_type(folder: Folder) -> str:
    is_encoder = re.search(r"(?i)bert|t5|SequenceClassification", folder.architecture)
    return "f16" if is_encoder or folder.json("modules.json", []) else "q8_0"


def require_converter(folder: Folder, reason: Uncovered) -> None:
    """`reason` is why our own converters do not take it."""
    names = {folder.architecture, *(folder.config.get("text_config", {}).get("architectures") or ())}
    if not names & jobs.architectures()[0] or names & _INEXACT:
        raise Unsupported(*reason.args)
    _our_metadata(folder)
    jobs.require_extra(str(reason))


def check_tokenizer(folder: Folder) -> None:
    with jobs.view(folder.path, weights=False) as view:
        jobs.run(folder.path, "Checking", scripts.check_tokenizer, view)


def write(folder: Folder, target: Path, file_type: str, side: files.SideFile | None = None) -> None:
    """As one of the float types or "q8_0"."""
    options = ["--outtype", file_type, f"--model-name={model_name(folder.path)}"]
    options += [f"--{side}"] if side else ["--sentence-transformers-dense-modules"]
    metadata = {} if side else _our_metadata(folder)
    with jobs.view(folder.path) as view:
        arguments = "convert_hf_to_gguf.py", options, target.absolute(), metadata, has_draft_head(folder)
        jobs.run(folder.path, "Converting", scripts.convert, view, *arguments)


def _our_metadata(folder: Folder) -> scripts.Metadata:
    """What our own converters store besides llama.cpp's keys. It refuses the same settings."""
    writer, dense = GGUFWriter(None, "{arch}"), ["Dense"] * (folder.architecture in _WITH_DENSE_MODULES)
    if embedder.pooling_settings(folder, *dense) is not None:
        embedder.add_embedder_settings(writer, folder, *dense)
    elif labels := encoder.labels(folder.config | {"architectures": [folder.architecture]}):
        writer.add_classifier_output_labels(labels)
        embedder.add_text_length(writer, folder)
    else:
        add_sampling_defaults(writer, folder)
    if (tokenizer := folder.json("tokenizer.json", {})).get("model", {}).get("type") == "Unigram":
        add_trailing_space(writer, tokenizer)
    return {
        key: (each.value, each.type.value)
        for key, each in writer.kv_data[0].items()
        if "general.arch" not in key
    }

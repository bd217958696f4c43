"""What runs in the child process. Only here are PyTorch, transformers and llama.cpp's `gguf` imported."""

import functools
import json
import logging.handlers
import os
import runpy
import sys
import tarfile
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

from llamaaddon.errors import ModelLoadError
from llamaaddon.models.child import report

STEPS = 1000  # of progress, in a whole job

Metadata = dict[str, tuple[Any, int]]  # values and their GGUF types; a key may have "{arch}" in it


def guarded(failure: str, archive: Path, scratch: Path, job: Callable[[], None]) -> None:
    """Run `job` in `scratch` beside the converters, with no network and no repository's code."""
    os.environ.pop("NO_LOCAL_GGUF", None)
    os.environ.update(HF_HUB_OFFLINE="1", TORCH_FORCE_WEIGHTS_ONLY_LOAD="1")
    os.chdir(scratch)
    with tarfile.open(archive) as bundle:
        bundle.extraction_filter = getattr(tarfile, "data_filter", None)
        bundle.extractall()
    sys.path[:0] = [str(scratch), str(scratch / "gguf-py")]
    errors = logging.handlers.BufferingHandler(100)
    logging.basicConfig(level=logging.ERROR, handlers=[errors])
    try:
        _distrust()
        job()
    except (Exception, SystemExit) as error:
        is_about_a_file = isinstance(error, FileNotFoundError) or not getattr(error, "errno", None)
        if isinstance(error, MemoryError) or not is_about_a_file:
            raise
        logged = [record.getMessage() for record in errors.buffer]
        reason = logged[0] if logged and isinstance(error, SystemExit) else _reason(error)
        raise ModelLoadError(f"{failure}: {reason.replace(f'{scratch}/view/', ''):.500}") from None


def _distrust() -> None:
    """The converters pass `trust_remote_code=True` in many places."""
    transformers = import_module("transformers")
    for loader in transformers.AutoConfig, transformers.AutoTokenizer:
        load = loader.from_pretrained
        loader.from_pretrained = functools.partial(_without_trust, load)

    def refuse(*arguments: object, **options: object) -> None:
        raise ValueError("trust_remote_code")

    # Every other way to a repository's code ends in these.
    modules: Any = import_module("transformers.dynamic_module_utils")
    modules.get_cached_module_file = modules.get_class_in_module = refuse


def _without_trust(load: Callable[..., Any], *arguments: object, **options: object) -> Any:
    return load(*arguments, **options | {"trust_remote_code": False})


def _reason(error: BaseException) -> str:
    text = " ".join(str(error).split())
    if "trust_remote_code" in text:
        return "it needs the repository's own code, which is never run; use a published GGUF file"
    if "ggml-vocab-" in text:  # llama.cpp would lend it another model's
        return "it has no tokenizer; put tokenizer.json or tokenizer.model in its folder"
    return f"llama.cpp's converter failed with {type(error).__name__}{': ' * bool(text)}{text}"


def convert(
    folder: Path, script: str, options: list[str], target: Path, metadata: Metadata, has_head: bool
) -> None:
    """Write `target` with one of llama.cpp's scripts. Our `metadata` has the last word."""
    gguf: Any = import_module("gguf")
    tqdm: Any = import_module("tqdm")
    _prepare(has_head)
    write_header = gguf.GGUFWriter.write_header_to_file

    def write_header_with_ours(writer: Any, path: object = None) -> None:
        for key, (value, kind) in metadata.items():
            writer.kv_data[0][key.replace("{arch}", writer.arch)] = gguf.GGUFValue(
                value, gguf.GGUFValueType(kind)
            )
        write_header(writer, target)
        tqdm.tqdm = _Bar

    gguf.GGUFWriter.write_header_to_file = write_header_with_ours
    try:
        _run(script, folder, *options)
    except OSError:
        if target.exists():  # NumPy does not say why a write fails, so try one of our own
            with target.open("ab") as file:
                file.write(bytes(4096))
        raise


def check_tokenizer(folder: Path) -> None:
    """Raise if it is unknown to llama.cpp or needs code. Other failures may be for want of the weights."""
    _prepare(has_head=False)
    try:
        _run("convert_hf_to_gguf.py", folder, "--vocab-only")
    except Exception as error:
        if "pre-tokenizer" in str(error) or "trust_remote_code" in str(error):
            raise


def save_tokenizer(folder: Path) -> None:
    tokenizer = import_module("transformers").AutoTokenizer.from_pretrained(folder)
    tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))


def _prepare(has_head: bool) -> None:
    base = import_module("conversion").ModelBase
    base.no_mtp = not has_head  # a fine-tuned model often still announces the head that it was saved without
    load = base.load_hparams

    def load_with_old_names(folder: Path, *arguments: object, **options: object) -> Any:
        """The converters were written for transformers 4, and version 5 renames some of the keys."""
        return _over(load(folder, *arguments, **options), json.loads((folder / "config.json").read_bytes()))

    base.load_hparams = staticmethod(load_with_old_names)


def _over(settings: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    parts = (
        key
        for key in given
        if key.endswith("_config") and type(given[key]) is type(settings.get(key)) is dict
    )
    return given | settings | {key: _over(settings[key], given[key]) for key in parts}


def _run(script: str, folder: Path, *options: str) -> None:
    sys.argv = [script, str(folder), "--outfile", "result.gguf", *options]
    runpy.run_path(str(Path(script).absolute()), run_name="__main__")


class _Bar:
    """Stands in for tqdm's while the tensors are written."""

    def __init__(self, total: int, **style: object) -> None:
        self._total, self._done = max(total, 1), 0

    def update(self, size: int) -> None:
        before, self._done = self._done, self._done + size
        report(int(self._done * STEPS // self._total - before * STEPS // self._total))

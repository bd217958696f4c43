"""Starts a job in a child process, on a copy of the folder that has its data files and none of its code."""

import contextlib
import functools
import importlib.util
import json
import re
import shutil
import tarfile
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from llamaaddon._host import extras
from llamaaddon.models import files
from llamaaddon.models.cache import model_name
from llamaaddon.models.child import run_apart
from llamaaddon.models.conversion.bundled import scripts
from llamaaddon.models.progress import progress

_EXTRA = ("torch", "transformers", "sentencepiece")


def archive() -> Path:
    """See vendor/llama.cpp/converters.cmake."""
    extension = importlib.util.find_spec("llamaaddon._addon")
    assert extension and extension.origin
    path = Path(extension.origin).with_name("lib") / "converters.tar.gz"
    if not path.is_file():
        raise ValueError("it needs llama.cpp's converters, which a build with LLAMAADDON_LLAMA_PREFIX lacks")
    return path


@functools.cache
def architectures() -> tuple[set[str], set[str]]:
    """Those that have a converter, and those that have one for a projector. It needs no PyTorch."""
    with tarfile.open(archive()) as bundle:
        source = bundle.extractfile("conversion/__init__.py")
        assert source
        models, _, projectors = source.read().decode().partition("\nMMPROJ_MODEL_MAP")
    entry = re.compile(r'^    "(\w+)": +"\w+",', re.MULTILINE)
    return set(entry.findall(models)), set(entry.findall(projectors))


def require_extra(feature: str) -> None:
    if not all(map(importlib.util.find_spec, _EXTRA)):
        raise ValueError(extras.needs(feature, "convert"))


@contextlib.contextmanager
def view(source: Path, replaced: Mapping[str, Any] | None = None, weights: bool = True) -> Iterator[Path]:
    """A folder of links to the source's data, and of the `replaced` JSON files. Its parent is for scratch."""
    names, replaced = files.listing(source), replaced or {}
    with tempfile.TemporaryDirectory(prefix="llamaaddon-") as scratch:
        (folder := Path(scratch, "view", model_name(source) or "model")).mkdir(parents=True)
        linked = {*files.data_files(names), *(files.weight_files(names) if weights else ())}
        for name in linked - replaced.keys():
            (folder / name).parent.mkdir(exist_ok=True)
            _link((source / name).resolve(), folder / name)
        for name, content in replaced.items():
            (folder / name).write_text(json.dumps(content), encoding="utf-8")
        yield folder


def _link(file: Path, place: Path) -> None:
    """On Windows, a symbolic link takes a privilege, and a hard link cannot reach another drive."""
    for link in place.symlink_to, place.hardlink_to:
        with contextlib.suppress(OSError):
            return link(file)
    shutil.copyfile(file, place)


def run(source: Path, activity: str, job: Callable[..., None], folder: Path, *arguments: object) -> None:
    """Call one of the functions of `scripts` with `folder`, which is a view of `source`, and `arguments`."""
    name, work = model_name(source), functools.partial(job, folder, *arguments)
    failure = f"cannot convert {name}"
    guarded = functools.partial(scripts.guarded, failure, archive(), folder.parents[1], work)
    with progress(f"{activity} {name}", scripts.STEPS) as advance:
        run_apart(failure, guarded, advance, avoided=source)


def tokenizer_json(source: Path) -> Any:
    """What transformers makes of a folder's vocabulary files."""
    require_extra("a tokenizer without tokenizer.json")
    with view(source, weights=False) as folder:
        target = folder.parents[1] / "tokenizer.json"  # in the view, it could be a link to the user's file
        run(source, "Reading the tokenizer of", scripts.save_tokenizer, folder, target)
        return json.loads(target.read_bytes())

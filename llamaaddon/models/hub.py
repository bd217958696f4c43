"""`hf:` names, and downloading what they name from the Hugging Face Hub."""

import contextlib
import inspect
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from llamaaddon._host import model_file
from llamaaddon.errors import ModelLoadError
from llamaaddon.models import cache, files
from llamaaddon.models.downloads import interruptibly, watched_bar
from llamaaddon.models.file_types import file_type_name

T = TypeVar("T")

_NAME = re.compile(r"hf:(\w[\w.-]*/\w[\w.-]*)(?::([\w-]+)|/(.+\.(?i:gguf|pth)))?")
_LISTING_TIMEOUT_SECONDS = 30
_SIDE_FILES: dict[files.SideFile, str] = {"mmproj": "projector", "mtp": "mtp"}  # their records' first words


class Reference(NamedTuple):
    """A parsed `hf:` name. At most one of `quantization` and `file` is set."""

    repository: str
    quantization: str | None
    file: str | None

    def __str__(self) -> str:
        suffix = f":{self.quantization}" if self.quantization else f"/{self.file}" if self.file else ""
        return f"hf:{self.repository}{suffix}"


class _Revision(NamedTuple):
    """One state of a repository: its file names, and a way to get each file onto this machine."""

    names: list[str]
    download: Callable[[str], Path]
    is_complete: bool = True


def parse(name: str | os.PathLike[str]) -> Reference | None:
    """Parse an `hf:` name. Returns None for any other name, and raises `ValueError` for a malformed one."""
    text = os.fspath(name)
    if not text.startswith("hf:"):
        return None
    match = _NAME.fullmatch(text)
    if match is None:
        raise ValueError(f"{text!r} is not hf:org/repo, hf:org/repo:QUANT or hf:org/repo/file.gguf")
    return Reference(match[1], match[2].upper() if match[2] else None, match[3])


def fetch(reference: Reference, prefer_weights: bool = False, update: bool = False) -> Path:
    """Download a model once. Returns a GGUF file (the first part), a `.pth` file or a folder of weights.

    A repository that has both GGUF files and safetensors gives the former, unless `prefer_weights`.
    With `update` it is the hub's newest revision, or an error.
    """
    key = f"{'weights' if prefer_weights else 'files'} {reference}"
    if not update and (known := cache.recall(key)):
        return known
    if update:
        return _fetch_from(_revision(reference.repository), reference, prefer_weights, key)
    return _online_or_cached(
        reference, lambda revision: _fetch_from(revision, reference, prefer_weights, key)
    )


def _fetch_from(revision: _Revision, reference: Reference, prefer_weights: bool, key: str) -> Path:
    path, downloaded = _download_model(reference, revision, prefer_weights)
    if revision.is_complete:  # a choice among some of the files is not remembered
        cache.remember(key, path, downloaded)
        if not prefer_weights:
            _note_side_files(reference, revision, path)
    return path


def _online_or_cached(reference: Reference, find: Callable[[_Revision], T], commit: str | None = None) -> T:
    """Offline, `find` gets what is in the hub's cache, and raises `FileNotFoundError` if it needs more."""
    try:
        revision = _revision(reference.repository, commit)
    except ModelLoadError as unreachable:
        try:
            return find(_cached_revision(reference.repository))
        except FileNotFoundError:
            raise unreachable from unreachable.__cause__
    return find(revision)


def restore_settings(reference: Reference) -> Path | None:
    """The folder that a name was converted from, with the settings that it lacks if the hub has them."""
    record = cache.records().get(f"files {reference}")
    if record is None or reference.file:
        return None
    with contextlib.suppress(ModelLoadError, FileNotFoundError):
        revision = _revision(reference.repository, record.path.name)
        for name in files.settings_files(revision.names):
            revision.download(name)
    settings = files.settings_files([file.name for file in record.files])
    return record.path if all(file.exists() for file in record.files if file.name in settings) else None


def _note_side_files(reference: Reference, revision: _Revision, model: Path) -> None:
    """Remember where the model's side files will lie once they have been fetched."""
    own = _name_of(model, revision)
    for kind, word in _SIDE_FILES.items():
        cache.forget(key := f"{word} {reference}")
        if files.is_gguf(model) and (name := _side_file(reference, revision, model, kind)):
            path = model.parents[own.count("/")] / name
            cache.remember(key, path, [path])
        elif files.is_gguf(model) and kind == "mtp":  # every Engine asks for one
            cache.remember(key, model, [model])


def fetch_side_file(reference: Reference, model: Path, kind: files.SideFile) -> Path | None:
    """Download once the side file that the repository has for its file `model`, if it has one."""
    if known := cache.recall(f"{_SIDE_FILES[kind]} {reference}"):
        return None if known == model else known

    def find(revision: _Revision) -> Path | None:
        name = _side_file(reference, revision, model, kind)
        if revision.is_complete:
            _note_side_files(reference, revision, model)
        elif name is None:
            raise FileNotFoundError
        return revision.download(name) if name else None

    commit = next((folder.name for folder in model.parents if folder.parent.name == "snapshots"), None)
    return _online_or_cached(reference, find, commit)


def _side_file(reference: Reference, revision: _Revision, model: Path, kind: files.SideFile) -> str | None:
    tag = reference.quantization if kind == "mtp" else None
    return files.published_side_file(revision.names, _name_of(model, revision), kind, tag)


def fetch_config(repository: str) -> Path:
    """A folder with the repository's config.json."""

    def find(revision: _Revision) -> Path:
        if "config.json" not in revision.names:
            raise FileNotFoundError(f"hf:{repository} has no config.json")
        return revision.download("config.json").parent

    return _online_or_cached(Reference(repository, None, None), find)


def _name_of(download: Path, revision: _Revision) -> str:
    """A file's name in its repository, with the folders."""
    names = (name for name in revision.names if download.as_posix().endswith(f"/{name}"))
    return max(names, key=len, default=download.name)


def _download_model(
    reference: Reference, revision: _Revision, prefer_weights: bool
) -> tuple[Path, list[Path]]:
    """Returns the model's path, and all the files behind it."""
    where = f"hf:{reference.repository}"
    quantization, name = reference.quantization, reference.file
    models = files.gguf_models(revision.names)
    if name is None:
        published = files.with_quantization(models, quantization) if quantization else models
        if files.weight_files(revision.names) and (not published or (prefer_weights and not quantization)):
            if quantization:
                file_type_name(quantization)
            return _download_weights(where, revision)
        if not models:
            raise FileNotFoundError(
                f"{where} has neither model.safetensors nor a GGUF file{_offer(revision)}"
            )
        name = files.choose_gguf(models, quantization, where)

    if missing := [part for part in model_file.parts(name) if part not in revision.names]:
        raise FileNotFoundError(f"{where} lacks {', '.join(missing)}{_offer(revision)}")
    downloaded = [revision.download(part) for part in model_file.parts(name)]
    return files.locate(downloaded[0]), downloaded


def _download_weights(where: str, revision: _Revision) -> tuple[Path, list[Path]]:
    from llamaaddon.models.conversion.converters import check_settings

    weights = files.weight_files(revision.names)
    config = "adapter_config.json" if weights[0].startswith("adapter_") else "config.json"
    if config not in revision.names:
        raise FileNotFoundError(f"{where} has no {config}")
    names = [config] if config != "config.json" else files.settings_files(revision.names)
    downloaded = {name: revision.download(name) for name in names}
    folder = downloaded[config].parent

    def fetch_more() -> None:
        downloaded.update({name: revision.download(name) for name in files.data_files(revision.names)})

    # A refusal should come before gigabytes of weights, not after.
    check_settings(folder, fetch_more)
    return folder, [*downloaded.values(), *map(revision.download, weights)]


def _offer(revision: _Revision) -> str:
    names = files.gguf_models(revision.names) + [name for name in revision.names if name.endswith(".pth")]
    return f"; it has {', '.join(names)}" if names else ""


def _revision(repository: str, commit: str | None = None) -> _Revision:
    """By default the newest."""
    from huggingface_hub import HfApi

    api = HfApi()
    takes_a_bar = "tqdm_class" in inspect.signature(api.hf_hub_download).parameters  # the oldest do not

    def describe(check: Callable[[], None]) -> Any:
        try:
            return api.model_info(repository, revision=commit, timeout=_LISTING_TIMEOUT_SECONDS)
        except Exception as error:
            raise _explain(error, f"hf:{repository}") from error

    def transfer(name: str, check: Callable[[], None]) -> Path:
        options: dict[str, Any] = {"tqdm_class": watched_bar(check)} if takes_a_bar else {}
        try:
            return Path(api.hf_hub_download(repository, name, revision=info.sha, **options))
        except Exception as error:
            raise _explain(error, f"hf:{repository}/{name}") from error

    def download(name: str) -> Path:
        return interruptibly(lambda check: transfer(name, check))

    info = interruptibly(describe)
    return _Revision([sibling.rfilename for sibling in info.siblings or []], download)


def _cached_revision(repository: str) -> _Revision:
    """The newest revision in huggingface_hub's cache, with only the files that are there."""
    revisions = [revision for each in _cached_repositories(repository) for revision in each.revisions]
    if not revisions:
        raise FileNotFoundError(repository)
    folder = max(revisions, key=lambda revision: revision.last_modified).snapshot_path
    return _Revision(files.listing(folder), folder.joinpath, is_complete=False)


def shared_size(repository: str) -> int:
    """The bytes that a repository takes in huggingface_hub's cache, which other programs use too."""
    return sum(each.size_on_disk for each in _cached_repositories(repository))


def _cached_repositories(repository: str) -> list[Any]:
    from huggingface_hub import constants, scan_cache_dir
    from huggingface_hub.errors import CacheNotFound

    try:
        cached = scan_cache_dir(constants.HF_HUB_CACHE).repos
    except CacheNotFound:
        return []
    return [each for each in cached if (each.repo_type, each.repo_id) == ("model", repository)]


def _explain(error: Exception, name: str) -> Exception:
    """Translate any failure of huggingface_hub, whose HTTP library and error types vary by version."""
    from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError

    if isinstance(error, HFValidationError):
        return ValueError(f"{name} is not a valid name: {error}")
    if isinstance(error, GatedRepoError):
        return ModelLoadError(f"{name} is gated: accept its terms on huggingface.co and set HF_TOKEN")
    if isinstance(error, RepositoryNotFoundError):
        return FileNotFoundError(f"{name} does not exist, or is private and HF_TOKEN does not give access")
    return ModelLoadError(f"cannot download {name}: {' '.join(str(error).split()) or type(error).__name__}")

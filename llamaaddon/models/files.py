"""Which files make up a model, in a folder or in a repository's listing."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from llamaaddon._host.model_file import parts, read_head

_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors|model\.safetensors\.index\.json")
_SETTINGS = re.compile(
    r"(config|generation_config|tokenizer|tokenizer_config|special_tokens_map|chat_template|modules"
    r"|preprocessor_config|sentence_bert_config|config_sentence_transformers|\d+_Pooling/config)\.json"
    r"|(chat_template|additional_chat_templates/[^/]+)\.jinja"
)
_SIDE_FILE = re.compile(r"(mtp|eagle3|dflash|dspark)-|imatrix")  # drafts, and importance matrices
_QUANTIZED = re.compile(r"(?i)[-_.]i?q\d")
_PREFERRED_QUANTIZATIONS = ("Q4_K_M", "Q8_0")
_NOT_THE_NAME = re.compile(r"mmproj|model|projector|(ud-)?(i?q\d\w*|b?fp?(16|32))|\d{5}-of-\d{5}|gguf")


def is_gguf(path: Path) -> bool:
    """Whether `path` is a file that starts as GGUF does, whatever its name."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"


def settings_files(names: Iterable[str]) -> list[str]:
    """The small files that a conversion reads."""
    return sorted(name for name in names if _SETTINGS.fullmatch(name))


def weight_files(names: Iterable[str]) -> list[str]:
    """The safetensors files and their index."""
    return sorted(name for name in names if _WEIGHTS.fullmatch(name))


def gguf_models(names: Iterable[str]) -> list[str]:
    """One name per GGUF model: the first part of a split one, and no projectors or other side files."""
    files = (name for name in names if name.lower().endswith(".gguf") and "mmproj" not in name.lower())
    found = sorted({parts(name)[0] for name in files})
    models = [name for name in found if not _SIDE_FILE.search(Path(name).name)]
    # Some publishers put such a word in the name of every model, as in "model-Q4_K_M-imatrix.gguf".
    return models or [name for name in found if _may_be_a_model(Path(name).name)]


def _may_be_a_model(name: str) -> bool:
    return not _SIDE_FILE.match(name) and ("imatrix" not in name or bool(_QUANTIZED.search(name)))


def with_quantization(models: list[str], quantization: str) -> list[str]:
    """The models whose name has `quantization` as a whole word: F16 is not BF16, nor Q4_K Q4_K_M."""
    word = re.sub(r"^fp?(16|32)$", r"fp?\1", re.escape(quantization.lower()))
    return [name for name in models if re.search(rf"(^|[-_./]){word}[-./]", name.lower())]


def choose_gguf(models: list[str], quantization: str | None, where: str) -> str:
    """Pick the one model that is meant, or raise an error that lists the candidates."""
    if quantization is not None:
        matches = with_quantization(models, quantization)
        if not matches:
            raise FileNotFoundError(f"{where} has no {quantization} file; it has {', '.join(models)}")
    else:
        preferred = (with_quantization(models, name) for name in _PREFERRED_QUANTIZATIONS)
        matches = next(filter(None, preferred), models)
    if len(matches) > 1:
        raise ValueError(f"{where} has several GGUF models; name one of {', '.join(matches)}")
    return matches[0]


def choose_projector(names: list[str], model: str, where: str) -> str | None:
    """The projector among `names` that belongs to the model with this file name, if there is one."""
    offered = sorted(name for name in names if name.lower().endswith(".gguf") and "mmproj" in name.lower())
    matches = [name for name in offered if Path(name).name == f"mmproj-{model}"]
    matches = matches or [name for name in offered if _family(name) == _family(model) != ""]
    if not matches and {*map(_family, gguf_models(names))} <= {_family(model)}:
        matches = offered
    if len({*map(_family, matches)}) > 1 or (not matches and "" in map(_family, offered)):
        raise ValueError(
            f"{where} may have a projector for {model}: give one of {', '.join(offered)} as projector="
        )
    preferred = (name for kind in ("Q8_0", "F16", "BF16") for name in matches if _has_type(name, kind))
    return next(preferred, matches[0] if matches else None)


def _family(name: str) -> str:
    """What the names of one model's files have in common."""
    return re.sub(r"[\W_]", "", _NOT_THE_NAME.sub("", Path(name).name.lower()))


def _has_type(name: str, kind: str) -> bool:
    return bool(with_quantization([name], kind))


def listing(folder: Path) -> list[str]:
    """The files in `folder` and its direct subfolders, named as a repository would list them."""
    paths = [*folder.glob("*"), *folder.glob("*/*")]
    return [path.relative_to(folder).as_posix() for path in paths if path.is_file()]


def source_files(source: Path) -> list[Path]:
    """Every file that converting `source` reads."""
    if not source.is_dir():
        return [source.with_name(name) for name in parts(source.name)]
    names = listing(source)
    return [source / name for name in settings_files(names) + weight_files(names)]


def locate(name: str | os.PathLike[str]) -> Path:
    """Check a local name. Returns a GGUF file (the first part), a `.pth` file or a safetensors folder."""
    text = os.fspath(name)
    if not text:
        raise ValueError("the model name is empty")
    # Links stay unresolved: llama.cpp finds the other parts of a split model by the first one's name.
    path = Path(text).expanduser().absolute()
    if not path.exists():
        looks_remote = re.fullmatch(r"\w[\w.-]*/[\w.-]+(:\w+)?", text) and not path.parent.exists()
        hint = f"; for a Hugging Face repository, write hf:{text}" if looks_remote else ""
        raise FileNotFoundError(f"there is no model at {text}{hint}")

    if path.is_dir():
        path = _snapshot(path, text) or path
        names = listing(path)
        if weight_files(names):
            return path
        if not (models := gguf_models(names)):
            raise FileNotFoundError(f"the folder {text} has neither model.safetensors nor a GGUF file")
        path /= choose_gguf(models, None, f"the folder {text}")

    files = source_files(path)
    if missing := [file.name for file in files if not file.exists()]:
        raise FileNotFoundError(f"the split model {text} lacks {', '.join(missing)}")
    if path.suffix != ".pth":
        read_head(str(files[0]))
    return files[0]


def _snapshot(folder: Path, text: str) -> Path | None:
    """The model in a `models--org--name` folder of huggingface_hub's cache; None for any other folder."""
    if not (folder / "snapshots").is_dir() or _holds_a_model(folder):
        return None
    snapshots = {each.name: each for each in (folder / "snapshots").iterdir() if _holds_a_model(each)}
    main = folder / "refs" / "main"
    if main.is_file() and (commit := main.read_text("utf-8", "replace").strip()) in snapshots:
        return snapshots[commit]
    if len(snapshots) > 1:
        choices = ", ".join(f"snapshots/{name}" for name in sorted(snapshots))
        raise ValueError(f"the folder {text} has several revisions; name one of {choices}")
    return next(iter(snapshots.values()), None)


def _holds_a_model(folder: Path) -> bool:
    names = listing(folder)
    return bool(weight_files(names) or gguf_models(names))

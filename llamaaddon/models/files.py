"""Which files make up a model, in a folder or in a repository's listing."""

import os
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Literal

from llamaaddon._host.model_file import parts, read_head

SideFile = Literal["mmproj", "mtp"]  # a projector, or a draft head

# Each way of storing weights: what shows that a folder has them, and all their files. The first found serves.
_WEIGHTS = [
    (
        r"model\.safetensors\.index\.json",
        r"(?!consolidated|adapter_)[^/]+\.safetensors|model\.safetensors\.index\.json",
    ),
    (r"model(-\d+-of-\d+)?\.safetensors",) * 2,
    (r"pytorch_model(-\d+-of-\d+)?\.bin(\.index\.json)?",) * 2,
    (r"adapter_model\.safetensors",) * 2,
    (r"adapter_model\.bin",) * 2,
]
_VOCABULARY = re.compile(r"[^/]+\.(model|tiktoken)|vocab\.(txt|json)|merges\.txt")
_DATA = re.compile(r"([^/]+|\d+_Dense/config)\.(jsonl?|txt|model(\.v\d+)?|tiktoken)|README\.md")
_SETTINGS = re.compile(
    r"(config|generation_config|tokenizer|tokenizer_config|special_tokens_map|chat_template|modules"
    r"|(pre)?processor_config|sentence_[\w-]+_config|config_sentence_transformers|\d+_Pooling/config"
    r"|added_tokens|adapter_config|embedding_config)\.json"
    r"|(chat_template|additional_chat_templates/[^/]+)\.jinja"
)
_SIDE_FILE = re.compile(r"(mtp|eagle3|dflash|dspark)-|imatrix")  # drafts, and importance matrices
_QUANTIZED = re.compile(r"(?i)[-_.]i?q\d")
_PREFERRED_QUANTIZATIONS = ("Q4_K_M", "Q8_0")
_ENDING = re.compile(r"(?i)(-\d{5}-of-\d{5})?\.gguf$")
_NOT_THE_NAME = re.compile(r"mmproj|mtp-|model|projector|(ud-)?([it]?q\d|(b|mx|nv)?fp?(4|8|16|32))\w*")


def is_gguf(path: Path) -> bool:
    """Whether `path` is a file that starts as GGUF does, whatever its name."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"


def settings_files(names: Collection[str]) -> list[str]:
    """The small files that our own converters read."""
    found = [name for name in names if _SETTINGS.fullmatch(name)]
    return sorted(found if "tokenizer.json" in names else found + vocabulary_files(names))


def vocabulary_files(names: Collection[str]) -> list[str]:
    """Those that transformers can make a tokenizer.json of."""
    return [name for name in names if _VOCABULARY.fullmatch(name)]


def data_files(names: Collection[str]) -> list[str]:
    """The small files that llama.cpp's converters may read. None is code, or an index of weights."""
    found = {name for name in names if _DATA.fullmatch(name) and not name.endswith(".index.json")}
    return sorted(found.union(settings_files(names)))


def weight_files(names: Collection[str]) -> list[str]:
    """A model's weights and their index, or else an adapter's."""
    for sign, pattern in _WEIGHTS:
        if any(re.fullmatch(sign, name) for name in names):
            return sorted(
                name for name in names if re.fullmatch(rf"{pattern}|\d+_Dense/model\.safetensors", name)
            )
    return []


def is_adapter(folder: Path) -> bool:
    """Whether it is a PEFT folder, whose weights may be yet to come."""
    if not (folder / "adapter_config.json").is_file():
        return False
    weights = weight_files(listing(folder))
    return weights[0].startswith("adapter_") if weights else not (folder / "config.json").exists()


def gguf_models(names: Iterable[str]) -> list[str]:
    """One name per GGUF model: the first part of a split one, and no projectors or other side files."""
    files = (name for name in names if name.lower().endswith(".gguf") and "mmproj" not in name.lower())
    firsts = {parts(name)[0] for name in files if Path(name).parent.name.upper() != "MTP"}
    # Of a whole and a split copy, the whole one serves.
    found = sorted(name for name in firsts if name == _whole(name) or _whole(name) not in firsts)
    models = [name for name in found if not _SIDE_FILE.search(Path(name).name)]
    # Some publishers put such a word in the name of every model, as in "model-Q4_K_M-imatrix.gguf".
    return models or [name for name in found if _may_be_a_model(Path(name).name)]


def _whole(name: str) -> str:
    return name if len(parts(name)) == 1 else _ENDING.sub(".gguf", name)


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


def published_side_file(names: list[str], model: str, kind: SideFile, tag: str | None = None) -> str | None:
    """A repository's side file for `model`. `tag` is a wanted type.

    As in llama.cpp, it is in the model's folder or the nearest above, with the type or else the nearest.
    """
    folders, bits = Path(model).parents, _bits(f"-{tag}" if tag else model)
    others = {*map(_family, gguf_models(names))} - {_family(model), ""}
    near = [name for name in names if Path(name).parent in folders]
    offered = [name for name in _side_files(near, model, kind) if _family(name) not in others]

    def distance(name: str) -> tuple[int, bool, int]:
        is_exact = bool(tag) and f"-{tag}.".upper() in name.upper()
        return folders.index(Path(name).parent), not is_exact, abs(_bits(name) - bits)

    return min(_of_the_family(offered, model) or offered, key=distance, default=None)


def local_side_file(names: list[str], model: str, kind: SideFile, where: str) -> str | None:
    """The same among a user's own files, which may be those of many models."""
    offered = _side_files(names, model, kind)
    matches = _of_the_family(offered, model)
    if not matches and {*map(_family, gguf_models(names))} <= {_family(model)}:
        matches = offered
    if len({*map(_family, matches)}) > 1 or (not matches and "" in map(_family, offered)):
        raise ValueError(f"{where} has files that may or may not be for {model}: {', '.join(offered)}")
    return min(
        matches, key=lambda name: (abs(_bits(name) - _bits(model)), "BF16" in name.upper()), default=None
    )


def _side_files(names: list[str], model: str, kind: SideFile) -> list[str]:
    """Those of a kind. One that a conversion has named after the model is the only one."""
    files = (name for name in sorted(names) if name.lower().endswith(".gguf") and name != model)
    offered = [name for name in files if re.search("(?i:mmproj)" if kind == "mmproj" else "mtp-", name)]
    return [name for name in offered if Path(name).name == f"{kind}-{model}"] or offered


def _of_the_family(names: list[str], model: str) -> list[str]:
    return [name for name in names if _family(name) == _family(model) != ""]


def _family(name: str) -> str:
    """What the names of one model's files have in common."""
    return re.sub(r"[\W_]", "", _NOT_THE_NAME.sub("", _ENDING.sub("", Path(name).name.lower())))


def _bits(name: str) -> int:
    """The first number in a name's last word: 4 for "m-IQ4_XS.gguf"."""
    number = re.search(r"[-.][^\W\d]*(\d+)\w*$", _ENDING.sub("", name))
    return int(number[1]) if number else 0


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


def locate(name: str | os.PathLike[str], kind: str = "model") -> Path:
    """Check a local name. Returns a GGUF file (the first part), a `.pth` file or a folder of weights."""
    text = os.fspath(name)
    if not text:
        raise ValueError(f"the {kind} name is empty")
    # Links stay unresolved: llama.cpp finds the other parts of a split model by the first one's name.
    path = Path(text).expanduser().absolute()
    if not path.exists():
        looks_remote = re.fullmatch(r"\w[\w.-]*/[\w.-]+(:\w+)?", text) and not path.parent.exists()
        hint = f"; for a Hugging Face repository, write hf:{text}" if looks_remote else ""
        raise FileNotFoundError(f"there is no {kind} at {text}{hint}")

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

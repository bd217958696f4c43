"""Records what a release offers and stores. Run it with that release installed: `record.py FOLDER`."""

import asyncio
import contextlib
import dataclasses
import hashlib
import importlib
import inspect
import io
import json
import os
import pickle
import re
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

import llamaaddon
from llamaaddon import cli
from llamaaddon.rwkv import State

TOKENS = list(b"a sequence that was saved")
HUB_NAME = "hf:someone/tiny-llama"
_OUTSIDE_ALL = {"load_segment_embeddings", "SegmentEmbeddings"}  # which the docs promise all the same


def module_names():
    root = Path(llamaaddon.__file__).parent
    paths = [file.relative_to(root.parent).with_suffix("").parts for file in sorted(root.rglob("*.py"))]
    names = [".".join(parts).removesuffix(".__init__") for parts in paths]
    return [name for name in names if "._" not in name]


def parameters(function):
    """Each as it is written in a signature, without its annotation. A keyword-only one starts with a dot."""
    try:
        found = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    return [
        "." * (one.kind == one.KEYWORD_ONLY) + str(one.replace(annotation=one.empty))
        for one in found
        if one.name != "self"
    ]


def describe(value):
    """The parameters of a function, or of each member of a class."""
    if isinstance(value, type(object.__init__)):
        return {}  # a native constructor shows no signature
    if not inspect.isclass(value):
        kind = "await" if inspect.iscoroutinefunction(value) else "call"
        return {kind: " ".join(parameters(value))} if callable(value) else {}
    ours = [base for base in value.__mro__ if base.__module__.startswith("llamaaddon")]
    names = {
        name for base in ours for name in vars(base) if name[0] != "_" or name in ("__init__", "__call__")
    }
    members = {name: describe(getattr(value, name)) for name in sorted(names)}
    has_fields = dataclasses.is_dataclass(value) or issubclass(value, dict)
    return {name: {} for name in (value.__annotations__ if has_fields else ())} | members


def flags(*command):
    with contextlib.redirect_stdout(io.StringIO()) as shown, contextlib.suppress(SystemExit):
        cli.main([*command, "--help"])
    entries = re.findall(r"^  (-.*?)(?:  |$)", shown.getvalue(), re.MULTILINE)
    return sorted(re.findall(r"(?<![\w-])--?[a-z][\w-]*", " ".join(entries)))


def surface():
    modules = {name: importlib.import_module(name) for name in module_names()}
    exported = {name for module in modules.values() for name in getattr(module, "__all__", ())} | _OUTSIDE_ALL
    paths, names = {}, {}
    for path, module in modules.items():
        defined = {name for name, value in vars(module).items() if getattr(value, "__module__", "") == path}
        paths[path] = sorted({*getattr(module, "__all__", ())} | (defined & exported))
        names |= {name: describe(getattr(module, name)) for name in paths[path]}
    commands = ("chat", "complete", "embed", "convert", "probe", "rpc-server")
    return {"paths": paths, "names": names, "flags": {command: flags(command) for command in commands}}


def digest(value):
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:12]


def cached_name(source):
    """What a folder's default conversion is called in the cache."""
    files = [source / name for name in ("config.json", "tokenizer.json", "tokenizer_config.json")]
    stats = [
        (file.name, file.stat().st_size, file.stat().st_mtime_ns)
        for file in [*files, *source.glob("*.safetensors")]
    ]
    return f"{source.name}-Q8_0-{digest(str(source.resolve()))}-{digest([1, stats])}.gguf"


def rwkv_state():
    shapes = [(4,), (2, 2, 2), (4,)] * 2
    return State(
        np.arange(np.prod(shape), dtype="f").reshape(shape) / 7 + n for n, shape in enumerate(shapes)
    )


async def save_sequence(path, folder):
    async with (
        llamaaddon.AddonModel(path, gpuLayers=0) as model,
        llamaaddon.AddonContext(model, contextSize=256) as context,
    ):
        context.initBatch(len(TOKENS))
        context.addToBatch(0, 0, TOKENS, [])
        await context.decodeBatch()
        await context.saveSequenceStateToFile(folder / "sequence.state", 0, TOKENS)
    async with llamaaddon.Engine(path, gpu_layers=0) as engine:
        return await engine.complete(TOKENS, regex="[0-9]{3}", seed=1), await engine.score(TOKENS, "!")


def record(folder, scratch):
    from models import tiny_llama

    from llamaaddon.models import cache

    os.environ["LLAMAADDON_CACHE"] = str(scratch)
    converted = llamaaddon.resolve_model(source := tiny_llama.write_folder(scratch / "tiny"))
    assert converted.name == cached_name(source)
    shutil.copy(converted, folder / "converted.gguf")
    cache.remember(f"converted {HUB_NAME}", scratch / "converted.gguf", [scratch / "converted.gguf"])
    [known] = (scratch / "models/names").iterdir()
    (folder / "names").mkdir(exist_ok=True)
    (folder / "names" / known.name).write_text(known.read_text().replace(str(scratch), "FOLDER") + "\n")

    results = asyncio.run(save_sequence(converted, folder))
    rwkv_state().save(folder / "rwkv.npz")
    (folder / "objects.pickle").write_bytes(pickle.dumps((*results, rwkv_state())))
    sections = (
        f'"{title}": {{\n'
        + ",\n".join(f'  "{key}": {json.dumps(value)}' for key, value in part.items())
        + "\n}"
        for title, part in surface().items()
    )
    (folder / "surface.json").write_text("{" + ",\n".join(sections) + "}\n")


if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parents[1]))
    with tempfile.TemporaryDirectory() as temporary:
        record(Path(sys.argv[1]), Path(temporary))

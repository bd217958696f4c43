"""Records what a release documents and stores: `record.py ITS_CHECKOUT FOLDER`, with that release installed.

| In the folder | What |
|---|---|
| `pages`, `examples` | The Python of the README and of each docs page, and the example programs |
| `flags.json` | Each command's flags |
| `converted.gguf`, `names` | A converted model, and the cache's record of an `hf:` name |
| `sequence.state` | A sequence of that model |
| `rwkv-VERSION.npz`, `rwkv-VERSION.pickle` | An RWKV state in each version of its format |
| `prompts` | A `cache_dir` for each kind of model, and the version of llama.cpp, which is in their keys |
"""

import asyncio
import contextlib
import hashlib
import io
import json
import lzma
import os
import pickle
import re
import shutil
import sys
import tempfile
from pathlib import Path

import gguf
import numpy as np

import llamaaddon
from llamaaddon import cli
from llamaaddon.rwkv import State

HERE = Path(__file__).parent
TOKENS = list(b"a sequence that was saved")
PROMPT = list(b"a prompt that is long enough to be stored")
HUB_NAME = "hf:someone/tiny-llama"
KINDS = ["plain", "recurrent", "window"]
RWKV_SHAPES = {1: [(4,), (2, 2, 2), (4,)], 2: [(4,)] * 5}  # of one layer, by the format's version
_BLOCK = re.compile(r"^```py(?:thon)?\n(.*?)^```", re.MULTILINE | re.DOTALL)
_TOO_LARGE = {"agent.py"}  # whose models no test downloads


def programs(checkout):
    """The text of each documented program, by its place in a release's folder. A page is one program."""
    pages = [checkout / "README.md", *sorted(checkout.glob("docs/*.md"))]
    found = {f"pages/{page.stem}.py": "\n".join(_BLOCK.findall(page.read_text("utf-8"))) for page in pages}
    examples = [file for file in sorted(checkout.glob("examples/*.py")) if file.name not in _TOO_LARGE]
    found |= {f"examples/{file.name}": file.read_text("utf-8") for file in examples}
    return {name: text for name, text in found.items() if text}


def help_of(*command):
    with contextlib.redirect_stdout(io.StringIO()) as shown, contextlib.suppress(SystemExit):
        cli.main([*command, "--help"])
    return shown.getvalue()


def flags(command):
    entries = re.findall(r"^  (-.*?)(?:  |$)", help_of(command), re.MULTILINE)
    return sorted(re.findall(r"(?<![\w-])--?[a-z][\w-]*", " ".join(entries)))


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


def rwkv_state(version):
    return State(
        np.arange(np.prod(shape), dtype="f").reshape(shape) / 7 + n
        for n, shape in enumerate(RWKV_SHAPES[version] * 2)
    )


def packed_model(kind):
    """A prompt's key covers every byte of its model, so all releases share one committed file of a kind."""
    return HERE / f"models/{kind}.gguf.xz"


def unpack_model(kind, folder):
    (path := folder / f"{kind}.gguf").write_bytes(lzma.decompress(packed_model(kind).read_bytes()))
    return path


def pack_model(kind, scratch):
    """Each tensor repeats a few of its random values, so that the file shrinks to a few kB."""
    from safety.tiny_recurrent import write_recurrent_model
    from tiny_swa import WINDOW, write_swa_model

    path = scratch / f"{kind}.gguf"
    if kind == "recurrent":
        write_recurrent_model(path)
    else:
        write_swa_model(path, window=WINDOW if kind == "window" else 0)
    for tensor in gguf.GGUFReader(path, "r+").tensors:
        tensor.data[...] = np.resize(tensor.data.ravel()[:131].astype("f2"), tensor.data.shape)
    write(packed_model(kind), lzma.compress(path.read_bytes()))


def answer(model, prompt, cache_dir):
    """From a new Engine, whose options that go into a prompt's key are the defaults."""
    with llamaaddon.SyncEngine(model, cache_dir=cache_dir, context_size=256, gpu_layers=0) as engine:
        return engine.complete(prompt, max_tokens=4, temperature=0, logprobs=True, ignore_eos=True)


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)


def record_programs(checkout, folder):
    for name, text in programs(checkout).items():
        write(folder / name, text.encode())


def record_flags(folder, by_command):
    lines = ",\n".join(f'  "{command}": {json.dumps(found)}' for command, found in by_command.items())
    write(folder / "flags.json", f"{{\n{lines}\n}}\n".encode())


def record_conversion(folder, scratch):
    from models import tiny_llama

    from llamaaddon.models import cache

    os.environ["LLAMAADDON_CACHE"] = str(scratch)
    converted = llamaaddon.resolve_model(source := tiny_llama.write_folder(scratch / "tiny"))
    assert converted.name == cached_name(source)
    shutil.copyfile(converted, folder / "converted.gguf")
    cache.remember(f"converted {HUB_NAME}", scratch / "converted.gguf", [scratch / "converted.gguf"])
    for file in (scratch / "models/names").iterdir():
        if HUB_NAME in (text := file.read_text()):
            write(folder / "names" / file.name, f"{text.replace(str(scratch), 'FOLDER')}\n".encode())


async def record_sequence(folder):
    async with (
        llamaaddon.AddonModel(folder / "converted.gguf", gpuLayers=0) as model,
        llamaaddon.AddonContext(model, contextSize=256) as context,
    ):
        context.initBatch(len(TOKENS))
        context.addToBatch(0, 0, TOKENS, [])
        await context.decodeBatch()
        await context.saveSequenceStateToFile(folder / "sequence.state", 0, TOKENS)


def record_rwkv_states(folder):
    for version in RWKV_SHAPES:
        state = rwkv_state(version)
        assert state.to_arrays()["version"] == version
        state.save(folder / f"rwkv-{version}.npz")
        write(folder / f"rwkv-{version}.pickle", pickle.dumps(state))


def record_prompts(folder, scratch):
    """The `.digest` files stay behind: each is about one inode of this machine."""
    write(folder / "prompts/llama-version.txt", f"{llamaaddon.probe()['llama_cpp']}\n".encode())
    for kind in KINDS:
        if not packed_model(kind).exists():
            pack_model(kind, scratch)
        answer(unpack_model(kind, scratch), PROMPT, scratch / kind)
        for file in (scratch / kind).glob("*.prompt"):
            write(folder / "prompts" / kind / file.name, file.read_bytes())


def record(checkout, folder, scratch):
    record_programs(checkout, folder)
    commands = re.findall(r"^    ([a-z][\w-]*)", help_of(), re.MULTILINE)
    record_flags(folder, {command: flags(command) for command in commands})
    record_conversion(folder, scratch)
    asyncio.run(record_sequence(folder))
    record_rwkv_states(folder)
    record_prompts(folder, scratch)


if __name__ == "__main__":
    sys.path.insert(0, str(HERE.parent))
    with tempfile.TemporaryDirectory() as temporary:
        record(*map(Path, [*sys.argv[1:], temporary]))

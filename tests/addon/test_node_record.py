"""Holds the Addon to the members of node-llama-cpp's, and to the answers that record_node.cjs got from it."""

import ast
import inspect
import itertools
import json
import re
from pathlib import Path

import psutil
import pytest
from node_models import write_models

import llamaaddon
from llamaaddon import types

RECORD = json.loads((Path(__file__).parents[1] / "data/node-results.json").read_text("utf-8"))
OPTIONS = {
    "AddonModelParams": types.ModelOptions,
    "AddonContextParams": types.ContextOptions,
    "AddonGrammarParams": types.GrammarOptions,
    "AddonSamplerParams": types.SamplerConfig,
}
# Their parameter is positional in every overload, or misnamed there: a grammar is text.
RENAMED = {"AddonGrammar.new", "AddonGrammarEvaluationState.new"}
# What we answer instead, on purpose.
DIFFERENCES = {
    # None would mean the default type in a context's options.
    'getGgmlType("q8_0")': 8,
    # It leaves out the highest logit although that is asked for, and lists a token twice.
    "context.sampleToken(4, sampler, false, false, [[30], true, false, false, 0])": (
        [7042, None, None, [7042, 15.9594, 30, 7.2972]]
    ),
    "context.sampleToken(4, sampler, false, false, [[7042], false, false, false, 2])": (
        [7042, None, None, [7042, 15.9594, 260, 15.3973]]
    ),
}


@pytest.mark.parametrize("owner", RECORD["members"])
def test_every_member_is_there_with_its_parameters(owner):
    assert "3.22.3" in RECORD["source"]
    members = RECORD["members"][owner]
    if owner in OPTIONS:
        assert set(members) - set(OPTIONS[owner].__annotations__) == set()
        return
    assert set(members if owner == "BindingModule" else [owner]) <= set(llamaaddon.__all__)
    ours = llamaaddon if owner == "BindingModule" else getattr(llamaaddon, owner)
    for name, recorded in members.items():
        member = getattr(ours, "__init__" if name == "new" else name)
        assert callable(member) == (recorded is not None), name
        if recorded and f"{owner}.{name}" not in RENAMED:
            takes = [each for each in parameters(owner, name, member) if each != "self"]
            assert takes[: len(recorded["takes"])] == recorded["takes"], name
            assert inspect.iscoroutinefunction(member) == recorded["awaited"], name


def parameters(owner, name, member):
    """A native constructor has a signature only in the stub, which stubtest holds to the extension."""
    if inspect.ismethoddescriptor(member) and name == "new" and member is not object.__init__:
        stub = Path(llamaaddon.__file__).with_name("_addon.pyi").read_text("utf-8")
        bases = (kind.__name__ for kind in getattr(llamaaddon, owner).__mro__)
        bodies = {each.name: each.body for each in ast.parse(stub).body if isinstance(each, ast.ClassDef)}
        found = (each for base in bases for each in bodies[base] if getattr(each, "name", "") == "__init__")
        return [each.arg for each in next(found).args.args]
    return inspect.signature(member).parameters


def test_architectures():
    """Our llama.cpp is the later one, so it may know more."""
    recorded = RECORD["architectures"]
    assert set(recorded["all"]) <= set(llamaaddon.getAllArchs())
    assert all(map(llamaaddon.getIsArchSupported, llamaaddon.getAllArchs()))
    for name in recorded["all"]:
        kind = llamaaddon.getIsArchRecurrent(name), llamaaddon.getIsArchHybrid(name)
        assert kind == (name in recorded["recurrent"], name in recorded["hybrid"]), name


async def test_system_memory():
    memory = await llamaaddon.getSystemMemoryInfo()
    assert list(memory) == RECORD["system memory"]
    assert 0 < memory["free"] < memory["total"] <= psutil.virtual_memory().total
    assert 0 <= memory["wired"] < memory["total"] - memory["free"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_models(tmp_path_factory.mktemp("node"))


@pytest.mark.parametrize("scenario", RECORD["scenarios"])
async def test_the_same_calls_get_the_same_answers(folder, scenario):
    def head(name, size):
        with (folder / f"{name}.gguf").open("rb") as file:
            return file.read(size)

    scope = {name: getattr(llamaaddon, name) for name in llamaaddon.__all__}
    scope |= {"true": True, "false": False, "null": None, "u32": list, "f32": list, "head": head}
    scope["file"] = lambda name: folder / f"{name}.gguf"
    scope["text"] = lambda start, end: [index * 37 % 251 for index in range(start, end)]
    for line, recorded in RECORD["scenarios"][scenario]:
        if recorded == {"error": True}:
            with pytest.raises((ValueError, FileNotFoundError, llamaaddon.LlamaError)):
                await answer(line, scope)
        else:
            assert_agrees(await answer(line, scope), DIFFERENCES.get(line, recorded), line)


async def answer(line, scope):
    if re.match(r"\w+ = ", line):
        return exec(line, scope)
    value = eval(line, scope)
    return await value if inspect.isawaitable(value) else value


def assert_agrees(ours, recorded, line):
    if isinstance(recorded, list):  # JavaScript leaves out what is undefined at the end
        assert len(ours) >= len(recorded), line
        for pair in itertools.zip_longest(ours, recorded):
            assert_agrees(*pair, line)
    elif "getMemoryBreakdown" in line:  # llama.cpp logs hundredths of a MiB, and pads each tensor
        assert ours == pytest.approx(recorded, abs=2**15), line
    elif isinstance(recorded, float) or isinstance(ours, float):
        assert ours == pytest.approx(recorded, abs=0.01, rel=0.004), line
    else:
        assert (ours, ours is True, ours is False) == (recorded, recorded is True, recorded is False), line

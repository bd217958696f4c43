"""Imports point only down the layers, and each layer keeps to the interface below it."""

import ast
import graphlib
import importlib
import re
from pathlib import Path

import pytest

import llamaaddon._chat

ROOT = Path(__file__).parent.parent
LAYERS = [
    "errors types",
    "_addon _host",
    "_grammars _formats",
    "_core",
    "binding _chat",
    "models devices",
    "rwkv engine.results engine.options",
    "engine._requests",
    "engine._input engine._output engine._cache",
    "engine._drafts",
    "engine._loop engine._tally",
    "engine._planning",
    "engine._loading engine._ticket",
    "engine",
    "__init__",
    "server",
    "cli",
    "__main__",
]
HEIGHT = {name: height for height, names in enumerate(LAYERS) for name in names.split()}
SOURCES = {
    ".".join(file.relative_to(ROOT / "llamaaddon").with_suffix("").parts): ast.parse(file.read_text("utf-8"))
    for file in (ROOT / "llamaaddon").rglob("*.py")
    if file != ROOT / "llamaaddon/__init__.py"
}


def layer(path):
    """What is in no other layer is a name from the package's own __init__."""
    return max((name for name in HEIGHT if f"{path}.".startswith(f"{name}.")), key=len, default="__init__")


def imported(node):
    """The dotted names that are imported when the code runs, not only for type checking."""
    if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
        return
    if isinstance(node, ast.ImportFrom):
        assert node.level == 0
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    for child in ast.iter_child_nodes(node):
        yield from imported(child)


IMPORTS = [(path, name) for path, tree in SOURCES.items() for name in imported(tree)]
OURS = [(path, name.partition(".")[2]) for path, name in IMPORTS if name.split(".")[0] == "llamaaddon"]


def test_python_imports_point_down():
    assert len(OURS) > 100
    beside = [(path, name) for path, name in OURS if layer(name) != layer(path)]
    assert [(path, name) for path, name in beside if HEIGHT[layer(name)] >= HEIGHT[layer(path)]] == []


def test_no_import_goes_round_in_a_circle():
    """Imports inside functions and for type checking count too."""
    modules = {path.removesuffix(".__init__"): tree for path, tree in SOURCES.items()}
    graph = {path: set() for path in modules}
    for path, tree in modules.items():
        for statement in (node for node in ast.walk(tree) if isinstance(node, (ast.Import, ast.ImportFrom))):
            for name in (name.removeprefix("llamaaddon.") for name in imported(statement)):
                graph[path] |= {name if name in modules else name.rpartition(".")[0]} & modules.keys()
    assert "engine._requests" in graph["engine._loop.scheduler"]
    graphlib.TopologicalSorter(graph).prepare()
    assert [name for name in graph["engine._requests"] if name.startswith("engine._")] == []


def test_chat_rendering_has_one_way_in():
    inner = {name for path, name in OURS if layer(name) == "_chat" and layer(path) != "_chat"}
    assert inner and {name.removeprefix("_chat.") for name in inner} <= set(llamaaddon._chat.__all__)


def test_the_extension_imports_only_errors_and_types():
    source = "\n".join(file.read_text("utf-8") for file in (ROOT / "src/addon").rglob("*.pyx"))
    statements = re.findall(r"^ *((?:from \S+ )?import (?:\([^)]*\)|.*))", source, re.MULTILINE)
    names = [name.split(".") for statement in statements for name in imported(ast.parse(statement))]
    assert {".".join(name[:2]) for name in names if name[0] in ("llamaaddon", "asyncio")} == {
        "llamaaddon.errors",
        "llamaaddon.types",
    }


def test_only_the_core_and_the_binding_reach_into_the_extension():
    assert {layer(path) for path, name in OURS if layer(name) == "_addon"} == {"_core", "binding"}
    stub = (ROOT / "llamaaddon/_addon.pyi").read_text("utf-8")
    private = set(re.findall(r"^    (?:def )?(_[a-z]\w+)[:(]", stub, re.MULTILINE))
    assert {"_decode", "_matcher"} <= private
    used = [
        (path, node.attr)
        for path, tree in SOURCES.items()
        if layer(path) not in ("_core", "binding")
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and node.attr in private and ast.unparse(node.value) != "self"
    ]
    assert set(used) <= {("rwkv.utils", "_model")}  # which is RWKV's own


def test_only_the_awaitable_faces_know_asyncio():
    users = {path for path, name in IMPORTS if name.split(".")[0] == "asyncio"}
    assert {path for path in users if layer(path) not in ("binding", "server")} == {
        "engine.engine",
        "engine.generation",
        "cli.batch.answering",
        "cli.listening",
    }


@pytest.mark.parametrize(
    "name",
    sorted(
        {
            name
            for path, name in OURS
            if layer(path) in ("cli", "server") and name and layer(name) != layer(path)
        }
    ),
)
def test_the_command_line_and_the_server_use_public_names_alone(name):
    module, _, member = f"llamaaddon.{name}".rpartition(".")
    assert member in importlib.import_module(module).__all__

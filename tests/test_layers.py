"""Imports point only down the layers."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parent.parent
LAYERS = [
    {"errors", "types", "_host", "_grammars", "_moved"},
    {"_addon"},
    {"binding", "_core"},
    {"models", "devices"},
    {"engine", "rwkv"},
    {"cli", "__main__"},
]
HEIGHT = {name: height for height, names in enumerate(LAYERS) for name in names}


def imported(node):
    """The parts of llamaaddon that are imported when the code runs, not only for type checking."""
    if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
        return
    if isinstance(node, ast.ImportFrom):
        assert node.level == 0
        yield from re.findall(r"\bllamaaddon\.(\w+)", " ".join(f"{node.module}.{a.name}" for a in node.names))
    if isinstance(node, ast.Import):
        yield from re.findall(r"\bllamaaddon\.?(\w*)", " ".join(alias.name for alias in node.names))
    for child in ast.iter_child_nodes(node):
        yield from imported(child)


def test_python_imports_point_down():
    files = [file for file in (ROOT / "llamaaddon").rglob("*.py") if file != ROOT / "llamaaddon/__init__.py"]
    assert files
    upward = [
        (file.name, name)
        for file in files
        for name in imported(ast.parse(file.read_text("utf-8")))
        # A name from the package's own __init__ comes from above every layer but the command line.
        if HEIGHT.get(name, HEIGHT["cli"]) > HEIGHT[file.relative_to(ROOT).parts[1].removesuffix(".py")]
    ]
    assert upward == []


def test_the_native_layer_imports_only_what_is_below_it_and_no_asyncio():
    source = "\n".join(file.read_text("utf-8") for file in (ROOT / "src/addon").rglob("*.pyx"))
    assert (
        set(re.findall(r"^ *(?:from|import) llamaaddon(?:\.| import )(\w+)", source, re.MULTILINE))
        <= LAYERS[0]
    )
    assert "import asyncio" not in source

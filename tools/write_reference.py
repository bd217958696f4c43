"""Writes docs/api.md from the public signatures and docstrings. `--check` only compares."""

from __future__ import annotations

import ast
import sys
from collections.abc import Iterator
from itertools import pairwise

from generated import ROOT, write_or_check

HEAD = """\
# API reference

<!-- Written by tools/write_reference.py from the docstrings; change those instead. -->

Import these from `llamaaddon`, apart from the dictionaries (`llamaaddon.types`), what the Engine
returns (`llamaaddon.engine`) and `llamaaddon.server`.
 `Integers` and `Numbers` are any sequence or array of them, and `StrPath` is a
`str` or an `os.PathLike`. Options are one mapping or keywords.
"""
# Each section: its title, the files that define it, and the names to take (by default all public ones).
SECTIONS = [
    ("Engine", "engine/*.py",
     "Engine Generation Request SyncEngine Stream RequestOptions ChatOptions PromptProgress TextDelta "
     "ReasoningDelta ToolCallDelta Result Transcript ToolCall Usage Score RenderedPrompt Stats"),
    ("Server", "server/app.py", "create_app"),
    ("Models and devices", "models/resolve.py devices/*.py _host/text_files.py",
     "resolve_model probe decode_text"),
    ("Addon classes", "_addon.pyi binding/model.py binding/context.py _core/grammar.py",
     "AddonModel AddonContext AddonSampler AddonGrammar AddonGrammarEvaluationState AddonModelLora"),
    ("Module functions", "binding/lifetime.py _core/runtime.py _core/queries.py _addon.pyi", None),
    ("Dictionaries", "types.py", ""),
    ("Errors", "errors.py", ""),
]  # fmt: skip
ONLY_RETURNED = {"Generation", "Request", "Stream"}

Function = ast.FunctionDef | ast.AsyncFunctionDef


def definitions(patterns: str) -> list[Function | ast.ClassDef]:
    files = [file for pattern in patterns.split() for file in sorted((ROOT / "llamaaddon").glob(pattern))]
    nodes = [node for file in files for node in ast.parse(file.read_text("utf-8")).body]
    return [node for node in nodes if isinstance(node, Function | ast.ClassDef)]


def one_line(text: str | None) -> str:
    return " ".join((text or "").split())


def function(node: Function, name: str) -> str:
    node.args.args = [argument for argument in node.args.args if argument.arg not in ("self", "cls")]
    returns = ast.unparse(node.returns) if node.returns and node.name != "__init__" else "None"
    signature = f"{name}({ast.unparse(node.args)})" + f" -> {returns}" * (returns != "None")
    decorators = " ".join(map(ast.unparse, node.decorator_list))
    if "property" in decorators:
        signature = f"{name}: {returns}"
    prefix = "await " * (isinstance(node, ast.AsyncFunctionDef) or "coroutine_function" in decorators)
    return f"- `{prefix}{signature.replace('types.', '')}` {one_line(ast.get_docstring(node))}".rstrip()


def members(node: ast.ClassDef, name: str, everything: list[Function | ast.ClassDef]) -> Iterator[str]:
    for base in map(ast.unparse, node.bases):
        for private in everything:
            if isinstance(private, ast.ClassDef) and private.name == base and base.startswith("_"):
                yield from members(private, name, everything)
    for member, after in pairwise([*node.body, ast.Pass()]):
        if isinstance(member, Function) and member.name == "__init__" and name not in ONLY_RETURNED:
            yield function(member, name)
        elif isinstance(member, Function) and member.name[0] != "_" and ast.get_docstring(member):
            yield function(member, member.name)
        elif isinstance(member, ast.AnnAssign) and ast.unparse(member.target)[0] != "_":
            note = ast.literal_eval(after.value) if isinstance(after, ast.Expr) else ""
            field = f"{ast.unparse(member.target)}: {ast.unparse(member.annotation)}"
            yield f"- `{field}` {one_line(note)}".rstrip()


def section(patterns: str, wanted: str | None) -> Iterator[str]:
    found = definitions(patterns)
    if wanted is None:
        exported = (ROOT / "llamaaddon/__init__.py").read_text("utf-8")
        names = [node.name for node in found if isinstance(node, Function) and f'"{node.name}"' in exported]
    else:
        names = wanted.split() or [node.name for node in found if node.name[0] != "_"]
    for name in names:
        nodes = [node for node in found if node.name == name]  # a native class, then its awaitable subclass
        if isinstance(nodes[-1], Function):
            yield function(nodes[-1], name)
            continue
        yield f"\n### {name}\n\n{ast.get_docstring(nodes[-1])}\n"
        for node in nodes:
            assert isinstance(node, ast.ClassDef)
            yield from members(node, name, found)


if __name__ == "__main__":
    parts = [f"## {title}\n\n" + "\n".join(section(files, names)) + "\n" for title, files, names in SECTIONS]
    text = "\n".join([HEAD, *parts]).replace("\n\n\n", "\n\n").rstrip() + "\n"
    sys.exit(write_or_check(ROOT / "docs/api.md", text))

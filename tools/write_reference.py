"""Writes docs/reference/api.md from the public signatures and docstrings. `--check` only compares."""

from __future__ import annotations

import ast
import re
import sys
import textwrap
from collections.abc import Iterator
from itertools import groupby, pairwise
from typing import NamedTuple

from generated import ROOT, write_or_check

HEAD = """\
# API reference

<!-- Written by tools/write_reference.py from the docstrings; change those instead. -->

{contents}

`Integer` is a Python or NumPy integer, `Integers` and `Numbers` are sequences or arrays, and `StrPath` is a
`str` or an `os.PathLike`. `**options: Name` stands for the keys of that dictionary, as keywords; `None` is
the same as leaving one out. Long signatures leave out the types of optional parameters.
"""
WIDTH = 110  # of a signature on one line


class Section(NamedTuple):
    title: str
    introduction: str
    files: str
    names: str = ""  # by default, every public name in the files
    exported_by: str = ""  # or the functions and classes that this file lists in `__all__`


SECTIONS = [
    Section(
        "The Engine",
        "`Engine` and `SyncEngine` are in `llamaaddon`, and the other classes in `llamaaddon.engine`.",
        "engine/*.py",
        "Engine Generation Request SyncEngine Stream RequestOptions ChatOptions",
    ),
    Section("Results and events", "These are in `llamaaddon.engine`.", "engine/results.py"),
    Section(
        "Describing a model or an image",
        "These are in `llamaaddon.engine`.",
        "engine/_card.py engine/_input/pixels.py",
        "ModelCard image_size",
    ),
    Section(
        "Server",
        "These are in `llamaaddon.server`.",
        "server/app.py server/_models.py server/_client.py",
        "create_app Served connect",
    ),
    Section("Replicas", "This is in `llamaaddon.server.ray`.", "server/ray.py", "build_app"),
    Section(
        "Models",
        "These are in `llamaaddon.models`. `resolve_model` is also in `llamaaddon`.",
        "models/resolve.py models/stored.py models/convert.py",
        exported_by="models/__init__.py",
    ),
    Section(
        "Devices",
        "These are in `llamaaddon.devices`, and they block. `probe` is also in `llamaaddon`.",
        "devices/report.py devices/memory.py devices/placement.py devices/serving.py",
        exported_by="devices/__init__.py",
    ),
    Section(
        "Addon classes",
        "These are in `llamaaddon`. Their options can also be given as one mapping.",
        "_addon.pyi binding/*.py _core/grammar.py _chat/renderer.py",
        "AddonModel AddonContext AddonSampler AddonGrammar AddonGrammarEvaluationState AddonModelLora "
        "AddonContextSequenceCheckpoint AddonGgufMetadata AddonJinjaRenderer",
    ),
    Section(
        "Module functions",
        "These are in `llamaaddon`.",
        "binding/lifetime.py _core/runtime.py _core/queries.py _core/architectures.py _addon.pyi "
        "_host/text_files.py",
        exported_by="__init__.py",
    ),
    Section("Dictionaries", "These are in `llamaaddon.types`.", "types.py"),
    Section("Errors", "These are in `llamaaddon`.", "errors.py"),
]
ONLY_RETURNED = {"Generation", "Request", "Stream"}  # so their constructors are not shown
MIRROR = "SyncEngine"  # only what it adds to "As `Engine.name`." is shown

Function = ast.FunctionDef | ast.AsyncFunctionDef
Definition = Function | ast.ClassDef


class Member(NamedTuple):
    name: str
    signature: str
    description: str
    is_field: bool = False


def definitions(patterns: str) -> list[Definition]:
    files = [file for pattern in patterns.split() for file in sorted((ROOT / "llamaaddon").glob(pattern))]
    nodes = [node for file in files for node in ast.parse(file.read_text("utf-8")).body]
    return [node for node in nodes if isinstance(node, Definition)]


def one_line(text: str | None) -> str:
    return " ".join((text or "").split())


def spelled(node: ast.expr) -> str:
    text = ast.unparse(node).replace("types.", "").replace("_addon.", "").replace("'", '"')
    return re.sub(r"^Unpack\[(.*)\]$", r"\1", text).replace("str | os.PathLike[str]", "StrPath")


def parameters(arguments: ast.arguments, is_brief: bool = False) -> Iterator[str]:
    def one(argument: ast.arg, default: ast.expr | None = None) -> str:
        annotation = f": {spelled(argument.annotation)}" if argument.annotation else ""
        if default and is_brief:
            return f"{argument.arg}={spelled(default)}"
        return argument.arg + annotation + (f" = {spelled(default)}" if default else "")

    positional = [each for each in arguments.posonlyargs + arguments.args if each.arg not in ("self", "cls")]
    yield from map(one, positional, [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults)
    if arguments.vararg or arguments.kwonlyargs:
        yield "*" + (one(arguments.vararg) if arguments.vararg else "")
    yield from map(one, arguments.kwonlyargs, arguments.kw_defaults)
    if arguments.kwarg:
        yield "**" + one(arguments.kwarg)


def function(node: Function, owner: str = "") -> Member:
    decorators, description = " ".join(map(ast.unparse, node.decorator_list)), ast.get_docstring(node)
    name, returns = node.name, spelled(node.returns) if node.returns else "None"
    if "property" in decorators:
        return Member(name, f"{name}: {returns}", one_line(description), is_field=True)
    if name == "__init__":
        name = owner
    elif "staticmethod" in decorators or "classmethod" in decorators:
        name = f"{owner}.{name}"
    elif "coroutine_function" in decorators:  # show what the await gives
        name, returns = (
            f"await {name}",
            re.sub(r"^(?:Request\[|Coroutine\[Any, Any, )(.*)\]$", r"\1", returns),
        )
    elif "asynccontextmanager" in decorators:  # show what the block gets
        name, returns = f"async with {name}", re.sub(r"^AsyncIterator\[(.*)\]$", r"\1", returns)
    elif isinstance(node, ast.AsyncFunctionDef):
        name = f"await {name}"

    each, end = list(parameters(node.args)), ")" + f" -> {returns}" * (returns != "None")
    if node.name != "__init__" and len(f"{name}({', '.join(each)}{end}") > WIDTH:
        each = list(parameters(node.args, is_brief=True))
    inside = ", ".join(each)
    if len(f"{name}({inside}{end}") > WIDTH:
        inside = "\n    " + (inside if len(inside) <= WIDTH else ",\n    ".join(each)) + "\n"
    return Member(node.name, f"{name}({inside}{end}", one_line(description))


def members(node: ast.ClassDef, owner: str, everything: list[Definition]) -> Iterator[Member]:
    for base in map(ast.unparse, node.bases):
        for private in everything:
            if isinstance(private, ast.ClassDef) and private.name == base and base.startswith("_"):
                yield from members(private, owner, everything)
    for member, after in pairwise([*node.body, ast.Pass()]):
        if isinstance(member, Function):
            is_made_by_users = owner not in ONLY_RETURNED and not owner.endswith("Error")
            is_documented = member.name[0] != "_" and ast.get_docstring(member)
            if is_documented or (member.name == "__init__" and is_made_by_users):
                yield function(member, owner)
        elif isinstance(member, ast.AnnAssign) and (name := ast.unparse(member.target))[0] != "_":
            kind = spelled(member.annotation)
            if "total=False" in map(ast.unparse, node.keywords):
                kind = kind.removesuffix(" | None")
            note = ast.literal_eval(after.value) if isinstance(after, ast.Expr) else ""
            yield Member(name, f"{name}: {kind}", one_line(note), is_field=True)


def block(text: str) -> str:
    return f"```text\n{text}\n```"


def listed(shown: list[Member]) -> Iterator[str]:
    """A list item for each member, or one for a run of fields that need no description."""
    for is_bare, run in groupby(shown, lambda member: member.is_field and not member.description):
        if is_bare:
            yield "- " + ", ".join(f"`{member.signature}`" for member in run)
            continue
        for _, signature, description, _ in run:
            if "\n" in signature:
                yield f"- `{signature.partition('(')[0]}(...)`: {description}"
                yield textwrap.indent(block(signature), "  ")
            else:
                yield f"- `{signature}`: {description}".removesuffix(": ")


def described(nodes: list[ast.ClassDef], everything: list[Definition]) -> Iterator[str]:
    """`nodes` have one name: a native class, then the subclass that makes it awaitable."""
    name = nodes[-1].name
    shown = {member.name: member for node in nodes for member in members(node, name, everything)}
    if name == MIRROR:
        shown = {
            key: Member(key, key, each.description)
            for key, each in shown.items()
            if re.match(r"As `Engine\.\w+`.{2}", each.description)
        }
    yield f"\n### {name}\n"
    if constructor := shown.pop("__init__", None):
        yield block(constructor.signature) + "\n"
    yield f"{ast.get_docstring(nodes[-1])}\n"
    if bases := [base for base in map(ast.unparse, nodes[-1].bases) if is_worth_naming(base, everything)]:
        links = [f"[`{base}`](#{base.lower()})" for base in (base.partition("[")[0] for base in bases)]
        yield f"It extends {' and '.join(links)}.\n"
    yield from listed(list(shown.values()))


def is_worth_naming(base: str, everything: list[Definition]) -> bool:
    name = base.partition("[")[0]
    return name[0] != "_" and name != "LlamaError" and any(node.name == name for node in everything)


def written(section: Section) -> Iterator[str]:
    found = definitions(section.files)
    names = section.names.split() or [node.name for node in found if node.name[0] != "_"]
    if section.exported_by:
        exported = (ROOT / "llamaaddon" / section.exported_by).read_text("utf-8")
        names = [name for name in names if f'"{name}"' in exported and not name.startswith("Addon")]
    named = {name: [node for node in found if node.name == name] for name in names}
    yield f"\n## {section.title}\n\n{section.introduction}\n"
    yield from listed([function(last) for *_, last in named.values() if isinstance(last, Function)])
    for nodes in named.values():
        if classes := [node for node in nodes if isinstance(node, ast.ClassDef)]:
            yield from described(classes, found)


if __name__ == "__main__":
    contents = " · ".join(f"[{title}](#{title.lower().replace(' ', '-')})" for title, *_ in SECTIONS)
    lines = [HEAD.format(contents=contents), *(line for section in SECTIONS for line in written(section))]
    text = re.sub(r"\n{3,}", "\n\n", "\n".join(lines)).rstrip() + "\n"
    sys.exit(write_or_check(ROOT / "docs/reference/api.md", text))

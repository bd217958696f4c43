"""Compiles and renders a template in Jinja's sandbox, set up as transformers does it."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.sandbox
import jinja2.utils
import jinja2.visitor
from jinja2 import nodes

from llamaaddon._chat.markers import Markers, any_of, looks_like_marker
from llamaaddon._chat.values import Change, fields_of, unchanged

_COMMON_WORDS = """system developer user assistant tool ipython observation model role content name id type
text function arguments tool_calls tool_call_id description parameters properties required items enum
object array string number integer boolean null"""


class Compiled:
    """Raises `ValueError` if `source` is not a template."""

    def __init__(self, source: str, controls: Sequence[str], user_defined: Sequence[str]) -> None:
        try:
            tree = _ENVIRONMENT.parse(source)
            constants = [node for node in tree.find_all(nodes.Const) if isinstance(node.value, str)]
            texts = list(tree.find_all(nodes.TemplateData))
            self.literals = "\0".join([*(node.value for node in constants), *(node.data for node in texts)])
            user_markers = [*filter(looks_like_marker, user_defined)]
            self.spelled = [one for one in user_markers if one in self.literals]
            self.unspelled = sorted({*user_markers} - {*self.spelled})
            self.markers = Markers([*controls, *self.spelled])
            for constant in constants:
                constant.value = self.markers.tag(constant.value)
            for text in texts:
                text.data = self.markers.tag(text.data)
            self.words = {node.value for node in constants if re.fullmatch(r"\w+", node.value)}
            self.words |= {node.attr for node in tree.find_all(nodes.Getattr)}
            self.variables = {node.name for node in tree.find_all(nodes.Name) if node.ctx == "load"}
            self.sought = set(_sought(tree))
            self.reads_content = "content" in source  # some work from their variables alone
            if "append" in self.words:
                tree = _OwnLists().visit(tree).set_environment(_ENVIRONMENT)
            self._template = _ENVIRONMENT.from_string(tree)
        except jinja2.TemplateSyntaxError as error:
            raise ValueError(
                f"the chat template is invalid, at line {error.lineno}: {error.message}"
            ) from None
        except (RecursionError, SyntaxError) as error:
            raise ValueError(f"the chat template is invalid, or nested too deeply: {error.args[0]}") from None
        except (ValueError, OverflowError) as error:
            raise ValueError(f"the chat template is invalid: {error}") from None

    def render(self, variables: Mapping[str, Any]) -> str:
        """With its markers tagged."""
        try:
            return self._template.render(variables)
        except MemoryError:
            raise
        except Exception as error:
            reason = self.markers.untag(str(error)[:2000])
            raise ValueError(f"the chat template refused these messages: {reason}") from None

    def sparing(self, change: Change) -> Change:
        """`change`, but not to what the template looks for, so that it takes the same branches."""
        words = self.words | set(_COMMON_WORDS.split())
        phrases = re.compile(f"({any_of(phrase for phrase in self.sought if len(phrase) > 3)})")

        def spare(text: str) -> str:
            if text in words:
                return text
            return "".join(part if n % 2 else change(part) for n, part in enumerate(phrases.split(text)))

        return spare


def _sought(tree: nodes.Template) -> Iterator[str]:
    """The strings that a template compares with."""
    for node in tree.find_all((nodes.Compare, nodes.Call)):
        method = getattr(getattr(node, "node", None), "attr", None)
        if isinstance(node, nodes.Compare) or method in ("startswith", "endswith"):
            yield from (found.value for found in node.find_all(nodes.Const) if isinstance(found.value, str))


def to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own would escape HTML."""
    layout = {"indent": indent, "separators": separators, "sort_keys": sort_keys}
    value = list(value) if isinstance(value, Iterator) else value  # as `map` and `select` give
    return json.dumps(value, ensure_ascii=ensure_ascii, default=fields_of, **layout)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's words for training; here it only passes them through."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _OwnList(list[Any]):
    """A template may change a list that it made itself, as Kimi's do, which transformers does not allow."""


class _OwnLists(jinja2.visitor.NodeTransformer):
    def visit_List(self, node: nodes.List) -> nodes.Node:
        return node if node.items else nodes.Filter(node, "own list", [], [], None, None, lineno=node.lineno)


class _Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        # A namespace holds only what the template put there. Gemma 4's reads one for each pair of messages.
        if type(obj) is jinja2.utils.Namespace and not attribute.startswith("_"):
            value = getattr(obj, attribute, self)
            return self.undefined(obj=obj, name=attribute) if value is self else value
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        obj = unchanged(obj)
        if isinstance(obj, os.PathLike) and not hasattr(PurePath, attr):  # it would touch the file
            return False
        is_own = type(obj) is _OwnList and attr in ("append", "pop")
        return is_own or super().is_safe_attribute(obj, attr, value)


_ENVIRONMENT = _Sandbox(
    trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
)
_ENVIRONMENT.filters.update({"tojson": to_json, "own list": _OwnList})
_ENVIRONMENT.globals["raise_exception"] = _raise

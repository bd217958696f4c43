"""The grammar class, with the kinds of grammar that are not GBNF."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from llamaaddon import _addon

if TYPE_CHECKING:
    from llamaaddon._grammars.guidance import Language

__all__ = ["AddonGrammar"]


class AddonGrammar(_addon.AddonGrammar):
    """A GBNF grammar, given as text or as an `os.PathLike` to read. It needs no model.

    Raises `GrammarError` with the reason and the line or the rule. `fromJsonSchema` and `fromRegex` make
    grammars that work wherever a GBNF one does.
    """

    @classmethod
    def fromJsonSchema(
        cls, schema: Mapping[str, Any] | str | bool | type[Any], flexibleWhitespace: bool = True
    ) -> AddonGrammar:
        """JSON that is valid under a schema: a mapping, JSON text, or a Pydantic model class.

        Each keyword is enforced, or `GrammarError` names it. Properties come in the schema's order, and
        unlisted ones only where the schema asks for them. Whitespace is optional and bounded; without
        `flexibleWhitespace`, there is one space after each comma and colon and none elsewhere.
        """
        from llamaaddon._grammars import guidance, json_schema

        if not isinstance(flexibleWhitespace, bool):
            raise TypeError(f"flexibleWhitespace must be a bool, not {type(flexibleWhitespace).__name__}")
        return cls._of(guidance.schema_language(json_schema.as_text(schema), flexibleWhitespace))

    @classmethod
    def fromRegex(cls, pattern: str) -> AddonGrammar:
        r"""Text that passes `re.fullmatch(pattern, text)`. `\d`, `\w` and `\s` give ASCII, unless `(?u)`.

        Lookarounds, backreferences and the like raise `GrammarError`, which names them.
        """
        from llamaaddon._grammars import guidance

        if not isinstance(pattern, str):
            raise TypeError(f"pattern must be a str, not {type(pattern).__name__}")
        return cls._of(guidance.regex_language(pattern))

    @classmethod
    def _of(cls, language: Language) -> AddonGrammar:
        grammar = cls.__new__(cls)
        grammar._language = language
        return grammar

"""Rewrites a JSON Schema into one that llguidance enforces exactly, or refuses it by keyword.

llguidance approximates a few keywords, and lacks others. A strictly rewritten schema may allow less than the
original, never more.
"""

from __future__ import annotations

import enum
import json
from collections import Counter
from typing import Any, NamedTuple

from llamaaddon._grammars import patterns, schema_cost
from llamaaddon._grammars.schema_formats import BASE64, FORMATS
from llamaaddon._grammars.schema_keywords import COMBINERS, COUNTS, Reader, Rigour, refusal, types_of
from llamaaddon._grammars.schema_numbers import EXACT, bounds
from llamaaddon._grammars.schema_proofs import Schema, Source, can_end, separate
from llamaaddon._grammars.schema_references import References
from llamaaddon._grammars.schema_text import check_size
from llamaaddon._host.cancellation import stop_if_cancelled
from llamaaddon.errors import GrammarError

MAX_WORDS = 5_000  # with more fixed strings, enums are not kept to their own tokens

_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_ITEMS = ("items", "prefixItems", "additionalItems")
_FREE_KEYS = ("additionalProperties", "patternProperties")
_NEVER_REACHED = 2**31  # characters, items or properties


class Rewritten(NamedTuple):
    schema: dict[str, Any]
    compares_keys: bool  # whether any of its objects tells keys apart by their spelling
    words: list[bytes]  # its fixed strings, sorted, if its enums can be kept to their own tokens
    warnings: list[str]
    shallow: bool  # whether llguidance, if the text is short too, needs little stack for it


class _Role(enum.Enum):
    """Whether a subschema may shut out the properties that it does not list."""

    WHOLE = enum.auto()  # yes: it alone describes its value
    PART = enum.auto()  # no, but the schemas of its properties and items may
    SHARED = enum.auto()  # no, and neither may they: another schema describes the same values


def rewrite(text: str, rigour: Rigour) -> Rewritten:
    try:
        root = json.loads(text)
    except ValueError as error:
        raise GrammarError(f"the schema is not valid JSON: {error}") from None
    nesting = check_size(root)
    return _Rewriter(root, Reader(References(root, "ref" in text), rigour)).run(nesting)


class _Rewriter:
    def __init__(self, root: Any, reader: Reader) -> None:
        self.root, self.reader, self.resolve = root, reader, reader.references.resolve
        by_pydantic = isinstance(root, dict) and root.get("x-patterns") == "pydantic"
        self.dialect: patterns.Dialect = "pydantic" if by_pydantic else "ecma"
        self.references: dict[tuple[int, _Role, str | None], str] = {}
        self.pending: list[tuple[str, str, _Role, str | None]] = []
        self.choices: list[tuple[str, Schema, list[Schema], list[Schema]]] = []
        self.translated: dict[str, patterns.Translation] = {}
        self.words: set[str] = set()
        self.compares_keys = self.has_enum = self.has_union = self.has_pattern = False

    def run(self, nesting: int) -> Rewritten:
        top = self.subschema(self.root, "#", _Role.WHOLE)
        targets: dict[str, Schema] = {}
        while self.pending:
            name, reference, role, tag = self.pending.pop()
            targets[name] = self.subschema(self.resolve(reference), reference, role, tag)
        ours, theirs = Source(targets.__getitem__, lambda schema: schema), Source(self.resolve, self.as_given)
        for path, outer, rewritten, originals in self.choices:
            if pair := separate(outer, rewritten, ours, originals, theirs):
                problem = f"has alternatives {pair[0]} and {pair[1]} that one value might both match"
                advice = "use 'anyOf', or tell them apart by type or by a required constant"
                self.reader.give_up(path, "oneOf", f"{problem}: {advice}")
        copied = {name for (_, role, _), name in self.references.items() if role is not _Role.WHOLE}
        depth = schema_cost.check(top, targets, copied, dict(self.translated.values()))
        if not can_end(top, targets):
            raise GrammarError(
                "no finite value satisfies the schema: it is false, or a '$ref' must recur forever"
            )
        definitions = {reference.rpartition("/")[2]: target for reference, target in targets.items()}
        schema = {**(top if isinstance(top, dict) else {}), "$defs": definitions}
        shallow = nesting <= 12 and depth <= 8 and len(targets) <= 4
        return Rewritten(schema, self.compares_keys, self.spelled_words(), self.reader.warnings, shallow)

    def spelled_words(self) -> list[bytes]:
        """Where a union may offer a pattern beside an enum, a word's beginning may be the pattern's too."""
        if not self.has_enum or (self.has_union and self.has_pattern) or len(self.words) > MAX_WORDS:
            return []
        return sorted(
            json.dumps(word, ensure_ascii=False)[1:-1].encode(errors="replace") for word in self.words
        )

    def as_given(self, schema: dict[str, Any]) -> dict[str, Any]:
        """What a validator is sure to ask. Up to draft 7, it skips what stands beside `$ref`."""
        keywords = self.reader.keywords(schema, "#")
        if "$ref" in keywords and self.reader.references.draft <= 7:
            return {"$ref": keywords["$ref"]}
        if "pattern" not in keywords:
            return keywords
        translated = self.translated.get(keywords["pattern"])
        return keywords | {"pattern": translated.text if translated else ""}

    def members(self, schema: object, path: str) -> list[dict[str, Any]]:
        """The subschema and all that it combines: everything that describes the same value."""
        found, seen, todo = [], set(), [(schema, path)]
        while todo:
            schema, path = todo.pop()
            if isinstance(schema, bool):
                continue
            found.append(keywords := self.reader.keywords(schema, path))
            if keywords.keys().isdisjoint(COMBINERS):
                continue
            stop_if_cancelled()
            for combiner in ("oneOf", "anyOf", "allOf"):
                todo += reversed(
                    [(one, f"{path}/{combiner}/{at}") for at, one in enumerate(keywords.get(combiner, ()))]
                )
            if (reference := keywords.get("$ref")) is not None and reference not in seen:
                seen.add(reference)
                todo.append((self.resolve(reference), reference))
        return found

    def has_type(self, schema: object, types: set[str], path: str, depth: int = 3) -> bool:
        """Whether a subschema is sure to give one of these types."""
        if not isinstance(schema, dict) or not depth:
            return False
        keywords = self.reader.keywords(schema, path)
        if "type" in keywords:
            return types.issuperset(types_of(keywords))
        return self.combines_type(keywords, types, path, depth - 1)

    def combines_type(self, keywords: dict[str, Any], types: set[str], path: str, depth: int = 3) -> bool:
        stop_if_cancelled()
        if (reference := keywords.get("$ref")) is not None:
            return self.has_type(self.resolve(reference), types, reference, depth)
        return any(
            enough(
                self.has_type(one, types, f"{path}/{name}/{at}", depth)
                for at, one in enumerate(keywords[name])
            )
            for name, enough in (("allOf", any), ("anyOf", all), ("oneOf", all))
            if name in keywords
        )

    def simplified(self, schema: object, path: str) -> dict[str, Any]:
        """The keywords, less those that llguidance need not, or when bare cannot, combine with the others."""
        given = self.reader.keywords(schema, path)
        if combiners := [keyword for keyword in given if keyword in COMBINERS]:
            if self.reader.rigour is Rigour.BARE:
                return self.bare(given, combiners[0])
            if "type" in given and len(given) == 2 and self.combines_type(given, set(types_of(given)), path):
                return {combiners[0]: given[combiners[0]]}
        elif self.reader.rigour is Rigour.BARE:
            return self.bare(given, None)
        return given

    def bare(self, given: dict[str, Any], combiner: str | None) -> dict[str, Any]:
        if combiner and "properties" not in given:
            return {combiner: given[combiner][:1] if combiner == "allOf" else given[combiner]}
        dropped = {*COMBINERS, "patternProperties", "minProperties", "maxProperties"}
        if given.keys() & {"pattern", "format", "contentEncoding"}:
            dropped |= {
                "minLength",
                "maxLength",
                *({"format", "contentEncoding"} if "pattern" in given else ()),
            }
        kept = {keyword: value for keyword, value in given.items() if keyword not in dropped}
        if keyed := list(given.get("patternProperties", {}).values()):
            kept["additionalProperties"] = {"anyOf": keyed}
        elif combiner:
            kept.setdefault("additionalProperties", True)
        return kept

    def subschema(self, schema: object, path: str, role: _Role, tag: str | None = None) -> Schema:
        """`tag` is a property that a discriminator needs, even where it has a default and so is optional."""
        if isinstance(schema, bool):
            return schema
        given, tag = self.simplified(schema, path), _tag(schema) or tag
        combiners = [keyword for keyword in given if keyword in COMBINERS]
        delegates = (
            len(combiners) == 1 and len(given.keys() - {"type"}) == 1 and len(given.get("allOf", "")) < 2
        )
        members = [] if delegates else self.members(schema, path) if combiners else [given]
        if role is _Role.SHARED or _overlap(members):
            beside = below = _Role.SHARED
        else:
            beside, below = role if delegates else _Role.PART, _Role.WHOLE
        if tag and not delegates:
            given = given | {"required": list(dict.fromkeys([*given.get("required", ()), tag]))}
            members = [*members, {"required": [tag]}]
        _check_properties(members, path)

        result: dict[str, Any] = {}
        extras = [self.bounds(given, path)]
        for keyword, value in given.items():
            if keyword == "$ref":
                result[keyword] = self.reference(value, beside, tag if delegates else None)
            elif keyword in COMBINERS:
                result[keyword] = self.each(value, f"{path}/{keyword}", beside, tag if delegates else None)
                self.has_union |= keyword != "allOf" and sum(one != {"type": "null"} for one in value) > 1
            elif keyword in ("properties", *_FREE_KEYS, *_ITEMS):
                result[keyword] = self.children(keyword, value, path, below)
            elif keyword in ("format", "contentEncoding"):
                extras.append(FORMATS[value] if keyword == "format" else BASE64)
                self.has_pattern = True
            elif keyword == "pattern":
                if "string" in types_of(given) and (text := self.pattern(keyword, value, path)) is not None:
                    result[keyword] = text
            elif keyword not in _BOUNDS and self.can_assert(keyword, value, path):
                result[keyword] = int(value) if keyword in COUNTS else value
        if len(result.get("patternProperties", ())) < len(given.get("patternProperties", ())):
            result["additionalProperties"] = True  # for the keys of a pattern that was left out
        if "oneOf" in result:
            extras.append({"anyOf": self.one_of(result, extras, given["oneOf"], path)})

        closed = role is _Role.WHOLE and _close(result, members)
        self.compares_keys |= "patternProperties" in given
        if role is not _Role.PART and not closed:
            self.compares_keys |= any(map(_mixes_keys, members))
        if not closed and given.get("minProperties", 0) > len(set(given.get("required", ()))) + 1:
            self.reader.give_up(path, "minProperties", "cannot be enforced: free keys might repeat")
        listed = len(result.get("properties", ()))
        if closed and "patternProperties" not in result and result.get("maxProperties", -1) >= listed:
            del result["maxProperties"]
        _order_items(result)
        for extra in extras:
            result |= {"allOf": [*result.get("allOf", ()), extra]} if extra.keys() & result.keys() else extra
        return result

    def reference(self, reference: str, role: _Role, tag: str | None) -> str:
        key = id(self.resolve(reference)), role, tag
        if key not in self.references:
            self.references[key] = f"#/$defs/{len(self.references)}"
            self.pending.append((self.references[key], reference, role, tag))
        return self.references[key]

    def one_of(self, result: dict[str, Any], extras: list[Any], given: list[Any], path: str) -> list[Schema]:
        """Takes `oneOf` out of `result`, and gives its branches, which `run` then keeps apart."""
        branches: list[Schema] = result.pop("oneOf")
        if self.reader.rigour is Rigour.STRICT:
            self.choices.append((path, {"allOf": [dict(result), *extras]}, branches, given))
        return branches

    def each(self, schemas: list[Any], path: str, role: _Role, tag: str | None = None) -> list[Schema]:
        return [self.subschema(schema, f"{path}/{index}", role, tag) for index, schema in enumerate(schemas)]

    def children(self, keyword: str, value: Any, path: str, role: _Role) -> Any:
        inside = f"{path}/{keyword}"
        if isinstance(value, list):
            return self.each(value, inside, role)
        if keyword not in ("properties", "patternProperties"):
            return self.subschema(value, inside, role)
        named = {name: self.subschema(child, f"{inside}/{name}", role) for name, child in value.items()}
        if keyword == "properties":
            self.words.update(named)
            return named
        self.has_union = True  # of listed keys and free ones
        keys = [self.pattern(keyword, name, path) for name in named]
        if len(set(keys)) < len(keys):
            self.reader.give_up(path, keyword, "has two patterns that mean the same")
        return {key: child for key, child in zip(keys, named.values(), strict=True) if key is not None}

    def pattern(self, keyword: str, pattern: str, path: str) -> str | None:
        self.has_pattern = True
        try:
            if pattern not in self.translated:
                self.translated[pattern] = patterns.translate(pattern, anchored=False, dialect=self.dialect)
            return self.translated[pattern].text
        except patterns.UnsupportedError as error:
            self.reader.give_up(path, keyword, f"is refused: {error}")
            return None
        except GrammarError as error:
            raise refusal(path, keyword, f"is refused: {error}") from None

    def can_assert(self, keyword: str, value: Any, path: str) -> bool:
        """Whether llguidance gets this keyword."""
        if keyword in COUNTS:
            if value < 0 or value != int(value):
                raise refusal(path, keyword, f"must be a whole number, not {value}")
            return keyword.startswith("min") or bool(value < _NEVER_REACHED)
        if keyword == "enum" and not value:
            raise refusal(path, keyword, "is empty")
        if keyword == "multipleOf" and value <= 0:
            raise refusal(path, keyword, f"must be above 0, not {value}")
        if keyword != "type" and not self.note_constants(value):
            self.reader.give_up(
                path, keyword, "holds a number beyond 2**53, which cannot be generated exactly"
            )
            return False
        self.has_enum |= keyword in ("enum", "const")
        return True

    def note_constants(self, value: Any) -> bool:
        """Collect the strings, and say whether llguidance can write the numbers exactly."""
        if isinstance(value, str):
            self.words.add(value)
        elif isinstance(value, (dict, list)):
            return all(
                map(self.note_constants, [*value, *value.values()] if isinstance(value, dict) else value)
            )
        return not isinstance(value, (int, float)) or abs(value) <= EXACT

    def bounds(self, given: dict[str, Any], path: str) -> dict[str, Any]:
        try:
            return {} if given.keys().isdisjoint(_BOUNDS) else bounds(given)
        except OverflowError as error:
            self.reader.give_up(path, error.args[0], "is beyond 2**53, which cannot be generated exactly")
            return {}


def _check_properties(members: list[dict[str, Any]], path: str) -> None:
    if sum(len(member.get("properties", ())) + len(member.get("required", ())) for member in members) < 1000:
        return
    required = {name for member in members for name in member.get("required", ())}
    optional = {name for member in members for name in member.get("properties", ())} - required
    for what, count, limit in (
        ("optional properties", len(optional), schema_cost.MAX_OPTIONAL),
        ("properties", len(optional) + len(required), schema_cost.MAX_PROPERTIES),
    ):
        if count > limit:
            raise GrammarError(f"the object at {path} has {count} {what}, more than the limit of {limit}")


def _order_items(result: dict[str, Any]) -> None:
    """At the sight of an older draft's keywords, llguidance would skip `prefixItems`."""
    if not isinstance(result.get("items"), list):
        result.pop("additionalItems", None)
    elif "prefixItems" in result:
        result["allOf"] = [*result.get("allOf", ()), {"prefixItems": result.pop("prefixItems")}]


def _overlap(members: list[dict[str, Any]]) -> bool:
    """Whether two of these schemas may describe the same property or item."""
    described = Counter(name for member in members for name in member.get("properties", ()))
    with_items = sum(any(keyword in member for keyword in _ITEMS) for member in members)
    with_free_keys = any(isinstance(member.get(key), dict) for member in members for key in _FREE_KEYS)
    return (
        max(described.values(), default=0) > 1
        or with_items > 1
        or (with_free_keys and len(members) > 1)
        or any("const" in member or "enum" in member for member in members)
        or (bool(described) and any("patternProperties" in member for member in members))
    )


def _mixes_keys(schema: dict[str, Any]) -> bool:
    return ("properties" in schema or "required" in schema) and schema.get(
        "additionalProperties"
    ) is not False


def _close(result: dict[str, Any], members: list[dict[str, Any]]) -> bool:
    """Shut out unlisted properties and other types where the schema is silent: nobody wants them."""
    if not any("properties" in member or "patternProperties" in member for member in members):
        return False
    if "properties" in result and not any(member.keys() & {"type", "const", "enum"} for member in members):
        result["type"] = "object"
    names = [
        name
        for keyword in ("properties", "required")
        for member in members
        for name in member.get(keyword, ())
    ]
    if any(
        member.get("additionalProperties", False) is not False
        or member.keys() & {"const", "enum"}
        or member.get("minProperties", 0) > len(set(names))
        or ("patternProperties" in member and len(members) > 1)
        for member in members
    ):
        return False
    if result.get("additionalProperties") is not False:
        result["properties"] = dict.fromkeys(names, True) | result.get("properties", {})
        result["additionalProperties"] = False
    return True


def _tag(schema: Any) -> str | None:
    discriminator = schema.get("discriminator")
    name = discriminator.get("propertyName") if isinstance(discriminator, dict) else None
    return name if isinstance(name, str) else None

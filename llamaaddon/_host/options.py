"""Options given as one mapping, as keywords, or both."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any


def merge_options(mapping: object, keywords: Mapping[str, Any], schema: type) -> dict[str, Any]:
    """The options that are not None. A key that the TypedDict `schema` lacks raises `TypeError`."""
    if mapping is None:
        mapping = {}
    if not isinstance(mapping, Mapping):
        raise TypeError(f"options must be a mapping or keywords, not {type(mapping).__name__}")
    known = schema.__annotations__
    for key in (*mapping, *keywords):
        if key not in known:
            raise TypeError(f"unknown option {key!r}; {_suggest(str(key), list(known))}")
        if key in mapping and key in keywords:
            raise TypeError(f"the option {key!r} is given twice")
    return {key: value for key, value in {**mapping, **keywords}.items() if value is not None}


def _suggest(key: str, known: list[str]) -> str:
    import difflib

    plain = {name.lower().replace("_", ""): name for name in known}
    nearest = difflib.get_close_matches(key.lower().replace("_", ""), plain, n=1, cutoff=0.5)
    return f"did you mean {plain[nearest[0]]!r}?" if nearest else f"the options are {', '.join(known)}"

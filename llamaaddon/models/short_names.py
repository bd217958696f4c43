"""A model that has been pulled also goes by the end of its name, such as "SmolLM2-135M-Instruct"."""

import os
from pathlib import Path

from llamaaddon.models import cache, hub


def full_name(name: str | os.PathLike[str]) -> str | os.PathLike[str]:
    """The stored name that `name` is short for, or else `name`. A file of that name comes first.

    Raises `ValueError` if it is short for several.
    """
    if not isinstance(name, str) or name.startswith("hf:") or os.path.lexists(Path(name).expanduser()):
        return name
    short_names: dict[str, set[str]] = {}
    for key, record in cache.records().items():
        word, _, stored = key.partition(" ")
        if word in ("converted", "files") and (reference := hub.parse(stored)) and cache.recall(key):
            repositories = reference.repository, reference.repository.partition("/")[2]
            ending = stored.removeprefix(f"hf:{reference.repository}")
            short_names[stored] = {each + suffix for each in repositories for suffix in ("", ending)}
        elif word == "source" and record.path.exists() and record.path.parent.name != "snapshots":
            short_names[stored] = {record.path.name}
    found = {stored for stored, shorts in short_names.items() if name.lower() in map(str.lower, shorts)}
    # A bare name stands for itself, beside the same repository in other types.
    found -= {stored for stored in found for bare in found if stored.startswith((f"{bare}:", f"{bare}/"))}
    if len(found) > 1:
        raise ValueError(f"{name} is short for several models; name one of {', '.join(sorted(found))}")
    return found.pop() if found else name

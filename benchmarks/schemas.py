"""How many real JSON Schemas compile, and whether any lets an invalid document through.

    python -m benchmarks.schemas FOLDER... [--sample 200] [--seed 0]

A file is a schema, or one of JSONSchemaBench's `maskbench/data`, which has a `schema` and labelled `tests`.
Seeded documents are added for each: generated under the schema, then damaged, and judged by `jsonschema`.
"""

from __future__ import annotations

import argparse
import json
import random
import re
import time
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jsonschema
import referencing
from llguidance import LLMatcher

from llamaaddon import AddonGrammar, GrammarError
from llamaaddon._grammars.guidance_vocabulary import bytes_vocabulary

_DAMAGE: list[Any] = [None, True, -1, 0, 0.5, 10**9, "", "?", "a b" * 100, [], [None], {}, {"?": 1}]


def generate(grammar: AddonGrammar, chance: random.Random, longest: int = 1500) -> str | None:
    """A random walk over bytes, which leans towards closing as it goes. None if it does not end."""
    matcher, text = grammar._language.start(bytes_vocabulary()), bytearray()
    while len(text) < longest:
        bits = int.from_bytes(matcher.mask(), "little")
        if bits >> 256 and (bits == 1 << 256 or chance.random() < 0.3):
            return text.decode()
        closers = [byte for byte in b'"]},' if bits >> byte & 1]
        if not closers or chance.random() > 0.25 + len(text) / 400:
            closers = [byte for byte in range(256) if bits >> byte & 1]
            closers = [byte for byte in closers if byte < 128 or chance.random() < 0.05] or closers
        text.append(chance.choice(closers))
        matcher.accept(text[-1])
    return None


def damaged(value: Any, chance: random.Random) -> Any:
    """The value with one part replaced, removed or repeated."""
    if not isinstance(value, (dict, list)) or not value or chance.random() < 0.1:
        return chance.choice([*_DAMAGE, value + "!"] if isinstance(value, str) else _DAMAGE)
    changed: Any = value.copy()
    key = chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if (roll := chance.random()) < 0.2:
        del changed[key]
    elif roll < 0.3 and isinstance(value, list):
        changed.append(value[key])
    else:
        changed[key] = damaged(changed[key], chance)
    return changed


def _documents(schema: Any, grammar: AddonGrammar, chance: random.Random) -> Iterator[tuple[Any, bool]]:
    kind = jsonschema.validators.validator_for(schema)
    judge = kind(schema, format_checker=kind.FORMAT_CHECKER, registry=referencing.Registry())
    for text in filter(None, (generate(grammar, chance) for _ in range(4))):
        value = json.loads(text)
        for document in (value, *(damaged(value, chance) for _ in range(5))):
            yield document, judge.is_valid(document)


def _measure(path: Path, seed: int, counts: Counter[str], reasons: Counter[str]) -> None:
    data = json.loads(path.read_bytes())
    schema, tests = (data["schema"], data.get("tests", [])) if "schema" in data else (data, [])
    counts["schemas"] += 1
    counts["llguidance alone"] += not LLMatcher.validate_grammar(
        LLMatcher.grammar_from_json_schema(json.dumps(schema))
    )
    try:
        AddonGrammar.fromJsonSchema(schema, strict=False)
        counts["strict=False"] += 1
        grammar = AddonGrammar.fromJsonSchema(schema, False)
    except GrammarError as error:
        reasons[re.sub(r"( at #\S*| '[^']*[/.][^']*')|\d+", "", str(error))[:70]] += 1
        return
    counts["strict"] += 1
    documents = [(test["data"], test["valid"]) for test in tests]
    try:
        documents += _documents(schema, grammar, random.Random(f"{seed} {path.name}"))
    except Exception as error:
        counts["not judged"] += 1
        print(f"{path}: {error!r:.200}")
    for document, valid in documents:
        counts["valid documents" if valid else "invalid documents"] += 1
        if not valid and grammar.isTextCompatible(text := json.dumps(document, ensure_ascii=False)):
            counts["invalid accepted"] += 1
            print(f"{path} accepts {text[:300]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--sample", type=int, default=200, help="files drawn from each folder")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    for folder in args.folders:
        files, started = sorted(folder.rglob("*.json")), time.process_time()
        counts: Counter[str] = Counter({"invalid accepted": 0})
        reasons: Counter[str] = Counter()
        for path in random.Random(args.seed).sample(files, min(args.sample, len(files))):
            _measure(path, args.seed, counts, reasons)
        print(f"{folder}: {dict(counts)}, {time.process_time() - started:.0f} s")
        for reason, count in reasons.most_common():
            print(f"{count:6}  {reason}")


if __name__ == "__main__":
    main()

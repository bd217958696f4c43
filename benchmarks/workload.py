"""The model under test, and the helpers that rows build their jobs with."""

from __future__ import annotations

import asyncio
import hashlib
import random
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from gguf import GGMLQuantizationType, LlamaFileType

import llamaaddon
from benchmarks import texts
from benchmarks.environments import OURS, work_folder
from benchmarks.measuring import Contender
from benchmarks.processes import Message, Setup
from llamaaddon._host.files import replacing
from tests import shapes

GREEDY = {"temperature": 0, "top_k": 0, "top_p": 1}
TOP_K = {"temperature": 0.8, "top_k": 40, "top_p": 0.95}
DEFAULT_SAMPLING = TOP_K | {"min_p": 0.05}
_LARGE_FILE = 400e6


class Gains(NamedTuple):
    """What our kernels are to reach, over the bare loop."""

    prompt: float
    stream: float
    streams: float


class Workload:
    """The model under test, and prompts as its token ids, so that every subject reads the same tokens."""

    def __init__(self, name: str, threads: int, scale: float) -> None:
        self.threads = threads
        self._name = name
        self._scale = scale

    @cached_property
    def path(self) -> Path:
        name, _, kind = self._name.partition(":")
        if name not in shapes.SHAPES:
            return llamaaddon.resolve_model(self._name)
        recipe = hashlib.sha256(Path(shapes.__file__).read_bytes()).hexdigest()[:8]
        if not (path := work_folder() / f"{name}-{kind}-{recipe}.gguf").exists():
            with replacing(path) as partial:
                shapes.write(shapes.SHAPES[name](), Path(partial), GGMLQuantizationType[kind or "Q4_K"])
        return path

    def on(self, name: str) -> Workload:
        return Workload(name, self.threads, self._scale)

    @cached_property
    def _vocabulary(self) -> llamaaddon.AddonModel:
        model = llamaaddon.AddonModel(self.path, vocabOnly=True)
        asyncio.run(model.init())
        return model

    @property
    def label(self) -> str:
        if self._name.partition(":")[0] in shapes.SHAPES:
            return f"`{self._name}`"
        metadata = self._vocabulary.getMetadata()
        file_type = LlamaFileType(int(metadata.get("general.file_type", 0))).name
        return f"{metadata.get('general.name', self.path.stem)} {file_type.partition('_')[2]}"

    @property
    def can_chat(self) -> bool:
        is_random = self._name.partition(":")[0] in shapes.SHAPES
        return not is_random and "tokenizer.chat_template" in self._vocabulary.getMetadata()

    @property
    def is_large(self) -> bool:
        return self.path.stat().st_size > _LARGE_FILE

    @property
    def gains(self) -> Gains:
        if "AVX512_VNNI" not in llamaaddon.probe()["cpu"]["features"]:
            return Gains(1.5, 1, 2)
        return Gains(2.5, 1.05, 3) if self.is_large else Gains(3, 1.3, 4)

    def count(self, full: int) -> int:
        return max(round(full * self._scale), 2)

    def prompt(self, text: str, length: int) -> list[int]:
        """Exactly `length` tokens, from the text repeated."""
        bos = [self._vocabulary.tokenBos()] if self._vocabulary.shouldPrependBosToken() else []
        return (bos + self._vocabulary.tokenize(text).tolist() * length)[:length]

    def scattered(self, length: int, seed: int = 0) -> list[int]:
        """Random tokens, which reach all of a random model's experts."""
        source, size = random.Random(seed), self._vocabulary.getVocabularySize()
        return [source.randrange(1000, size) for _ in range(length)]

    def words(self, tokens: int, source: random.Random) -> str:
        """Random ones, of about that many tokens."""
        words = texts.PASSAGE.split()
        count = round(self.count(tokens) * len(words) / len(self._vocabulary.tokenize(texts.PASSAGE)))
        return " ".join(source.choices(words, k=max(count, 1)))

    def short(self, number: int = 0) -> list[int]:
        return self.prompt(texts.OPENINGS[number], 8)

    def chat(self, message: str) -> list[int]:
        return self.render([message])[0]

    def render(self, chats: Iterable[Any]) -> list[list[int]]:
        """The Engine evaluates nothing, so it can be a small one."""
        with llamaaddon.SyncEngine(self.path, sequences=1, context_size=256, gpu_layers=0, mmap=True) as llm:
            return [llm.render(chat).tokens for chat in chats]

    def setup(self, subject: str = OURS, **changes: Any) -> Setup:
        return replace(Setup(subject, self.path, self.threads), **changes)

    def each(self, subjects: Iterable[str], job: Message, **changes: Any) -> dict[str, Contender]:
        return {subject: Contender(self.setup(subject, **changes), job) for subject in subjects}


def generate(prompts: list[list[int]], tokens: int, sampling: Message = GREEDY, **more: Any) -> Message:
    return {"do": "generate", "prompts": prompts, "tokens": tokens, "sampling": sampling, **more}


def rate(key: str) -> Callable[[Message], float]:
    return lambda answer: answer[key] / answer["seconds"]


def field(key: str, factor: float = 1) -> Callable[[Message], float]:
    return lambda answer: factor * answer[key]

"""Prints how far conversions are from transformers, for the models that are too large for the tests.

Needs `pip install transformers sentence-transformers sentencepiece mistral-common`. In the tests folder, run
`python -m models.compare_transformers`, with `weights` or `tokenizers` after it for just that half.
"""

import asyncio
import importlib.util
import json
import random
import sys
import tempfile
from pathlib import Path

import numpy as np
import sentencepiece
import tokenizers
import torch
import transformers
from huggingface_hub import hf_hub_download
from models import record_transformers as reference
from models import vocabularies
from models.evaluation import log_softmax, logits
from transformers.integrations.mistral import convert_tekken_tokenizer

from llamaaddon import AddonModel, SyncEngine
from llamaaddon.models import convert_model

ENCODERS = ["FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base", "distilbert/distilbert-base-uncased"]
WORDS = [word for text in [*vocabularies.AWKWARD, reference.PROMPT] for word in text.split(" ")]


async def compare_weights(scratch):
    for name in reference.GPT2, "openai-community/gpt2":
        tokens = transformers.AutoTokenizer.from_pretrained(name)(reference.PROMPT).input_ids
        expected = reference.log_probabilities(name, tokens)
        for kind in "f32", "f16", "q8_0":
            found = log_softmax(await logits(convert_model(f"hf:{name}", scratch / "m.gguf", kind), tokens))
            best = np.take_along_axis(np.abs(found - expected), np.argsort(-expected)[:, :3], 1).max()
            print(f"{name} {kind}: log-probabilities {best:.4f}, probabilities", end=" ")
            print(f"{np.abs(np.exp(found) - np.exp(expected)).max():.4f}")
    texts = [*reference.SENTENCES[:3], reference.PROMPT * 20, vocabularies.AWKWARD[-1]]
    for name in [*ENCODERS, reference.MULTILINGUAL]:
        is_trained = name == reference.MULTILINGUAL
        inputs = texts + is_trained * [word for word in WORDS if word.strip()]
        expected = reference.embedder(name)(inputs)
        for kind in ["f16", *["q8_0_l"] * is_trained]:
            with SyncEngine(convert_model(f"hf:{name}", scratch / "m.gguf", kind)) as llm:
                cosines = (llm.embed(inputs, truncate=True) * expected).sum(axis=1)
            print(f"{name} {kind}: lowest cosine of {len(inputs)} texts {cosines.min():.6f}")


def published_tokenizers():
    for form in vocabularies.FORMS:
        yield form, vocabularies.tokenizer(form)
    data = Path(importlib.util.find_spec("mistral_common").origin).with_name("data")
    model = sentencepiece.SentencePieceProcessor(str(data / "mistral_instruct_tokenizer_240323.model.v3"))
    ids = range(model.vocab_size())
    vocabulary = {"tokens": model.id_to_piece(list(ids)), "scores": [*map(model.get_score, ids)]}
    vocabulary["token_type"] = [3 if model.is_control(each) or model.is_unknown(each) else 1 for each in ids]
    yield "Mistral's v3", vocabularies.tokenizer("mistral", vocabulary)
    tekken = convert_tekken_tokenizer(str(data / "tekken_240718.json")).backend_tokenizer
    yield "Mistral's Tekken", json.loads(tekken.to_str())


async def compare_tokenizers(scratch):
    draw = random.Random(0)
    gaps = [" "] * 8 + ["", "  ", "\n", "\n\n", "\t", " " * 20, "\n" * 40]
    texts = ["".join(draw.choice(gaps) + word for word in draw.sample(WORDS, 4)) for _ in range(1000)]

    async def compare(name, source, tokenizer):
        expected = reference.token_ids(tokenizer, texts)
        async with AddonModel(convert_model(source, scratch / "m.gguf", "f16"), vocabOnly=True) as model:
            found = [" ".join(map(str, model.tokenize(text, True))) for text in texts]
        wrong = [text for text, ours, theirs in zip(texts, found, expected, strict=True) if ours != theirs]
        print(f"{name}: {len(wrong)} of {len(texts)} texts differ", sorted(wrong, key=len)[:3])

    for name, content in published_tokenizers():
        folder = vocabularies.write_folder(scratch / "m", content)
        await compare(name, folder, tokenizers.Tokenizer.from_str(json.dumps(content)))
    for name in [*ENCODERS[:2], "google-t5/t5-small"]:
        await compare(
            name, f"hf:{name}", tokenizers.Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        for half in sys.argv[1:] or ["weights", "tokenizers"]:
            asyncio.run({"weights": compare_weights, "tokenizers": compare_tokenizers}[half](Path(folder)))

"""Records what transformers and sentence-transformers give for each family of models.

Needs `pip install transformers sentence-transformers`. In the tests folder, `python -m
models.record_transformers` writes data/family-results.json.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import sentence_transformers
import tokenizers
import torch
import transformers
from huggingface_hub import hf_hub_download
from models import families, vocabularies

RESULTS = Path(__file__).parents[1] / "data/family-results.json"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
GPT2 = "distilbert/distilgpt2"
SENTENCES = [
    "The cat sat on the mat.",
    "Die Kätzchen schlafen.",
    "我想吃苹果 🍎",
    "Сегодня идёт  дождь. " * 40,
]
PROMPT = "The capital of France is Paris, and the capital of Italy is"


def rounded(values):
    return np.round(np.asarray(values, np.float64), 4).tolist()


def log_probabilities(name, tokens):
    """One row for each token."""
    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not [key for key in info["missing_keys"] if "vision" not in key and "modal" not in key], info
    return model(torch.tensor([tokens])).logits[0].log_softmax(-1).numpy()


def likeliest(rows):
    """The three likeliest tokens of each row."""
    best = np.argsort(-rows)[:, :3]
    return {"best": best.tolist(), "log_probabilities": rounded(np.take_along_axis(rows, best, 1))}


def embedder(name):
    model = sentence_transformers.SentenceTransformer(str(name), device="cpu")
    return lambda texts, **options: model.encode(texts, normalize_embeddings=True, **options)


def rank(folder):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    pairs = (tokenizer(families.QUERY, text, return_tensors="pt") for text in families.TEXTS)
    return [model(**pair).logits.item() for pair in pairs]


def token_ids(tokenizer, texts):
    tokenizer.no_truncation()
    return [" ".join(map(str, tokenizer.encode(text, add_special_tokens=False).ids)) for text in texts]


def record(scratch):
    versions = (f"{each.__name__} {each.__version__}" for each in (transformers, sentence_transformers))
    results = {"source": f"{', '.join(versions)}, float32, CPU"}
    for index, name in enumerate(families.DECODERS | families.EMBEDDERS | families.RERANKERS):
        folder = families.write_folder(scratch / str(index), name)
        if name in families.DECODERS:
            results[name] = likeliest(log_probabilities(folder, families.TOKENS))
        elif name in families.EMBEDDERS:
            embed = embedder(folder)
            results[name] = {
                "default": rounded(embed(families.TEXTS)),
                "query": rounded(embed(families.QUERY, prompt_name="query")),
                "none": rounded(embed(families.QUERY, prompt="")),
            }
        else:
            results[name] = rounded(rank(folder))

    folder = vocabularies.write_llama_2(scratch / "llama")
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(vocabularies.AWKWARD[0]).input_ids
    results["llama 2"] = {"tokens": tokens, **likeliest(log_probabilities(folder, tokens))}
    tokens = transformers.AutoTokenizer.from_pretrained(GPT2)(PROMPT).input_ids
    results[GPT2] = {"tokens": tokens, **likeliest(log_probabilities(GPT2, tokens))}
    results[MULTILINGUAL] = {
        "sentences": SENTENCES,
        "unit_vectors": rounded(embedder(MULTILINGUAL)(SENTENCES)),
    }
    for name in GPT2, MULTILINGUAL:
        tokenizer = tokenizers.Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
        results[name]["awkward"] = token_ids(tokenizer, vocabularies.AWKWARD)
    for form in vocabularies.FORMS:
        tokenizer = tokenizers.Tokenizer.from_str(json.dumps(vocabularies.tokenizer(form)))
        results[f"{form} tokens"] = token_ids(tokenizer, vocabularies.texts(form))
    return results


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        lines = [f" {json.dumps(key)}: {json.dumps(value)}" for key, value in record(Path(scratch)).items()]
    RESULTS.write_text("{\n" + ",\n".join(lines) + "\n}\n")

"""Record variant-results.json from the `rwkv` package, so that the tests need no PyTorch.

Run it in an environment that has numpy, torch, rwkv, huggingface_hub and tokenizers below 1.0, as rwkv needs:
PYTHONPATH=tests python tests/rwkv_interface/record_variants.py
"""

import json
import os
import subprocess
import sys
import tempfile
from importlib.metadata import version as package_version
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from models.rwkv_checkpoints import VARIANTS, random_tensors, tuned_tensors, write_checkpoint
from rwkv_interface.record_pipeline import state_probes

RESULTS = Path(__file__).with_name("variant-results.json")
TEXT = "\nIn a cafe\u0301,  two naïve 猫 sat:\n\n    12 + 13<|endoftext|>"
SETTINGS = {"temperature": 0, "alpha_frequency": 1.0, "alpha_presence": 0.5}


def pile_tokenizer():
    """Pythia's tokenizer is that of GPT-NeoX-20B, which ChatRWKV calls 20B_tokenizer.json."""
    return hf_hub_download("EleutherAI/pythia-70m", "tokenizer.json")


def tokens(vocabulary):
    return [0, *np.random.RandomState(4).randint(vocabulary, size=10).tolist(), vocabulary - 1]


def probes(logits):
    """The log-probabilities of tokens from all over the vocabulary, at each position."""
    rows = np.asarray(logits, np.float64)
    rows = rows - np.log(np.exp(rows).sum(axis=1, keepdims=True))
    return rows[:, np.linspace(0, rows.shape[1] - 1, 8).astype(int)]


def record(name):
    import torch
    from rwkv.model import RWKV
    from rwkv.utils import PIPELINE, PIPELINE_ARGS

    tensors, state = random_tensors(**VARIANTS[name]), None
    with tempfile.TemporaryDirectory() as folder:
        model = RWKV(str(write_checkpoint(Path(folder, "random.pth"), tensors).with_suffix("")), "cpu fp32")
    if name in ("7-tuned", "7a-tuned"):  # for version 7, the package leaves this to its caller
        state = model.generate_zero_state()
        state[1::3] = map(torch.tensor, tuned_tensors().values())
    logits, state = model.forward(tokens(len(tensors["emb.weight"])), state, full_output=True)
    results = {"logprobs": probes(logits).round(6).tolist(), "state": state_probes(state)}
    if name in ("4", "4-pile"):
        pipeline = PIPELINE(model, pile_tokenizer() if name == "4-pile" else "rwkv_vocab_v20230424")
        results["tokens"] = pipeline.encode(TEXT)
        results["decoded"] = pipeline.decode(results["tokens"])
        results["generated"] = pipeline.generate(TEXT, 16, PIPELINE_ARGS(**SETTINGS))
    return results


def main():
    if len(sys.argv) > 1:
        print(json.dumps(record(sys.argv[1])))
        return
    results = {"source": f"rwkv {package_version('rwkv')}, torch {package_version('torch')}, cpu fp32"}
    for name in VARIANTS:
        # The package picks its model class when it is imported, so each version gets a process.
        flags = {
            "RWKV_V7_ON": name.startswith("7"),
            "RWKV_DE_VERSION": name.startswith("7a"),
            "RWKV_JIT_ON": 0,
        }
        environment = os.environ | {flag: str(int(value)) for flag, value in flags.items()}
        output = subprocess.check_output([sys.executable, __file__, name], env=environment, text=True)
        results[name] = json.loads(output.splitlines()[-1])
    lines = ",\n".join(f" {json.dumps(key)}: {json.dumps(value)}" for key, value in results.items())
    RESULTS.write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    main()
